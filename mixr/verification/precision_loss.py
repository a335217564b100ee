"""What a lower precision loses against f32, and the products that cost the most.

The graph is evaluated in step with and without rounding. Each value's squared error is shared out
among the products before it. Where the errors of several operands meet, each operand's part is
measured by applying the op with only that one disturbed. So a product is blamed for what later ops
make of its error, and the whole costs about four evaluations, however many products there are.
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
from mixr.dialects.syntax import location_of
from mixr.dtypes import DType, f32
from mixr.reference.compare import Difference, size_of
from mixr.reference.evaluate import apply, footprint
from mixr.support import memory
from mixr.transforms.graph.precision import kept_products, precision_named, products_to_round
from mixr.verification.reference_run import ReferenceRun

LARGE_LOSS = {"fp16": 0.02, "tf32": 0.02, "bf16": 0.1}
"""Of an output's RMS. A deep network usually loses under a fifth of this."""
LARGE_SHARE = 0.25
"""Of the elements of an integer output. Near ties change a few, whatever the precision."""
SHOWN_PRODUCTS, LISTED_PRODUCTS = 3, 10
POSITION = re.compile(r"\d+:\d+")
MINOR_SHARE = 0.1
"""A product that costs under this share of what the costliest does is not worth keeping."""


@dataclass(frozen=True)
class PrecisionLoss:
    precision: str
    outputs: list[dict[str, Any]]
    costliest: list[dict[str, Any]] | None
    """None if there was no memory to find them."""
    kept: list[dict[str, Any]]
    is_judged: bool
    """Whether a large loss is a failure, as it is when the results must match a runtime's in f32."""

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
        """The costliest product, and those after it that matter beside it."""
        first = (self.costliest or [])[:SHOWN_PRODUCTS]
        return [entry for entry in first if entry["share"] >= MINOR_SHARE * first[0]["share"]]

    @property
    def keep(self) -> list[str]:
        """The names to give as `keep`, for the products that are shown."""
        return list(dict.fromkeys(name for entry in self._advised for name in _pick_names(entry)))

    @property
    def suggestion(self) -> str:
        return " ".join(f"--keep{'=' if x[:1] == '-' else ' '}{shlex.quote(x)}" for x in self.keep)


def _entry(op: mx.ContractionOp) -> dict[str, Any]:
    return {"nodes": products.names_of(op), "op": op.name, "place": location_of(op)}


def _pick_names(entry: dict[str, Any]) -> list[str]:
    """A product in MLIR needs only one of its name and its position. A merged one needs each node."""
    return [name for name in entry["nodes"] if not POSITION.fullmatch(name)] or entry["nodes"]


def describe_product(entry: dict[str, Any]) -> str:
    if not entry["nodes"]:
        return f"{entry['op']} at {entry['place']}"
    return f"{entry['op']} of {', '.join(map(repr, entry['nodes']))}"


def list_kept(function: FuncOp) -> list[dict[str, Any]]:
    """List the products that a lower precision left in f32, each with the reason."""
    return [_entry(op) | {"reason": str(op[products.KEPT])} for op in kept_products(function)]


def format_kept_lines(
    kept: Sequence[dict[str, Any]], most: int | None = SHOWN_PRODUCTS
) -> Iterator[str]:
    for entry in kept[:most]:
        yield f"{describe_product(entry)} stays in f32, since {entry['reason']}"
    if most and len(kept) > most:
        yield f"{len(kept) - most} more products stay in f32, which mixr explain lists"


def measure_loss(
    full: ReferenceRun, lowered: ReferenceRun, precision: str, is_judged: bool
) -> PrecisionLoss:
    """Compare the references of one set of inputs, before and after the precision was lowered."""
    names, types = signature.output_names(full.function), functions.result_types(full.function)
    outputs = []
    for name, type, ours, exact in zip(names, types, lowered.references, full.references):
        difference, size = Difference(ours, exact), size_of(exact)[0]
        is_finite = np.isfinite(difference.absolute)
        rms = size_of(difference.gaps)[0] / (size or 1) if is_finite else np.inf
        count = int(np.count_nonzero(difference.gaps))
        changed = None if type.dtype.is_float else count / max(1, exact.size)
        large = (
            rms > LARGE_LOSS[precision] if changed is None else changed > LARGE_SHARE and count > 2
        )
        entry = {"name": name, "rms": rms, "largest": difference.absolute}
        outputs.append(entry | {"changed": changed, "large": bool(large)})
    costliest = _find_costliest(full, precision_named(precision))
    return PrecisionLoss(precision, outputs, costliest, list_kept(full.function), is_judged)


@dataclass(frozen=True)
class _Pair:
    """A value without rounding and with it, and each product's share of the squared difference."""

    exact: Array
    disturbed: Array
    shares: Array | None = None
    """None if the two are equal."""


def _find_costliest(full: ReferenceRun, dtype: DType) -> list[dict[str, Any]] | None:
    function, candidates = full.function, products_to_round(full.function)
    if not candidates:
        return []
    largest = max(op.type.count for op in function.body.ops if isinstance(op, mx.TensorOp))
    if not memory.fits(2 * footprint(function) + 6 * 8 * largest):
        return None
    own_shares = dict(zip(candidates, np.eye(len(candidates), dtype=np.float32)))
    arguments, pairs = dict(zip(function.args, full.arguments)), dict[SSAValue, _Pair]()
    total = np.zeros(len(candidates))
    uses = Counter(value for op in function.body.ops for value in op.operands)

    def pair_of(value: SSAValue) -> _Pair:
        if value not in pairs:  # An argument is widened only while it is needed.
            pairs[value] = _Pair(wide := widen(arguments[value], shaped(value).dtype), wide)  # pyright: ignore
        return pairs[value]

    with np.errstate(all="ignore"):
        for op in function.body.ops:
            if isinstance(op, mx.TensorOp):
                operands = list(map(pair_of, op.operands))
                pairs[op.result] = _step(op, operands, own_shares.get(op), dtype)  # pyright: ignore
            else:
                for pair in map(pair_of, op.operands):
                    if pair.shares is not None:  # Each output counts by its relative error.
                        size = size_of(pair.exact)[0] ** 2 * pair.exact.size
                        total += (
                            pair.shares * _squared_gap(pair.disturbed, pair.exact) / (size or 1)
                        )
            for value in op.operands:
                uses[value] -= 1
                if not uses[value]:
                    pairs.pop(value, None)
    order = [i for i in np.argsort(-total, kind="stable")[:LISTED_PRODUCTS] if total[i] > 0]
    return [_entry(candidates[i]) | {"share": float(total[i] / total.sum())} for i in order]


def _step(op: mx.TensorOp, operands: list[_Pair], own: Array | None, dtype: DType) -> _Pair:
    """Apply an op to both sides. `own` is the shares that blame just this op, if it rounds."""
    clean = [x.exact for x in operands]
    exact = np.asarray(apply(op, clean))
    inherited = {i: x.shares for i, x in enumerate(operands) if x.shares is not None}
    if not inherited and own is None:
        return _Pair(exact, exact)
    given = [x.disturbed for x in operands]
    disturbed = np.asarray(apply(op, given)) if inherited else exact
    if len(inherited) == 1 and own is None:
        return _Pair(exact, disturbed, *inherited.values())
    parts = []
    for i, shares in inherited.items():
        alone = (
            apply(op, [*clean[:i], given[i], *clean[i + 1 :]]) if len(inherited) > 1 else disturbed
        )
        parts.append(shares * _squared_gap(alone, exact))
    if own is not None:
        narrow = [
            widen(to_tf32(x), f32) if dtype is f32 else round_to_type(x, dtype) for x in given
        ]
        before, disturbed = disturbed, np.asarray(apply(op, narrow))
        parts.append(own * _squared_gap(disturbed, before))
    whole = np.sum(parts, 0, np.float64)
    if not whole.any():  # No operand changes the result alone, though together they may.
        whole = np.sum([*inherited.values(), *([] if own is None else [own])], 0)
    return _Pair(exact, disturbed, whole / whole.sum())


def _squared_gap(first: Array, second: Array) -> np.float64:
    """Sum it over the elements. A stray NaN or infinity counts as much as f32 can hold."""
    gaps = np.subtract(first, second, dtype=np.float64).ravel()
    if not np.isfinite(total := np.dot(gaps, gaps)):
        gaps = np.minimum(Difference(first, second).gaps, f32.limits[1]).ravel()
        total = np.dot(gaps, gaps)
    return total
