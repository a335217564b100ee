"""The kernel ops in which the order of positions counts: a top-k, a scan and a scatter.

A position in a group of several axes counts through them in row-major order.
"""

from collections.abc import Mapping
from typing import ClassVar

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, region_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import TopK
from mixr.algebra.sizes import is_symbolic
from mixr.dialects.kernel.attributes import NO_AXES, AxisGroup, CombinerAttr
from mixr.dialects.kernel.ops import KernelOp
from mixr.dialects.kernel.scalar_ops import verify_combiner
from mixr.dialects.kernel.verify import RegionRole, RegionVerifier
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType, i1, i32, i64


class OrderedOp(KernelOp):
    """The clauses of such an op are a combiner, if it has one, and then its flags."""

    FLAGS: ClassVar[tuple[str, ...]] = ()
    """These are the names of the op's unit properties."""
    TAKES_COMBINER: ClassVar[bool] = True

    def __init__(
        self,
        groups: Mapping[str, AxisGroup],
        *regions: Region,
        combiner: CombinerAttr | None = None,
        **flags: bool,
    ):
        properties: dict[str, Attribute] = {name: UnitAttr() for name in flags if flags[name]}
        if combiner is not None:
            properties["combiner"] = combiner
        super().__init__(properties={**groups, **properties}, regions=regions)

    @classmethod
    def parse_clauses(cls, parser: Parser, properties: dict[str, Attribute]) -> list[SSAValue]:
        if cls.TAKES_COMBINER and parser.parse_optional_keyword("by"):
            properties["combiner"] = CombinerAttr(CombinerAttr.parse_parameter(parser))
        for flag in cls.FLAGS:
            if parser.parse_optional_keyword(flag):
                properties[flag] = UnitAttr()
        return []

    def print_clauses(self, printer: Printer) -> None:
        if isinstance(combiner := self.properties.get("combiner"), CombinerAttr):
            printer.print_string(f" by {combiner.data}")
        for flag in self.FLAGS:
            if flag in self.properties:
                printer.print_string(f" {flag}")

    def verify_argument(self, number: int, dtype: DType) -> None:
        """Check the type of one of the epilogue's arguments."""
        name, given = self.ROLES[-1].arguments[number], self.regions[-1].block.args[number]
        if dtype_of(given.type) is not dtype:
            raise VerifyException(f"gives its epilogue a %{name} of {dtype}, not {given.type}")


@irdl_op_definition
class TopKOp(OrderedOp):
    """This kernel sorts each row's candidates, and its epilogue gets the first few.

    kernel.topk rows(i: 8) ranks(k: 50) candidates(c: 32000) descending
        source { ... } epilogue(%value: f16, %position: i32) { ... }
    """

    name = "kernel.topk"
    rows = prop_def(AxisGroup, default_value=NO_AXES)
    ranks = prop_def(AxisGroup, default_value=NO_AXES)
    candidates = prop_def(AxisGroup, default_value=NO_AXES)
    descending = opt_prop_def(UnitAttr)
    unsigned = opt_prop_def(UnitAttr)
    source = region_def("single_block")
    epilogue = region_def("single_block")

    FLAGS: ClassVar[tuple[str, ...]] = ("descending", "unsigned")
    TAKES_COMBINER: ClassVar[bool] = False
    GROUPS: ClassVar[tuple[str, ...]] = ("rows", "ranks", "candidates")
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("source", ("rows", "candidates")),
        RegionRole("epilogue", ("rows", "ranks"), ("value", "position"), has_stores=True),
    )

    def verify_kind(self, verifier: RegionVerifier) -> None:
        count, length = (num_points(verifier.scope.groups[x]) for x in ("ranks", "candidates"))
        for (wanted, given), where in verifier.bind_samples((count, length)):
            if wanted > given:
                raise VerifyException(f"cannot take {count} of {length} candidates{where}")
        dtype = verifier.yielded["source"].type
        if dtype.bits < (16 if dtype.is_float else 8):
            raise VerifyException(f"cannot rank values of {dtype}; extend them first")
        if dtype.is_float and self.unsigned is not None:
            raise VerifyException(f"can be unsigned only with integers, not with {dtype}")
        self.verify_argument(0, dtype)
        self.verify_argument(1, TopK.choose_position_type(length))


@irdl_op_definition
class ScanOp(OrderedOp):
    """This kernel's epilogue gets the combination of a row's elements up to its own position.

    kernel.scan rows(i: 64) scanned(j: 1000) by addf exclusive
        source { ... } epilogue(%acc: f32) { ... }
    """

    name = "kernel.scan"
    rows = prop_def(AxisGroup, default_value=NO_AXES)
    scanned = prop_def(AxisGroup, default_value=NO_AXES)
    combiner = prop_def(CombinerAttr)
    exclusive = opt_prop_def(UnitAttr)
    source = region_def("single_block")
    epilogue = region_def("single_block")

    FLAGS: ClassVar[tuple[str, ...]] = ("exclusive",)
    GROUPS: ClassVar[tuple[str, ...]] = ("rows", "scanned")
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("source", GROUPS),
        RegionRole("epilogue", GROUPS, ("acc",), has_stores=True),
    )

    def verify_kind(self, verifier: RegionVerifier) -> None:
        dtype = verifier.yielded["source"].type
        _verify_element_type(dtype)
        verify_combiner(self.combiner, dtype)
        self.verify_argument(0, dtype)


@irdl_op_definition
class ScatterOp(OrderedOp):
    """This kernel's epilogue gets each element of `initial`, after the updates that name it.

    kernel.scatter targets(t: 4096) updates(u: 100) columns(j: 128) by addf
        initial { ... } position { ... } update { ... } epilogue(%acc: f32) { ... }
    """

    name = "kernel.scatter"
    batch = prop_def(AxisGroup, default_value=NO_AXES)
    targets = prop_def(AxisGroup, default_value=NO_AXES)
    updates = prop_def(AxisGroup, default_value=NO_AXES)
    columns = prop_def(AxisGroup, default_value=NO_AXES)
    combiner = opt_prop_def(CombinerAttr)
    initial = region_def("single_block")
    position = region_def("single_block")
    update = region_def("single_block")
    epilogue = region_def("single_block")

    GROUPS: ClassVar[tuple[str, ...]] = ("batch", "targets", "updates", "columns")
    ROLES: ClassVar[tuple[RegionRole, ...]] = (
        RegionRole("initial", ("batch", "targets", "columns")),
        RegionRole("position", ("batch", "updates")),
        RegionRole("update", ("batch", "updates", "columns")),
        RegionRole("epilogue", ("batch", "targets", "columns"), ("acc",), has_stores=True),
    )

    def verify_kind(self, verifier: RegionVerifier) -> None:
        initial, position, update = verifier.yielded.values()
        _verify_element_type(initial.type)
        if update.type is not initial.type:
            raise VerifyException(f"cannot update {initial.type} values by {update.type} ones")
        if self.combiner is not None:
            verify_combiner(self.combiner, initial.type)
        self.verify_argument(0, initial.type)
        if position.type not in (i32, i64):
            raise VerifyException(f"needs a position of type i32 or i64, not {position.type}")
        last = num_points(verifier.scope.groups["targets"]) - 1
        if not is_symbolic(last):
            last = min(last, int(position.type.limits[1]))
        if verifier.may_exceed(position, last):
            raise VerifyException(
                f"has a position that may be past its targets; clamp it by arith.minui with {last}"
            )


def _verify_element_type(dtype: DType) -> None:
    if dtype is i1:
        raise VerifyException("cannot accumulate values of i1; extend them first")
