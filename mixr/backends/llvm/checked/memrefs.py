"""Print the ops of `memref`, so that no nest can touch memory that is not its own.

Each view is checked against its buffer when it is made, and each subscript against its axis. New
memory is filled with ones, which are NaN or -1, so that a missing initialization shows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    MemRefType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.traits import IsTerminator, SymbolTable

from mixr.backends.llvm.checked.emitter import Emitter
from mixr.backends.llvm.checked.loops import count_up
from mixr.backends.nest_state import ALLOCATIONS
from mixr.dialects.syntax import attr_value, location_of
from mixr.support import memory
from mixr.support.errors import Error

LARGEST_STACK_BUFFER = 256
"""A buffer of at most this many bytes goes on the stack, where LLVM can keep it in registers."""
WIDE = "i256"
"""Checks compute in this type, in which no sum of products of indices overflows."""
ELEMENT_BYTES = {
    "i1": 1,
    "i8": 1,
    "i16": 2,
    "half": 2,
    "bfloat": 2,
    "i32": 4,
    "float": 4,
    "i64": 8,
    "double": 8,
}


@dataclass(frozen=True)
class Descriptor:
    """The LLVM values that say where a memref's elements are. All but the first two are i64."""

    base: str
    is_writable: str
    capacity: str
    """The buffer at `base` has this many elements."""
    offset: str
    sizes: Sequence[str]
    strides: Sequence[str]

    def pack(self, e: Emitter, type: Attribute) -> str:
        fields = [f"ptr {self.base}", f"i64 {self.capacity}", f"i1 {self.is_writable}"]
        fields += [f"i64 {n}" for n in (self.offset, *self.sizes, *self.strides)]
        whole, struct = "zeroinitializer", e.module.type_of(type)
        for i, field in enumerate(fields):
            whole = e.emit(f"insertvalue {struct} {whole}, {field}, {i}")
        return whole

    @staticmethod
    def unpack(e: Emitter, value: SSAValue) -> "Descriptor":
        """What the type states is taken from the type, which `_make_view` has checked."""
        type = _type_of(value)
        rank, stated = type.get_num_dims(), [None, None, None, *_list_stated(type)]
        base, capacity, is_writable, offset, *rest = (
            e.emit(f"extractvalue {e.typed(value)}, {i}") if n is None else str(n)
            for i, n in enumerate(stated)
        )
        return Descriptor(base, is_writable, capacity, offset, rest[:rank], rest[rank:])

    def find_address(self, e: Emitter, element: str, subscripts: Sequence[str]) -> str:
        return e.emit(
            f"getelementptr {element}, ptr {self.base}, i64 {self.find_offset(e, subscripts)}"
        )

    def find_offset(self, e: Emitter, subscripts: Sequence[str]) -> str:
        offset = self.offset
        for subscript, stride in zip(subscripts, self.strides):
            offset = e.emit(f"add i64 {offset}, {e.emit(f'mul i64 {subscript}, {stride}')}")
        return offset


def describe_buffer(base: str, type: MemRefType, capacity: int, is_writable: bool) -> Descriptor:
    """Return the descriptor of a whole buffer of static shape and strides."""
    offset, *rest = map(str, _list_stated(type))
    rank = type.get_num_dims()
    return Descriptor(
        base, str(is_writable).lower(), str(capacity), offset, rest[:rank], rest[rank:]
    )


def _type_of(value: SSAValue) -> MemRefType:
    if not isinstance(value.type, MemRefType):
        raise Error(f"a loop nest cannot hold a value of type {value.type}")
    return value.type


def _list_stated(type: MemRefType) -> list[int | None]:
    """List a type's offset, sizes and strides, with None for each that is dynamic."""
    try:
        offset, strides = type.get_offset(), type.get_strides()
    except NotImplementedError:
        offset = strides = None
    if strides is None or len(strides) != type.get_num_dims():
        raise Error(f"{type} needs a layout of one stride for each axis")
    return [offset, *(None if n == DYNAMIC_INDEX else n for n in type.get_shape()), *strides]


def _measure_element(e: Emitter, type: MemRefType) -> int:
    if (size := ELEMENT_BYTES.get(e.module.type_of(type.element_type))) is None:
        raise Error(
            f"a memref's integers must have 1, 8, 16, 32 or 64 bits, unlike {type.element_type}"
        )
    return size


def _mix(e: Emitter, static: DenseArrayBase[I64], dynamic: Sequence[SSAValue]) -> list[str]:
    """Return a list of numbers of which some are attributes and the others operands."""
    numbers = static.get_values()
    if sum(n == DYNAMIC_INDEX for n in numbers) != len(dynamic):
        raise Error("this op needs one operand for each dynamic number")
    operands = iter(dynamic)
    return [e.values[next(operands)] if n == DYNAMIC_INDEX else str(n) for n in numbers]


def _widen(e: Emitter, index: str) -> str:
    return e.emit(f"sext i64 {index} to {WIDE}")


def _name(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "its memref"


@singledispatch
def print_memref_op(op: Operation, e: Emitter) -> list[str]:
    """Return the op's results."""
    raise Error(f"mixr cannot run {op.name}")


# Loads and stores


def _find_element(e: Emitter, op: memref.LoadOp | memref.StoreOp, buffer: Descriptor) -> str:
    subscripts = [e.values[each] for each in op.indices]
    for axis, (subscript, size) in enumerate(zip(subscripts, buffer.sizes, strict=True)):
        which = f"subscript {axis} of {_name(op.memref)}"
        message = f"is out of bounds: {which} is {{}}, and that axis has length {{}}"
        e.require(e.emit(f"icmp ult i64 {subscript}, {size}"), op, message, subscript, size)
    return buffer.find_address(e, e.module.type_of(_type_of(op.memref).element_type), subscripts)


def _require_writable(e: Emitter, op: Operation, value: SSAValue, buffer: Descriptor) -> None:
    e.require(buffer.is_writable, op, f"writes to {_name(value)}, which is an input or a constant")


@print_memref_op.register
def _print_load(op: memref.LoadOp, e: Emitter) -> list[str]:
    address = _find_element(e, op, Descriptor.unpack(e, op.memref))
    return [e.emit(f"load {e.type_of(op.res)}, ptr {address}")]


@print_memref_op.register
def _print_store(op: memref.StoreOp, e: Emitter) -> list[str]:
    buffer = Descriptor.unpack(e, op.memref)
    _require_writable(e, op, op.memref, buffer)
    e.do(f"store {e.typed(op.value)}, ptr {_find_element(e, op, buffer)}")
    return []


@print_memref_op.register
def _print_copy(op: memref.CopyOp, e: Emitter) -> list[str]:
    source, destination = (Descriptor.unpack(e, each) for each in op.operands)
    element = e.module.type_of(_type_of(op.source).element_type)
    _require_writable(e, op, op.destination, destination)
    for ours, theirs in zip(source.sizes, destination.sizes, strict=True):
        e.require(
            e.emit(f"icmp eq i64 {ours}, {theirs}"), op, "copies {} elements to {}", ours, theirs
        )
    with count_up(e, source.sizes) as subscripts:
        value = e.emit(f"load {element}, ptr {source.find_address(e, element, subscripts)}")
        e.do(f"store {element} {value}, ptr {destination.find_address(e, element, subscripts)}")
    return []


# Buffers


@print_memref_op.register
def _print_alloc(op: memref.AllocOp | memref.AllocaOp, e: Emitter) -> list[str]:
    """An op holds one buffer at a time, since none outlives the block that allocates it."""
    _check_lifetime(op)
    type, dynamic = op.memref.type, iter(op.dynamic_sizes)
    sizes = [e.values[next(dynamic)] if n == DYNAMIC_INDEX else str(n) for n in type.get_shape()]
    count, strides = "1", list[str]()
    for size in reversed(sizes):
        strides.insert(0, count)
        count = e.emit(f"mul i64 {count}, {size}")
    if type.has_static_shape() and None not in (stated := _list_stated(type)):
        strides = list(map(str, stated[1 + len(sizes) :]))  # They may transpose, or leave gaps.
        static_count = _count_elements(type)
        count, size = str(static_count), static_count * _measure_element(e, type)
    else:
        size = None

    if size is not None and size <= LARGEST_STACK_BUFFER:
        base = e.reserve(f"[{size} x i8]")
        e.do(f"call void @llvm.memset(ptr {base}, i8 -1, i64 {size}, i1 false)")
    else:
        slot = e.field(ALLOCATIONS + 16 * e.module.allocation_count)
        e.module.allocation_count += 1
        e.slots[op.memref] = slot
        element = _measure_element(e, type)
        base = e.emit(f"call ptr @allocate(ptr %state, ptr {slot}, i64 {count}, i64 {element})")
        e.require(
            e.emit(f"icmp ne ptr {base}, null"), op, "cannot have memory for {} elements", count
        )
    return [_make_view(e, op, Descriptor(base, "true", count, "0", sizes, strides))]


def _count_elements(type: MemRefType) -> int:
    """Return how many elements a buffer needs for a static memref. A count that is too large fails."""
    shape, strides = type.get_shape(), type.get_strides() or ()
    last = sum((n - 1) * abs(stride or 0) for n, stride in zip(shape, strides))
    return min(last + 1, 2**62) if math.prod(shape) else 0


def _check_lifetime(alloc: memref.AllocOp | memref.AllocaOp) -> None:
    """Refuse a buffer that may be used after its `memref.dealloc`, or outside its block."""
    block, users, aliases = alloc.parent, set[Operation](), [SSAValue.get(alloc)]
    assert block
    while aliases:
        for use in aliases.pop().uses:
            if (user := block.find_ancestor_op_in_block(use.operation)) and user not in users:
                users.add(user)
                aliases += [each for each in user.results if isinstance(each.type, MemRefType)]
    is_freed = False
    for user in (op for op in block.ops if op in users):
        if is_freed:
            raise Error(
                f"{user.name} uses {_name(alloc.memref)} after its memref.dealloc",
                location_of(user),
            )
        if user.has_trait(IsTerminator):
            raise Error(
                f"{_name(alloc.memref)} may not leave the block that allocates it",
                location_of(user),
            )
        is_freed = isinstance(user, memref.DeallocOp) and user.memref is alloc.memref


@print_memref_op.register
def _print_dealloc(op: memref.DeallocOp, e: Emitter) -> list[str]:
    if not isinstance(op.memref.owner, memref.AllocOp) or op.memref.owner.parent is not op.parent:
        raise Error("memref.dealloc must free the result of a memref.alloc in its own block")
    if slot := e.slots.get(op.memref):
        e.do(f"call void @release(ptr %state, ptr {slot})")
    return []


@print_memref_op.register
def _print_get_global(op: memref.GetGlobalOp, e: Emitter) -> list[str]:
    found, type = SymbolTable.lookup_symbol(op, op.name_), op.memref.type
    if not isinstance(found, memref.GlobalOp) or found.type != type or not type.has_static_shape():
        raise Error(f"there is no memref.global {op.name_} of type {type}")
    count, element = type.element_count(), _measure_element(e, type)
    if found not in e.module.globals:
        memory.require(8 * count * element, f"the global {op.name_}")
        given = found.initial_value
        data = given.data.data if isinstance(given, DenseIntOrFPElementsAttr) else b"\xff" * element
        data = data * count if len(data) == element else data  # A splat holds one element.
        if len(data) != count * element:
            raise Error(f"the value of {op.name_} does not fit its type", location_of(found))
        e.module.globals[found] = e.module.add_bytes(data, is_constant=bool(found.constant))
    return [
        _make_view(e, op, describe_buffer(e.module.globals[found], type, count, not found.constant))
    ]


# Views


def _make_view(e: Emitter, op: Operation, view: Descriptor) -> str:
    """Return the op's result, after checking that it lies in its buffer and that its type is true."""
    type, rank = _type_of(op.results[0]), len(view.sizes)
    if rank != type.get_num_dims() or rank != len(view.strides):
        raise Error(f"{op.name} gives {rank} axes, and not those of a {type}")
    source = op.operand_types[0] if op.operands else None
    if isinstance(source, MemRefType) and source.element_type != type.element_type:
        raise Error(f"{op.name} cannot change a memref's element type")
    offset, *stated = _list_stated(type)
    _require_stated(e, op, "offset", view.offset, offset)
    is_empty, low = "false", _widen(e, view.offset)
    high = low
    for axis, (size, stride) in enumerate(zip(view.sizes, view.strides)):
        e.require(e.emit(f"icmp sge i64 {size}, 0"), op, "has the size {}", size)
        _require_stated(e, op, f"size {axis}", size, stated[axis])
        if stated[axis] not in (0, 1):
            _require_stated(e, op, f"stride {axis}", stride, stated[rank + axis])
        is_empty = e.emit(f"or i1 {is_empty}, {e.emit(f'icmp eq i64 {size}, 0')}")
        span = e.emit(
            f"mul {WIDE} {e.emit(f'sub {WIDE} {_widen(e, size)}, 1')}, {_widen(e, stride)}"
        )
        low = e.emit(
            f"add {WIDE} {low}, {e.emit(f'call {WIDE} @llvm.smin({WIDE} {span}, {WIDE} 0)')}"
        )
        high = e.emit(
            f"add {WIDE} {high}, {e.emit(f'call {WIDE} @llvm.smax({WIDE} {span}, {WIDE} 0)')}"
        )
    is_inside = _are_below(e, [low, high], _widen(e, view.capacity))
    message = "is out of bounds: it reaches outside a buffer of {} elements"
    e.require(e.emit(f"or i1 {is_empty}, {is_inside}"), op, message, view.capacity)
    return view.pack(e, type)


def _are_below(e: Emitter, ends: Sequence[str], limit: str) -> str:
    first, last = (e.emit(f"icmp ult {WIDE} {end}, {limit}") for end in ends)
    return e.emit(f"and i1 {first}, {last}")


def _require_stated(e: Emitter, op: Operation, what: str, actual: str, stated: int | None) -> None:
    if stated is not None:
        message = f"has a wrong result type: its {what} is {{}}, and not {stated}"
        e.require(e.emit(f"icmp eq i64 {actual}, {stated}"), op, message, actual)


@print_memref_op.register
def _print_subview(op: memref.SubviewOp, e: Emitter) -> list[str]:
    source = Descriptor.unpack(e, op.source)
    starts, sizes = _mix(e, op.static_offsets, op.offsets), _mix(e, op.static_sizes, op.sizes)
    steps = _mix(e, op.static_strides, op.strides)
    if not len(starts) == len(sizes) == len(steps) == len(source.sizes):
        raise Error("memref.subview needs an offset, a size and a stride for each axis")
    for axis, (start, size, step, whole) in enumerate(zip(starts, sizes, steps, source.sizes)):
        span = e.emit(f"mul {WIDE} {e.emit(f'sub {WIDE} {_widen(e, size)}, 1')}, {_widen(e, step)}")
        ends = _widen(e, start), e.emit(f"add {WIDE} {_widen(e, start)}, {span}")
        fits = e.emit(
            f"or i1 {e.emit(f'icmp eq i64 {size}, 0')}, {_are_below(e, ends, _widen(e, whole))}"
        )
        which = f"axis {axis} of {_name(op.source)}"
        message = f"is out of bounds: from {{}}, it runs past {which}, which has length {{}}"
        e.require(fits, op, message, start, whole)

    kept, shape = list[int](), op.result.type.get_shape()
    for axis, size in enumerate(op.static_sizes.get_values()):
        if size != 1 or shape[len(kept) :][:1] == (1,) or len(shape) == len(sizes):
            kept.append(axis)  # The result may lack axes of length 1.
    strides = [e.emit(f"mul i64 {source.strides[axis]}, {steps[axis]}") for axis in kept]
    view = replace(
        source,
        offset=source.find_offset(e, starts),
        sizes=[sizes[axis] for axis in kept],
        strides=strides,
    )
    return [_make_view(e, op, view)]


@print_memref_op.register
def _print_reinterpret_cast(op: memref.ReinterpretCastOp, e: Emitter) -> list[str]:
    offsets = _mix(e, op.static_offsets, op.offsets)
    if len(offsets) != 1:
        raise Error("memref.reinterpret_cast needs one offset")
    sizes, strides = _mix(e, op.static_sizes, op.sizes), _mix(e, op.static_strides, op.strides)
    view = replace(Descriptor.unpack(e, op.source), offset=offsets[0], sizes=sizes, strides=strides)
    return [_make_view(e, op, view)]


@print_memref_op.register
def _print_cast(op: memref.CastOp, e: Emitter) -> list[str]:
    return [_make_view(e, op, Descriptor.unpack(e, op.source))]


def _read_groups(
    op: memref.CollapseShapeOp | memref.ExpandShapeOp, rank: int
) -> list[tuple[int, ...]]:
    groups = list(attr_value(op.reassociation))
    if groups and [axis for group in groups for axis in group] != list(range(rank)):
        raise Error(f"{op.name} must list each of the {rank} axes once")
    return groups


@print_memref_op.register
def _print_collapse_shape(op: memref.CollapseShapeOp, e: Emitter) -> list[str]:
    source, shape = Descriptor.unpack(e, op.src), _type_of(op.src).get_shape()
    sizes, strides = list[str](), list[str]()
    for group in _read_groups(op, len(shape)):
        innermost, *outer = [axis for axis in reversed(group) if shape[axis] != 1] or group
        size, stride = source.sizes[innermost], source.strides[innermost]
        for axis in (axis for axis in outer if shape[axis] != 1):
            is_next = e.emit(
                f"icmp eq i64 {source.strides[axis]}, {e.emit(f'mul i64 {size}, {stride}')}"
            )
            e.require(is_next, op, "joins axes that are apart in memory")
            size = e.emit(f"mul i64 {size}, {source.sizes[axis]}")
        sizes.append(size)
        strides.append(stride)
    return [_make_view(e, op, replace(source, sizes=sizes, strides=strides))]


@print_memref_op.register
def _print_expand_shape(op: memref.ExpandShapeOp, e: Emitter) -> list[str]:
    source, sizes = Descriptor.unpack(e, op.src), _mix(e, op.static_output_shape, op.output_shape)
    strides = ["1"] * len(sizes)
    for group, whole, stride in zip(_read_groups(op, len(sizes)), source.sizes, source.strides):
        count = "1"
        for axis in reversed(group):
            strides[axis] = e.emit(f"mul i64 {stride}, {count}")
            count = e.emit(f"mul i64 {count}, {sizes[axis]}")
        e.require(
            e.emit(f"icmp eq i64 {count}, {whole}"), op, "makes {} elements of {}", count, whole
        )
    return [_make_view(e, op, replace(source, sizes=sizes, strides=strides))]


@print_memref_op.register
def _print_metadata(op: memref.ExtractStridedMetaDataOp, e: Emitter) -> list[str]:
    source = Descriptor.unpack(e, op.source)
    if len(op.sizes) != len(source.sizes):
        raise Error(f"{op.name} gives a size and a stride for each axis")
    start = _make_view(e, op, replace(source, offset="0", sizes=[], strides=[]))
    return [start, source.offset, *source.sizes, *source.strides]


@print_memref_op.register
def _print_dim(op: memref.DimOp, e: Emitter) -> list[str]:
    sizes, axis, size = Descriptor.unpack(e, op.source).sizes, e.values[op.index], "0"
    e.require(
        e.emit(f"icmp ult i64 {axis}, {len(sizes)}"),
        op,
        "asks for axis {}, which is not there",
        axis,
    )
    for i, each in enumerate(sizes):
        size = e.emit(f"select i1 {e.emit(f'icmp eq i64 {axis}, {i}')}, i64 {each}, i64 {size}")
    return [size]
