"""The `host` ops of a test harness, which fill buffers, run functions, compare and print."""

from collections.abc import Sequence

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, result_def, var_operand_def, var_result_def

from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.typed_op import (
    TypedOp,
    define_op,
    flag_prop,
    float_prop,
    int_prop,
    opt_int_prop,
    opt_ints_prop,
    require,
    require_range,
    string_prop,
    symbol_prop,
)

PATTERNS = "fixed", "list", "int", "float"
REPORTS = "always", "failure", "summary", "off"
MAX_FILL = 2**62 - 1
"""The greatest size of a fill's value or bound, so that their differences fit an i64."""


def _require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    require(value in choices, f"has {name} = '{value}', which must be one of {', '.join(choices)}")


def _require_filled(buffers: Sequence[SSAValue]) -> None:
    for buffer in buffers:
        is_filled = isinstance(buffer.owner, FillOp | CallOp)
        require(is_filled, "needs buffers from host.fill, host.run or host.reference")


@define_op
class FillOp(TypedOp):
    """A whole flat buffer of test data.

    `pattern` is `fixed`, `list` (of `values`), `int` or `float`. The last two draw from
    [low, high) with the stream that the latest `host.seed` started.
    `nibbles` fills each half byte as an element.
    """

    name = "host.fill"
    pattern = string_prop()
    low = opt_int_prop()
    high = opt_int_prop()
    values = opt_ints_prop()
    nibbles = flag_prop()
    result = result_def(Shaped)

    def __init__(
        self,
        type: Shaped,
        pattern: str,
        *,
        low: int | None = None,
        high: int | None = None,
        values: Sequence[int] | None = None,
        nibbles: bool = False,
    ):
        self._initialize(
            [], [type], pattern=pattern, low=low, high=high, values=values, nibbles=nibbles
        )

    def verify_(self) -> None:
        type = shaped(self.result)
        require(not type.is_dynamic, f"needs a static shape, not {type.brief}")
        _require_choice("pattern", self.pattern, PATTERNS)
        require(self.pattern != "list" or self.values, "needs values for the pattern 'list'")
        require(
            not self.nibbles or type.dtype.bytes == 1, f"has nibbles in bytes, not in {type.dtype}"
        )
        for value in self.low or 0, self.high or 0, *self.values:
            require_range("a value", value, -MAX_FILL, MAX_FILL)


@define_op
class SeedOp(TypedOp):
    """The start of glibc's random stream. Seed 0 comes from the clock."""

    name = "host.seed"
    seed = int_prop()

    def __init__(self, seed: int):
        self._initialize(seed=seed)


class CallOp(TypedOp):
    """A call that takes a function's arguments, and then the initial memory of each result."""

    buffers = var_operand_def(Shaped)
    function = symbol_prop()
    outputs = var_result_def(Shaped)

    def __init__(self, function: str, buffers: Sequence[SSAValue], results: Sequence[Attribute]):
        self._initialize(buffers, results, function=SymbolRefAttr(function))

    def verify_(self) -> None:
        _require_filled(self.buffers)
        initial = self.operand_types[len(self.buffers) - len(self.outputs) :]
        require(initial == self.result_types, "needs a last operand of the type of each result")


@define_op
class RunOp(CallOp):
    """A run of a function as compiled kernels."""

    name = "host.run"


@define_op
class ReferenceOp(CallOp):
    """An evaluation of the unlowered copy of a function in float64."""

    name = "host.reference"


@define_op
class VerifyOp(TypedOp):
    """A comparison that prints `[RMS absDiff relDiff]`, with 1 for each check that holds."""

    name = "host.verify"
    actual = operand_def(Shaped)
    expected = operand_def(Shaped)
    rms = float_prop()
    absolute = float_prop()
    relative = float_prop()
    report = string_prop()
    allclose = flag_prop()

    def __init__(
        self,
        actual: SSAValue,
        expected: SSAValue,
        *,
        rms: float,
        absolute: float,
        relative: float,
        report: str,
        allclose: bool = False,
    ):
        self._initialize(
            [actual, expected],
            rms=float(rms),
            absolute=float(absolute),
            relative=float(relative),
            report=report,
            allclose=allclose,
        )

    def verify_(self) -> None:
        _require_filled(self.operands)
        actual, expected = shaped(self.actual), shaped(self.expected)
        require(actual == expected, f"compares {actual} with {expected}")
        _require_choice("report", self.report, REPORTS)


@define_op
class PrintOp(TypedOp):
    """A print of a buffer's elements."""

    name = "host.print"
    buffer = operand_def(Shaped)

    def __init__(self, buffer: SSAValue):
        self._initialize([buffer])

    def verify_(self) -> None:
        _require_filled(self.operands)
