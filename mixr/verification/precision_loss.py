"""This measures what a lower precision loses against f32, and attributes the loss to contractions.

The graph is evaluated in step with and without rounding. Each value's squared error is shared out
among the contractions before it. Where the errors of several operands meet, each operand's part is
measured by applying the op with only that one perturbed. So a contraction is blamed for what later
ops make of its error, and the whole costs about four evaluations, however many there are.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import functions, products, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array, round_to_type, to_tf32, widen
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import DType, f32
from mixr.reference.compare import Difference, measure_size
from mixr.reference.evaluate import apply, estimate_footprint
from mixr.support import memory
from mixr.transforms.graph.precision import (
    QUANTIZED,
    list_kept_products,
    list_products_to_round,
    precision_named,
)
from mixr.verification.reference_run import ReferenceRun

LARGE_LOSS = {"fp16": 0.02, "tf32": 0.02, "bf16": 0.1, "int8": 0.25, "fp8": 0.25, "int4": 0.5}
"""A loss is large above this share of an output's RMS. A deep network usually loses under a fifth."""
LARGE_SHARE = 0.25
"""An integer output's loss is large if more than this share changes. Near ties always change a few."""
SHOWN_PRODUCTS, LISTED_PRODUCTS = 3, 10
POSITION = re.compile(r"\d+:\d+")
MINOR_SHARE = 0.1
"""A product that costs under this share of what the costliest does is not worth keeping."""


@dataclass(frozen=True)
class PrecisionLoss:
    """The loss has an entry for each output, and for the contractions that cost the most."""

    precision: str
    outputs: list[dict[str, Any]]
    costliest: list[dict[str, Any]] | None
    """This is None if there was too little memory to find them."""
    kept: list[dict[str, Any]]
    is_judged: bool
    """A large loss is a failure if this is set, as when the results must match a runtime's in f32."""

    @property
    def passed(self) -> bool:
        return not self.is_judged or not any(entry["large"] for entry in self.outputs)

    def as_dict(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "passed": self.passed,
            "outputs": self.outputs,
            "costliest": self.costliest,
            "keep": self.keep,
            "kept": self.kept,
        }

    def format_lines(self) -> Iterator[str]:
        for entry in self.outputs:
            loss = f"RMS error {entry['rms']:.2g}, largest {entry['largest']:.2g}"
            if entry["changed"] is not None:
                loss = f"{100 * entry['changed']:.3g}% of its elements change"
            label = "FAIL " if entry["large"] and self.is_judged else ""
            size = "large loss" if entry["large"] else "loss"
            yield f"{label}{size} of {self.precision} against f32 in {entry['name']}: {loss}"
        if self.costliest is None:
            yield "  there is too little memory to find the nodes that cost the most"
        for entry in self._shown:
            yield f"  {100 * entry['share']:.0f}% of the loss is from {describe_product(entry)}"
        if flags := self.suggestion:
            yield f"  to leave {'that' if len(self._advised) == 1 else 'those'} in f32, add {flags}"
        yield from format_kept_lines(self.kept)

    @property
    def _advised(self) -> list[dict[str, Any]]:
        return [entry for entry in self._shown if entry["nodes"]]

    @property
    def _shown(self) -> list[dict[str, Any]]:
        """The text shows the costliest contraction, and the next few that matter beside it."""
        first = (self.costliest or [])[:SHOWN_PRODUCTS]
        return [entry for entry in first if entry["share"] >= MINOR_SHARE * first[0]["share"]]

    @property
    def keep(self) -> list[str]:
        """Giving these names as `keep` leaves the contractions that are shown in f32."""
        return list(dict.fromkeys(name for entry in self._advised for name in _pick_names(entry)))

    @property
    def suggestion(self) -> str:
        """These are the `--keep` flags. A name that starts with a dash is joined to its flag."""
        flags = []
        for name in self.keep:
            separator = "=" if name.startswith("-") else " "
            flags.append(f"--keep{separator}{shlex.quote(name)}")
        return " ".join(flags)


def _make_entry(op: mx.ContractionOp) -> dict[str, Any]:
    return {"nodes": products.names_of(op), "op": op.name, "place": location_of(op)}


def _pick_names(entry: dict[str, Any]) -> list[str]:
    """Return the names that select a contraction: each merged node's, or else its position in MLIR."""
    return [name for name in entry["nodes"] if not POSITION.fullmatch(name)] or entry["nodes"]


def describe_product(entry: dict[str, Any]) -> str:
    """Name a contraction by its ONNX nodes, or else by its location."""
    if not entry["nodes"]:
        return f"{entry['op']} at {entry['place']}"
    return f"{entry['op']} of {', '.join(map(repr, entry['nodes']))}"


def list_kept(function: FuncOp) -> list[dict[str, Any]]:
    """List the products that a lower precision left in f32, each with the reason."""
    return [
        _make_entry(op)
        | {"reason": str(products.find_keep_reason(op))}
        | ({"width": width} if (width := get_attr(op, products.WIDTH)) else {})
        for op in list_kept_products(function)
    ]


def format_kept_lines(
    kept: Sequence[dict[str, Any]], most: int | None = SHOWN_PRODUCTS
) -> Iterator[str]:
    """Yield a line for each of the first `most` contractions that stay in f32."""
    for entry in kept[:most]:
        yield f"{describe_product(entry)} stays in {entry.get('width', 'f32')}, since {entry['reason']}"
    if most and len(kept) > most:
        width = "wider" if "width" in kept[0] else "in f32"
        yield f"{len(kept) - most} more products stay {width}, which mixr explain lists"


def measure_loss(
    full: ReferenceRun, lowered: ReferenceRun, precision: str, is_judged: bool
) -> PrecisionLoss:
    """Compare the references of one set of inputs, before and after the precision was lowered."""
    names, types = signature.output_names(full.function), functions.result_types(full.function)
    outputs = []
    for name, type, ours, exact in zip(names, types, lowered.references, full.references):
        difference, size = Difference(ours, exact), measure_size(exact)[0]
        is_finite = np.isfinite(difference.absolute)
        rms = measure_size(difference.gaps)[0] / (size or 1) if is_finite else np.inf
        count = int(np.count_nonzero(difference.gaps))
        if type.dtype.is_float:
            changed, large = None, rms > LARGE_LOSS[precision]
        else:
            changed = count / max(1, exact.size)
            large = changed > LARGE_SHARE and count > 2
        entry = {"name": name, "rms": rms, "largest": difference.absolute}
        outputs.append(entry | {"changed": changed, "large": bool(large)})
    if precision in QUANTIZED:  # `max_error` finds the costliest layers.
        return PrecisionLoss(precision, outputs, [], list_kept(lowered.function), is_judged)
    costliest = _find_costliest(full, precision_named(precision))
    return PrecisionLoss(precision, outputs, costliest, list_kept(full.function), is_judged)


@dataclass(frozen=True)
class _TrackedValue:
    """A value is tracked without rounding and with it, and with each contraction's share of the error."""

    exact: Array
    perturbed: Array
    shares: Array | None = None
    """The shares are None if the two are equal."""


def _find_costliest(full: ReferenceRun, dtype: DType) -> list[dict[str, Any]] | None:
    """Return the contractions with the largest shares of the outputs' error, or None without memory."""
    function, candidates = full.function, list_products_to_round(full.function)
    if not candidates:
        return []
    largest = max(op.type.count for op in function.body.ops if isinstance(op, mx.TensorOp))
    if not memory.fits(2 * estimate_footprint(function) + 6 * 8 * largest):
        return None
    own_shares = dict(zip(candidates, np.eye(len(candidates), dtype=np.float32)))
    arguments: dict[SSAValue, Array] = dict(zip(function.args, full.arguments))
    tracked: dict[SSAValue, _TrackedValue] = {}
    total = np.zeros(len(candidates))
    uses = Counter(value for op in function.body.ops for value in op.operands)

    def look_up(value: SSAValue) -> _TrackedValue:
        if value not in tracked:  # An argument is widened only while it is needed.
            wide = widen(arguments[value], shaped(value).dtype)
            tracked[value] = _TrackedValue(wide, wide)
        return tracked[value]

    with np.errstate(all="ignore"):
        for op in function.body.ops:
            if isinstance(op, mx.TensorOp):
                operands = list(map(look_up, op.operands))
                tracked[op.result] = _apply_tracked(op, operands, own_shares.get(op), dtype)  # pyright: ignore
            else:
                for pair in map(look_up, op.operands):
                    if pair.shares is not None:  # Each output counts by its relative error.
                        size = measure_size(pair.exact)[0] ** 2 * pair.exact.size
                        total += (
                            pair.shares
                            * _sum_squared_error(pair.perturbed, pair.exact)
                            / (size or 1)
                        )
            for value in op.operands:
                uses[value] -= 1
                if not uses[value]:
                    tracked.pop(value, None)
    order = [i for i in np.argsort(-total, kind="stable")[:LISTED_PRODUCTS] if total[i] > 0]
    return [_make_entry(candidates[i]) | {"share": float(total[i] / total.sum())} for i in order]


def _apply_tracked(
    op: mx.TensorOp, operands: list[_TrackedValue], own: Array | None, dtype: DType
) -> _TrackedValue:
    """Apply an op with and without rounding. If it rounds its operands, `own` blames just this op."""
    clean = [x.exact for x in operands]
    exact = np.asarray(apply(op, clean))
    inherited = {i: x.shares for i, x in enumerate(operands) if x.shares is not None}
    if not inherited and own is None:
        return _TrackedValue(exact, exact)
    given = [x.perturbed for x in operands]
    perturbed = np.asarray(apply(op, given)) if inherited else exact
    if len(inherited) == 1 and own is None:
        return _TrackedValue(exact, perturbed, *inherited.values())
    parts = []
    for i, shares in inherited.items():
        alone = (
            apply(op, [*clean[:i], given[i], *clean[i + 1 :]]) if len(inherited) > 1 else perturbed
        )
        parts.append(shares * _sum_squared_error(alone, exact))
    if own is not None:
        narrow = [
            widen(to_tf32(x), f32) if dtype is f32 else round_to_type(x, dtype) for x in given
        ]
        before, perturbed = perturbed, np.asarray(apply(op, narrow))
        parts.append(own * _sum_squared_error(perturbed, before))
    whole = np.sum(parts, 0, np.float64)
    if not whole.any():  # No operand changes the result alone, though together they may.
        whole = np.sum([*inherited.values(), *([] if own is None else [own])], 0)
    return _TrackedValue(exact, perturbed, whole / whole.sum())


def _sum_squared_error(first: Array, second: Array) -> np.float64:
    """Sum the squared differences. A stray NaN or infinity counts as much as f32 can hold."""
    gaps = np.subtract(first, second, dtype=np.float64).ravel()
    if not np.isfinite(total := np.dot(gaps, gaps)):
        gaps = np.minimum(Difference(first, second).gaps, f32.limits[1]).ravel()
        total = np.dot(gaps, gaps)
    return total
