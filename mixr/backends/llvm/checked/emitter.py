"""The state of printing checked LLVM IR: its names, its blocks, and its exits on an error."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType, MemRefType, Signedness
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.dialects.syntax import location_of
from mixr.dtypes import DTYPES, f32, f64
from mixr.support.errors import Error
from mixr.targets import Cpu

FLOATS = {"f64": "double", "f32": "float", "f16": "half", "bf16": "bfloat"}


@dataclass
class ModuleText:
    """This holds what the functions of one LLVM module share."""

    target: Cpu
    definitions: dict[str, None] = field(default_factory=dict)
    """These are its globals and declarations, each once."""
    globals: dict[Operation, str] = field(default_factory=dict)
    functions: dict[Operation, str | None] = field(default_factory=dict)
    """This has the type and the name of each function, or None while it is being printed."""
    allocation_count: int = 0

    def type_of(self, type: Attribute) -> str:
        """Return an LLVM type. A float that the processor lacks is carried as its bits."""
        if isinstance(type, IndexType):
            return "i64"
        if isinstance(type, IntegerType):
            if type.signedness.data == Signedness.SIGNLESS and 0 < type.bitwidth <= 64:
                return f"i{type.bitwidth}"
        elif isinstance(type, AnyFloat) and (dtype := DTYPES.get(str(type))):
            is_native = dtype in (f32, f64, *self.target.native_floats)
            return FLOATS[dtype.name] if is_native else f"i{8 * dtype.bytes}"
        elif isinstance(type, MemRefType) and not isinstance(type.element_type, MemRefType):
            return f"{{ptr, i64, i1, i64{', i64, i64' * type.get_num_dims()}}}"
        raise Error(f"a loop nest cannot hold a value of type {type}")

    def add_bytes(self, data: bytes, is_constant: bool = True) -> str:
        """Return the name of a new global that holds some bytes."""
        name, kind = f"@data{len(self.definitions)}", "constant" if is_constant else "global"
        escaped = "\\" + data.hex("\\") if data else ""
        self.definitions[f'{name} = private {kind} [{len(data)} x i8] c"{escaped}", align 8'] = None
        return name


class Emitter:
    """Collects the instructions of one function, which returns a struct that starts with `true`.

    After an error it writes a report and returns zeros. Variables are allocas, which LLVM promotes.
    """

    def __init__(self, module: ModuleText, return_type: str):
        self.module, self.return_type = module, return_type
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.values: dict[SSAValue, str] = {}
        self.slots: dict[SSAValue, str] = {}
        """For each buffer on the heap, this is the field of the state that holds it."""
        self._numbers = itertools.count()

    def type_of(self, value: SSAValue) -> str:
        return self.module.type_of(value.type)

    def typed(self, value: SSAValue) -> str:
        return f"{self.type_of(value)} {self.values[value]}"

    def new_name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def emit(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        self.lines.append(f"{(name := self.new_name('%v'))} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def reserve(self, type: str) -> str:
        """Return the address of room on the stack."""
        self.allocas.append(f"{(name := self.new_name('%slot'))} = alloca {type}, align 8")
        return name

    def field(self, offset: int) -> str:
        """Return the address of a field of the call's state."""
        return self.emit(f"getelementptr i8, ptr %state, i64 {offset}")

    def leave_unless(self, condition: str, before: Sequence[str] = ()) -> None:
        """Return with a failure, after some instructions, if a condition is false."""
        passed, failed = self.new_name("passed"), self.new_name("failed")
        self.do(f"br i1 {condition}, label %{passed}, label %{failed}")
        self.start(failed)
        self.lines += [*before, f"ret {self.return_type} zeroinitializer"]
        self.start(passed)

    def require(self, condition: str, op: Operation, message: str, *numbers: str) -> None:
        """Report an error at an op if a condition is false. Each {} in the message takes an i64."""
        text = f"{location_of(op) or ''}\n{op.name} ".replace("%", "%%")
        text += message.replace("%", "%%").replace("{}", "%lld")
        format = self.module.add_bytes(text.encode(errors="replace") + b"\0")
        first, second = (*numbers, "0", "0")[:2]
        report = f"call void @report(ptr %state, ptr {format}, i64 {first}, i64 {second})"
        self.leave_unless(condition, [report])

    def literal(self, type: Attribute, value: int | float) -> str:
        llvm_type = self.module.type_of(type)
        if not isinstance(type, AnyFloat):
            return str(bool(value)).lower() if llvm_type == "i1" else str(value)
        dtype = DTYPES[str(type)]
        if dtype in (f32, f64):  # LLVM writes both as the bits of a double.
            return f"0x{struct.pack('>d', value).hex()}"
        bits = int(np.array(value).astype(dtype.numpy).view(f"uint{8 * dtype.bytes}"))
        prefix = {"half": "0xH", "bfloat": "0xR"}.get(llvm_type)
        return f"{prefix}{bits:04X}" if prefix else str(bits)
