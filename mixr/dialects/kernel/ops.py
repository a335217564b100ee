"""The kernel ops. Each is one launch: it declares axes, and computes over them in scalar regions.

`mixr.algebra.kernel_spec` says what each op means, and docs/kernel.md shows each with its IR.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

from xdsl.dialects.builtin import ArrayAttr, MemRefType, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from mixr.algebra import sizes
from mixr.dialects import host
from mixr.dialects.kernel.attributes import (
    ALWAYS,
    NO_AXES,
    AxisAttr,
    AxisGroup,
    PredicateAttr,
    SizeAttr,
    format_if_clause,
    parse_if_clause,
)
from mixr.dialects.kernel.scalar_ops import AtOp, IsKernel, YieldOp
from mixr.dialects.kernel.scope import REDUCED, AxisScope
from mixr.dialects.kernel.verify import (
    RegionRole,
    RegionVerifier,
    get_yielded_type,
    report,
    verify_axes,
)
from mixr.dialects.syntax import buffer_type, dtype_of
from mixr.dtypes import DType, f32, f64, i32, i64


class KernelOp(IRDLOperation):
    """A kernel op has one property for each group of axes, and one region for each role.

    Its syntax is `name group(axis: size, ...) ... clauses role(arguments) {region} ...`.
    """

    GROUPS: ClassVar[tuple[str, ...]]
    ROLES: ClassVar[tuple[RegionRole, ...]]

    traits = traits_def(IsKernel(), RecursiveMemoryEffect(), HasParent(FuncOp))

    @property
    def kind(self) -> str:
        """The kind is the name without its dialect, as a `perf_config` spells it."""
        return self.name.removeprefix("kernel.")

    @property
    def groups(self) -> dict[str, AxisGroup]:
        return {group: cast(AxisGroup, self.properties[group]) for group in self.GROUPS}

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        while True:
            start, group = parser.pos, parser.parse_optional_keyword_in(cls.GROUPS)
            if group is None:
                break
            if group in properties:
                parser.raise_error(f"the axes of {group} are declared twice", start)
            properties[group] = ArrayAttr(
                parser.parse_comma_separated_list(
                    parser.Delimiter.PAREN, lambda: AxisAttr.parse_short(parser)
                )
            )
        operands = cls.parse_clauses(parser, properties)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        return cls.create(
            operands=operands,
            properties=properties,
            attributes={} if attributes is None else dict(attributes.data),
            regions=[cls._parse_region(parser, role) for role in cls.ROLES],
        )

    @classmethod
    def parse_clauses(cls, parser: Parser, properties: dict[str, Attribute]) -> list[SSAValue]:
        """Parse what follows the axes into `properties`, and return the operands."""
        return []

    @classmethod
    def _get_label(cls, role: RegionRole) -> str | None:
        """Return the keyword before a region. An op's only region needs none."""
        return role.name if len(cls.ROLES) > 1 else None

    @classmethod
    def _parse_region(cls, parser: Parser, role: RegionRole) -> Region:
        start, word = parser.pos, parser.parse_optional_identifier()
        if word != cls._get_label(role):
            expected = f"the {role.name} region"
            if role is cls.ROLES[0]:
                expected += f", or axes of {', '.join(cls.GROUPS)}"
            parser.raise_error(f"expected {expected}", start)
        arguments = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_argument
        )
        region = parser.parse_region(arguments or [])
        if role.has_stores and not isinstance(region.blocks[-1].last_op, YieldOp):
            region.blocks[-1].add_op(YieldOp())
        return region

    def print(self, printer: Printer) -> None:
        for group, axes in self.groups.items():
            if axes.data:
                printer.print_string(f" {group}({', '.join(a.format_short() for a in axes)})")
        self.print_clauses(printer)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        for role, region in zip(self.ROLES, self.regions):
            if label := self._get_label(role):
                printer.print_string(f" {label}")
            if region.block.args:
                with printer.in_parens():
                    printer.print_list(region.block.args, printer.print_block_argument)
            printer.print_string(" ")
            printer.print_region(
                region, print_entry_block_args=False, print_block_terminators=not role.has_stores
            )

    def print_clauses(self, printer: Printer) -> None:
        """Print what `parse_clauses` reads."""

    def verify_(self) -> None:
        verify_axes(self.groups)
        verifier = RegionVerifier(self, AxisScope(self.groups))
        for role, region in zip(self.ROLES, self.regions):
            verifier.verify_region(region.block, role)
        self.verify_kind(verifier)

    def verify_kind(self, verifier: RegionVerifier) -> None:
        """Check the rules of this kind of kernel. Its regions are verified already."""


@irdl_op_definition
class MapReduceOp(KernelOp):
    """This kernel stores at each point of `rows` and `columns`, and may reduce each row.

    kernel.map_reduce rows(i: 300) columns(j: 256) reduced(r: 256) { ... }
    """

    name = "kernel.map_reduce"
    rows = prop_def(AxisGroup, default_value=NO_AXES)
    columns = prop_def(AxisGroup, default_value=NO_AXES)
    reduced = prop_def(AxisGroup, default_value=NO_AXES)
    body = region_def("single_block")

    GROUPS: ClassVar[tuple[str, ...]] = ("rows", "columns", REDUCED)
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("body", ("rows", "columns"), has_stores=True),
    )

    def __init__(self, groups: Mapping[str, AxisGroup], body: Region):
        super().__init__(properties=groups, regions=[body])


class ContractionOp(KernelOp):
    """A contraction sums products. A term of the first sum exists only where `predicate` is true."""

    predicate = prop_def(PredicateAttr, default_value=ALWAYS)

    FLAG: ClassVar[str]
    """This is the name of the op's one unit property."""

    @property
    def accumulator(self) -> DType:
        """The accumulator has the type of the epilogue's first argument."""
        return dtype_of(self.regions[-1].block.args[0].type)

    @classmethod
    def parse_clauses(cls, parser: Parser, properties: dict[str, Attribute]) -> list[SSAValue]:
        if parser.parse_optional_keyword(cls.FLAG):
            properties[cls.FLAG] = UnitAttr()
        properties["predicate"] = parse_if_clause(parser)
        return []

    def print_clauses(self, printer: Printer) -> None:
        if self.FLAG in self.properties:
            printer.print_string(f" {self.FLAG}")
        printer.print_string(format_if_clause(self.predicate))

    def verify_terms(self, verifier: RegionVerifier, *groups: str) -> None:
        """Check that the predicate depends only on the axes of the first sum's terms."""
        verifier.verify_predicate(self, self.predicate)
        allowed = {axis.axis_name.data for group in groups for axis in self.groups[group]}
        for name in (name for check in self.predicate for name in check.index.data.find_names()):
            if name not in allowed:
                raise VerifyException(
                    f"has a predicate that depends on {name}, which is not in {', '.join(groups)}"
                )


def _verify_product(lhs: Block, rhs: Block, accumulator: DType) -> None:
    factors = get_yielded_type(lhs), get_yielded_type(rhs)
    if accumulator not in (f32, f64, i32, i64):
        raise VerifyException(f"accumulates in f32, f64, i32 or i64, not in {accumulator}")
    if any(x.is_float != accumulator.is_float or x.bits > accumulator.bits for x in factors):
        raise VerifyException(
            f"cannot accumulate products of {factors[0]} and {factors[1]} in {accumulator}"
        )


@irdl_op_definition
class ContractOp(ContractionOp):
    """This kernel is a GEMM: its epilogue gets the sum over `k` of lhs * rhs.

    kernel.contract m(m: 256) n(n: 128) k(k: 512) lhs { ... } rhs { ... } epilogue(%acc: f32) { ... }
    """

    name = "kernel.contract"
    batch = prop_def(AxisGroup, default_value=NO_AXES)
    m = prop_def(AxisGroup, default_value=NO_AXES)
    n = prop_def(AxisGroup, default_value=NO_AXES)
    k = prop_def(AxisGroup, default_value=NO_AXES)
    tf32 = opt_prop_def(UnitAttr)
    lhs = region_def("single_block")
    rhs = region_def("single_block")
    epilogue = region_def("single_block")

    FLAG: ClassVar[str] = "tf32"
    GROUPS: ClassVar[tuple[str, ...]] = ("batch", "m", "n", "k")
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("lhs", ("batch", "m", "k")),
        RegionRole("rhs", ("batch", "n", "k")),
        RegionRole("epilogue", ("batch", "m", "n"), ("acc",), has_stores=True),
    )

    def __init__(
        self,
        groups: Mapping[str, AxisGroup],
        lhs: Region,
        rhs: Region,
        epilogue: Region,
        *,
        predicate: PredicateAttr = ALWAYS,
        tf32: bool = False,
    ):
        super().__init__(
            properties={**groups, "predicate": predicate, "tf32": UnitAttr() if tf32 else None},
            regions=[lhs, rhs, epilogue],
        )

    def verify_kind(self, verifier: RegionVerifier) -> None:
        self.verify_terms(verifier, *self.GROUPS)
        _verify_product(self.lhs.block, self.rhs.block, self.accumulator)
        types = {get_yielded_type(self.lhs.block), self.accumulator}
        if self.tf32 is not None and types != {f32}:
            raise VerifyException("can be tf32 only with f32 factors and an f32 accumulator")


@irdl_op_definition
class AttentionOp(ContractionOp):
    """This kernel is two GEMMs with a softmax, or nothing, between them, as in flash attention.

    kernel.attention batch(b: 4) seq_q(q: 197) head_dim_v(dv: 64) seq_kv(kv: 197) head_dim(d: 64)
        softmax query { ... } key { ... } value { ... } score(%qk: f32) { ... }
        epilogue(%acc: f32, %row_max: f32, %row_sum: f32) { ... }
    """

    name = "kernel.attention"
    batch = prop_def(AxisGroup, default_value=NO_AXES)
    seq_q = prop_def(AxisGroup, default_value=NO_AXES)
    head_dim_v = prop_def(AxisGroup, default_value=NO_AXES)
    seq_kv = prop_def(AxisGroup, default_value=NO_AXES)
    head_dim = prop_def(AxisGroup, default_value=NO_AXES)
    reduced = prop_def(AxisGroup, default_value=NO_AXES)
    softmax = opt_prop_def(UnitAttr)
    query = region_def("single_block")
    key = region_def("single_block")
    value = region_def("single_block")
    score = region_def("single_block")
    epilogue = region_def("single_block")

    FLAG: ClassVar[str] = "softmax"
    GROUPS: ClassVar[tuple[str, ...]] = (
        "batch",
        "seq_q",
        "head_dim_v",
        "seq_kv",
        "head_dim",
        REDUCED,
    )
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("query", ("batch", "seq_q", "head_dim")),
        RegionRole("key", ("batch", "seq_kv", "head_dim")),
        RegionRole("value", ("batch", "seq_kv", "head_dim_v")),
        RegionRole("score", ("batch", "seq_q", "seq_kv"), ("qk",)),
        RegionRole(
            "epilogue",
            ("batch", "seq_q", "head_dim_v"),
            ("acc", "row_max", "row_sum"),
            has_stores=True,
        ),
    )

    def __init__(
        self,
        groups: Mapping[str, AxisGroup],
        query: Region,
        key: Region,
        value: Region,
        score: Region,
        epilogue: Region,
        *,
        predicate: PredicateAttr = ALWAYS,
        softmax: bool,
    ):
        flag = UnitAttr() if softmax else None
        super().__init__(
            properties={**groups, "predicate": predicate, "softmax": flag},
            regions=[query, key, value, score, epilogue],
        )

    @property
    def qk_type(self) -> DType:
        """The first product accumulates in the type of the score region's argument."""
        return dtype_of(self.score.block.args[0].type)

    def verify_kind(self, verifier: RegionVerifier) -> None:
        self.verify_terms(verifier, "batch", "seq_q", "seq_kv", "head_dim")
        for op in self.walk():
            if isinstance(op, AtOp) and op.parent_region() in (self.query, self.epilogue):
                raise report(op, f"can be only in the key, value and score regions of {self.name}")
        _verify_product(self.query.block, self.key.block, self.qk_type)
        acc, *statistics = self.epilogue.block.args
        if self.accumulator not in (f32, f64) or any(x.type != acc.type for x in statistics):
            raise VerifyException("needs epilogue arguments that are all f32 or all f64")
        if (score := get_yielded_type(self.score.block)) is not self.accumulator:
            raise VerifyException(f"needs a score of type {self.accumulator}, not {score}")
        _verify_product(self.score.block, self.value.block, self.accumulator)
        if self.softmax is None and any(x.first_use is not None for x in statistics):
            raise VerifyException("has no row maximum or row sum to use, since it has no softmax")


@dataclass(frozen=True)
class TapTables:
    """These are the operands that resample one axis. A single tap has no weights."""

    count: SizeAttr
    first: SSAValue
    weights: SSAValue | None = None

    @property
    def operands(self) -> tuple[SSAValue, ...]:
        return (self.first,) if self.weights is None else (self.first, self.weights)


@irdl_op_definition
class ResampleOp(KernelOp):
    """This kernel is a separable filter: each output axis is made from one source axis.

    kernel.resample kept(i: 3) outputs(o: 4) sources(s: 2)
        taps(2 from %first by %weights : memref<4xi32>, memref<8xf32>)
        source { ... } epilogue(%acc: f32) { ... }
    """

    name = "kernel.resample"
    tables = var_operand_def(MemRefType)
    kept = prop_def(AxisGroup, default_value=NO_AXES)
    outputs = prop_def(AxisGroup, default_value=NO_AXES)
    sources = prop_def(AxisGroup, default_value=NO_AXES)
    taps = prop_def(ArrayAttr[SizeAttr])
    source = region_def("single_block")
    epilogue = region_def("single_block")

    GROUPS: ClassVar[tuple[str, ...]] = ("kept", "outputs", "sources")
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("source", ("kept", "sources")),
        RegionRole("epilogue", ("kept", "outputs"), ("acc",), has_stores=True),
    )

    def __init__(
        self,
        groups: Mapping[str, AxisGroup],
        taps: Sequence[TapTables],
        source: Region,
        epilogue: Region,
    ):
        super().__init__(
            operands=[[table for each in taps for table in each.operands]],
            properties={**groups, "taps": ArrayAttr(each.count for each in taps)},
            regions=[source, epilogue],
        )

    @property
    def tap_tables(self) -> list[TapTables]:
        """This list has the operands of each resampled axis."""
        tables = iter(self.tables)
        return [
            TapTables(count, next(tables), next(tables) if count.static > 1 else None)
            for count in self.taps
        ]

    @classmethod
    def parse_clauses(cls, parser: Parser, properties: dict[str, Attribute]) -> list[SSAValue]:
        counts: list[SizeAttr] = []
        tables: list[SSAValue] = []
        while parser.parse_optional_keyword("taps"):
            with parser.in_parens():
                start = parser.pos
                counts.append(SizeAttr.parse_short(parser))
                parser.parse_keyword("from")
                names = [parser.parse_unresolved_operand()]
                if counts[-1].static > 1:
                    parser.parse_keyword("by", " and the table of weights")
                    names.append(parser.parse_unresolved_operand())
                parser.parse_punctuation(":")
                types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
                tables += parser.resolve_operands(names, types, start)
        properties["taps"] = ArrayAttr(counts)
        return tables

    def print_clauses(self, printer: Printer) -> None:
        for taps in self.tap_tables:
            with printer.indented(2):
                printer.print_string(f"\ntaps({taps.count.format_short()} from ")
            printer.print_list(taps.operands, printer.print_operand, " by ")
            printer.print_string(" : ")
            printer.print_list([table.type for table in taps.operands], printer.print_attribute)
            printer.print_string(")")

    def verify_kind(self, verifier: RegionVerifier) -> None:
        if not len(self.outputs) == len(self.sources) == len(self.taps):
            raise VerifyException(
                f"needs as many outputs as sources and taps, but has {len(self.outputs)},"
                f" {len(self.sources)} and {len(self.taps)}"
            )
        needed = sum(2 if count.static > 1 else 1 for count in self.taps)
        if len(self.tables) != needed:
            raise VerifyException(f"needs {needed} tables for its taps, but has {len(self.tables)}")
        dtype, acc = get_yielded_type(self.source.block), dtype_of(self.epilogue.block.args[0].type)
        if acc is not dtype:
            raise VerifyException(f"gives its epilogue the source's {dtype}, not {acc}")
        for output, source, taps in zip(self.outputs, self.sources, self.tap_tables):
            _verify_table_types(output, taps, dtype)
            if isinstance(table := taps.first.owner, host.ConstantOp):
                first = table.data.view(dtype_of(taps.first.type).numpy)
                _verify_first_taps(first, output, source, taps.count.static)


def _verify_table_types(output: AxisAttr, taps: TapTables, dtype: DType) -> None:
    name, length, count = output.axis_name.data, output.size.data, taps.count.static
    if count < 1:
        raise VerifyException(f"needs at least one tap for {name}")
    if taps.first.type not in (buffer_type(i32, length), buffer_type(i64, length)):
        raise VerifyException(
            f"needs {length} first taps of i32 or i64 for {name}, but has {taps.first.type}"
        )
    if taps.weights is None:
        return
    if dtype not in (f32, f64):
        raise VerifyException(f"mixes taps in f32 or f64, but its source is {dtype}")
    if taps.weights.type != buffer_type(dtype, count * length):
        raise VerifyException(
            f"needs {count} rows of {length} {dtype} weights for {name}, but has {taps.weights.type}"
        )


def _verify_first_taps(first: Any, output: AxisAttr, source: AxisAttr, count: int) -> None:
    """Schedules keep a sliding window of source rows, so the taps must never move back."""
    name, low, high = output.axis_name.data, 1 - count, source.size.data - 1
    if (backwards := first[1:] < first[:-1]).any():
        at = int(backwards.argmax()) + 1
        raise VerifyException(
            f"needs first taps that never decrease, but at {name} = {at}"
            f" they go from {first[at - 1]} to {first[at]}"
        )
    if int(first[0]) < low or not sizes.is_at_most(int(first[-1]), high):
        raise VerifyException(
            f"needs first taps from {low} to {high} for {name}, but has {first[0]} to {first[-1]}"
        )
