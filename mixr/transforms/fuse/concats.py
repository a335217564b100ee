"""Choose the concats whose parts are written in place, by the kernels that compute them.

Such a concat has a buffer but no kernel. One that is a run of another's parts lives in the other's
buffer, so each layer of a DenseNet writes its features once, however many concats they are in.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from xdsl.ir import SSAValue

from mixr.algebra.hints import hint
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import OwnKernel
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.views import find_users_through_views
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.layouts import Images
from mixr.transforms.fuse.structure import skip_views
from mixr.transforms.kernel.siblings import MAX_DISTANCE, MAX_PARTS_OF_ONE_MEMORY

MAX_PARTS = 2048
"""With its inner concats opened, a concat that is written in place has at most so many."""
MAX_WRITES = 4
"""A value is written in place into at most so many buffers."""
VECTOR_BYTES = 16
"""Each part must start at a multiple of this, or its writer would lose its vector stores."""

Origin = tuple[int, ...]
"""An origin is where a part's first element is in a larger tensor."""


@dataclass
class ConcatPlan:
    in_place: set[SSAValue] = field(default_factory=set)
    homes: dict[SSAValue, tuple[SSAValue, Origin]] = field(default_factory=dict)
    """Each of these concats is read from inside a larger one."""


def walk_parts(op: mx.ConcatOp, origin: Origin) -> Iterator[tuple[SSAValue, Origin]]:
    """Yield the parts of a concat that have elements, and after an inner concat its own parts."""
    stack = [(op.result, origin)]
    while stack:
        value, origin = stack.pop()
        if value is not op.result:
            yield value, origin
        if isinstance(concat := value.owner, mx.ConcatOp):
            corner, placed = list(origin), []
            for part in concat.parts:
                if shaped(part).count != 0:
                    placed.append((part, tuple(corner)))
                corner[concat.along] += shaped(part).shape[concat.along]
            stack += reversed(placed)


def plan_concats(
    ops: Sequence[mx.TensorOp],
    images: Images,
    apart: Collection[SSAValue],
    placed: Collection[SSAValue | None],
) -> ConcatPlan:
    """Plan a graph's concats, from the last to the first.

    Those that are `apart` get no home. Those that are `placed` in an argument's memory are left out.
    """
    concats = [op for op in ops if isinstance(op, mx.ConcatOp) and op.type.count != 0]
    concats = [op for op in concats if op.result not in placed]
    plan, writes = ConcatPlan(), Counter[SSAValue]()
    produced = _find_produced_values(ops) if concats else set[SSAValue]()
    longest: dict[tuple[SSAValue, int], mx.ConcatOp] = {}
    for op in reversed(concats):
        value, key = op.result, (op.parts[0], op.along)
        longer = longest.get(key)
        if longer and tuple(longer.parts[: len(op.parts)]) == tuple(op.parts):
            plan.homes.setdefault(value, _find_home(plan, longer.result))
        if value in plan.homes and (value in apart or _loses_im2col(value, plan.homes[value][1])):
            del plan.homes[value]
        if value not in plan.homes:
            parts = list(islice(walk_parts(op, (0,) * op.type.rank), MAX_PARTS + 1))
            leaves = [part for part, _ in parts if not isinstance(part.owner, mx.ConcatOp)]
            uses = Counter(leaves)
            if len(parts) > MAX_PARTS or any(writes[v] + n > MAX_WRITES for v, n in uses.items()):
                continue
            if not _is_aligned(op, parts, images.get(value, 0)) or not _pays(op, leaves, produced):
                continue
            writes.update(uses)
            for part, origin in parts:
                if isinstance(part.owner, mx.ConcatOp) and part not in placed:
                    plan.homes.setdefault(part, (value, origin))
        plan.in_place.add(value)
        longest.setdefault(key, op)
    return plan


def _find_home(plan: ConcatPlan, value: SSAValue) -> tuple[SSAValue, Origin]:
    return plan.homes.get(value, (value, (0,) * shaped(value).rank))


def _loses_im2col(value: SSAValue, origin: Origin) -> bool:
    """TMA reads a convolution's image only from the start of a buffer."""
    users = find_users_through_views(value)
    return any(i != 0 for i in origin) and any(isinstance(op, mx.AnyConvolutionOp) for op in users)


def _is_aligned(
    op: mx.ConcatOp, parts: Sequence[tuple[SSAValue, Origin]], channel_axes: int
) -> bool:
    """Tell whether each part is made of whole vectors, if it has only some of each innermost row."""
    longer = [axis for axis, n in enumerate(op.type.shape) if n > 1]
    inner = channel_axes or max(longer, default=0)
    lengths = {shaped(part).shape[inner] for part, _ in parts}
    if lengths == {op.type.shape[inner]}:
        return True
    return all(n * op.type.dtype.bytes % VECTOR_BYTES == 0 for n in lengths)


def _pays(op: mx.ConcatOp, leaves: Sequence[SSAValue], produced: Collection[SSAValue]) -> bool:
    """A part that no kernel stores anyway takes a launch, and any other saves a read and a write.

    Gathers of one shape share their launches, as a recommender's embeddings do. A kernel that copied
    them would make every gather for each of its elements.
    """
    saved = sum(2 * costs.estimate_move(shaped(leaf)) for leaf in leaves if leaf in produced)
    others = [leaf for leaf in leaves if leaf not in produced]
    gathers = Counter(shaped(x).count for x in others if _gathers_by_data(x))
    if len(gathers) > MAX_DISTANCE:  # Those of one size may be too far apart to be joined.
        gathers.clear()
    saved += costs.estimate_gathers(gathers.total(), hint(op.type.count))
    launches = len(others) - gathers.total()
    launches += sum(math.ceil(count / MAX_PARTS_OF_ONE_MEMORY) for count in gathers.values())
    return saved > costs.estimate_launches(launches)


def _gathers_by_data(value: SSAValue) -> bool:
    op = skip_views(value).owner
    return isinstance(op, mx.GatherOp) and not isinstance(
        skip_views(op.indices).owner, mx.LiteralOp
    )


def _find_produced_values(ops: Sequence[mx.TensorOp]) -> set[SSAValue]:
    """Find the values that the kernel of a product, a resize or a reduction is likely to store."""
    found: set[SSAValue] = set()
    for op in ops:
        if isinstance(op, mx.ElementwiseOp | mx.TransposeOp | mx.ReshapeOp):
            if any(v in found and shaped(v).count == op.type.count for v in op.operands):
                found.add(op.result)
        elif isinstance(op, mx.ContractionOp | OwnKernel | mx.ReduceOp | mx.SoftmaxOp):
            found.add(op.result)
    return found
