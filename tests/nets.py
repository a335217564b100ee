"""Small ONNX models for the tests, and their answers from onnxruntime."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """`net.Add(a, b)` adds that node and gives its output's name. Arrays become initializers."""

    def __init__(self, opset=18):
        self.opset, self.names = opset, (f"t{i}" for i in itertools.count())
        self.nodes, self.inputs, self.initializers = [], [], []
        self.random = np.random.default_rng(0)

    def input(self, name, shape, dtype=np.float32):
        type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, type, shape))
        return name

    def weight(self, *shape):
        return self.random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    def _name(self, given):
        if isinstance(given, str):
            return given
        array = np.asarray(given)
        plain_floats = array.dtype == np.float64 and not isinstance(given, np.ndarray)
        self.initializers.append(
            numpy_helper.from_array(
                array.astype(np.float32) if plain_floats else array, next(self.names)
            )
        )
        return self.initializers[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self.names) for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(
                    op_type,
                    list(map(self._name, inputs)),
                    names,
                    f"{op_type}_{names[0]}",
                    **attributes,
                )
            )
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*each) for each in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def spelled_layer_norm(self, x, width):
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        variance = self.ReduceMean(self.Pow(centred, 2.0), axes=[-1])
        y = self.Div(centred, self.Sqrt(self.Add(variance, 1e-12)))
        return self.Add(self.Mul(y, 1 + self.weight(width)), self.weight(width))


def peer(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"]).run(
        None, inputs
    )


def normal_inputs(model):
    random = np.random.default_rng(1)
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in model.graph.input
    }
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_near(outputs, expected, bound=1e-5):
    for actual, wanted in zip(outputs, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        assert np.linalg.norm(actual.astype(np.float64) - wanted) <= bound * np.linalg.norm(wanted)


def check_model(model, device, inputs=None, kernels=None, bound=1e-5, **options):
    inputs = normal_inputs(model) if inputs is None else inputs
    program = device.compile(model, **options)
    assert_near(program.run(inputs).values(), peer(model, inputs), bound)
    assert kernels in (None, len(program._plan.launch_groups)), [
        kernel.name for kernel in program.kernels
    ]
    return program


def converted_bert(length=256, width=32, heads=2):
    """One layer of BERT, as TensorFlow's converter writes it."""
    net = Net(opset=12)
    unique, segments, mask, ids = (
        net.input(f"{name}:0", ["unk__1", length][: 1 if name == "unique_ids" else 2], np.int64)
        for name in ("unique_ids", "segment_ids", "input_mask", "input_ids")
    )
    words = net.Gather(net.weight(100, width), net.Reshape(ids, [-1]))
    one_hot = net.OneHot(net.Reshape(segments, [-1]), np.int64([2]), np.float32([0, 1]), axis=-1)
    x = net.spelled_layer_norm(net.Add(words, net.MatMul(one_hot, net.weight(2, width))), width)

    batch = net.Slice(net.Shape(ids), [0], [1])
    ones = net.ConstantOfShape(
        net.Concat(batch, [length, 1], axis=0), value=numpy_helper.from_array(np.float32([1]))
    )
    visible = net.Mul(ones, net.Cast(net.Reshape(mask, [-1, 1, length]), to=onnx.TensorProto.FLOAT))
    bias = net.Mul(net.Sub(1.0, net.Reshape(visible, [-1, 1, length, length])), -10000.0)

    def dense(x, inputs=width, outputs=width):
        return net.Add(net.MatMul(x, net.weight(inputs, outputs)), net.weight(outputs))

    q, k, v = (
        net.Transpose(net.Reshape(dense(x), [-1, length, heads, width // heads]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    weights = net.Softmax(net.Add(net.Mul(net.MatMul(q, k), 0.25), bias), axis=3)
    context = net.Reshape(net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), [-1, width])
    x = net.spelled_layer_norm(net.Add(dense(context), x), width)
    h = dense(x, outputs=320)
    inner = net.Mul(net.Add(h, net.Mul(net.Pow(h, 3.0), 0.044715)), 0.79788456)
    h = net.Mul(h, net.Mul(net.Add(net.Tanh(inner), 1.0), 0.5))
    return net.model(
        net.spelled_layer_norm(net.Add(dense(h, inputs=320), x), width),
        net.Identity(unique),
        unique,
    )


def _half(net, *shape):
    return net.weight(*shape).astype(np.float16)


def bert_layer(batch, tokens):
    """One layer of BERT-base in f16, with the kernels that PyTorch's export of the model has."""
    net, scale = Net(opset=20), np.float16(64**-0.25)
    x = net.input("x", (batch, tokens, 768), np.float16)

    def dense(x, inputs=768, outputs=768):
        return net.Add(net.MatMul(x, _half(net, inputs, outputs)), _half(net, outputs))

    def norm(x):
        return net.LayerNormalization(x, _half(net, 768), _half(net, 768))

    q, k, v = (
        net.Transpose(net.Reshape(dense(x), [batch, tokens, 12, 64]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.MatMul(net.Mul(q, scale), net.Mul(k, scale))
    weights = net.Softmax(net.Add(scores, _half(net, batch, 1, tokens, tokens)))
    context = net.MatMul(net.Where(net.IsNaN(weights), np.float16(0), weights), v)
    context = net.Reshape(net.Transpose(context, perm=[0, 2, 1, 3]), [batch, tokens, 768])
    x = norm(net.Add(dense(context), x))
    return net.model(norm(net.Add(dense(net.Gelu(dense(x, outputs=3072)), inputs=3072), x)))


def short_resnet50(batch):
    """ResNet-50 in f16 with two blocks a stage, which is enough to have each of its kernels."""
    net = Net()

    def conv(x, inputs, outputs, taps=1, stride=1):
        w, b = _half(net, outputs, inputs, taps, taps), _half(net, outputs)
        return net.Conv(x, w, b, pads=[taps // 2] * 4, strides=[stride] * 2)

    x = net.Relu(conv(net.input("x", (batch, 3, 224, 224), np.float16), 3, 64, 7, 2))
    x, inputs = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, first in itertools.product((64, 128, 256, 512), (True, False)):
        stride = 2 if first and width > 64 else 1
        y = net.Relu(conv(net.Relu(conv(x, inputs, width)), width, width, 3, stride))
        y, skip = conv(y, width, 4 * width), conv(x, inputs, 4 * width, 1, stride) if first else x
        x, inputs = net.Relu(net.Add(y, skip)), 4 * width
    x = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(x, _half(net, 1000, 2048), _half(net, 1000), transB=1))
