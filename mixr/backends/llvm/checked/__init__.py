"""Print a function of plain loop nests as LLVM IR for the host, with every access checked.

People and passes edit these nests, so nothing about them is trusted. The entry point is
`void name(void **buffers, void *state)`. `nest_state.py` gives the layout of the state, in which the
nest reports its first error.
"""

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp

from mixr.backends.llvm.checked.control import print_function
from mixr.backends.llvm.checked.emitter import Emitter, ModuleText
from mixr.backends.llvm.checked.loops import count_up
from mixr.backends.llvm.checked.memrefs import describe_buffer
from mixr.backends.nest_state import ALLOCATIONS, BUDGET, REPORT, REPORT_BYTES
from mixr.dialects import nests
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error
from mixr.targets import Cpu

SUPPORT = f"""
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @snprintf(ptr, i64, ptr, ...)

define internal void @report(ptr %state, ptr %format, i64 %a, i64 %b) cold noinline {{
  %text = getelementptr i8, ptr %state, i64 {REPORT}
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 {REPORT_BYTES}, ptr %format, i64 %a, i64 %b)
  ret void
}}

define internal void @release(ptr %state, ptr %slot) noinline {{
  %held = load {{ptr, i64}}, ptr %slot
  %memory = extractvalue {{ptr, i64}} %held, 0
  %bytes = extractvalue {{ptr, i64}} %held, 1
  call void @free(ptr %memory)
  store {{ptr, i64}} zeroinitializer, ptr %slot
  %budget = getelementptr i8, ptr %state, i64 {BUDGET}
  atomicrmw add ptr %budget, i64 %bytes monotonic
  ret void
}}

define internal noalias ptr @allocate(ptr %state, ptr %slot, i64 %count, i64 %size) noinline {{
  call void @release(ptr %state, ptr %slot)
  %budget = getelementptr i8, ptr %state, i64 {BUDGET}
  %left = load i64, ptr %budget
  %most = udiv i64 %left, %size
  %fits = icmp ule i64 %count, %most
  br i1 %fits, label %ask, label %refuse
ask:
  %bytes = mul i64 %count, %size
  %some = or i64 %bytes, 1
  %memory = call ptr @malloc(i64 %some)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %refuse, label %fill
fill:
  call void @llvm.memset(ptr %memory, i8 -1, i64 %bytes, i1 false)
  %half = insertvalue {{ptr, i64}} poison, ptr %memory, 0
  %held = insertvalue {{ptr, i64}} %half, i64 %bytes, 1
  store {{ptr, i64}} %held, ptr %slot
  %rest = sub i64 %left, %bytes
  store i64 %rest, ptr %budget
  ret ptr %memory
refuse:
  ret ptr null
}}"""


def print_nest(function: FuncOp, name: str, target: Cpu) -> tuple[str, int]:
    """Return the LLVM text of a nest with this entry point, and how many bytes its state needs."""
    module = ModuleText(target)
    try:
        signature = print_function(module, function)
    except Error as error:
        raise error.at(location_of(function)) from None

    e, arguments = Emitter(module, "void"), ["ptr %state"]
    inputs, results = nests.read_tensors(function)
    for i, (argument, tensor) in enumerate(zip(function.args, inputs + results)):
        assert isinstance(argument.type, MemRefType)
        base = e.emit(f"load ptr, ptr {e.emit(f'getelementptr ptr, ptr %buffers, i64 {i}')}")
        buffer = describe_buffer(base, argument.type, tensor.size, is_writable=i >= len(inputs))
        arguments.append(f"{e.type_of(argument)} {buffer.pack(e, argument.type)}")
    e.emit(f"call {signature}({', '.join(arguments)})")
    with count_up(e, [str(module.allocation_count)]) as (i,):
        slot = e.emit(f"getelementptr {{ptr, i64}}, ptr {e.field(ALLOCATIONS)}, i64 {i}")
        e.do(f"call void @release(ptr %state, ptr {slot})")
    entry = [
        f"define void @{name}(ptr %buffers, ptr %state) {{",
        *e.allocas,
        *e.lines,
        "ret void",
        "}",
    ]
    return "\n".join(
        [SUPPORT, *module.definitions, *entry]
    ), ALLOCATIONS + 16 * module.allocation_count
