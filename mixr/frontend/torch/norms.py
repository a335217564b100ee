"""These importers handle the norms. With constant weights, a batch norm joins its convolution's."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from mixr.dialects.migraphx.values import Array
from mixr.frontend.builder.norms import divide_by_rms, standardize, stays_in_f16_range
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports, key_of
from mixr.frontend.torch.values import example_of

INFERENCE_BATCH_NORM = "aten::_native_batch_norm_legit_no_training"


def _scale_and_shift(y: Tensor, node: Node, shape: Sequence[int]) -> Tensor:
    if weight := node.get("weight"):
        y *= weight.to(y.dtype).reshape(*shape)
    if bias := node.get("bias"):
        y += bias.to(y.dtype).reshape(*shape)
    return y


def _list_results(node: Node, y: Tensor, *statistics: Tensor | None) -> list[Tensor | None]:
    """Return a norm's result, and those of its statistics that are used."""
    numbered = enumerate(statistics, 1)
    return [y, *(node.fit(x, i) if x and node.uses_result(i) else None for i, x in numbered)]


@imports("native_layer_norm")
def _layer_norm(node: Node) -> list[Tensor | None]:
    x, first = node[0], node[0].rank - len(node["normalized_shape"])
    y, mean, inverse = standardize(x, range(first, x.rank), node["eps"])
    return _list_results(node, _scale_and_shift(y, node, x.shape[first:]), mean, inverse)


@imports("rms_norm _fused_rms_norm")
def _rms_norm(node: Node) -> Tensor | list[Tensor | None]:
    x, first = node[0], node[0].rank - len(node["normalized_shape"])
    epsilon = node.get("eps", x.dtype.computed.epsilon)
    y, inverse = divide_by_rms(x, range(first, x.rank), epsilon)
    y = _scale_and_shift(y, node, x.shape[first:])
    return y if node.name == "rms_norm" else _list_results(node, y, inverse)


@imports("native_group_norm")
def _group_norm(node: Node) -> list[Tensor | None]:
    x, groups = node[0], node["group"]
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y, mean, inverse = standardize(grouped, [2], node["eps"])
    y = _scale_and_shift(y.reshape(*x.shape), node, _align_with_channels(x))
    return _list_results(node, y, mean, inverse)


def _align_with_channels(x: Tensor) -> list[int]:
    return [x.shape[1], *[1] * (x.rank - 2)]


@imports(f"{INFERENCE_BATCH_NORM} _native_batch_norm_legit.no_stats")
@imports("_native_batch_norm_legit_functional")
def _batch_norm(node: Node) -> list[Tensor | None]:
    if (node.source, "folded") in node.builder.memo:
        return [node[0], None, None]
    x, shape = widen_to_f32(node[0]), _align_with_channels(node[0])
    running = [
        node[name].to(x.dtype).reshape(*shape) for name in node.arguments if "running" in name
    ]
    if not node.get("training"):
        mean, factor = running[0], (running[1] + node["eps"]).op("rsqrt")
        weight = node.get("weight") and node["weight"].to(x.dtype).reshape(*shape)
        y = (x - mean) * (factor * weight if weight else factor)
        y = y + node["bias"].to(x.dtype).reshape(*shape) if node.get("bias") else y
        is_empty = example_of(node.source)[1].numel() == 0  # That depends on the device.
        saved = [node.builder.make_empty([0], x.dtype)] * 2 if is_empty else [mean, factor]
        return _list_results(node, y, *saved, *running)
    y, mean, inverse = standardize(x, axes := [0, *range(2, x.rank)], node["eps"])
    count = node.make(math.prod(x.shape[axis] for axis in axes), x.dtype)
    unbiased = ((x - mean) * (x - mean)).reduce("sum", axes) / (count - 1)
    momentum = node["momentum"]
    updated = [old * (1 - momentum) + new * momentum for old, new in zip(running, (mean, unbiased))]
    return _list_results(node, _scale_and_shift(y, node, shape), mean, inverse, *updated)


def fold_batch_norm(node: Node, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return a convolution's weights and bias with the batch norm after it, if all are constant.

    That rounds each weight again, as PyTorch's own freezing and its ONNX exporter do.
    """
    norm, *others = node.source.users or [node.source]
    if others or key_of(norm.target) != INFERENCE_BATCH_NORM or node.feeds_discontinuity:
        return w, bias
    if any(user.args[1:] != (0,) for user in norm.users) or w.is_empty:
        return w, bias
    given = [node.find_value(x) if isinstance(x, torch.fx.Node) else False for x in norm.args[1:5]]
    tensors = (x for x in (w, bias or False, *given) if not isinstance(x, bool))
    if any(x is None or x.data is None for x in tensors):
        return w, bias

    def widen(x: Tensor | bool | None, absent: float) -> Array:
        return np.asarray(x.data if isinstance(x, Tensor) else absent).astype(np.float64)

    scale, shift, mean, variance = map(widen, given, (1, 0, 0, 1))
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.args[6])
        shift = (widen(bias, 0) - mean) * factor + shift
        weights = widen(w, 0).reshape(w.shape[0], -1)
        scaled = weights * factor.reshape(-1, 1)
    if not (np.abs(shift) <= w.dtype.limits[1]).all() or not np.isfinite(scaled).all():
        return w, bias
    if not stays_in_f16_range(weights, scaled):
        return w, bias
    node.builder.memo[norm, "folded"] = True
    return w.like(scaled.reshape(w.shape)), w.like(shift)
