"""A recipe says how wide each layer is, and has the scales of the activations.

It holds for every import of one model, so programs for other sizes and sessions need no new calibration.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr import targets
from mixr.dialects import migraphx as mx
from mixr.dialects import products, signature
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import to_attr
from mixr.dtypes import DTYPES, DType, bf16, f16, f32
from mixr.transforms.graph.precision import (
    OperandRounder,
    Recipe,
    map_arguments_to_weights,
    mark_unfit_products,
)
from mixr.transforms.quantize import weights as rounding
from mixr.transforms.quantize.layers import (
    Key,
    Layer,
    find_layers,
    is_dequantized,
    list_float_products,
)
from mixr.transforms.quantize.rewriter import QdqRewriter, Scale
from mixr.transforms.quantize.sites import SiteKey

INT8_WEIGHTS, HALF, FULL = "int8 weights", "fp16", "f32"
WIDTH_NAMES = {f32: FULL, f16: HALF, bf16: "bf16"}
UNREACHED = "no calibration input gives its operands a finite range"


class Choice(NamedTuple):
    """A layer has this width. One that is wider than was asked for has a reason."""

    width: str
    reason: str | None = None


@dataclass(frozen=True, eq=False)
class QuantizationRecipe(Recipe):
    name: str
    target: targets.Target
    scales: Mapping[SiteKey, Scale] = field(default_factory=dict)
    widened: Mapping[Key, Choice] = field(default_factory=dict)
    rounds_others: bool = True
    """On a GPU, the f32 products that are not quantized have operands of fp16 if this is set."""
    error: float | None = None
    """This was measured on the calibration inputs."""
    cache: dict[tuple[str, DType, DType], rounding.NarrowWeights] = field(default_factory=dict)
    """This has the weights that were rounded so far, by their digests. Variants of a recipe share it."""

    def __str__(self) -> str:
        return self.name

    def summarize(self) -> str:
        """Say what was measured, for a recipe that was calibrated."""
        text = f"{self.name} has a relative RMS error of {self.error:.3g} on the calibration inputs"
        wider = f"; layers that stay wider for that: {len(self.widened)}, which mixr explain lists"
        return text + wider if self.widened else text

    @property
    def narrows_inputs(self) -> bool:
        return self.name != "int4"

    @property
    def narrow_type(self) -> DType:
        if self.name != "fp8":
            return DTYPES["si8" if self.name == "int8" else "si4"]
        has_fnuz = "f8E4M3FNUZ" in dict(getattr(self.target, "rates", ()))
        return DTYPES["f8E4M3FNUZ" if has_fnuz else "f8E4M3FN"]

    @property
    def widths(self) -> list[str]:
        """A layer can have these widths, from the narrowest on. A CPU gains nothing from fp16."""
        weights_only = [] if self.narrows_inputs else [INT8_WEIGHTS]
        halves = [HALF] if isinstance(self.target, targets.Gpu) else []
        return [self.name, *weights_only, *halves, FULL]

    @property
    def narrow_widths(self) -> tuple[str, ...]:
        return self.name, INT8_WEIGHTS

    def mark_unfit(self, function: FuncOp, weights: Sequence[Array]) -> None:
        candidates = list_float_products(function)
        for op in candidates:
            if any(map(is_dequantized, op.operands)):
                products.mark_kept(op, "the model has quantized it already")
        mark_unfit_products(function, weights, HALF, candidates)

    def find_layers(
        self, function: FuncOp, weights: Sequence[Array]
    ) -> tuple[QdqRewriter, list[Layer], dict[mx.ContractionOp, str]]:
        """Return a function's rewriter, its layers, and the reasons why its other products are none."""
        self.mark_unfit(function, weights)
        held = map_arguments_to_weights(function, weights)
        return QdqRewriter(function, held), *find_layers(function, held, self.narrows_inputs)

    def apply(self, function: FuncOp, weights: Sequence[Array]) -> list[Array]:
        rewriter, layers, others = self.find_layers(function, weights)
        choices = {layer: self.choose(layer) for layer in layers}
        narrow = [x for x in layers if choices[x].width in self.narrow_widths]
        wide = {x.op: choices[x] for x in layers if x not in narrow}
        for op, reason in others.items():
            is_full = products.find_keep_reason(op) or not self.rounds_others
            wide[op] = Choice(FULL if is_full else self._wide_width, reason)

        sites = rewriter.chains.find_sites(narrow if self.narrows_inputs else []).values()
        known = [site for site in sites if site.keys[0] in self.scales]
        rewriter.use_sites({site: self.scales[site.keys[0]] for site in known})
        rounder = OperandRounder(function, rewriter.held, f16)
        operands = [self.build_operands(rewriter, x, choices[x].width, rounder) for x in narrow]
        for layer, pair in zip(narrow, operands):
            layer.op.operands = pair
        for op, choice in wide.items():
            if choice.width == HALF and op.inputs[0].dtype is f32:
                op.operands = [rounder.of(x, op) for x in op.operands]
            _mark(op, Choice(WIDTH_NAMES[op.inputs[0].dtype], choice.reason))
        for layer in narrow:
            rewriter.widen_result(layer.op)
            _mark(layer.op, choices[layer])
        return signature.drop_unused_weights(function, rewriter.held)

    @property
    def _wide_width(self) -> str:
        return HALF if HALF in self.widths else FULL

    def choose(self, layer: Layer) -> Choice:
        if layer.key in self.widened:
            return self.widened[layer.key]
        if self.narrows_inputs:
            roles = ["input"] if layer.weights is not None else ["input", "weights"]
            if any((layer.key, role) not in self.scales for role in roles):
                return Choice(self._wide_width, UNREACHED)
        elif not rounding.choose_block(layer.op.num_terms):
            reason = f"its sums do not divide into blocks of {rounding.LEAST_BLOCK} terms"
            return Choice(INT8_WEIGHTS, reason)
        return Choice(self.name)

    def build_operands(
        self, rewriter: QdqRewriter, layer: Layer, width: str, rounder: OperandRounder | None = None
    ) -> tuple[SSAValue, SSAValue]:
        """Build a narrow layer's operands. With a `rounder`, those of f32 may be rounded to fp16."""
        op, dtype = layer.op, self.narrow_type if width == self.name else DTYPES["si8"]
        if self.narrows_inputs:
            lhs = rewriter.dequantize_input(op.lhs, op)
        elif rounder and self._wide_width == HALF and op.inputs[0].dtype is f32:
            lhs = rounder.of(op.lhs, op)
        else:
            lhs = op.lhs
        if layer.weights is None:
            return lhs, rewriter.dequantize_input(op.rhs, op)
        narrow = self._round_weights(layer, dtype, mx.shaped(lhs).dtype)
        return lhs, rewriter.dequantize_weights(layer, narrow, dtype)

    def _round_weights(self, layer: Layer, dtype: DType, scales: DType) -> rounding.NarrowWeights:
        assert layer.weights is not None
        key = _digest(layer.weights), dtype, scales
        if key not in self.cache:
            rows = layer.weights.reshape(-1, terms := layer.op.num_terms)
            if dtype.bits == 4 and (block := rounding.choose_block(terms)):
                self.cache[key] = rounding.round_by_block(rows, block, scales)
            else:
                self.cache[key] = rounding.round_by_channel(rows, dtype, scales)
        return self.cache[key]


def _digest(data: Array) -> str:
    """Hash an array in the order in which it lies in memory, which needs no copy of a transposed one."""
    order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
    stored = np.ascontiguousarray(data.transpose(order)).reshape(-1).view(np.uint8)
    return f"{data.shape} {order} {data.dtype} {hashlib.sha1(stored.data).hexdigest()}"


def _mark(op: mx.ContractionOp, choice: Choice) -> None:
    """Record a product's width in the graph, and the reason if it is wider than was asked for."""
    op.attributes[products.WIDTH] = to_attr(choice.width)
    if choice.reason:
        products.mark_kept(op, choice.reason)
