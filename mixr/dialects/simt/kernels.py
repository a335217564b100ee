"""A kernel function: its attributes, and the rules that hold for its body as a whole."""

import re
from functools import lru_cache
from itertools import takewhile

from xdsl.dialects import arith, math, scf, vector
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IntegerAttr,
    MemRefType,
    StringAttr,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation

from mixr import targets
from mixr.dialects import arithmetic
from mixr.dialects.simt.base import (
    MAX_THREADS,
    KernelInfo,
    SimtOp,
    register_dtype,
    require_buffer,
)
from mixr.dialects.simt.core import ScratchOp
from mixr.dialects.simt.nvidia import ClusterBarrierOp, HopperOp, cluster_size
from mixr.dialects.simt.tma import TensorMapType, TmaLoadOp
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of, type_of
from mixr.dialects.typed_op import blame, require, require_range
from mixr.dtypes import f32, f64, i32, i64

TARGET = "mixr.target"
THREADS = "simt.threads"
SCRATCH_BYTES = "simt.scratch_bytes"
MIN_BLOCKS = "simt.min_blocks"
"""A multiprocessor must hold so many blocks and no more, so their threads share its registers."""
FACTS = {name: f"simt.{name}" for name in ("config", "operations", "bytes", "unit", "joins")}
"""The attributes that only reports use: a kernel's schedule, the least work that it must do, and how
many further kernel ops it joins."""
SIZE_TYPE = type_of(i64)
MAX_CPU_SCRATCH_BYTES = 2**40
MAX_VECTOR_LENGTH = 2**16
"""No schedule comes near this. It bounds the text that a back end prints for one op."""

_REQUIRED = {TARGET: StringAttr, THREADS: IntegerAttr, SCRATCH_BYTES: IntegerAttr}
_OPTIONAL = dict(
    zip(FACTS.values(), (StringAttr, IntegerAttr, IntegerAttr, StringAttr, IntegerAttr))
)
_OPTIONAL[MIN_BLOCKS] = IntegerAttr
_ONLY_MOVE_FLOATS = (
    arith.BitcastOp,
    arith.ConstantOp,
    arith.ExtFOp,
    arith.SelectOp,
    arith.TruncFOp,
    vector.BroadcastOp,
    vector.ExtractOp,
    vector.ShuffleOp,
)
"""These ops also take floats that the target lacks. `expand-math` spells out the conversions."""


def is_kernel(op: Operation) -> bool:
    return isinstance(op, FuncOp) and THREADS in op.attributes


def count_size_parameters(kernel: FuncOp) -> int:
    """Count a kernel's last parameters, of type i64, to which each launch gives values of sizes."""
    return len([*takewhile(lambda type: type == SIZE_TYPE, reversed(kernel.body.block.arg_types))])


def read_kernel_info(kernel: FuncOp) -> KernelInfo:
    target = targets.get_target(get_attr(kernel, TARGET), location_of(kernel))
    return KernelInfo(target, get_attr(kernel, THREADS), get_attr(kernel, SCRATCH_BYTES))


def verify_kernel(kernel: FuncOp) -> None:
    """Check what the back ends assume of a kernel, each of whose ops is valid alone."""
    with blame(kernel, f"the kernel @{kernel.sym_name.data}"):
        info = _verify_attributes(kernel)
        _verify_signature(kernel, info)
    cluster = cluster_size(kernel)
    for op in kernel.body.walk():
        with blame(op):
            _verify_op(op, info)
            if isinstance(op, ClusterBarrierOp):
                require(
                    op.blocks == cluster,
                    f"is for {op.blocks} blocks, but an earlier one for {cluster}",
                )
            elif isinstance(op, TmaLoadOp) and op.multicast:
                require(
                    cluster == 2,
                    "can multicast only in a kernel with a simt.cluster_barrier for 2 blocks",
                )


def _verify_attributes(kernel: FuncOp) -> KernelInfo:
    for name, kind in (_REQUIRED | _OPTIONAL).items():
        given = kernel.attributes.get(name)
        if given is not None or name in _REQUIRED:
            what = "a string" if kind is StringAttr else "an integer"
            may_vary = kind is IntegerAttr and name not in (THREADS, MIN_BLOCKS)
            is_size = may_vary and isinstance(given, SymbolicSizeAttr)
            require(is_size or isinstance(given, kind), f"needs {what} for {name}")
    info = read_kernel_info(kernel)
    if isinstance(gpu := info.target, targets.Gpu):
        require_range(THREADS, info.threads, gpu.warp_size, MAX_THREADS, multiple_of=gpu.warp_size)
        require_range(SCRATCH_BYTES, info.scratch_bytes, 0, gpu.shared_bytes_per_block)
        require_range(MIN_BLOCKS, get_attr(kernel, MIN_BLOCKS, 1), 1, MAX_THREADS // info.threads)
    else:
        require(info.threads == 1, f"has {THREADS} = {info.threads}, but a CPU task is one thread")
        require_range(SCRATCH_BYTES, info.scratch_bytes, 0, MAX_CPU_SCRATCH_BYTES)
    return info


def _verify_signature(kernel: FuncOp, info: KernelInfo) -> None:
    is_symbol = re.fullmatch(r"[A-Za-z_]\w*", kernel.sym_name.data, re.ASCII)
    require(
        is_symbol, "needs a name of letters, digits and underscores, as a symbol in machine code"
    )
    require(len(kernel.body.blocks) == 1, "needs a body of one block")
    require(
        not kernel.function_type.outputs.data, "cannot have results; it stores to its arguments"
    )
    for type in kernel.body.block.arg_types[: len(kernel.args) - count_size_parameters(kernel)]:
        if isinstance(type, TensorMapType):
            require(
                HopperOp.exists_on(info.target),
                f"takes a tensor map, but {info.target.name} has no TMA",
            )
        else:
            require_buffer(type)


def _verify_op(op: Operation, info: KernelInfo) -> None:
    is_control_flow = isinstance(op, scf.ForOp | scf.IfOp | scf.YieldOp | ReturnOp)
    is_known = is_control_flow or isinstance(op, SimtOp) or op.name in arithmetic.OPS
    require(is_known, "cannot be part of a simt kernel")
    if not isinstance(op, ScratchOp):
        for type in op.result_types:
            _require_register(type)
    if isinstance(op, SimtOp):
        require(op.exists_on(info.target), f"does not exist on {info.target.name}")
        op.verify_in(info)
    elif isinstance(op, scf.ForOp):
        _verify_loop(op)
    elif isinstance(op, scf.IfOp):
        _verify_branch(op)
    elif not is_control_flow:
        _verify_arithmetic(op, info.target)


@lru_cache(maxsize=1024)
def _require_register(type: Attribute) -> None:
    require(
        not isinstance(type, MemRefType | TensorMapType),
        f"cannot give a {type}: a kernel's buffers are its arguments and simt.scratch",
    )
    dtype = register_dtype(type)
    require(
        dtype is dtype.stored, f"needs signless integers of 1, 8, 16, 32 or 64 bits, not {type}"
    )
    require_range("a vector length", length_of(type), 1, MAX_VECTOR_LENGTH)


def _verify_loop(op: scf.ForOp) -> None:
    counter = op.lb.type
    require(str(counter) in (i32.name, i64.name), f"must count in i32 or i64, not {counter}")
    step = op.step.owner
    if isinstance(step, arith.ConstantOp):
        require(arithmetic.constant_value(step) > 0, "has a step that is not positive")


def _verify_branch(op: scf.IfOp) -> None:
    require(len(op.false_region.blocks) <= 1, "needs an else region of one block")
    require(op.false_region.blocks or not op.results, "has results, so it needs an else region")
    for region in op.regions:
        for block in region.blocks:
            require(not block.args, "cannot have block arguments")
            require(
                block.last_op and block.last_op.operand_types == op.result_types,
                "must yield the types of its results from both regions",
            )


def _verify_arithmetic(op: Operation, target: targets.Target) -> None:
    for type in op.operand_types:
        register_dtype(type)
    result = op.results[0].type
    if isinstance(op, arith.ConstantOp):
        require(not isinstance(op.value, DenseResourceAttr), "must list its values")
        if isinstance(op.value, DenseIntOrFPElementsAttr):
            count = len(op.value.data.data) / dtype_of(result).bytes
            require(count in (1, length_of(result)), f"has {count:g} values for {result}")
    elif isinstance(op, vector.BroadcastOp):
        require(length_of(op.source.type) == 1, f"needs a scalar, not {op.source.type}")
    elif isinstance(op, vector.ShuffleOp | vector.ExtractOp):
        count, mask = sum(map(length_of, op.operand_types)), arithmetic.shuffle_mask(op)
        require(len(mask) == length_of(result), "needs one constant position for each element")
        for position in mask:
            require_range("a position", position, 0, count - 1)
    elif isinstance(op, arith.ExtFOp | arith.TruncFOp):
        arithmetic.verify_resize(op, widens=isinstance(op, arith.ExtFOp))
    elif isinstance(op, math.Exp2Op):
        is_instruction = isinstance(target, targets.Gpu) and dtype_of(result) is f32
        require(is_instruction, "is an instruction of GPUs, for f32 only; use math.exp")
    if not isinstance(op, _ONLY_MOVE_FLOATS):
        for dtype in map(dtype_of, (*op.operand_types, result)):
            is_computed = not dtype.is_float or dtype in (f32, f64, *target.native_floats)
            require(is_computed, f"cannot compute in {dtype} on {target.name}; extend it to f32")
