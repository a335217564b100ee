"""These are single nodes of ONNX's larger operators and of `com.microsoft`, with random inputs."""

import itertools
import zlib
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from nets import Net
from onnx import helper


@dataclass
class Fed:
    """A graph's input. The axes in `names` are open in the model that has open axes."""

    shape: tuple
    names: str = ""
    scale: float = 1
    integers: tuple = ()
    dtype: type = np.float32
    values: object = None

    def draw(self, random):
        if self.values is not None:
            return np.asarray(self.values, self.dtype).reshape(self.shape)
        if self.integers:
            return random.integers(*self.integers, self.shape).astype(self.dtype)
        return (random.standard_normal(self.shape) * self.scale).astype(self.dtype)


def given(values, dtype=np.int32, names=""):
    return Fed(np.shape(values), names, dtype=dtype, values=values)


def weight(*shape):
    random = np.random.default_rng([next(_numbers), *shape])
    return random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def levels(*shape, dtype=np.uint8, limits=None):
    limits = limits or (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1)
    return np.random.default_rng([next(_numbers), *shape]).integers(*limits, shape).astype(dtype)


def scales(*shape):
    return np.asarray(np.abs(weight(*shape, 1)[..., 0]) / 100 + 0.005, np.float32)


_numbers = itertools.count()
OPSETS = {"AffineGrid": 20, "RoiAlign": 16, "TensorScatter": 24}


@dataclass
class Case:
    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: tuple = (0,)
    bound: float = 1e-5
    """This bounds the relative error. Integers may differ by one step in a few elements."""

    def build(self, is_open=False):
        """Return the model, and inputs for it."""
        net, feeds, names = Net(opset=OPSETS.get(self.op_type, 22)), {}, []
        random = np.random.default_rng(zlib.crc32(self.op_type.encode()))
        for number, x in enumerate(self.inputs):
            if isinstance(x, Fed):
                feeds[name := f"x{number}"] = x.draw(random)
                axes = itertools.zip_longest(x.shape, x.names * is_open, fillvalue=".")
                x = net.input(name, [n if axis == "." else axis for n, axis in axes], x.dtype)
            names.append("" if x is None else net._name(x))
        domain, _, op_type = self.op_type.rpartition(":")
        results = [f"y{i}" * (i in self.outputs) for i in range(max(self.outputs) + 1)]
        domain = "com.microsoft" * bool(domain)
        net.nodes.append(
            helper.make_node(op_type, names, results, "it", domain=domain, **self.attributes)
        )
        return net.model(*filter(None, results)), feeds


CASES = {}


def case(name, op_type, *inputs, outputs=(0,), bound=1e-5, **attributes):
    CASES[name] = Case(op_type, list(inputs), attributes, outputs, bound)


# ---- Results whose lengths come from data

case("non-zero", "NonZero", Fed((3, 1, 5), "b.n", integers=(-1, 2)))
case("compress", "Compress", Fed((3, 6), "b"), given([1, 0, 0, 1, 1], bool), axis=-1)
case("unique", "Unique", Fed((2, 20), "b", integers=(0, 3)), axis=1, sorted=0, outputs=(0, 1, 2, 3))
case(
    "suppression",
    "NonMaxSuppression",
    Fed((2, 30, 4), "bn", integers=(0, 9)),
    Fed((2, 3, 30), "b.n"),
    np.int64([4]),
    np.float32([0.31]),
    center_point_box=1,
)

# ---- Sampling

for mode, padding, corners in itertools.product(
    ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
):
    image, grid = Fed((2, 3, 7, 9), "b.hw"), Fed((2, 5, 6, 2), "bpq", scale=1.5)
    case(
        f"grid-{mode}-{padding}-{corners}",
        "GridSample",
        image,
        grid,
        mode=mode,
        padding_mode=padding,
        align_corners=corners,
    )
case("grid-volume", "GridSample", Fed((1, 2, 4, 5, 3), "b"), Fed((1, 3, 2, 4, 3), "b"))
case(
    "grid-one-row",
    "GridSample",
    Fed((1, 2, 1, 5)),
    Fed((1, 3, 2, 2), scale=2),
    padding_mode="reflection",
)
for size, corners in ([1, 3, 4, 5], 0), ([2, 1, 3, 2, 4], 1):
    matrices = Fed((size[0], len(size) - 2, len(size) - 1))
    case(f"affine-{corners}", "AffineGrid", matrices, np.int64(size), align_corners=corners)

BOXES = given(
    [[1, 2, 20, 15], [-6, -3, 9, 40], [5, 5, 5.5, 5.2], [-90, -50, 300, 200], [9, 9, 3, 2]],
    np.float32,
    "r",
)
for ratio, transform, mode in [
    (2, "half_pixel", "avg"),
    (3, "output_half_pixel", "max"),
    (0, "half_pixel", "avg"),
    (0, "output_half_pixel", "avg"),
]:
    boxes = (
        BOXES
        if ratio or transform != "half_pixel"
        else given(BOXES.values[:4] + [[0, 0, 24, 22]], np.float32, "r")
    )
    case(
        f"regions-{ratio}-{transform}",
        "RoiAlign",
        Fed((2, 5, 11, 12), "b.hw"),
        boxes,
        given([0, 1, 1, 0, 1], np.int64, "r"),
        sampling_ratio=ratio,
        coordinate_transformation_mode=transform,
        mode=mode,
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
    )
case(
    "deformed", "DeformConv", Fed((2, 4, 7, 8), "b"), weight(6, 4, 3, 3), Fed((2, 18, 5, 6), "b", 2)
)
case(
    "deformed-groups",
    "DeformConv",
    Fed((2, 12, 7, 8), "b"),
    weight(6, 4, 2, 3),
    Fed((2, 24, 4, 6), "b", 2),
    weight(6),
    Fed((2, 12, 4, 6), "b"),
    group=3,
    offset_group=2,
    strides=[2, 1],
    dilations=[1, 2],
    pads=[1, 0, 1, 2],
)
case(
    "fold",
    "Col2Im",
    Fed((2, 18, 12), "b"),
    np.int64([7, 8]),
    np.int64([3, 2]),
    strides=[2, 3],
    pads=[1, 0, 1, 1],
)
case(
    "fold-dilated",
    "Col2Im",
    Fed((2, 18, 12), "b"),
    np.int64([9, 8]),
    np.int64([3, 2]),
    strides=[2, 2],
    dilations=[2, 1],
)
case(
    "unpool",
    "MaxUnpool",
    Fed((1, 2, 2, 2)),
    given([[[[5, 2], [13, 15]], [[16, 19], [28, 26]]]], np.int64),
    kernel_shape=[2, 2],
    strides=[2, 2],
)
for mode, starts in ("linear", [0, 5]), ("circular", [7, 14]):
    case(
        f"cache-{mode}",
        "TensorScatter",
        Fed((2, 3, 8, 4), "b.c"),
        Fed((2, 3, 3, 4), "b.s"),
        given(starts, np.int64, "b"),
        mode=mode,
    )
case("cache-from-0", "TensorScatter", Fed((2, 3, 8, 4), "b"), Fed((2, 3, 3, 4), "b"))

# ---- Recurrences

for (kind, gates), direction in itertools.product(
    {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("forward", "bidirectional")
):
    n, state = 1 + (direction != "forward"), Fed((1 + (direction != "forward"), 3, 6), ".b")
    operands = [Fed((4, 3, 5), ".b"), weight(n, gates * 6, 5), weight(n, gates * 6, 6)]
    if n == 2:
        operands += weight(n, 12 * gates), given([4, 0, 3], names="b"), state
        operands += [state, weight(n, 18)] * (kind == "LSTM")
    case(
        f"{kind}-{direction}",
        kind,
        *operands,
        hidden_size=6,
        direction=direction,
        outputs=range(2 + (kind == "LSTM")),
    )
GRU = Fed((4, 3, 5), ".b"), weight(1, 18, 5), weight(1, 18, 6), weight(1, 36)
LSTM = Fed((4, 3, 5), ".b"), weight(1, 24, 5), weight(1, 24, 6), weight(1, 48)
case("GRU-linear", "GRU", *GRU, hidden_size=6, linear_before_reset=1, direction="reverse")
case("GRU-clip", "GRU", *GRU, hidden_size=6, clip=0.4, outputs=(1,))
case("LSTM-coupled", "LSTM", *LSTM, hidden_size=6, input_forget=1, clip=0.5)
case(
    "LSTM-activations",
    "LSTM",
    *LSTM,
    hidden_size=6,
    activations=["HardSigmoid", "LeakyRelu", "ScaledTanh"],
    activation_alpha=[0.3, 0.1, 1.5],
    activation_beta=[0.4, 0.7],
)
case(
    "LSTM-quantized",
    "ms:DynamicQuantizeLSTM",
    Fed((4, 1, 5), ".b"),  # onnxruntime quantizes each thread's part of a larger batch apart.
    levels(1, 5, 24),
    levels(1, 6, 24),
    LSTM[3],
    None,
    None,
    None,
    None,
    scales(1, 24),
    np.full((1, 24), 128, np.uint8),
    scales(1),
    np.uint8([120]),
    hidden_size=6,
    outputs=(0, 1, 2),
    bound=1e-3,
)

# ---- Norms, activations and fused products

X = Fed((2, 5, 32), "bs")
case(
    "skip-norm",
    "ms:SkipLayerNormalization",
    X,
    X,
    weight(32),
    weight(32),
    weight(32),
    outputs=(0, 3),
)
case("skip-norm-shared", "ms:SkipLayerNormalization", X, Fed((5, 32), "s"), weight(32), epsilon=0.1)
case(
    "skip-rms", "ms:SkipSimplifiedLayerNormalization", X, X, weight(32), weight(32), outputs=(0, 3)
)
case("rms", "SimplifiedLayerNormalization", X, weight(32), axis=-1)
IDS, MASK = (
    Fed((2, 5), "bs", integers=(0, 9), dtype=np.int32),
    given([[1, 1, 1, 0, 0], [1] * 5], names="bs"),
)
case(
    "embed",
    "ms:EmbedLayerNormalization",
    IDS,
    MASK,
    weight(9, 32),
    weight(8, 32),
    weight(2, 32),
    weight(32),
    weight(32),
    MASK,
    outputs=(0, 1, 2),
)
case(
    "embed-positions",
    "ms:EmbedLayerNormalization",
    IDS,
    None,
    weight(9, 32),
    weight(9, 32),
    None,
    weight(32),
    weight(32),
    None,
    IDS,
    outputs=(0, 1),
)
case("gelu", "ms:Gelu", X)
case("bias-gelu", "ms:BiasGelu", X, weight(32))
case("fast-gelu", "ms:FastGelu", X, weight(32))
case("quick-gelu", "ms:QuickGelu", X)
case("fused-matmul", "ms:FusedMatMul", X, X, transB=1, alpha=0.3)
case(
    "fused-matmul-batches",
    "ms:FusedMatMul",
    Fed((5, 2, 3, 4)),
    Fed((6, 2, 3, 5)),
    transBatchA=1,
    transA=1,
    transBatchB=1,
    transB=1,
)
case(
    "fused-gemm",
    "ms:FusedGemm",
    Fed((5, 32), "b"),
    weight(7, 32),
    weight(7),
    transB=1,
    activation="LeakyRelu",
    activation_alpha=0.2,
)
for name, params in ("Relu", None), ("Clip", [0.0, 0.5]), ("HardSigmoid", [0.3, 0.4]):
    case(
        f"fused-conv-{name}",
        "ms:FusedConv",
        Fed((2, 4, 6, 7), "b.hw"),
        weight(5, 4, 3, 3),
        weight(5),
        Fed((2, 5, 6, 7), "b.hw"),
        pads=[1] * 4,
        activation=name,
        activation_params=params,
    )

# ---- Attention

QKV = X, weight(96, 32).T, weight(96)
for name, mask in {
    "plain": None,
    "flags": MASK,
    "ends": given([3, 5], names="b"),
    "starts": given([4, 5, 1, 2]),
    "rows": Fed((2, 5, 5), "bss", integers=(0, 2), dtype=np.int32),
}.items():
    case(
        f"attention-{name}",
        "ms:Attention",
        *QKV,
        mask,
        num_heads=4,
        bound=1e-3 if name == "rows" else 1e-5,
    )
case(
    "attention-past",
    "ms:Attention",
    *QKV,
    None,
    Fed((2, 2, 4, 3, 8), ".b.p"),
    num_heads=4,
    unidirectional=1,
    outputs=(0, 1),
)
case(
    "attention-widths",
    "ms:Attention",
    *QKV,
    None,
    None,
    Fed((2, 2, 5, 5), "b.ss"),
    num_heads=2,
    qkv_hidden_sizes=[40, 40, 16],
    scale=0.2,
)
case(
    "attention-quantized",
    "ms:QAttention",
    Fed((2, 5, 32), "bs", integers=(0, 256), dtype=np.uint8),
    levels(32, 96),
    weight(96),
    np.float32(0.01),
    scales(96) / 5,
    MASK,
    np.uint8(120),
    np.uint8(128),
    num_heads=4,
)
KEYS, PAST = Fed((2, 7, 32), "bt"), Fed((2, 4, 3, 8), "b.p")
case(
    "heads",
    "ms:MultiHeadAttention",
    X,
    KEYS,
    Fed((2, 7, 16), "bt"),
    weight(80),
    given([7, 2], names="b"),
    Fed((1, 4, 5, 7), "..st"),
    num_heads=4,
)
case(
    "heads-past",
    "ms:MultiHeadAttention",
    X,
    X,
    X,
    None,
    None,
    None,
    PAST,
    PAST,
    num_heads=4,
    unidirectional=1,
    outputs=(0, 1, 2),
)
case(
    "heads-one-query",
    "ms:MultiHeadAttention",
    Fed((2, 1, 32), "b"),
    PAST,
    PAST,
    num_heads=4,
    unidirectional=1,
)
case("heads-cached", "ms:MultiHeadAttention", X, PAST, PAST, num_heads=4)
case(
    "heads-hidden-row",
    "ms:MultiHeadAttention",
    X,
    X,
    X,
    None,
    given([[0] * 5, [1, 1, 0, 1, 0]], names="bs"),
    num_heads=4,
    bound=1e-3,
)
TABLES = np.cos(weight(16, 8) * 9), np.sin(weight(16, 8) * 9)
POSITIONS = Fed((2, 5), "bs", integers=(0, 16), dtype=np.int64)
case("rotary", "ms:RotaryEmbedding", X, POSITIONS, *TABLES)
case(
    "rotary-offset",
    "ms:RotaryEmbedding",
    Fed((2, 3, 5, 16), "b.s"),
    given([4], np.int64),
    *TABLES,
    interleaved=1,
)
case(
    "rotary-partial",
    "ms:RotaryEmbedding",
    X,
    POSITIONS,
    *(t[:, :4] for t in TABLES),
    num_heads=2,
    rotary_embedding_dim=8,
)


def grouped(name, batch, tokens, capacity, last, total, *more, is_packed=False, **attributes):
    new, cache = (
        Fed((batch, tokens, 32), "b"),
        Fed((batch, 2, capacity, 16), "b") if capacity else None,
    )
    heads = (
        [Fed((batch, tokens, 128), "b"), None, None]
        if is_packed
        else [Fed((batch, tokens, 64), "b"), new, new]
    )
    case(
        f"grouped-{name}",
        "ms:GroupQueryAttention",
        *heads,
        cache,
        cache,
        given(last, names="b"),
        np.int32(total),
        *more,
        num_heads=4,
        kv_num_heads=2,
        outputs=(0, 1, 2),
        **attributes,
    )


grouped("prompt", 2, 5, 0, [4, 4], 5, *TABLES, do_rotary=1, is_packed=True)
grouped("padded-prompt", 2, 5, 0, [4, 2], 5)
grouped("step", 2, 1, 6, [6, 3], 7, *TABLES, do_rotary=1, rotary_interleaved=1)
grouped("shared-cache", 2, 1, 12, [6, 3], 7, softcap=1.5, scale=0.5)
grouped("window", 1, 3, 4, [6], 7, local_window_size=3)
grouped("smooth", 1, 3, 4, [6], 7, smooth_softmax=1)
grouped("sinks", 1, 3, 4, [6], 7, None, None, None, Fed((1, 4, 3, 7)), weight(4))

# ---- Quantized operators

for bits, depth, zeros in (
    (4, 64, None),
    (4, 80, levels(7, 2)),
    (8, 40, levels(7, 2)),
    (2, 96, levels(7, 1)),
    (4, 64, scales(7, 2) * 500),
):
    blocks = -(-depth // 32)
    case(
        f"bits-{bits}-{depth}-{getattr(zeros, 'dtype', None)}",
        "ms:MatMulNBits",
        Fed((2, 5, depth), "bs"),
        levels(7, blocks, 4 * bits),
        scales(7, blocks),
        zeros,
        None,
        weight(7),
        K=depth,
        N=7,
        bits=bits,
        block_size=32,
    )
case(
    "bits-groups",
    "ms:MatMulNBits",
    Fed((5, 64), "b"),
    levels(7, 2, 16),
    scales(7, 2),
    None,  # With packed zero points, onnxruntime differs from its own result without groups.
    levels(64, dtype=np.int32, limits=(0, 2)),
    K=64,
    N=7,
    block_size=32,
)
ROWS = Fed((2, 5), "bs", integers=(-9, 9), dtype=np.int64)
case(
    "table-int4",
    "ms:GatherBlockQuantized",
    levels(9, 48, dtype=ml_dtypes.int4),
    ROWS,
    scales(9, 3),
    block_size=16,
)
case(
    "table-bytes",
    "ms:GatherBlockQuantized",
    levels(9, 24),
    ROWS,
    scales(9, 3),
    levels(9, 2),
    block_size=16,
)
case(
    "table-same-axis",
    "ms:GatherBlockQuantized",
    levels(3, 40, 4, dtype=ml_dtypes.uint4),
    Fed((6,), "s", integers=(0, 40), dtype=np.int32),
    scales(3, 3, 4),
    levels(3, 3, 4, dtype=ml_dtypes.uint4),
    block_size=16,
    gather_axis=1,
    quantize_axis=1,
)
BYTES, Q = (
    Fed((2, 4, 6, 8), "b", integers=(0, 256), dtype=np.uint8),
    (np.float32(0.03), np.uint8(100)),
)
MATRIX, OUT = (
    Fed((5, 32), "b", integers=(0, 256), dtype=np.uint8),
    (np.float32(0.041), np.uint8(90)),
)
case(
    "dynamic-matmul", "ms:DynamicQuantizeMatMul", X, levels(32, 7), scales(7), levels(7), weight(7)
)
case(
    "integer-matmul",
    "ms:MatMulIntegerToFloat",
    MATRIX,
    levels(32, 7),
    Q[0],
    scales(7),
    Q[1],
    np.uint8(7),
    weight(7),
)
case(
    "quantized-gemm",
    "ms:QGemm",
    MATRIX,
    *Q,
    levels(7, 32),
    scales(7) / 9,
    levels(7),
    levels(7, dtype=np.int32, limits=(-999, 999)),
    *OUT,
    transB=1,
    alpha=0.5,
)
for name in "Add", "Mul":
    case(
        f"quantized-{name}",
        f"ms:QLinear{name}",
        BYTES,
        *Q,
        levels(8),
        *OUT,
        np.float32(0.0713),
        np.uint8(77),
    )
for name, attributes in {
    "Sigmoid": {},
    "LeakyRelu": {"alpha": 0.2},
    "GlobalAveragePool": {"channels_last": 1},
    "AveragePool": {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]},
}.items():
    case(f"quantized-{name}", f"ms:QLinear{name}", BYTES, *Q, *OUT, **attributes)
case(
    "quantized-Softmax",
    "ms:QLinearSoftmax",
    BYTES,
    *Q,
    np.float32(1 / 256),
    np.uint8(0),
    opset=13,
    axis=2,
)
case("quantized-Concat", "ms:QLinearConcat", *OUT, BYTES, *Q, BYTES, *OUT, axis=1)
case(
    "quantized-Where",
    "ms:QLinearWhere",
    Fed((8,), integers=(0, 2), dtype=bool),
    BYTES,
    *Q,
    BYTES,
    *OUT,
    *OUT,
)
case(
    "quantized-Conv",
    "ms:QLinearConv",
    BYTES,
    *Q,
    levels(3, 8, 3, 3),
    np.float32(0.001),
    np.uint8(128),
    *OUT,
    channels_last=1,
)
case(
    "quantized-embed",
    "ms:QEmbedLayerNormalization",
    IDS,
    MASK,
    levels(9, 32),
    levels(8, 32),
    levels(2, 32),
    levels(32),
    levels(32),
    MASK,
    *map(np.float32, scales(5)),
    *levels(5),
    outputs=(0, 1),
)
case("dequantize", "ms:DequantizeLinear", BYTES, *Q)

# ---- Experts

for tokens, kind, extra in (
    (1, "silu", {"normalize_routing_weights": 1}),
    (9, "relu", {}),
    (9, "gelu", {}),
    (
        9,
        "swiglu",
        {"swiglu_fusion": 1, "swiglu_limit": 0.9, "activation_alpha": 1.7, "activation_beta": 1.0},
    ),
):
    inner = 24 if kind == "swiglu" else 12
    case(
        f"experts-{tokens}-{kind}",
        "ms:MoE",
        Fed((tokens, 16), "s"),
        Fed((tokens, 4), "s"),
        weight(4, inner, 16),
        weight(4, inner),
        weight(4, 16, 12),
        weight(4, 16),
        k=2,
        activation_type=kind,
        **extra,
    )
