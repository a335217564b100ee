"""These are the GEMMs, convolutions and attentions on which the cost models are fitted.

A problem's name is all that is needed to make it again, so a file of timings explains itself. It is
either a key of `problems.PROBLEMS`, or a kind with its arguments, as in "gemm m=512 n=768 k=3072".
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator

import problems
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.dialects import functions, signature
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder
from mixr.schedules.common.space import Candidate
from mixr.support.errors import Error
from mixr.transforms.lower import choices
from mixr.tuning.tunable_kernels import KernelSequence, TunableKernel

BENCHMARKS = [
    name
    for name, make in problems.PROBLEMS.items()
    if make.func in (problems.gemm, problems.linear_gelu, problems.convolution, problems.attention)
]
MAX_ELEMENTS = 1 << 24
"""A random problem's tensors are at most this large, since each trial moves them to the card."""
MIN_FMAS, MAX_FMAS = 1 << 25, 1 << 36
"""Smaller problems show only the latency of a launch, and larger ones show nothing new."""


def make_gemm(
    m: int,
    n: int,
    k: int,
    batch: int = 1,
    dtype: str = "f16",
    layout: str = "nt",
    prologue: str = "",
    epilogue: str = "",
) -> str:
    """As in BLAS, a "t" in `layout` says that A, or B, is stored transposed.

    `prologue` is a unary op on A, or "norm" for a scale and a shift of each column and a ReLU.
    `epilogue` joins with "+" some of bias, residual and unary ops.
    """
    g, element = GraphBuilder(), DTYPES[dtype]
    a, b = (
        g.transpose(g.argument((batch, columns, rows), element), 0, 2, 1)
        if order == "t"
        else g.argument((batch, rows, columns), element)
        for order, (rows, columns) in zip(layout, [(m, k), (k, n)], strict=True)
    )
    if prologue == "norm":
        for step in "mul", "add":
            a = g.op(step, a, g.broadcast(g.argument([k], element), (batch, m, k)))
        prologue = "relu"
    c = g.op("dot", g.op(prologue, a) if prologue else a, b)
    for step in filter(None, epilogue.split("+")):
        if step == "bias":
            c = g.op("add", c, g.broadcast(g.argument([n], element), (batch, m, n)))
        elif step == "residual":
            c = g.op("add", c, g.argument((batch, m, n), element))
        else:
            c = g.op(step, c)
    return mlir.text_of(g.module("problem", [c]))


def make_convolution(batch: int, c: int, k: int, size: int, taps: int, stride: int = 1) -> str:
    """This goes from `c` channels to `k`, channels last, with a bias and a ReLU."""
    return problems.convolution(batch, c, k, size, taps, stride).text


def make_depthwise(batch: int, c: int, size: int, taps: int, stride: int = 1) -> str:
    return problems.convolution(batch, c, c, size, taps, stride, groups=c).text


def make_attention(
    batch: int,
    heads: int,
    seq_q: int,
    seq_kv: int,
    head_dim: int,
    kv_heads: int = 0,
    mask: str = "",
) -> str:
    """`mask` is "causal", "padding" for a bias on each key, or "bias" for a matrix for each head."""
    biases = {
        "": (),
        "causal": (),
        "padding": (batch, 1, 1, seq_kv),
        "bias": (1, heads, seq_q, seq_kv),
    }
    sizes = batch, heads, seq_q, head_dim, seq_kv, kv_heads
    return problems.attention(*sizes, bias=biases[mask], causal=mask == "causal").text


KINDS: dict[str, Callable[..., str]] = {
    "gemm": make_gemm,
    "convolution": make_convolution,
    "attention": make_attention,
    "depthwise": make_depthwise,
}


def make_graph(name: str) -> FuncOp:
    """Return a problem's graph. If its name ends in "weights", only its first argument may change."""
    if name in problems.PROBLEMS:
        text = problems.PROBLEMS[name]().text
    else:
        try:
            kind, *words = name.removesuffix("weights").split()
            pairs = (word.split("=") for word in words)
            text = KINDS[kind](**{key: int(x) if x.isdecimal() else x for key, x in pairs})
        except (KeyError, TypeError, ValueError) as error:
            raise Error(f"there is no problem '{name}': {error!r}") from None
    (function,) = functions.entry_points(mlir.parse(text))
    if name.endswith("weights"):
        signature.describe(function, ["x"], ["y"], [])
    return function


def find_main_kernel(sequence: KernelSequence) -> TunableKernel:
    for kernel in sequence.kernels:
        if kernel.op.kind in ("contract", "attention"):
            return kernel
    raise Error("the problem has no GEMM, convolution or attention")


def list_ranked_candidates(kernel: TunableKernel) -> list[Candidate]:
    """Return the candidates that a cost model ranks, with the default first. A CPU's all count."""
    candidates = choices.list_candidates(kernel_spec.read(kernel.op), kernel.target)
    if isinstance(kernel.target, targets.Cpu):
        return list(candidates)
    return [candidate for candidate in candidates if candidate.estimate]


# ---- Random problems


def list_problems(seed: int) -> Iterator[str]:
    """Yield problems without end, so that any prefix is a mix. The benchmarks are among the first."""
    rng = random.Random(seed)
    benchmarks = rng.sample(BENCHMARKS, len(BENCHMARKS))
    while True:
        for draw in DRAWS:
            yield next(name for name in map(draw, itertools.repeat(rng)) if name)
        if benchmarks:
            yield benchmarks.pop()


def _draw_size(rng: random.Random, low: int, high: int, multiples: list[int]) -> int:
    """Draw a size whose logarithm is uniform, and round it to one of the multiples."""
    size, multiple = math.exp(rng.uniform(math.log(low), math.log(high))), rng.choice(multiples)
    return max(1, round(size / multiple)) * multiple


def _name(kind: str, fmas: int, tensors: list[int], **arguments: int | str) -> str | None:
    """Return the problem's name, or None if it is too small or too large."""
    if not MIN_FMAS <= fmas <= MAX_FMAS or max(tensors) > MAX_ELEMENTS:
        return None
    return " ".join([kind, *(f"{key}={value}" for key, value in arguments.items() if value)])


def _draw_gemm(rng: random.Random) -> str | None:
    batch = rng.choice([1] * 6 + [4, 12, 96])
    m = _draw_size(rng, 8, 32768, [1, 8, 64, 128])
    n = _draw_size(rng, 48, 16384, [1, 8, 8, 8, 64, 64, 64, 128, 256, 256])
    k = _draw_size(rng, 48, 16384, [8, 16, 32, 64, 64, 256])
    return _name(
        "gemm",
        batch * m * n * k,
        [batch * m * k, batch * k * n, batch * m * n],
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=rng.choice(["f16"] * 8 + ["bf16"] * 3 + ["f32"]),
        layout=rng.choice(["nt", "nt", "nt", "nn", "nn", "tn"]),
        prologue=rng.choice([""] * 11 + ["relu"]),
        epilogue=rng.choice(["", "", "bias", "bias+relu", "bias+erf", "bias+residual"]),
    )


def _draw_pointwise(rng: random.Random) -> str | None:
    """Draw a 1x1 convolution of a small network, whose channels are often unaligned."""
    m = rng.choice([1, 8, 32, 64]) * rng.choice([7, 14, 28, 56, 112]) ** 2
    n, k = (_draw_size(rng, 12, 1024, [1, 2, 4, 8, 8, 16, 32]) for _ in "nk")
    prologue = rng.choice(["", "", "relu", "norm", "norm"])
    epilogue = rng.choice(["bias", "bias+relu", "bias+residual", "bias+sigmoid"])
    sizes = {"m": m, "n": n, "k": k, "prologue": prologue, "epilogue": epilogue}
    name = _name("gemm", m * n * k, [m * k, m * n], **sizes)
    return name and f"{name} weights"


def _draw_small_batched(rng: random.Random) -> str | None:
    batch = _draw_size(rng, 32, 4096, [1, 32])
    m, n, k = (_draw_size(rng, 16, high, [1, 8, 16]) for high in (200, 200, 1024))
    sizes = {"m": m, "n": n, "k": k, "batch": batch, "layout": rng.choice(["nt", "nn", "tn"])}
    return _name("gemm", batch * m * n * k, [batch * m * k, batch * k * n, batch * m * n], **sizes)


def _draw_depthwise(rng: random.Random) -> str | None:
    batch, size = rng.choice([1, 8, 32, 32, 64]), rng.choice([7, 14, 14, 28, 28, 56, 112, 19, 75])
    c = _draw_size(rng, 16, 1536, [4, 8, 16, 32, 48])
    taps, stride = rng.choice([3, 3, 3, 5, 5, 7, 7, 9]), rng.choice([1, 1, 1, 2])
    sizes = {"batch": batch, "c": c, "size": size, "taps": taps, "stride": stride}
    elements = batch * size * size * c
    name = _name("depthwise", 4 * elements * taps**2 // stride**2, [elements], **sizes)
    return name and f"{name} weights"


def _draw_short_attention(rng: random.Random) -> str | None:
    """Draw the attention of a vision transformer, or of its windows."""
    batch, heads = _draw_size(rng, 8, 2048, [1, 8]), rng.choice([3, 4, 6, 12, 16, 24])
    length, head_dim = (
        _draw_size(rng, 16, 600, [1, 1, 8, 49, 64]),
        rng.choice([24, 32, 32, 48, 64, 64]),
    )
    sizes = {
        "batch": batch,
        "heads": heads,
        "seq_q": length,
        "seq_kv": length,
        "head_dim": head_dim,
    }
    elements, mask = (
        batch * heads * length * head_dim,
        rng.choice(["", "bias", "causal", "padding"]),
    )
    return _name("attention", 2 * elements * max(length, 64), [elements], **sizes, mask=mask)


def _draw_convolution(rng: random.Random) -> str | None:
    batch, size = rng.choice([1, 2, 8, 16, 32, 64, 128]), _draw_size(rng, 7, 224, [1, 7])
    c, k = (_draw_size(rng, 16, 1024, [2, 8, 8, 32, 64]) for _ in "ck")
    taps, stride = rng.choice([1, 3, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2])
    if rng.random() < 0.1:  # This is the first layer of a network.
        c, k, taps = 3, rng.choice([32, 64, 96]), rng.choice([3, 7])
    pixels = batch * math.ceil(size / stride) ** 2
    tensors = [batch * size * size * c, k * c * taps**2, pixels * k]
    sizes = {"batch": batch, "c": c, "k": k, "size": size, "taps": taps, "stride": stride}
    return _name("convolution", pixels * c * k * taps**2, tensors, **sizes)


def _draw_attention(rng: random.Random) -> str | None:
    batch, heads = rng.choice([1, 1, 2, 4, 8, 32]), rng.choice([4, 8, 12, 16, 32])
    head_dim = rng.choice([32, 40, 64, 64, 64, 80, 96, 128, 128, 256])
    seq_q = seq_kv = _draw_size(rng, 64, 8192, [1, 8, 64, 128])
    kv_heads, mask = heads, rng.choice(["", "", "", "causal", "padding", "bias"])
    if rng.random() < 0.4:  # This decodes a few tokens, with grouped queries.
        seq_q, kv_heads, mask = rng.choice([1, 1, 4, 16]), heads // rng.choice([1, 4]), ""
    elif rng.random() < 0.2:  # This is a cross-attention.
        seq_kv, mask = _draw_size(rng, 64, 4096, [1, 64]), ""
    tensors = [batch * heads * seq_q * head_dim, batch * kv_heads * seq_kv * head_dim]
    if mask == "bias":
        tensors.append(heads * seq_q * seq_kv)
    # Even one query takes the time of a tile of 64.
    fmas = 2 * batch * heads * max(seq_q, 64) * seq_kv * head_dim
    sizes = {"batch": batch, "heads": heads, "seq_q": seq_q, "seq_kv": seq_kv}
    return _name(
        "attention", fmas, tensors, **sizes, head_dim=head_dim, kv_heads=kv_heads, mask=mask
    )


DRAWS = (
    *(_draw_gemm, _draw_convolution, _draw_attention, _draw_depthwise),
    *(_draw_pointwise, _draw_short_attention, _draw_gemm, _draw_pointwise, _draw_small_batched),
)
