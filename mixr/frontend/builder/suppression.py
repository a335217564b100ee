"""Non-maximum suppression picks boxes greedily by score, and drops those that overlap a picked one.

Only the boxes above the score's threshold are sorted. Each trip of a loop then picks the best box that
is left, in every class at once, so the work grows with the candidates times the picks.
"""

import math

from mixr.dtypes import i8, i32, i64
from mixr.frontend.builder.control import Trip, loop
from mixr.frontend.builder.data_sizes import read_sizes
from mixr.frontend.builder.selection import find_true, take_rows, unravel
from mixr.frontend.builder.tensors import Tensor, stack

DROPPED, LEFT, PICKED = range(3)
PICKS_AT_ONCE = 16
"""The host asks whether any box is left only after so many picks."""
TYPICAL_CANDIDATES = 256


def _measure_overlap(boxes: list[Tensor], others: list[Tensor]) -> Tensor:
    """Return the intersection over the union. A box is its least y and x, and then its greatest."""

    def measure_area(box: list[Tensor]) -> Tensor:
        return (box[2] - box[0]).op("max", 0) * (box[3] - box[1]).op("max", 0)

    common = [a.op(kind, b) for a, b, kind in zip(boxes, others, ("max", "max", "min", "min"))]
    shared = measure_area(common)
    return (shared > 0).select(shared / (measure_area(boxes) + measure_area(others) - shared), 0)


def suppress_boxes(
    corners: list[Tensor], scores: Tensor, is_candidate: Tensor, most: Tensor, threshold: Tensor
) -> Tensor:
    """Return the batch, the class and the box of each pick, with at `most` so many for each class.

    The scores are (batch, class, box), and each of the four corners is (batch, box).
    """
    builder, (batch, classes, total) = scores.builder, scores.shape
    counts = is_candidate.to(i32).reduce("sum", [2])
    largest = counts.op("pad", 0, pads=[0, 0, 0, 1, 1, 0]).reduce("max", [0, 1]).op("max", 1)
    (width,) = read_sizes(largest - 1, "candidates", TYPICAL_CANDIDATES)
    width += 1  # The loop needs a box to look at, even if it has none to pick.
    ranked = is_candidate.select(scores, -math.inf).op("pad", -math.inf, pads=[0, 0, 0, 0, 0, 1])
    order = ranked.op("topk_indices", dtype=i64, axis=2, k=width, largest=1)
    flat = order.op("min", total - 1) + order.iota(0) * total
    boxes = stack([take_rows(x.reshape(batch * total), flat) for x in corners], 0)
    ranks = builder.iota(order.shape, 2)
    starts = (order.iota(0) * classes + order.iota(1)) * width

    def pick(_: Tensor, states: list[Tensor], __: list[Tensor]) -> Trip:
        (status,), sides = states, [boxes.take_run(0, i, 1).reshape(*order.shape) for i in range(4)]
        best = (is_left := status.equals(LEFT)).select(ranks, ranks.like(width)).reduce("min", [2])
        at = starts + best.op("min", width - 1).to(i64)
        overlap = _measure_overlap(sides, [take_rows(x.reshape(x.count), at) for x in sides])
        stays = (is_left & (overlap > threshold)).select(DROPPED, status)
        return Trip([ranks.equals(best).select(PICKED, stays)])

    def pick_several(trip: Tensor, states: list[Tensor], _: list[Tensor]) -> Trip:
        (status,) = loop(builder, PICKS_AT_ONCE, pick, states)
        is_any_left = status.equals(LEFT).to(i32).reduce("sum", [0, 1, 2], keep=False) > 0
        return Trip([status], (), is_any_left & ((trip + 1) * PICKS_AT_ONCE < most))

    (status,) = loop(builder, None, pick_several, [(ranks < counts).to(i8)])
    is_picked = status.equals(PICKED)
    picks = find_true(is_picked & (is_picked.to(i64).op("prefix_scan_sum", axis=2) <= most))
    groups = unravel(picks / width, (batch, classes), 1)
    chosen = take_rows(order.reshape(order.count), picks)
    return builder.op("concat", groups, chosen.reshape(chosen.count, 1), axis=1)
