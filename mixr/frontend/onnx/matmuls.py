"""Matrix products."""

import math
import re
from collections import Counter

from mixr.dtypes import DType
from mixr.frontend.onnx.nodes import Node, find_biased_type, imports
from mixr.frontend.onnx.tensors import Tensor, common_shape, counting, widened
from mixr.support.errors import Error


def matmul(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    """By NumPy's rules for vectors and for batch axes."""
    left = a.reshape(1, *a.shape) if a.rank == 1 else a
    right = b.reshape(*b.shape, 1) if b.rank == 1 else b
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    if right.rank > 2:
        right = right.broadcast((*batch, *right.shape[-2:]))
    product = left.broadcast((*batch, *left.shape[-2:])).op("dot", right, dtype=dtype)
    return product.reshape(*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.rank > 1))


imports("MatMul")(lambda node: matmul(node[0], node[1]))


@imports("Gemm")
def _gemm(node: Node) -> Tensor:
    a, b = (
        node[i].move_axis(-1, -2) if node.get(flag) else node[i]
        for i, flag in enumerate(["transA", "transB"])
    )
    alpha, beta, c = node.get("alpha", 1.0), node.get("beta", 1.0), node.optional(2)
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Error("integers with a fractional alpha or beta are not supported")
    # A 16-bit float would round alpha and beta, and could overflow before they scale it down.
    is_scaled = alpha != 1 or beta not in (0, 1)
    y = matmul(a, b, a.dtype.computed if is_scaled and a.dtype.is_float else find_biased_type(node))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        c = c if y.dtype is a.dtype else widened(c)
        y = y + (c if beta == 1 else c * beta)
    return y.to(a.dtype)


Labelled = tuple[Tensor, str]


@imports("Einsum")
def _einsum(node: Node) -> Tensor:
    """Operands are multiplied in turn. Each label is summed as soon as nothing later needs it."""
    left, arrow, right = node.require("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [
        x.rank - len(term.replace("...", "")) for x, term in zip(node.tensors, terms, strict=True)
    ]
    dots = "0123456789"[: max(spare)]
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare)]
    once = sorted(
        label for label, n in Counter(re.sub(r"\d", "", "".join(terms))).items() if n == 1
    )
    output = right.replace("...", dots) if arrow else dots + "".join(once)

    operands = [_diagonal(x, term) for x, term in zip(node.tensors, terms)]
    summed_early = (set(terms[0]) ^ set(terms[-1])) - set(output)
    if len(operands) > 2 or summed_early:
        # A 16-bit partial result could overflow, and would be rounded.
        operands = [(widened(x), labels) for x, labels in operands]
    result = operands[0]
    for i, operand in enumerate(operands[1:], 2):
        result = _contracted(result, operand, output + "".join(terms[i:]))
    x, labels = _summed(result, output)
    return x.transpose(*map(labels.index, output)).to(node[0].dtype)


def _diagonal(x: Tensor, labels: str) -> Labelled:
    """With each label once."""
    if len(labels) != x.rank:
        raise Error(f"the labels '{labels}' do not fit the shape {x.shape}")
    for label in (label for label, n in Counter(labels).items() for _ in range(n - 1)):
        first, last = labels.index(label), labels.rindex(label)
        others, n = [i for i in range(x.rank) if i not in (first, last)], x.shape[first]
        square = x.transpose(*others, first, last).reshape(*(x.shape[i] for i in others), n * n)
        x, labels = (
            square.take(len(others), counting(n) * (n + 1)),
            "".join(labels[i] for i in others) + label,
        )
    return x, labels


def _summed(operand: Labelled, kept: str) -> Labelled:
    x, labels = operand
    gone = [i for i, label in enumerate(labels) if label not in kept]
    return x.reduce("sum", gone, keep=False), "".join(label for label in labels if label in kept)


def _contracted(first: Labelled, second: Labelled, kept: str) -> Labelled:
    (a, in_a), (b, in_b) = _summed(first, kept + second[1]), _summed(second, kept + first[1])
    lengths = dict(zip(in_a, a.shape))
    lengths |= {label: n for label, n in zip(in_b, b.shape) if n != 1 or label not in lengths}
    batch, depth = (
        [s for s in in_a if s in in_b and (s in kept) == stays] for stays in (True, False)
    )
    rows, columns = [s for s in in_a if s not in in_b], [s for s in in_b if s not in in_a]

    def matrices(x: Tensor, labels: str, *groups: list[str]) -> Tensor:
        ordered = x.broadcast([lengths[s] for s in labels]).transpose(
            *(labels.index(s) for g in groups for s in g)
        )
        return ordered.reshape(*(math.prod(lengths[s] for s in group) for group in groups))

    product = matmul(
        matrices(a, in_a, batch, rows, depth), matrices(b, in_b, batch, depth, columns)
    )
    labels = "".join(batch + rows + columns)
    return product.reshape(*(lengths[label] for label in labels)), labels
