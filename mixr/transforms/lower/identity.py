"""Tell which kernel ops are equal, and give each the key under which its tuning is stored.

The key is part of the tuning file's format. It is a digest of the op's properties as format 1
spells them, with axes named by position. So it depends neither on the names of axes and values nor
on how the dialect prints, and winners that an earlier release stored are still found.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from mixr.algebra.formula import Formula
from mixr.dialects import host, kernel
from mixr.dialects.kernel.attributes import PredicateAttr
from mixr.dialects.kernel.scope import REDUCED, AxisScope
from mixr.dialects.syntax import type_of
from mixr.frontend.mlir.upgrade.kernel import RELEASED_GROUPS


@dataclass(frozen=True)
class KernelIdentity:
    """An identity describes a kernel op apart from the buffers that it is given."""

    code: str
    """This is the same for equal kernels, which can share one loop nest."""
    keys: tuple[str, ...]
    """Its tuning may be stored under any of these. They ignore what changes no schedule."""
    buffers: list[SSAValue]

    @property
    def key(self) -> str:
        """New tuning is stored under this key."""
        return self.keys[0]

    @staticmethod
    def compute(op: kernel.KernelOp) -> KernelIdentity:
        speller, ops = _Speller(op), list(op.walk())
        written, buffers = _compute_digest(op, ops, speller, {})
        keys = (written,)
        if exact_adds := _find_exact_adds(ops):
            keys = (_compute_digest(op, ops, speller, exact_adds)[0], written)
        guards = speller.spell_checks(op.predicate) if isinstance(op, kernel.ContractionOp) else ""
        return KernelIdentity(f"{written} {guards}", keys, buffers)


_spell_type = lru_cache(maxsize=256)(str)


def _find_exact_adds(ops: Iterable[Operation]) -> dict[Operation, arith.NegfOp]:
    """Find each `a - (-b)`, which is how fusion keeps `a + b` from becoming a multiply-add."""
    return {
        op: op.rhs.owner
        for op in ops
        if isinstance(op, arith.SubfOp) and isinstance(op.rhs.owner, arith.NegfOp)
    }


def _compute_digest(
    op: kernel.KernelOp,
    ops: list[Operation],
    speller: _Speller,
    as_adds: Mapping[Operation, arith.NegfOp],
) -> tuple[str, list[SSAValue]]:
    """Return the digest of an op, and its buffers in the order of their first use."""
    folded = {x for x in as_adds.values() if all(u.operation in as_adds for u in x.result.uses)}
    numbers: dict[SSAValue, int] = {}
    buffers: list[SSAValue] = []
    digest = hashlib.sha256()
    for inner in ops:
        if inner is not op and inner.parent is not None:
            for argument in inner.parent.args:
                numbers.setdefault(argument, len(numbers))
        if inner in folded:
            continue
        name, operands = inner.name, list(inner.operands)
        if inner in as_adds:
            name, operands[1] = arith.AddfOp.name, as_adds[inner].operand
        for value in operands:
            if value not in numbers:
                numbers[value] = len(numbers)
                buffers.append(value)
        properties = sorted(f"{k}={v}" for k, v in speller.spell_properties(inner).items())
        entry = (
            name,
            properties,
            [numbers[v] for v in operands],
            *map(_spell_type, inner.result_types),
        )
        digest.update(repr(entry).encode())
        for result in inner.results:
            numbers[result] = len(numbers)
    digest.update(repr([_spell_type(buffer.type) for buffer in buffers]).encode())
    digest.update(bytes(map(host.is_constant, buffers)).rstrip(b"\0"))
    for table in op.operands:  # A resize's schedule builds its taps and weights into the code.
        if isinstance(table.owner, host.ConstantOp):
            digest.update(table.owner.data.tobytes())
    return digest.hexdigest()[:32], buffers


_WITHOUT_FLAGS = ("arith.cmp", "arith.ext", "arith.trunc", "arith.select")
"""In format 1, the ops whose names begin so have no property but a comparison's predicate."""


class _Speller:
    """A speller writes the properties of one kernel's ops as format 1 does."""

    def __init__(self, op: kernel.KernelOp):
        self.names = {name: axis.name for name, axis in AxisScope(op.groups).variables.items()}

    def spell_properties(self, op: Operation) -> Mapping[str, object]:
        match op:
            case kernel.KernelOp():
                return self._spell_kernel(op)
            case kernel.LoadOp() | kernel.StoreOp():
                properties = {"at": f'"{self._spell_formula(op.offset.data)}"'}
                if op.predicate.data:
                    properties["guards"] = self.spell_checks(op.predicate)
                if isinstance(op, kernel.StoreOp) and op.combiner is not None:
                    properties["combiner"] = f'"{op.combiner.data.op_name}"'
                return properties
            case kernel.IndexOp():
                return {"at": f'"{self._spell_formula(op.index.data)}"'}
            case kernel.WithinOp():
                return {"guards": self.spell_checks(op.predicate)}
            case kernel.ReduceOp():
                over = _spell_list(f'"{self.names[axis.data]}"' for axis in op.over)
                return {"combiner": f'"{op.combiner.data.op_name}"', "over": over}
            case kernel.AtOp():
                return {"axis": f'"{self.names[op.axis.data]}"'}
            case _ if op.name.startswith(_WITHOUT_FLAGS):
                return {name: x for name, x in op.properties.items() if name == "predicate"}
            case _:
                return op.properties

    def spell_checks(self, predicate: PredicateAttr) -> str:
        return _spell_list(
            f'"0 <= {self._spell_formula(check.index.data)} < {check.limit.data}"'
            for check in predicate
        )

    def _spell_kernel(self, op: kernel.KernelOp) -> dict[str, object]:
        properties: dict[str, object] = {
            RELEASED_GROUPS.get(group, group): _spell_list(f"{a.size.data} : i64" for a in axes)
            for group, axes in op.groups.items()
            if axes.data or group != REDUCED
        }
        if isinstance(op, kernel.ContractionOp):
            properties["accumulator"] = type_of(op.accumulator)
            if op.FLAG in op.properties:
                properties[op.FLAG] = op.properties[op.FLAG]
        if isinstance(op, kernel.AttentionOp):
            properties["product_type"] = type_of(op.qk_type)
        if isinstance(op, kernel.ResampleOp):
            properties["taps"] = _spell_list(f"{count.static} : i64" for count in op.taps)
        if isinstance(op, kernel.OrderedOp):
            properties |= {name: x for name, x in op.properties.items() if name not in op.GROUPS}
        return properties

    def _spell_formula(self, formula: Formula) -> str:
        parts: list[str] = []
        for atom, coefficient in formula.terms:
            if isinstance(atom, str):
                text = self.names[atom]
            else:
                dividend = self._spell_formula(atom.dividend)
                if not atom.dividend.is_atom:
                    dividend = f"({dividend})"
                text = f"({dividend} {'%' if atom.operator == 'mod' else '//'} {atom.divisor})"
            parts.append(text if coefficient == 1 else f"{coefficient}*{text}")
        if formula.constant != 0 or not parts:
            parts.append(str(formula.constant))
        return " + ".join(parts).replace("+ -", "- ")


def _spell_list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"
