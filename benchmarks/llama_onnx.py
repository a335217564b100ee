"""Write a `Llama` as ONNX, in the two ways in which decoders are shipped."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from llama import ROTARY_BASE, Layer, Llama, RmsNorm
from onnx import TensorProto, helper
from torch import Tensor, nn

MICROSOFT, END = "com.microsoft", 2**62


class _Writer:
    """The weights go to a file beside the model, since they may exceed protobuf's limit."""

    def __init__(self, model: Llama, path: Path):
        self.sizes, self.data_name = model.sizes, f"{path.name}.data"
        self.data = (path.parent / self.data_name).open("wb")
        self.nodes, self.weights = list[onnx.NodeProto](), list[TensorProto]()

    def add(self, kind: str, *inputs: Any, name: str = "", **settings: Any) -> str:
        names = [x if isinstance(x, str) else self.store(x) for x in inputs]
        name = name or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], **settings))
        return name

    def store(self, value: Any) -> str:
        name = f"weight{len(self.weights)}"
        if not isinstance(value, Tensor):
            self.weights.append(onnx.numpy_helper.from_array(np.array(value), name))
            return name
        tensor = TensorProto(name=name, dims=value.shape, data_type=TensorProto.FLOAT16)
        place = {
            "location": self.data_name,
            "offset": self.data.tell(),
            "length": 2 * value.numel(),
        }
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
        tensor.data_location = TensorProto.EXTERNAL
        self.data.write(value.detach().half().contiguous().cpu().numpy().data)
        self.weights.append(tensor)
        return name

    def norm(self, x: str, norm: RmsNorm) -> str:
        return self.add("RMSNormalization", x, norm.weight, epsilon=1e-5)

    def project(self, x: str, linear: nn.Module) -> str:
        return self.add("MatMul", x, linear.weight.T)

    def count(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), axis)

    def attend_by_concat(self, q: str, k: str, v: str, caches: list[str], tables: Any) -> str:
        """This is how PyTorch exports a decoder."""
        q, k, v = (
            self.add(
                "Transpose", self.add("Reshape", x, [0, 0, -1, self.sizes.head]), perm=[0, 2, 1, 3]
            )
            for x in (q, k, v)
        )
        cos, sin, is_visible = tables

        def rotate(x: str) -> str:
            half = self.sizes.head // 2
            low, high = (self.add("Slice", x, [i], [i + half], [3]) for i in (0, half))
            turned = self.add("Concat", self.add("Neg", high), low, axis=3)
            return self.add("Add", self.add("Mul", x, cos), self.add("Mul", turned, sin))

        keys, values = (
            self.add("Concat", f"past_key_values.{name}", new, axis=2, name=f"present.{name}")
            for name, new in zip(caches, (rotate(k), v))
        )
        heads = self.add("Attention", rotate(q), keys, values, is_visible)
        return self.add("Reshape", self.add("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])

    def attend_by_groups(self, q: str, k: str, v: str, caches: list[str], tables: Any) -> str:
        """This is how onnxruntime-genai builds one."""
        pasts = (f"past_key_values.{name}" for name in caches)
        heads = {"num_heads": self.sizes.query_heads, "kv_num_heads": self.sizes.key_heads}
        settings = {"domain": MICROSOFT, "do_rotary": 1, **heads}
        result = self.add("GroupQueryAttention", q, k, v, *pasts, *tables, **settings)
        self.nodes[-1].output.extend(f"present.{name}" for name in caches)
        return result

    def make_tables(self, is_grouped: bool, capacity: int) -> list[str]:
        """Return what all layers share: the rotation, and the mask or the lengths."""
        pairs = self.sizes.head // 2
        angles = torch.outer(torch.arange(capacity), ROTARY_BASE ** (-torch.arange(pairs) / pairs))
        if is_grouped:
            last = self.add("Sub", self.add("ReduceSum", "attention_mask", [1], keepdims=0), 1)
            lengths = last, self.count("attention_mask", 1)
            narrow = [self.add("Cast", x, to=TensorProto.INT32) for x in lengths]
            return [*narrow, self.store(angles.cos()), self.store(angles.sin())]
        past = self.count("past_key_values.0.key", 2)
        total = self.add("Add", past, self.count("input_ids", 1))
        positions, keys = (self.add("Range", start, total, 1) for start in (past, 0))
        turn = [self.add("Gather", x.tile(2), positions) for x in (angles.cos(), angles.sin())]
        return [*turn, self.add("LessOrEqual", keys, self.add("Unsqueeze", positions, [1]))]

    def add_layer(self, x: str, layer: Layer, attend: Any) -> str:
        normed = self.norm(x, layer.attention_norm)
        heads = attend(*(self.project(normed, w) for w in (layer.query, layer.key, layer.value)))
        x = self.add("Add", x, self.project(heads, layer.output))
        gate = self.project(normed := self.norm(x, layer.mlp_norm), layer.gate)
        gate = self.add("Mul", gate, self.add("Sigmoid", gate))
        hidden = self.add("Mul", gate, self.project(normed, layer.up))
        return self.add("Add", x, self.project(hidden, layer.down))


def write(model: Llama, path: Path, is_grouped: bool, capacity: int) -> Path:
    """Write a model that gives the last token's logits. Its caches grow by `Concat`, or in its attention."""
    w, sizes, names = _Writer(model, path), model.sizes, list[str]()
    attend = w.attend_by_groups if is_grouped else w.attend_by_concat
    with w.data:
        x, tables = (
            w.add("Gather", model.embedding.weight, "input_ids"),
            w.make_tables(is_grouped, capacity),
        )
        for number, layer in enumerate(model.layers):
            names += (own := [f"{number}.key", f"{number}.value"])
            x = w.add_layer(x, layer, lambda q, k, v, own=own: attend(q, k, v, own, tables))
        last = w.norm(w.add("Slice", x, [-1], [END], [1]), model.norm)
        w.add("MatMul", last, model.embedding.weight.T, name="logits")

    describe, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    inputs = [describe("input_ids", TensorProto.INT64, ["batch", "length"])]
    if is_grouped:
        inputs.append(describe("attention_mask", TensorProto.INT64, ["batch", "total"]))
    cache = "batch", sizes.key_heads, "past", sizes.head
    inputs += [describe(f"past_key_values.{name}", half, cache) for name in names]
    outputs = [describe(name, half, None) for name in ("logits", *(f"present.{x}" for x in names))]
    graph = helper.make_graph(w.nodes, "llama", inputs, outputs, w.weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=11), path)
    return path
