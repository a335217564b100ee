"""These importers handle matrix products, convolutions and attention."""

from mixr.dtypes import DType
from mixr.frontend.builder.attention import scaled_dot_product_attention
from mixr.frontend.builder.convolutions import WindowGeometry, convolve, convolve_transposed
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor
from mixr.frontend.torch.nodes import Node, imports
from mixr.frontend.torch.norms import fold_batch_norm
from mixr.support.errors import Error


def _find_sum_type(node: Node, bias: Tensor | None) -> DType:
    """Return the type of a product. It is f32 where a narrow one would be rounded before its bias."""
    return node.dtype.computed if bias and node.feeds_discontinuity else node.dtype


def _multiply(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    if a.shape[-1] == 0:
        return matmul(a.reduce("sum", [-1]), b.reduce("sum", [max(b.rank - 2, 0)]), dtype)
    return matmul(a, b, dtype)


@imports("matmul mm bmm mv dot mm.dtype bmm.dtype _int_mm")
def _matmul(node: Node) -> Tensor:
    return _multiply(node[0], node[1], node.dtype)


@imports("linear")
def _linear(node: Node) -> Tensor:
    weight, bias = node["weight"], node["bias"]
    y = _multiply(node[0], weight.move_axis(0, -1), _find_sum_type(node, bias))
    return y + bias.to(y.dtype) if bias else y


@imports("addmm baddbmm addmv")
def _add_product(node: Node) -> Tensor:
    term, alpha, beta = node[0], node["alpha"], node["beta"]
    # A 16-bit float would round alpha and beta, and could overflow before they scale it down.
    is_scaled = alpha != 1 or beta not in (0, 1)
    y = _multiply(
        node[1], node[2], node.dtype.computed if is_scaled else _find_sum_type(node, term)
    )
    if alpha != 1:
        y *= node.make(alpha, y.dtype)
    if beta == 0:
        return y
    return y + (term.to(y.dtype) if beta == 1 else term.to(y.dtype) * node.make(beta, y.dtype))


@imports("convolution _convolution")
def _convolution(node: Node) -> Tensor:
    node.require_numbers("stride", "dilation", "output_padding", "groups")
    x, w, bias, groups = node[0], node["weight"], node["bias"], node["groups"]
    strides, dilations, pads, output_pads = (
        node.get_list(name, x.rank - 2)
        for name in ("stride", "dilation", "padding", "output_padding")
    )
    windows = WindowGeometry.of(w.shape[2:], strides, dilations, pads * 2)
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    if node["transposed"]:
        dtype = _find_sum_type(node, bias)
        return convolve_transposed(x, w, bias, windows, output_pads, groups, dtype)
    w, bias = fold_batch_norm(node, w, bias)
    return convolve(x, w, bias, windows, groups, _find_sum_type(node, bias))


@imports("scaled_dot_product_attention")
def _attention(node: Node) -> Tensor:
    if node["dropout_p"] != 0:
        raise Error("its dropout draws random numbers")
    return scaled_dot_product_attention(
        node["query"],
        node["key"],
        node["value"],
        node["attn_mask"],
        is_causal=node["is_causal"],
        scale=node["scale"],
        shares_heads=node["enable_gqa"],
    )
