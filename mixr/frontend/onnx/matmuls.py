"""These importers handle MatMul, Gemm and Einsum."""

import math
import re
from collections import Counter

from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, find_accumulator_type, imports
from mixr.support.errors import Error

imports("MatMul")(lambda node: matmul(node[0], node[1]))


@imports("Gemm")
def _gemm(node: Node) -> Tensor:
    a = node[0].move_axis(-1, -2) if node.get("transA") else node[0]
    b = node[1].move_axis(-1, -2) if node.get("transB") else node[1]
    alpha, beta, c = node.get("alpha", 1.0), node.get("beta", 1.0), node.optional(2)
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Error("integers with a fractional alpha or beta are not supported")
    # A 16-bit float would round alpha and beta, and could overflow before they scale it down.
    is_scaled = alpha != 1 or beta not in (0, 1)
    dtype = a.dtype.computed if is_scaled and a.dtype.is_float else find_accumulator_type(node)
    y = matmul(a, b, dtype)
    if alpha != 1:
        y *= alpha
    if c is not None and beta != 0:
        if y.dtype is not a.dtype:
            c = widen_to_f32(c)
        y += c if beta == 1 else c * beta
    return y.to(a.dtype)


Labelled = tuple[Tensor, str]
"""An einsum operand is a tensor with one label for each axis."""


@imports("Einsum")
def _einsum(node: Node) -> Tensor:
    """Operands are multiplied in turn. Each label is summed as soon as nothing later needs it."""
    left, arrow, right = node.require("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    ellipsis_ranks = [
        x.rank - len(term.replace("...", "")) for x, term in zip(node.tensors, terms, strict=True)
    ]
    ellipsis_labels = "0123456789"[: max(ellipsis_ranks)]
    terms = [
        term.replace("...", ellipsis_labels[len(ellipsis_labels) - n :])
        for term, n in zip(terms, ellipsis_ranks)
    ]
    unique_labels = sorted(
        label for label, n in Counter(re.sub(r"\d", "", "".join(terms))).items() if n == 1
    )
    output = (
        right.replace("...", ellipsis_labels) if arrow else ellipsis_labels + "".join(unique_labels)
    )

    operands = [_take_diagonals(x, term) for x, term in zip(node.tensors, terms)]
    summed_early = (set(terms[0]) ^ set(terms[-1])) - set(output)
    if len(operands) > 2 or summed_early:
        # A 16-bit partial result could overflow, and would be rounded.
        operands = [(widen_to_f32(x), labels) for x, labels in operands]
    result = operands[0]
    for i, operand in enumerate(operands[1:], 2):
        result = _contract(result, operand, output + "".join(terms[i:]))
    x, labels = _sum_out(result, output)
    return x.transpose(*map(labels.index, output)).to(node[0].dtype)


def _take_diagonals(x: Tensor, labels: str) -> Labelled:
    """Take the diagonal of each pair of axes with one label, until no label repeats."""
    if len(labels) != x.rank:
        raise Error(f"the labels '{labels}' do not fit the shape {x.shape}")
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first, last = labels.index(label), labels.rindex(label)
            others, n = [i for i in range(x.rank) if i not in (first, last)], x.shape[first]
            match_lengths(n, x.shape[last])
            square = x.transpose(*others, first, last).reshape(*(x.shape[i] for i in others), n * n)
            x = square.take_evenly(len(others), 0, [n + 1], [n])
            labels = "".join(labels[i] for i in others) + label
    return x, labels


def _sum_out(operand: Labelled, kept: str) -> Labelled:
    """Sum over the axes whose labels are not in `kept`."""
    x, labels = operand
    axes = [i for i, label in enumerate(labels) if label not in kept]
    return x.reduce("sum", axes, keep=False), "".join(label for label in labels if label in kept)


def _contract(first: Labelled, second: Labelled, kept: str) -> Labelled:
    """Multiply two operands as one batched GEMM, and sum over the labels that are not in `kept`."""
    a, a_labels = _sum_out(first, kept + second[1])
    b, b_labels = _sum_out(second, kept + first[1])
    lengths = dict(zip(a_labels, a.shape))
    lengths |= {label: n for label, n in zip(b_labels, b.shape) if n != 1 or label not in lengths}
    shared = [label for label in a_labels if label in b_labels]
    batch = [label for label in shared if label in kept]
    k = [label for label in shared if label not in kept]
    m = [label for label in a_labels if label not in shared]
    n = [label for label in b_labels if label not in shared]

    def merge_axes(x: Tensor, labels: str, *groups: list[str]) -> Tensor:
        x = x.broadcast([lengths[label] for label in labels])
        x = x.transpose(*(labels.index(label) for group in groups for label in group))
        return x.reshape(*(math.prod(lengths[label] for label in group) for group in groups))

    product = matmul(merge_axes(a, a_labels, batch, m, k), merge_axes(b, b_labels, batch, k, n))
    labels = "".join(batch + m + n)
    return product.reshape(*(lengths[label] for label in labels)), labels
