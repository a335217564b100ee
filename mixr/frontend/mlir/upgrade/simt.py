"""Earlier spellings of the ops of scheduled IR."""

from xdsl.dialects import vector
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, IntegerAttr, ModuleOp, i64
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import result_def, var_operand_def
from xdsl.rewriter import Rewriter
from xdsl.utils.hints import isa

from mixr.dialects import arithmetic, host, simt
from mixr.dialects.simt.base import register_dtype
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dialects.typed_op import TypedOp, blame, define_op, ints_prop, require, require_range


@define_op
class _IntegersOp(TypedOp):
    """This op is now a dense `arith.constant`."""

    name = "simt.integers"
    values = ints_prop()
    result = result_def()

    def verify_(self) -> None:
        dtype, count = register_dtype(self.result.type), len(self.values)
        is_whole = count == length_of(self.result.type) and not dtype.is_float
        require(is_whole, f"has {count} values for {self.result.type}")
        for value in self.values:
            require_range("a value", value, *dtype.limits)

    def build_replacement(self) -> tuple[list[Operation], SSAValue]:
        op = arithmetic.dense_constant(dtype_of(self.result.type), self.values)
        return [op], op.results[0]


@define_op
class _PickOp(TypedOp):
    """This op is now `vector.shuffle`. It took any number of operands, and scalars too."""

    name = "simt.pick"
    inputs = var_operand_def()
    elements = ints_prop()
    result = result_def()

    def verify_(self) -> None:
        dtype = register_dtype(self.result.type)
        for type in self.operand_types:
            require(register_dtype(type) is dtype, f"cannot make {self.result.type} from {type}")
        count, elements = sum(map(length_of, self.operand_types)), self.elements
        require(
            len(elements) == length_of(self.result.type) and all(0 <= e < count for e in elements),
            f"needs one of its {count} elements for each of the result's",
        )

    def build_replacement(self) -> tuple[list[Operation], SSAValue]:
        return arithmetic.shuffle_all(self.inputs, self.elements)


RELEASED_OPS: dict[str, type[Operation]] = {
    "simt.any_lane": simt.VoteAnyOp,
    "simt.await_earlier": simt.GridDependencyWaitOp,
    "simt.copy": simt.AsyncCopyOp,
    "simt.copy_commit": simt.AsyncCopyCommitOp,
    "simt.copy_wait": simt.AsyncCopyWaitOp,
    "simt.descriptor": simt.WgmmaDescriptorOp,
    "simt.integers": _IntegersOp,
    "simt.load_peer": simt.ClusterLoadOp,
    "simt.pick": _PickOp,
    "simt.set_registers": simt.SetMaxRegistersOp,
    "simt.uniform": simt.ReadFirstLaneOp,
}
RENAMED_PROPERTIES: dict[type[Operation], dict[str, str]] = {
    simt.AsyncCopyOp: {"places": "tile_offsets"},
    simt.SetMaxRegistersOp: {"grow": "increase"},
    simt.ShuffleXorOp: {"lanes": "lane_mask"},
    simt.TmaLoadOp: {"once": "evict_first", "taps": "im2col_offsets"},
    simt.WgmmaDescriptorOp: {"panel_bytes": "leading_byte_offset"},
    simt.WgmmaOp: {"inputs": "input_type"},
    host.LaunchOp: {"once": "init"},
}


def upgrade(module: ModuleOp) -> None:
    for op in list(module.walk()):
        if isinstance(op, _IntegersOp | _PickOp):
            _replace(op)
        elif isinstance(op, vector.ShuffleOp):
            _upgrade_mask(op)
        for old, new in RENAMED_PROPERTIES.get(type(op), {}).items():
            _rename_property(op, old, new)


def _replace(op: _IntegersOp | _PickOp) -> None:
    with blame(op):
        op.verify()
    ops, result = op.build_replacement()
    for new in ops:
        new.location = op.location
    Rewriter.replace_op(op, ops, [result])


def _upgrade_mask(op: vector.ShuffleOp) -> None:
    """Accept the list of integers that is the generic form of a mask in MLIR 19."""
    if isa(mask := op.properties.get("mask"), ArrayAttr[IntegerAttr]):
        op.properties["mask"] = DenseArrayBase.from_list(i64, [item.value.data for item in mask])


def _rename_property(op: Operation, old: str, new: str) -> None:
    """The parser has put the old name among the attributes, or in generic form the properties."""
    for found in op.attributes, op.properties:
        if old in found and new not in op.properties:
            op.properties[new] = found.pop(old)
