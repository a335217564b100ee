"""Write model.onnx: four layers, whose third makes values too large for fp16."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
for name, gain in {"embed": 1.0, "expand": 300.0, "mix": 400.0, "head": 1e-4}.items():
    matrix = gain / 16 * random.standard_normal((320, 320), np.float32)
    weights.append(numpy_helper.from_array(matrix, f"{name}.weight"))
    nodes.append(helper.make_node("MatMul", [x, f"{name}.weight"], [f"{name}.sum"], name))
    nodes.append(helper.make_node("Relu", [f"{name}.sum"], [x := f"{name}.out"], f"{name}.relu"))

ends = [[helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, (48, 320))] for n in ("x", x)]
graph = helper.make_graph(nodes, "layers", *ends, weights)
opsets = [helper.make_opsetid("", 18)]
onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
