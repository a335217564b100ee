"""List every mutant of a lowered function, each of which differs from it in one place."""

import re
from dataclasses import dataclass
from itertools import chain

import numpy as np

FLOAT_OPERATORS = {
    "arith.addf": ["arith.subf", "arith.maximumf"],
    "arith.subf": ["arith.addf"],
    "arith.mulf": ["arith.divf", "arith.addf"],
    "arith.divf": ["arith.mulf"],
    "arith.maximumf": ["arith.minimumf", "arith.addf"],
    "arith.minimumf": ["arith.maximumf"],
    "arith.negf": ["math.absf"],
    "math.absf": ["arith.negf"],
    "math.exp": ["math.expm1"],
    "math.log": ["math.log1p"],
    "math.cos": ["math.sin"],
    "math.erf": ["math.tanh"],
    "math.tanh": ["math.erf"],
    "math.rsqrt": ["math.sqrt"],
    "math.floor": ["math.ceil", "math.roundeven"],
    "math.roundeven": ["math.floor"],
}
INTEGER_OPERATORS = {
    "arith.addi": ["arith.subi"],
    "arith.muli": ["arith.addi"],
    "arith.andi": ["arith.ori"],
    "arith.ori": ["arith.andi", "arith.xori"],
    "arith.maxsi": ["arith.minsi"],
    "arith.minsi": ["arith.maxsi"],
    "arith.minui": ["arith.maxui"],
    "arith.extsi": ["arith.extui"],
    "arith.sitofp": ["arith.uitofp"],
    "arith.fptosi": ["arith.fptoui"],
}
PREDICATES = {
    "oeq": ["oge", "une"],
    "ogt": ["oge", "olt"],
    "oge": ["ogt"],
    "olt": ["ole", "ogt"],
    "une": ["oeq"],
    "eq": ["sge", "ne"],
    "ne": ["eq"],
    "sgt": ["sge", "slt"],
    "sge": ["sgt", "slt"],
    "slt": ["sle", "sgt"],
}
EXTENTS = r"(?:\b[a-z]\w*: |\btaps\()(\d+)(?=[,)]| from)"
OFFSETS = r"kernel\.(?:load|store) [^\[\n]*\[([^\]]*)\]"
POSITIONS = r"kernel\.index (.*) :"
CHECKS = r"(0 <= [^<]* < \d+)"
AXES = r"(?<!\*)\b(?!floordiv\b|mod\b)[a-z]\w*"
TABLE_TYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "i32": np.int32,
    "i64": np.int64,
    "i8": np.int8,
}
TABLE_PLACES = 8


@dataclass(frozen=True)
class Mutant:
    kind: str
    start: int
    end: int
    new: str

    def apply(self, text):
        return text[: self.start] + self.new + text[self.end :]

    def describe(self, text):
        number = text.count("\n", 0, self.start)
        old, line = text[self.start : self.end], text.split("\n")[number].strip()
        return f"{self.kind} '{old[:30]}' -> '{self.new[:30]}' in line {number + 1}: {line[:110]}"


def list_mutants(text):
    """The module's first function is the lowered one, and its second is the reference."""
    lowered = text[: text.index("func.func", text.index("func.func") + 1)]
    finders = _constants, _tables, _extents, _strides, _guards, _operators, _flags
    return list(dict.fromkeys(mutant for find in finders for mutant in find(lowered)))


def _spell(value):
    return f"0x{int(np.float32(value).view(np.uint32)):08x}"


def _constants(text):
    for match in re.finditer(r"arith\.constant (\S+) : (\w+)", text):
        if match[2] == "f32":
            is_bits = match[1].startswith("0x")
            value = np.uint32(int(match[1], 16)).view(np.float32) if is_bits else float(match[1])
            if np.isinf(value):
                others = -value, 0, np.sign(value) * 8
            else:
                others = (1.001 * value, 1.06 * value, 2 * value, -value, 0) if value else (1e-3, 1)
            changed = map(_spell, others)
        else:
            changed = (str(int(match[1]) + step) for step in (-1, 1) if match[2][0] == "i")
        yield from (Mutant("constant", *match.span(1), new) for new in changed)


def _tables(text):
    """Change some elements of each table, the first and the last among them."""
    for match in re.finditer(r"host\.constant \{.*?dense<([^>]*)> : tensor<(?:\d+x)+(\w+)>", text):
        dtype = TABLE_TYPES[match[2]]
        if match[1].startswith('"'):
            table = np.frombuffer(bytes.fromhex(match[1][3:-1]), dtype)
        else:
            table = np.array(re.findall(r"[^\s,\[\]]+", match[1]), float).astype(dtype)
        for place in np.unique(np.linspace(0, table.size - 1, TABLE_PLACES).astype(int)):
            changed, old = table.copy(), table[place]
            changed[place] = old * 1.06 if table.dtype.kind == "f" else old + (-1 if old > 0 else 1)
            yield Mutant(f"constant {place} of", *match.span(1), f'"0x{changed.tobytes().hex()}"')


def _find_numbers(match):
    """Yield each number in the match's first group, with its place in the whole text."""
    for number in re.finditer(r"\b\d+\b", match[1]):
        yield int(number[0]), (match.start(1) + number.start(), match.start(1) + number.end())


def _extents(text):
    for match in re.finditer(EXTENTS, text):
        for extent, span in _find_numbers(match):
            for shorter in sorted({extent - 1, extent // 2} - {0}):
                yield Mutant("extent", *span, str(shorter))


def _strides(text):
    """Make each number of an offset smaller, and drop each axis that has no stride written."""
    for match in chain(re.finditer(OFFSETS, text), re.finditer(POSITIONS, text)):
        for number, span in _find_numbers(match):
            if number:
                yield Mutant("stride", *span, str(number - 1))
        for axis in re.finditer(AXES, match[1]):
            start = match.start(1) + axis.start()
            yield Mutant("stride", start, start + len(axis[0]), f"0*{axis[0]}")
    for match in re.finditer(POSITIONS, text):
        yield from (Mutant("stride", *match.span(1), f"{match[1]} {x} 1") for x in "+-")


def _guards(text):
    for match in re.finditer(CHECKS, text):
        for number, span in _find_numbers(match):
            for other in (number - 1, number + 1) if number else (1,):
                yield Mutant("guard", *span, str(other))
        for sign in re.finditer(r"- ?(?=[a-z(])", match[1]):  # Its factor of 1 is not written.
            end = match.start(1) + sign.end()
            yield from (Mutant("guard", end, end, f"{factor}*") for factor in (0, 2))


def _operators(text):
    for match in re.finditer(r"\b(?:arith|math)\.\w+", text):
        for other in (FLOAT_OPERATORS | INTEGER_OPERATORS).get(match[0], ()):
            yield Mutant("operator", *match.span(), other)
    for match in re.finditer(r"(?:kernel\.reduce|kernel\.store|\) by) (\w+)", text):
        for other in (FLOAT_OPERATORS | INTEGER_OPERATORS).get(f"arith.{match[1]}", ()):
            yield Mutant("operator", *match.span(1), other.removeprefix("arith."))
    for match in re.finditer(r"arith\.cmp[fi] (\w+),", text):
        yield from (Mutant("operator", *match.span(1), other) for other in PREDICATES[match[1]])
    for match in re.finditer(r"arith\.(?:subf|divf|select %\w+,) ((%\w+), (%\w+)) :", text):
        yield Mutant("operator", *match.span(1), f"{match[3]}, {match[2]}")
    for match in re.finditer(r"arith\.select %\w+, ((%\w+), (%\w+)) :", text):
        yield from (Mutant("operator", *match.span(1), f"{x}, {x}") for x in match.group(2, 3))


def _flags(text):
    """Drop each flag of a top-k or a scan, and each scatter's combiner."""
    for match in re.finditer(r" (?:descending|unsigned|exclusive|by \w+(?= initial))", text):
        yield Mutant("flag", *match.span(), "")
