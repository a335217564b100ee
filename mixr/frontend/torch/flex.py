"""Import `flex_attention` as one attention whose score is made of `score_mod` and `mask_mod`.

PyTorch traces both on scalars. Here they are imported on the scores and on `iota`, which broadcast.
The block mask decides as it does in Inductor: a full block is visible whatever `mask_mod` says, and a
block that is not listed is hidden.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from mixr.algebra import sizes
from mixr.dtypes import i1
from mixr.frontend.builder.attention import compute_scores, weigh_values
from mixr.frontend.builder.block_masks import ListedBlocks, apply_block_mask
from mixr.frontend.builder.tensors import Tensor
from mixr.frontend.torch.nodes import Node, imports
from mixr.frontend.torch.values import describe_place, example_of, list_tensors, name_operator
from mixr.support.errors import Error

aten = torch.ops.aten
NO_BLOCKS = 1 << 30
"""PyTorch gives this block size to the mask that it makes where the caller has none."""
INDEXING = aten.index.Tensor, aten._unsafe_index.Tensor
KEEP_POSITIONS = (
    "_to_copy convert_element_type alias detach clone lift_fresh_copy floor_divide masked_fill where "
    "full_like ones_like zeros_like empty_like new_full new_ones new_zeros __and__ __or__ __xor__"
)
"""These operators work on each element alone, though not every version of PyTorch tags them so."""


@imports("higher_order::flex_attention")
def _attend(node: Node) -> list[Tensor | None]:
    query, key, value, score_mod, block_mask, scale, _, score_captures, mask_captures = (
        node[i] for i in range(9)
    )
    scores = compute_scores(query, key, scale, shares_heads=True)
    if scores.is_empty:
        raise Error("it has no queries or no keys")
    shape, dtype = scores.shape, scores.dtype
    positions = [node.builder.iota(shape, axis) for axis in range(4)]
    modified = _import_mod(node, "score_mod", score_mod, [scores, *positions], score_captures)
    scores = node.make(modified, dtype).broadcast(shape)
    is_visible = _import_mod(node, "mask_mod", block_mask[-1], positions, mask_captures)
    is_visible = _apply_blocks(shape, block_mask, node.make(is_visible, i1))
    if is_visible.data is None or not is_visible.data.all():
        scores = is_visible.select(scores, -math.inf)

    result, row_max, row_sum = weigh_values(scores, value, shares_heads=True)
    results: list[Tensor | None] = [result, None, None]
    if node.uses_result(1):  # The operator gives both statistics in powers of 2.
        total = row_max.equals(-math.inf).select(-math.inf, row_max + row_sum.op("log"))
        results[1] = (total * math.log2(math.e)).reshape(*shape[:3])
    if node.uses_result(2):
        results[2] = (row_max * math.log2(math.e)).reshape(*shape[:3])
    return results


def _apply_blocks(shape: tuple[int, ...], block_mask: Sequence[Any], is_visible: Tensor) -> Tensor:
    """Apply a BlockMask's tuple, whose length depends on the version of PyTorch."""
    rows, columns = block_mask[-3:-1]
    if sizes.is_symbolic(rows, columns):
        raise sizes.refuse("the block size of a mask is symbolic", rows, columns)
    if min(rows, columns) >= NO_BLOCKS:
        return is_visible
    full = None if block_mask[4] is None else ListedBlocks(*block_mask[4:6])
    return apply_block_mask(
        shape, (rows, columns), ListedBlocks(*block_mask[2:4]), full, is_visible
    )


def _import_mod(
    node: Node,
    name: str,
    module: fx.GraphModule,
    scalars: Sequence[Tensor],
    captures: Sequence[Any],
) -> Any:
    """Import a graph whose first arguments were traced as scalars, and return its one result."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    varying = set(graph.find_nodes(op="placeholder")[: len(scalars)])
    for step in list(graph.nodes)[:-1]:
        if not varying.isdisjoint(step.all_input_nodes):
            varying.add(step)
            _join_indexing(step, varying)
        _widen_example(step, node.example.dtype)
    for step in reversed(list(graph.nodes)[:-1]):
        if step.op != "placeholder" and not step.users:
            graph.erase_node(step)
    try:
        for step in graph.nodes:
            if (
                step in varying
                and step.op == "call_function"
                and not _is_elementwise(step, varying)
            ):
                place = f"{name_operator(step)} at {describe_place(step)}"
                raise Error(f"{place} does not work on one element for each score")
        result = node.import_subgraph(fx.GraphModule(module, graph), [*scalars, *captures])
    except Error as error:
        raise Error(f"in its {name}, {error.message}") from None
    return result[0] if isinstance(result, list | tuple) else result


def _join_indexing(step: fx.Node, varying: set[fx.Node]) -> None:
    """Rewrite table[i][j] as table[i, j], so that no row of the table is a value of its own."""
    source = step.args[0] if step.args else None
    if not isinstance(source, fx.Node) or source not in varying or source.target not in INDEXING:
        return
    earlier: Any = source.args[1]
    later: Any = step.args[1] if step.target in INDEXING else None
    if step.target is aten.select.int and step.args[1] == 0:
        with step.graph.inserting_before(step):
            later = [step.graph.call_function(aten.scalar_tensor.default, (step.args[2],))]
        later[0].meta["val"] = torch.empty((), dtype=torch.int64, device="meta")
    if later is not None and None not in earlier:
        step.target, step.args = aten.index.Tensor, (source.args[0], [*earlier, *later])


def _widen_example(step: fx.Node, traced: torch.dtype) -> None:
    """Make a step compute in f32, as the scores are. PyTorch traces them in the type of the queries."""
    example = example_of(step)
    is_narrow = (
        isinstance(example, torch.Tensor) and example.dtype == traced and traced.itemsize < 4
    )
    if is_narrow and step.op == "call_function":
        step.meta["val"] = example.to(torch.float32)


def _is_elementwise(step: fx.Node, varying: set[fx.Node]) -> bool:
    """Tell whether a step on scalars means the same on tensors that broadcast."""
    if any(example.dim() for example in list_tensors(step)):
        return False
    if step.target in INDEXING:
        return step.args[0] not in varying
    is_pointwise = torch.Tag.pointwise in getattr(step.target, "tags", ())
    return is_pointwise or getattr(step.target, "_opname", "") in KEEP_POSITIONS.split()
