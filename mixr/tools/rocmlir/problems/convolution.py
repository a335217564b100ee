"""Build a convolution in any layout, or one of its two gradients."""

from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DType
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_positive
from mixr.tools.rocmlir.problems.gemm import append_gemm
from mixr.tools.rocmlir.problems.problem import GeneratedProblem
from mixr.tools.rocmlir.tuning_key import (
    BACKWARD_DATA,
    BACKWARD_WEIGHT,
    FORWARD,
    STATED_PROBLEM,
    ConvolutionKey,
)


def add_flags(flags: Flags) -> None:
    for axis in "hwd":
        for name in "conv_stride", "dilation":
            flags.value(
                f"{name}_{axis}",
                "convolution (default 1)",
                type=parse_positive,
                default=1,
                metavar="N",
            )
        for side in "", "_l", "_r":
            flags.value(
                f"padding_{axis}{side}", "convolution (default 0)", type=int, default=0, metavar="N"
            )
    for name, default in ("fil", "gkcyx"), ("in", "ngchw"), ("out", "ngkhw"):
        flags.value(f"{name}_layout", f"axes in memory order (default {default})", default=default)
    flags.ignored(values="out_h out_w out_d")


def build_forward(problem: GeneratedProblem) -> list[SSAValue]:
    conv = _Convolution(problem)
    conv.state_key(FORWARD, problem.second)
    return [conv.to_layout("out", conv.convolve(last=True))]


def build_conv_gemm(problem: GeneratedProblem) -> list[SSAValue]:
    """Build a convolution and then a GEMM, in which each output pixel is a row."""
    g, y = problem.graph, _Convolution(problem).convolve(last=False)
    pixels = g.transpose(y, 0, *range(2, shaped(y).rank), 1)
    return append_gemm(problem, g.reshape(pixels, 1, -1, shaped(y).shape[1]))


def build_backward_data(problem: GeneratedProblem) -> list[SSAValue]:
    conv = _Convolution(problem)
    conv.state_key(BACKWARD_DATA, problem.first)
    w, dy = conv.add_argument("fil"), conv.add_argument("out")
    dx = problem.contract(
        "backwards_data_convolution", dy, w, shape=conv.logical_shape("in"), **conv.settings
    )
    return [conv.to_layout("in", dx)]


def build_backward_weight(problem: GeneratedProblem) -> list[SSAValue]:
    """Convolve the input by the output, summing over the batch, with strides for dilations."""
    g, conv, groups = problem.graph, _Convolution(problem), problem.given.groups
    conv.state_key(BACKWARD_WEIGHT, problem.second)
    x, dy = conv.add_argument("in"), conv.add_argument("out")
    batch, channels, *image = shaped(x).shape
    spatial = range(2, 2 + len(image))
    x = g.transpose(g.reshape(x, batch, groups, channels // groups, -1), 2, 1, 0, 3)
    x = g.reshape(x, channels // groups, groups * batch, *image)
    exchanged = {"stride": conv.settings["dilation"], "dilation": conv.settings["stride"]}
    dy = g.transpose(dy, 1, 0, *spatial)
    dw = problem.contract("convolution", x, dy, **conv.settings | exchanged)
    dw = g.transpose(dw, 1, 0, *spatial)
    dw = g.op(
        "slice", dw, axes=spatial, starts=[0] * len(image), ends=conv.logical_shape("fil")[2:]
    )
    return [conv.to_layout("fil", dw)]


class _Convolution:
    """This class moves a convolution's tensors between their layouts in memory and the op's order."""

    def __init__(self, problem: GeneratedProblem):
        self.problem, given, size = problem, problem.given, problem.require_size
        has_depth, groups = bool(given.in_d or given.fil_d), given.groups
        names_depth = any(set(x.lower()) & set("2dz") for x in (given.fil_layout, given.in_layout))
        axes = "hwd" if has_depth or names_depth else "hw"
        lows, highs = map(list, zip(*map(self._read_padding, axes)))
        strides, dilations = (
            [getattr(given, f"{name}_{a}") for a in axes] for name in ("conv_stride", "dilation")
        )
        image, taps = (
            [size(f"{name}_{a}") if a != "d" or has_depth else 1 for a in axes]
            for name in ("in", "fil")
        )
        for i, (n, d, t, s) in enumerate(zip(image, dilations, taps, strides)):
            # As in rocMLIR, a filter that overhangs by less than a stride is given more padding.
            if 0 < (overhang := d * (t - 1) + 1 - n - lows[i] - highs[i]) < s:
                highs[i] += overhang
        self.settings = {
            "padding": lows + highs,
            "stride": strides,
            "dilation": dilations,
            "group": groups,
        }
        sides = zip(image, lows, highs, dilations, taps, strides)
        result = [(n + low + high - d * (t - 1) - 1) // s + 1 for n, low, high, d, t, s in sides]
        if min(result) < 1:
            raise Error(f"the filter {taps}, dilated, does not fit the padded input {image}")
        batch, inputs, outputs = map(size, ("batchsize", "in_channels", "out_channels"))
        if inputs % groups or outputs % groups:
            raise Error(f"{inputs} and {outputs} channels do not both divide into {groups} groups")
        self.axes = {
            "fil": dict(zip("gkc012", [groups, outputs // groups, inputs // groups, *taps])),
            "in": dict(zip("ngc012", [batch, groups, inputs // groups, *image])),
            "out": dict(zip("ngk012", [batch, groups, outputs // groups, *result])),
        }

    def _read_padding(self, axis: str) -> tuple[int, int]:
        flag = f"padding_{axis}"
        both, low, high = (getattr(self.problem.given, flag + side) for side in ("", "_l", "_r"))
        if both and (low, high) not in ((0, 0), (both, both)):
            raise Error(f"-{flag} {both} disagrees with -{flag}_l {low} and -{flag}_r {high}")
        return both or low, both or high

    def _read_layout(self, tensor: str) -> str:
        text = getattr(self.problem.given, f"{tensor}_layout")
        layout = text.lower().translate(str.maketrans("hywxdz", "001122"))
        if tensor == "out" and "k" not in layout:
            layout = layout.replace("c", "k")
        if "g" not in layout:
            channel = "c" if tensor == "in" else "k"
            beside = layout.startswith("n")
            layout = layout.replace(channel, f"g{channel}") if beside else f"g{layout}"
        if "2" in self.axes[tensor] and "2" not in layout:
            layout = layout.replace("1", "12")
        if sorted(layout) != sorted(self.axes[tensor]):
            names = "".join(self.axes[tensor])
            raise Error(f"-{tensor}_layout '{text}' must name each of the axes {names} once")
        return layout

    def state_key(self, direction: int, input_type: DType) -> None:
        """Record the tuning key. The graph hides a result's layout, and a weight gradient's sizes."""
        layouts = [
            self._read_layout("fil").upper().replace("K", "N"),
            self._read_layout("in").upper(),
            self._read_layout("out").upper().replace("K", "C"),
        ]
        along = (self.settings[name] for name in ("padding", "stride", "dilation"))
        outputs, _, *taps = self.logical_shape("fil")
        sizes = self.logical_shape("in"), outputs, list(zip(taps, *along)), self.settings["group"]
        key = ConvolutionKey(direction, (input_type, self.problem.first), layouts, *sizes)
        self.problem.attributes[STATED_PROBLEM] = str(key)

    def logical_shape(self, tensor: str) -> list[int]:
        """Return the shape that the op takes, with the groups merged into the channels."""
        first, second, third, *spatial = self.axes[tensor].values()
        leading = [first * second, third] if tensor == "fil" else [first, second * third]
        return leading + spatial

    def add_argument(self, tensor: str) -> SSAValue:
        problem, axes, layout = self.problem, self.axes[tensor], self._read_layout(tensor)
        g, dtype = problem.graph, problem.second if tensor == "in" else problem.first
        stored = g.argument([axes[axis] for axis in layout], dtype)
        return g.reshape(g.transpose(stored, *map(layout.index, axes)), *self.logical_shape(tensor))

    def convolve(self, last: bool) -> SSAValue:
        w, x = self.add_argument("fil"), self.add_argument("in")
        return self.problem.contract("convolution", x, w, last, **self.settings)

    def to_layout(self, tensor: str, value: SSAValue) -> SSAValue:
        g, axes = self.problem.graph, self.axes[tensor]
        split = g.reshape(self.problem.convert_to_result(value), *axes.values())
        return g.transpose(split, *map(list(axes).index, self._read_layout(tensor)))
