"""The launch plan of a function, and the harness's fill, run, compare and print."""

from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import (
    ArrayAttr,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    MemRefType,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.utils.exceptions import VerifyException

from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.simt import TensorMap
from mixr.dialects.syntax import CompactOp, buffer_type, dtype_of, length_of, type_of
from mixr.dtypes import DType, integer

if TYPE_CHECKING:
    from numpy.typing import NDArray

Ints = ArrayAttr[IntegerAttr]


@irdl_op_definition
class BufferOp(CompactOp):
    """The flat memory of an argument. A `constant` one, a weight, is the same in every call."""

    name = "host.buffer"
    argument = operand_def(Shaped)
    constant = opt_prop_def(UnitAttr)
    result = result_def(MemRefType)

    def verify_(self) -> None:
        _expect_buffer(self.result.type, shaped(self.argument))


@irdl_op_definition
class AllocOp(CompactOp):
    """A result's memory, or workspace. `plan-memory` gives workspace a byte `offset` in the arena.

    `constant` memory, such as packed weights, is written once and has an arena of its own.
    """

    name = "host.alloc"
    constant = opt_prop_def(UnitAttr)
    offset = opt_prop_def(IntegerAttr)
    result = result_def(MemRefType)


@irdl_op_definition
class ConstantOp(CompactOp):
    """Read-only data. Floats narrower than f32 are listed as their bits."""

    name = "host.constant"
    value = prop_def(DenseIntOrFPElementsAttr)
    result = result_def(MemRefType)

    @classmethod
    def of(cls, data: "NDArray[Any]", dtype: DType) -> Self:
        listed = dtype.stored if dtype.bytes >= 4 else integer(8 * dtype.bytes)
        tensor = TensorType(type_of(listed), [data.size])
        value = DenseIntOrFPElementsAttr(tensor, BytesAttr(data.tobytes()))
        return cls.make([], [buffer_type(dtype, data.size)], value=value)

    @property
    def data(self) -> "NDArray[Any]":
        """As bytes."""
        import numpy as np

        data = np.frombuffer(self.value.data.data, np.uint8)
        return np.tile(data, self.value.type.element_count()) if len(self.value) == 1 else data

    def verify_(self) -> None:
        size = self.value.type.element_count() * self.value.get_element_type().compile_time_size
        if size != length_of(self.result.type) * dtype_of(self.result.type).bytes:
            raise VerifyException(f"holds {size} bytes, which is not a {self.result.type}")


@irdl_op_definition
class ResultOp(CompactOp):
    """A filled `host.alloc`, seen as one of the function's results."""

    name = "host.result"
    buffer = operand_def(MemRefType)
    result = result_def(Shaped)

    def verify_(self) -> None:
        _expect_buffer(self.buffer.type, shaped(self.result))


def is_constant(buffer: SSAValue) -> bool:
    owner = buffer.owner
    return isinstance(owner, ConstantOp) or (
        isinstance(owner, CompactOp) and bool(owner["constant"])
    )


def _expect_buffer(given: Any, tensor: Shaped) -> None:
    if given != (needed := buffer_type(tensor.dtype, tensor.size)):
        raise VerifyException(f"needs a {needed} for {tensor.brief}, but has a {given}")


@irdl_op_definition
class TensorMapOp(CompactOp):
    """Lists go innermost axis first, in elements. The innermost stride is 1 and is not listed.

    With `steps` it has a window, and its box is channels by pixels. Along each axis but the first
    and the last, pixels go in those steps from `lower` to `upper` past the last position.
    """

    name = "host.tensor_map"
    buffer = operand_def(MemRefType)
    shape = prop_def(Ints)
    strides = prop_def(Ints)
    box = prop_def(Ints)
    steps = opt_prop_def(Ints)
    lower = opt_prop_def(Ints)
    upper = opt_prop_def(Ints)
    result = result_def(TensorMap)


@irdl_op_definition
class LaunchOp(CompactOp):
    """Runs a kernel. Arguments bind by position. With `once`, it runs as the program is loaded."""

    name = "host.launch"
    arguments = var_operand_def()
    kernel = prop_def(SymbolRefAttr)
    blocks = prop_def(IntegerAttr)
    once = opt_prop_def(UnitAttr)


@irdl_op_definition
class FillOp(CompactOp):
    """A whole flat buffer of test data.

    `pattern` is `fixed`, `list` (of `values`), `int` or `float`. The last two draw from
    [low, high) with the stream that the latest `host.seed` started.
    `nibbles` fills each half byte as an element.
    """

    name = "host.fill"
    pattern = prop_def(StringAttr)
    low = opt_prop_def(IntegerAttr)
    high = opt_prop_def(IntegerAttr)
    values = opt_prop_def(Ints)
    nibbles = opt_prop_def(UnitAttr)
    result = result_def(Shaped)


@irdl_op_definition
class SeedOp(CompactOp):
    """Starts glibc's random stream. Seed 0 comes from the clock."""

    name = "host.seed"
    seed = prop_def(IntegerAttr)


class CallOp(CompactOp):
    """Takes a function's arguments, then the initial memory of each of its results."""

    buffers = var_operand_def(Shaped)
    function = prop_def(SymbolRefAttr)
    outputs = var_result_def(Shaped)


@irdl_op_definition
class RunOp(CallOp):
    """Runs a function as compiled kernels."""

    name = "host.run"


@irdl_op_definition
class ReferenceOp(CallOp):
    """Evaluates the unlowered copy of a function in float64."""

    name = "host.reference"


@irdl_op_definition
class VerifyOp(CompactOp):
    """Prints `[RMS absDiff relDiff]`, with 1 for each check that holds."""

    name = "host.verify"
    actual = operand_def(Shaped)
    expected = operand_def(Shaped)
    rms = prop_def(FloatAttr)
    absolute = prop_def(FloatAttr)
    relative = prop_def(FloatAttr)
    report = prop_def(StringAttr)
    allclose = opt_prop_def(UnitAttr)


@irdl_op_definition
class PrintOp(CompactOp):
    name = "host.print"
    buffer = operand_def(Shaped)


Host = Dialect(
    "host",
    [
        AllocOp,
        BufferOp,
        ConstantOp,
        FillOp,
        LaunchOp,
        PrintOp,
        ReferenceOp,
        ResultOp,
        RunOp,
        SeedOp,
        TensorMapOp,
        VerifyOp,
    ],
)
