"""These importers handle pooling."""

from mixr.algebra.index import packed_strides
from mixr.frontend.builder.pools import PoolWindows, list_offsets
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.convolutions import read_window
from mixr.frontend.onnx.nodes import Node, imports


def _read_windows(node: Node) -> PoolWindows:
    x, taps = node[0], node.require("kernel_shape")
    is_same = node.get("auto_pad", "NOTSET").startswith("SAME")
    rounds_up = bool(node.get("ceil_mode")) and not is_same
    return PoolWindows(x, taps, read_window(node, x.shape[2:], taps), rounds_up)


@imports("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, pool = node[0], _read_windows(node)
    results = [pool.take_maxima(x)]
    if node.has_output(1):
        flat_indices = list_offsets(x, packed_strides(x.shape))
        is_max = pool.mark_maxima(x)
        candidates = is_max.select(pool.gather_windows(flat_indices, x.count), x.count)
        argmax = candidates.reduce("min", pool.tap_axes, keep=False)
        if node.get("storage_order"):
            strides = [*packed_strides(x.shape)[:2], *packed_strides(x.shape[:1:-1])[::-1]]
            argmax = list_offsets(x, strides).reshape(x.count).op("gather", argmax, axis=0)
        results.append(argmax)
    return results


@imports("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, pool = widen_to_f32(node[0]), _read_windows(node)
    divisor = pool.count_taps(bool(node.get("count_include_pad")), x.dtype)
    total = pool.gather_windows(x, 0).reduce("sum", pool.tap_axes, keep=False)
    return (total / divisor).to(node[0].dtype)


@imports("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Tensor:
    p = node.get("p", 2)
    powers = widen_to_f32(node[0]).op("abs").op("pow", p)
    if node.op_type == "LpPool":
        pool = _read_windows(node)
        total = pool.gather_windows(powers, 0).reduce("sum", pool.tap_axes, keep=False)
    else:
        total = powers.reduce("sum", range(2, powers.rank))
    return total.op("pow", 1 / p).to(node[0].dtype)


imports("GlobalAveragePool")(lambda node: node[0].reduce("mean", range(2, node[0].rank)))
imports("GlobalMaxPool")(lambda node: node[0].reduce("max", range(2, node[0].rank)))
