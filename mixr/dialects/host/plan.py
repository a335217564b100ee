"""The `host` ops of a launch plan: buffers, constants, tensor maps and launches."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import (
    BytesAttr,
    DenseIntOrFPElementsAttr,
    MemRefType,
    SymbolRefAttr,
    TensorType,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.printer import Printer
from xdsl.traits import Pure

from mixr.algebra.sizes import is_at_most
from mixr.algebra.tensor_layout import TensorLayout
from mixr.dialects.host.tables import format_rows
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.simt import SWIZZLE_BYTES, TensorMapType
from mixr.dialects.simt.base import MAX_I64, require_buffer
from mixr.dialects.simt.tma import MAX_TENSOR_RANK
from mixr.dialects.syntax import buffer_type, dtype_of, length_of, type_of
from mixr.dialects.typed_op import (
    TypedOp,
    define_op,
    flag_prop,
    opt_int_prop,
    opt_ints_prop,
    opt_sizes_prop,
    require,
    require_range,
    size_prop,
    sizes_prop,
    symbol_prop,
)
from mixr.dtypes import DType, integer

if TYPE_CHECKING:
    from numpy.typing import NDArray

BUFFER_ALIGNMENT = 16
"""Kernels assume that each buffer starts at a multiple of so many bytes."""
MAX_BOX_EXTENT = 256
MAX_TRAVERSAL_STEP = 8


def buffer_bytes(buffer: SSAValue) -> int:
    return length_of(buffer.type) * dtype_of(buffer.type).bytes


def _require_buffer_of(tensor: Shaped, given: Attribute) -> None:
    require(not tensor.is_dynamic, f"needs a static shape, not {tensor.brief}")
    needed = buffer_type(tensor.dtype, tensor.size)
    require(given == needed, f"needs a {needed} for {tensor.brief}, but has a {given}")


@define_op
class BufferOp(TypedOp):
    """The flat memory of an argument. A `constant` one, a weight, is the same in every call."""

    name = "host.buffer"
    argument = operand_def(Shaped)
    constant = flag_prop()
    result = result_def(MemRefType)
    traits = traits_def(Pure())

    def __init__(self, argument: SSAValue, *, constant: bool = False):
        tensor = shaped(argument)
        self._initialize([argument], [buffer_type(tensor.dtype, tensor.size)], constant=constant)

    def verify_(self) -> None:
        _require_buffer_of(shaped(self.argument), self.result.type)


@define_op
class AllocOp(TypedOp):
    """A result's memory, or workspace. `plan-memory` gives workspace a byte `offset` in the arena.

    `constant` memory, such as packed weights, is written once and has an arena of its own. `internal`
    workspace passes partial results between the launches of one kernel op.

    A result that `overwrites` an argument starts out holding it, and may be that argument's memory.
    """

    name = "host.alloc"
    constant = flag_prop()
    internal = flag_prop()
    offset = opt_int_prop()
    overwrites = opt_int_prop()
    result = result_def(MemRefType)

    def __init__(
        self,
        type: Attribute,
        *,
        constant: bool = False,
        internal: bool = False,
        overwrites: int | None = None,
    ):
        self._initialize([], [type], constant=constant, internal=internal, overwrites=overwrites)

    def verify_(self) -> None:
        require_buffer(self.result.type)
        if self.offset is not None:
            last = MAX_I64 - buffer_bytes(self.result)
            require_range("offset", self.offset, 0, last, multiple_of=BUFFER_ALIGNMENT)


@define_op
class ConstantOp(TypedOp):
    """Read-only data. Floats narrower than f32 are listed as their bits.

    A `table`, such as a resize's weights, prints as decimal numbers where other data would be hex.
    """

    name = "host.constant"
    value = prop_def(DenseIntOrFPElementsAttr)
    table = flag_prop()
    result = result_def(MemRefType)
    traits = traits_def(Pure())

    def __init__(self, value: DenseIntOrFPElementsAttr, type: MemRefType, *, table: bool = False):
        self._initialize([], [type], value=value, table=table)

    @classmethod
    def from_table(cls, data: "NDArray[Any]", dtype: DType) -> Self:
        value = DenseIntOrFPElementsAttr(
            TensorType(type_of(dtype), data.shape), BytesAttr(data.tobytes())
        )
        return cls(value, buffer_type(dtype, data.size), table=True)

    @classmethod
    def of(cls, data: "NDArray[Any]", dtype: DType) -> Self:
        listed = dtype.stored if dtype.bytes >= 4 else integer(8 * dtype.bytes)
        tensor = TensorType(type_of(listed), [data.size])
        value = DenseIntOrFPElementsAttr(tensor, BytesAttr(data.tobytes()))
        return cls(value, buffer_type(dtype, data.size))

    @property
    def data(self) -> "NDArray[Any]":
        """The contents, as bytes."""
        import numpy as np

        data = np.frombuffer(self.value.data.data, np.uint8)
        return np.tile(data, self.value.type.element_count()) if len(self.value) == 1 else data

    def print(self, printer: Printer) -> None:
        rows = format_rows(self.value) if self.table and not self.attributes else None
        if rows is None:
            super().print(printer)
            return
        printer.print_string(" {table, value = dense<")
        if self.value.type.get_num_dims() == 1:
            printer.print_string(rows[0])
        else:
            with printer.indented():
                printer.print_string("[\n" + ",\n".join(rows) + "]")
        printer.print_string(f"> : {self.value.type}}} -> {self.result.type}")

    def verify_(self) -> None:
        require_buffer(self.result.type)
        size = self.value.type.element_count() * self.value.get_element_type().compile_time_size
        is_whole = size == buffer_bytes(self.result)
        require(is_whole, f"holds {size} bytes, which is not a {self.result.type}")


def is_constant(buffer: SSAValue) -> bool:
    """Return whether a buffer holds the same data in every call."""
    owner = buffer.owner
    if isinstance(owner, BufferOp | AllocOp):
        return owner.constant
    return isinstance(owner, ConstantOp)


def is_read_only(buffer: SSAValue) -> bool:
    """Return whether no launch of a call writes a buffer."""
    return is_constant(buffer) or isinstance(buffer.owner, BufferOp)


def find_overwritten(buffer: SSAValue) -> int | None:
    """Return the number of the argument that a buffer starts out holding, if there is one."""
    return buffer.owner.overwrites if isinstance(buffer.owner, AllocOp) else None


def is_fused_alloc(buffer: SSAValue) -> bool:
    """Tell whether a buffer is a result or an intermediate that fusion made, and not a schedule."""
    owner = buffer.owner
    return isinstance(owner, AllocOp) and not owner.constant and not owner.internal


@define_op
class ResultOp(TypedOp):
    """A filled `host.alloc`, seen as one of the function's results."""

    name = "host.result"
    buffer = operand_def(MemRefType)
    result = result_def(Shaped)

    def __init__(self, buffer: SSAValue, type: Shaped):
        self._initialize([buffer], [type])

    def verify_(self) -> None:
        _require_buffer_of(shaped(self.result), self.buffer.type)


@define_op
class TensorMapOp(TypedOp):
    """TMA's description of a buffer as a tensor, and of the box that one copy moves.

    Lists go innermost axis first, and count elements. The innermost stride is 1 and is not listed.

    With `steps` the map is in im2col mode, and its box is channels by pixels. Along each image
    axis, pixels go in those steps from `lower` to `upper` past the last position.
    """

    name = "host.tensor_map"
    buffer = operand_def(MemRefType)
    shape = sizes_prop()
    strides = sizes_prop()
    box = sizes_prop()
    steps = opt_ints_prop()
    lower = opt_ints_prop()
    upper = opt_ints_prop()
    result = result_def(TensorMapType)
    traits = traits_def(Pure())

    def __init__(self, buffer: SSAValue, layout: TensorLayout):
        self._initialize(
            [buffer],
            [TensorMapType()],
            shape=layout.shape,
            strides=layout.strides,
            box=layout.box,
            steps=layout.steps or None,
            lower=layout.lower or None,
            upper=layout.upper or None,
        )

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout(self.shape, self.strides, self.box, self.steps, self.lower, self.upper)

    def verify_(self) -> None:
        self._verify_tensor()
        rank, box = len(self.shape), self.box
        if self.steps or self.lower or self.upper:
            self._verify_im2col()
        else:
            require(len(box) == rank, f"has {rank} axes, but a box of {len(box)}")
        for extent in box:
            require_range("a side of its box", extent, 1, MAX_BOX_EXTENT)
        row = box[0] * dtype_of(self.buffer.type).bytes
        require(row == SWIZZLE_BYTES, f"has a box with rows of {row} bytes, not {SWIZZLE_BYTES}")

    def _verify_tensor(self) -> None:
        shape, strides, size = self.shape, self.strides, dtype_of(self.buffer.type).bytes
        require_range("a rank", len(shape), 1, MAX_TENSOR_RANK)
        require(
            len(strides) == len(shape) - 1,
            f"has {len(strides)} strides, but needs one for each of its {len(shape)} axes "
            "except the innermost",
        )
        for extent in shape:
            require_range("an extent", extent, 1, 2**32)
        for stride in strides:
            require_range("a stride in bytes", stride * size, 0, 2**40 - 16, multiple_of=16)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, (1, *strides)))
        require(
            not is_at_most(length_of(self.buffer.type), last),
            f"is out of bounds: it reaches element {last} of a {self.buffer.type}",
        )

    def _verify_im2col(self) -> None:
        axes = len(self.shape) - 2
        require(
            axes >= 1 and len(self.steps) == len(self.lower) == len(self.upper) == axes,
            "needs steps, lower and upper for each axis between the channels and the batch",
        )
        require(len(self.box) == 2, "needs a box of channels by pixels in im2col mode")
        reach = 1 << 16 // axes - 1  # The axes share 16 bits for each corner.
        for extent, step, lower, upper in zip(self.shape[1:], self.steps, self.lower, self.upper):
            require_range("a step", step, 1, MAX_TRAVERSAL_STEP)
            require_range("a lower corner", lower, -reach, reach - 1)
            require_range("an upper corner", upper, -reach, reach - 1)
            is_empty = is_at_most(extent + upper, lower)
            require(not is_empty, f"has no pixel from {lower} up to {extent + upper}")


def buffer_behind(argument: SSAValue) -> SSAValue:
    """Return the buffer that a launch's argument is, or that it describes as a tensor map."""
    return argument.owner.buffer if isinstance(argument.owner, TensorMapOp) else argument


@define_op
class LaunchOp(TypedOp):
    """A run of a kernel over so many blocks, with its arguments bound by position.

    With `init`, it runs as the program is loaded, and not in each call. With `continues`, it does
    more of the same kernel op as the launch before it.

    The kernel's last parameters get the values of `sizes`. A launch happens only `when` each of
    those sizes is at least 0, and it has a block. It is then right if all that it `requires` are too.
    """

    name = "host.launch"
    arguments = var_operand_def()
    kernel = symbol_prop()
    blocks = size_prop()
    sizes = opt_sizes_prop()
    when = opt_sizes_prop()
    requires = opt_sizes_prop()
    init = flag_prop()
    continues = flag_prop()

    def __init__(
        self,
        kernel: str,
        arguments: Iterable[SSAValue],
        blocks: int,
        *,
        sizes: Sequence[int] = (),
        when: Sequence[int] = (),
        requires: Sequence[int] = (),
        init: bool = False,
        continues: bool = False,
    ):
        self._initialize(
            arguments,
            kernel=SymbolRefAttr(kernel),
            blocks=blocks,
            sizes=sizes or None,
            when=when or None,
            requires=requires or None,
            init=init,
            continues=continues,
        )

    def verify_(self) -> None:
        require_range("blocks", self.blocks, 1, MAX_I64)
