"""Kernel ops with one or two edits that leave the syntax whole, so that the verifiers must judge them.

What the verifiers accept must run in the simulator with no fault. It must give the same values
on a processor as on any other target, where a pattern rewrites it first.
"""

import re
from functools import cache

import numpy as np
from commands import pipe
from programs import Graph

import mixr
from mixr.dialects import arithmetic, kernel
from mixr.dialects.kernel.attributes import Combiner
from mixr.dtypes import i8, i32
from mixr.frontend import mlir
from mixr.runtime.program import device_of
from mixr.verification.reference_run import allocate_poisoned_results

TARGETS = "avx2", "avx512", "neon", "sm_80", "sm_90a", "gfx942", "gfx1100"
TYPES = "f16", "bf16", "f32", "f64", "f8E4M3FN", "i1", "i8", "i16", "i32", "i64", "si32", "index"
KERNEL_OPS = (
    kernel.MapReduceOp,
    kernel.ContractOp,
    kernel.AttentionOp,
    kernel.ResampleOp,
    kernel.TopKOp,
    kernel.ScanOp,
    kernel.ScatterOp,
)
GROUP = r" \w+\((?:\w+: \d+(?:, )?)*\)"
AXIS = r"(?<![%\w.])(?:[bcdijkmnoqrstu]|dv|kv)[0-5]?\b(?![(.])"
PASSES = [
    *("split-divided-axes", "classify-axes", "fuse-siblings"),
    *("small-gemm-to-reduce", "transpose-gemm", "split-phases"),
]


def _convolve(g, op, stride, **options):
    x, w = g.argument((1, 16, 5, 6), "f16"), g.argument((16, 16, 3, 3), "f16")
    return [op(x, w, padding=[1] * 4, stride=[stride] * 2, dilation=[1, 1], group=1, **options)]


def _attend(g):
    q, k, v = (g.argument((2, 20, 16), "f16") for _ in "qkv")
    scores = g.add(g.dot(q, g.swap(k)), g.argument((2, 20, 20), "f16"))
    return [g.dot(g.softmax(scores, axis=2), v)]


def _multiply(g, dtype="f32"):
    return g.dot(g.argument((16, 24), dtype), g.argument((24, 32), dtype))


GRAPHS = {
    "softmax": lambda g: [g.softmax(x := g.argument((6, 40)), axis=1), g.reduce_max(x, axes=[1])],
    "reshape": lambda g: [g.reshape(g.transpose(g.argument((3, 4, 5), "f16"), 1, 0, 2), 6, 10)],
    "gather": lambda g: [g.gather(g.argument((9, 8)), g.argument([5], i32), axis=0)],
    "concat": lambda g: [g.concat(g.argument((3, 5), i32), g.argument((3, 2), i32), axis=1)],
    "positions": lambda g: [g.add(g.argument([24], i32), g.literal(range(24), i32))],
    "product": lambda g: [g.relu(_multiply(g, "f16"))],
    "trailing reduction": lambda g: [g.reduce_sum(_multiply(g), axes=[1])],
    "integer product": lambda g: [
        g.quant_dot(g.argument((16, 32), i8), g.argument((32, 16), i8), dtype=i32)
    ],
    "two products": lambda g: [g.dot(_multiply(g, "f16"), g.argument((32, 16), "f16"))],
    "convolution": lambda g: _convolve(g, g.convolution, 1),
    "transposed convolution": lambda g: _convolve(
        g, g.backwards_data_convolution, 2, shape=(1, 16, 9, 11)
    ),
    "attention": _attend,
    "top-k": lambda g: [
        g.topk(x := g.argument((6, 40)), axis=1, k=5),
        g.topk_indices(x, axis=1, k=5),
    ],
    "scan": lambda g: [g.prefix_scan_sum(g.argument((6, 40), i32), axis=1, exclusive=1)],
    "scatter": lambda g: [
        g.scatter_add(g.argument((9, 8)), g.argument((20, 1), i32), g.argument((20, 8)), axis=0)
    ],
    "linear resize": lambda g: [g.resize(g.argument((2, 5, 6)), mode="linear", sizes=[2, 8, 9])],
    "nearest resize": lambda g: [
        g.resize(g.argument((5, 6), "f16"), mode="nearest", sizes=[3, 12])
    ],
}


def build(name):
    g = Graph()
    return g.text(*GRAPHS[name](g))


@cache
def fuse(name):
    return pipe("mixr-opt --fuse", build(name))


def _replace_one(text, random, pattern, change):
    """Change one of the matches that lie within the kernel ops."""
    start, end = text.index("host.alloc"), text.index("host.result")
    if not (matches := list(re.compile(pattern).finditer(text, start, end))):
        return text
    match = random.choice(matches)
    return text[: match.start()] + str(change(match)) + text[match.end() :]


def _move_axis(text, random):
    """Move an axis to another group of its kernel."""
    groups = {group for op in KERNEL_OPS for group in op.GROUPS}
    absent = sorted(group for group in groups if f" {group}(" not in text)
    if random.random() < 0.5:
        return _replace_one(text, random, r"\w+(?=\(\w+: \d)", lambda _: random.choice(absent))
    return _replace_one(text, random, r"(\w+: \d+)(.*?)(\b\w+: \d+)", lambda m: m[3] + m[2] + m[1])


def _edit(text, random):
    def replace(pattern, change):
        return _replace_one(text, random, pattern, change)

    def pick(pattern):
        return random.choice(re.findall(pattern, text) or ["i"])

    def change_number(n):
        return random.choice([0, 1, 2, n - 1, n + 1, n // 2, 2 * n, 2**31, 2**40, 2**70])

    def make_index():
        a, b, n = pick(AXIS), pick(AXIS), random.choice([1, 2, 3, 4, 16])
        return random.choice([a, "0", f"{a} floordiv {n}", f"({a} + {b}) mod {n}", f"{n} - {a}"])

    match random.randrange(12):
        case 0:
            return replace(r"(?<![\w.<])\d+\b(?![.x])", lambda m: change_number(int(m[0])))
        case 1:
            return replace(r"(?<=: )\d+(?=[,)])", lambda m: random.randint(1, max(int(m[0]), 1)))
        case 2:
            return replace(AXIS, lambda _: pick(AXIS))
        case 3:
            return replace(r"(?<=\w)\[[^\]]*\]", lambda _: f"[{make_index()}]")
        case 4:
            check = f"0 <= {make_index()} < {random.randrange(6)}"
            if random.random() < 0.3:
                return replace(r" if [^:{]*?(?= :| lhs| query)", lambda _: "")
            return replace(r"\](?= :)|\)(?= lhs)|softmax", lambda m: f"{m[0]} if {check}")
        case 5:
            old, new = pick(r"(?<=[ x])(?:f16|f32|i8|i32|i64)\b"), random.choice(TYPES)
            if random.random() < 0.7:
                return re.sub(rf"(?<=[ x]){old}\b", new, text)
            return replace(rf"(?<=[ x]){old}\b", lambda _: new)
        case 6:
            return replace(r"(?:arith|math)\.\w+", lambda _: random.choice(sorted(arithmetic.OPS)))
        case 7:
            word = random.choice(list(Combiner))
            return replace(r"(kernel\.(?:reduce|store)) \w* ?%", lambda m: f"{m[1]} {word} %")
        case 8:
            return replace(r"%\w+\b(?! =)", lambda _: pick(r"%\w+"))
        case 9:
            return replace(r"(?m)^ {6}.*\n", lambda m: random.choice(["", 2 * m[0]]))
        case 10:
            return replace(f"{GROUP}| softmax", lambda _: "")
    return _move_axis(text, random)


def mutation(random):
    text = original = fuse(random.choice(list(GRAPHS)))
    for _ in range(random.choice([1, 1, 2])):
        text = _edit(text, random)
    (function,) = mlir.parse(text).ops
    # These ops are undefined for some operands, as they are in MLIR. A huge axis takes too long.
    if re.search(r"arith\.(div[su]i|remui|sh\w+|fpto\w+)|: \d{4,}[,)]", text):
        mixr.compile(text, random.choice(TARGETS), simulate=True)
        return
    values = np.random.default_rng(0)
    inputs = [values.integers(0, 3, x.type.size).astype(x.type.dtype.numpy) for x in function.args]
    rewritten = pipe(f"mixr-opt --{random.choice(PASSES)}", text)
    expected, actual = _run(text, "avx2", inputs), _run(rewritten, random.choice(TARGETS), inputs)
    if _is_defined(text, original):
        for x, y in zip(actual, expected):
            np.testing.assert_allclose(x, y, rtol=0.03, atol=0.03, err_msg=text)


def _is_defined(text, original):
    """Tell whether the edits leave a program whose values do not depend on the target."""
    may_miss = "%temp" in text and _list_stores(text) != _list_stores(original)
    has_stray_predicate = _list_predicates(text) != _list_predicates(original)
    return not (may_miss or has_stray_predicate)


def _list_stores(text):
    return re.findall(rf"{GROUP}|kernel\.store.*", text)


def _list_predicates(text):
    """A product's predicate must be that of one factor, which no verifier checks."""
    return re.findall(r" if .*", text) if re.search(r" if .* (lhs|query) ", text) else []


def _run(text, target, inputs):
    try:
        program = mixr.compile(text, target, simulate=True)
        device_of(program).run(inputs, outputs := allocate_poisoned_results(program))
    except mixr.Error as error:
        # A size may be past a target's limits. Any later fault should have been the verifier's.
        assert error.location and "simt." not in error.message, f"{error}\n{text}"
        raise
    with np.errstate(invalid="ignore"):
        return [x.astype(np.float64) for x in outputs]
