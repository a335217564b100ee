"""rocMLIR's problem generator: a gemm, a convolution or an attention from sizes given as flags."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, DType, f32, i8, i32
from mixr.errors import Error
from mixr.frontend.graph_builder import GraphBuilder
from mixr.tools.command import Flags, integers, positive
from mixr.transforms.harness import GIVEN_VALUES

SIZES = {  # With what -p gives each.
    "m": 1024, "n": 512, "k": 769, "gemmO": 64,
    "batchsize": 128, "in_channels": 8, "out_channels": 128,
    "in_h": 32, "in_w": 32, "in_d": None, "fil_h": 3, "fil_w": 3, "fil_d": None,
    "seq_len_q": 1024, "seq_len_k": 1024, "head_dim_qk": 32, "head_dim_v": 32,
}  # fmt: skip
ALIASES = {"fp8": "f8E4M3FN", "bf8": "f8E5M2", "fp16": "f16", "fp32": "f32", "int8": "i8"}


def add_flags(flags: Flags) -> None:
    flags.value(
        "operation op", "the problem to generate", choices=list(OPERATIONS), dest="operation"
    )
    flags.switch("p", "fill in the sizes that are not given", dest="populate")
    flags.value("t", "element type (default f32)", dest="type", default="f32")
    flags.value("out_datatype out_dtype c_dtype", "the result's element type", dest="result_type")
    flags.value(
        "g groupsize", "batch, or convolution groups", dest="groups", type=positive, default=1
    )
    for name in SIZES:
        flags.value(name, "a size of the problem", type=positive, metavar="N")
    for name in "num_heads_q", "num_heads_kv", "split_kv":
        flags.value(name, "attention (default 1)", type=positive, default=1, metavar="N")
    for name in "ABCQKVO":
        flags.switch(f"trans{name}", f"{name} has its last two axes swapped in memory")
    for axis in "hwd":
        for name in "conv_stride", "dilation":
            flags.value(
                f"{name}_{axis}", "convolution (default 1)", type=positive, default=1, metavar="N"
            )
        for side in "", "_l", "_r":
            flags.value(f"padding_{axis}{side}", "convolution (default 0)", type=int, metavar="N")
    for name, default in ("fil", "gkcyx"), ("in", "ngchw"), ("out", "ngkhw"):
        flags.value(f"{name}_layout", f"axes in memory order (default {default})", default=default)
    flags.switch("with-attn-scale", "multiply the scores by a further argument")
    flags.switch("with-attn-bias", "add a further argument to the scores")
    flags.switch("causal", "a query sees no later key")
    flags.switch("return_lse", "also return each row's log-sum-exp")
    flags.value(
        "current_seq_len",
        "the last key that counts, for each batch entry",
        type=integers,
        metavar="LIST",
    )
    flags.ignored(
        values="v4r1 mfma wmma dot atomic_add store-method softmax_dtype schedule_version"
    )


def generate(given: Namespace) -> ModuleOp:
    if given.operation is None and not given.populate and given.batchsize is None:
        raise Error("give an input file, or a problem to generate such as --operation gemm -p")
    problem, operation = _Problem(given), given.operation or "conv"
    results = OPERATIONS[operation](problem)
    return problem.g.module(f"rock_{operation}", results, kernel=True, **problem.attributes)


class _Problem:
    def __init__(self, given: Namespace):
        self.given, self.g = given, GraphBuilder()
        self.attributes: dict[str, Any] = {}
        self.dtype = self._named(given.type)
        self.quantized = self.dtype.bits <= 8

    def _named(self, name: str) -> DType:
        unsigned_zero = name in ("fp8", "bf8") and (self.given.arch or "").startswith("gfx94")
        if (
            dtype := DTYPES.get(
                ALIASES.get(name, name) + "FNUZ"[2 * (name == "fp8") :] * unsigned_zero
            )
        ) is None:
            raise Error(f"unknown element type '{name}'; use one such as f32, f16, bf16, i8 or fp8")
        return dtype

    def size(self, name: str) -> int:
        value = getattr(self.given, name) or (SIZES[name] if self.given.populate else None)
        if value is None:
            raise Error(f"this problem needs -{name}, or -p to fill in its sizes")
        return value

    def swapped(self, name: str, x: SSAValue) -> SSAValue:
        return self.g.transpose(x, 0, 2, 1) if getattr(self.given, f"trans{name}") else x

    def matrix(self, name: str, batch: int, rows: int, columns: int) -> SSAValue:
        sides = (columns, rows) if getattr(self.given, f"trans{name}") else (rows, columns)
        return self.swapped(name, self.g.argument((batch, *sides), self.dtype))

    def contract(self, kind: str, a: SSAValue, b: SSAValue, **settings: Any) -> SSAValue:
        """With the result in the type that was asked for."""
        wide = self.dtype if not self.quantized else f32 if self.dtype.is_float else i32
        wanted = self._named(self.given.result_type) if self.given.result_type else wide
        plain = not self.quantized or kind.startswith("backwards") or self.dtype.bits < 8
        result = self.g.op(kind if plain else f"quant_{kind}", a, b, dtype=wide, **settings)
        return result if wanted is wide else self.g.op("convert", result, dtype=wanted)

    def gemm(self) -> list[SSAValue]:
        return [self.swapped("C", self._first_gemm())]

    def _first_gemm(self) -> SSAValue:
        batch, (m, n, k) = self.given.groups, map(self.size, "mnk")
        return self.contract("dot", self.matrix("A", batch, m, k), self.matrix("B", batch, k, n))

    def _second_gemm(self, first: SSAValue) -> list[SSAValue]:
        batch, _, depth = shaped(first).shape
        return [
            self.swapped(
                "O", self.g.op("dot", first, self.matrix("C", batch, depth, self.size("gemmO")))
            )
        ]

    def gemm_gemm(self) -> list[SSAValue]:
        return self._second_gemm(self._first_gemm())

    def conv_gemm(self) -> list[SSAValue]:
        conv = _Convolution(self)
        w = conv.argument("fil")
        y = self.contract("convolution", conv.argument("in"), w, **conv.settings)
        pixels = self.g.transpose(y, 0, *range(2, shaped(y).rank), 1)
        return self._second_gemm(self.g.reshape(pixels, 1, -1, shaped(y).shape[1]))

    def conv(self) -> list[SSAValue]:
        conv = _Convolution(self)
        w = conv.argument("fil")
        return [
            conv.result(
                "out", self.contract("convolution", conv.argument("in"), w, **conv.settings)
            )
        ]

    def conv_bwd_data(self) -> list[SSAValue]:
        conv = _Convolution(self)
        w, dy = conv.argument("fil"), conv.argument("out")
        dx = self.contract(
            "backwards_data_convolution", dy, w, shape=conv.logical("in"), **conv.settings
        )
        return [conv.result("in", dx)]

    def conv_bwd_weight(self) -> list[SSAValue]:
        """A convolution of the input by the output, summed over the batch, with strides for dilations."""
        g, conv, groups = self.g, _Convolution(self), self.given.groups
        x, dy = conv.argument("in"), conv.argument("out")
        batch, channels, *image = shaped(x).shape
        spatial = range(2, 2 + len(image))
        x = g.transpose(g.reshape(x, batch, groups, channels // groups, -1), 2, 1, 0, 3)
        x = g.reshape(x, channels // groups, groups * batch, *image)
        settings = conv.settings | {
            "stride": conv.settings["dilation"],
            "dilation": conv.settings["stride"],
        }
        dw = g.transpose(
            self.contract("convolution", x, g.transpose(dy, 1, 0, *spatial), **settings),
            1,
            0,
            *spatial,
        )
        dw = g.op("slice", dw, axes=spatial, starts=[0] * len(image), ends=conv.logical("fil")[2:])
        return [conv.result("fil", dw)]

    def attention(self) -> list[SSAValue]:
        g, given = self.g, self.given
        batch, heads, shared, split = (
            given.groups,
            given.num_heads_q,
            given.num_heads_kv,
            given.split_kv,
        )
        rows, keys, depth, width = map(
            self.size, ("seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
        )
        if self.quantized or heads % shared or keys % split:
            raise Error(
                "attention needs -t f32, f16 or bf16, whole groups of heads, and equal splits of the keys"
            )

        def for_each_head(x: SSAValue) -> SSAValue:
            sides = shaped(x).shape[1:]
            repeated = g.broadcast(
                g.reshape(x, -1, 1, *sides), (batch * shared, heads // shared, *sides)
            )
            return g.reshape(repeated, batch * heads, *sides)

        q = self.matrix("Q", batch * heads, rows, depth)
        k = for_each_head(self.matrix("K", batch * shared, depth, keys))
        v = for_each_head(self.matrix("V", batch * shared, keys, width))
        scores = g.op("dot", q, k)
        for kind, wanted in ("mul", given.with_attn_scale), ("add", given.with_attn_bias):
            scores = (
                g.op(kind, scores, g.argument(shaped(scores).shape, self.dtype))
                if wanted
                else scores
            )
        if given.causal:
            scores = self._masked_after(scores, g.literal(np.arange(rows)[:, None], i32))
        if lengths := given.current_seq_len:
            if len(lengths) != batch:
                raise Error(f"-current_seq_len needs {batch} values, one for each of -g")
            self.attributes[GIVEN_VALUES] = [len(g.block.args), *lengths]
            last = g.broadcast(g.reshape(g.argument([batch], i32), batch, 1), (batch, heads))
            scores = self._masked_after(scores, g.reshape(last, -1, 1, 1))
        if split > 1:
            parts = g.transpose(g.reshape(scores, -1, rows, split, keys // split), 0, 2, 1, 3)
            scores, v = (
                g.reshape(parts, -1, rows, keys // split),
                g.reshape(v, -1, keys // split, width),
            )

        top = g.op("reduce_max", scores, axes=[2])
        weights = g.op("exp", g.op("sub", scores, top))
        total = g.op("reduce_sum", weights, axes=[2])
        out = self.swapped("O", g.op("dot", g.op("div", weights, total), v))
        if not given.return_lse:
            return [out]
        return [g.reshape(g.op("add", g.op("log", total), top), -1, rows), out]

    def _masked_after(self, scores: SSAValue, last: SSAValue) -> SSAValue:
        g, shape = self.g, shaped(scores).shape
        later = g.op(
            "greater",
            g.broadcast(g.literal(np.arange(shape[2]), i32), shape),
            g.broadcast(last, shape),
        )
        nothing = g.broadcast(g.literal(-math.inf, self.dtype), shape)
        return g.op("where", g.op("convert", later, dtype=i8), nothing, scores)


class _Convolution:
    """The three tensors of a convolution, between their layouts in memory and the op's own order."""

    def __init__(self, problem: _Problem):
        self.problem, given, size = problem, problem.given, problem.size
        axes = "hwd" if given.in_d or given.fil_d else "hw"

        def padding(side: str) -> list[int]:
            sides = (
                (getattr(given, f"padding_{a}{side}"), getattr(given, f"padding_{a}")) for a in axes
            )
            return [both or 0 if own is None else own for own, both in sides]

        strides, dilations = (
            [getattr(given, f"{name}_{a}") for a in axes] for name in ("conv_stride", "dilation")
        )
        lows, highs, groups = padding("_l"), padding("_r"), given.groups
        self.settings = {
            "padding": lows + highs,
            "stride": strides,
            "dilation": dilations,
            "group": groups,
        }
        image, taps = ([size(f"{name}_{a}") for a in axes] for name in ("in", "fil"))
        sides = zip(image, lows, highs, dilations, taps, strides)
        result = [(n + low + high - d * (t - 1) - 1) // s + 1 for n, low, high, d, t, s in sides]
        if size("in_channels") % groups or size("out_channels") % groups or min(result) < 1:
            raise Error(
                "the channels must divide into the groups, and the filter must fit the padded input"
            )
        batch, inputs, outputs = (
            size("batchsize"),
            size("in_channels") // groups,
            size("out_channels") // groups,
        )
        self.axes = {
            "fil": dict(zip("gkc012", [groups, outputs, inputs, *taps])),
            "in": dict(zip("ngc012", [batch, groups, inputs, *image])),
            "out": dict(zip("ngk012", [batch, groups, outputs, *result])),
        }

    def _layout(self, tensor: str) -> str:
        text = getattr(self.problem.given, f"{tensor}_layout")
        layout = text.lower().translate(str.maketrans("hywxdz", "001122"))
        if "g" not in layout:
            channel = "c" if tensor == "in" else "k"
            layout = layout.replace(channel, f"g{channel}")
        if "2" in self.axes[tensor] and "2" not in layout:
            layout = layout.replace("1", "12")
        if sorted(layout) != sorted(self.axes[tensor]):
            raise Error(
                f"-{tensor}_layout '{text}' must name each of the axes {''.join(self.axes[tensor])} once"
            )
        return layout

    def logical(self, tensor: str) -> list[int]:
        """The shape that the op takes, with the groups merged into the channels."""
        first, second, third, *spatial = self.axes[tensor].values()
        return (
            [first * second, third, *spatial]
            if tensor == "fil"
            else [first, second * third, *spatial]
        )

    def argument(self, tensor: str) -> SSAValue:
        g, axes, layout = self.problem.g, self.axes[tensor], self._layout(tensor)
        stored = g.argument([axes[axis] for axis in layout], self.problem.dtype)
        return g.reshape(g.transpose(stored, *map(layout.index, axes)), *self.logical(tensor))

    def result(self, tensor: str, value: SSAValue) -> SSAValue:
        g, axes = self.problem.g, self.axes[tensor]
        return g.transpose(
            g.reshape(value, *axes.values()), *map(list(axes).index, self._layout(tensor))
        )


OPERATIONS: dict[str, Callable[[_Problem], list[SSAValue]]] = {
    name: getattr(_Problem, name.replace("conv2d", "conv"))
    for name in (
        *("gemm", "attention", "gemm_gemm", "conv_gemm"),
        *(conv + kind for conv in ("conv", "conv2d") for kind in ("", "_bwd_data", "_bwd_weight")),
    )
}
