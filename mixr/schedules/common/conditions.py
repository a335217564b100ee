"""This module reads the logic of a mask, which a graph spells in bytes, as a formula over tests.

`(extui(a) & extui(b)) != 0` becomes `a & b`, in i1. A test is any part that is not such logic.
"""

from collections.abc import Callable

from mixr.algebra import scalar
from mixr.algebra.scalar import Apply, Constant, Scalar, apply, constant
from mixr.dtypes import i1

TRUE, FALSE = constant(i1, 1), constant(i1, 0)
LOGIC = "arith.andi", "arith.ori", "arith.xori"
INTEGER_CASTS = "arith.extui", "arith.trunci"


def negate(x: Scalar) -> Scalar:
    match x:
        case Constant():
            return FALSE if x.value else TRUE
        case Apply(op="arith.xori", operands=(inner, Constant(value=1))):
            return inner
        case _:
            return apply("arith.xori", x, TRUE)


def both(x: Scalar, y: Scalar) -> Scalar:
    if FALSE in (x, y):
        return FALSE
    return y if x is TRUE or x is y else x if y is TRUE else apply("arith.andi", x, y)


def either(x: Scalar, y: Scalar) -> Scalar:
    if TRUE in (x, y):
        return TRUE
    return y if x is FALSE or x is y else x if y is FALSE else apply("arith.ori", x, y)


def lift_logic(condition: Scalar) -> Scalar:
    """Return an equal condition whose logic is all in i1, with constants folded."""
    low_bit: dict[Scalar, Scalar] = {}
    truths: set[Scalar] = set()  # These integers are 0 or 1.
    for node in scalar.walk([condition]):
        if node.type.is_float:
            continue
        bits, is_truth = [low_bit.get(x) for x in node.args], [x in truths for x in node.args]
        match node, bits:
            case Constant(), _:
                found, known = constant(i1, int(node.value) & 1), node.value in (0, 1)
            case Apply(op="arith.andi"), [Scalar() as x, Scalar() as y]:
                found, known = both(x, y), any(is_truth)
            case Apply(op="arith.ori"), [Scalar() as x, Scalar() as y]:
                found, known = either(x, y), all(is_truth)
            case Apply(op="arith.xori"), [Scalar() as x, Scalar() as y]:
                found, known = _choose(y, negate(x), x), all(is_truth)
            case Apply(op="arith.select"), [Scalar() as c, Scalar() as x, Scalar() as y]:
                found, known = _choose(c, x, y), all(is_truth)
            case Apply(op=op), [Scalar() as x] if op in INTEGER_CASTS:
                found, known = x, is_truth[0]
            case Apply(op="arith.cmpi", flag="eq" | "ne"), [Scalar() as x, Scalar() as y] if all(
                is_truth
            ):
                differs = _choose(y, negate(x), x)
                found, known = differs if node.flag == "ne" else negate(differs), True
            case _ if node.type is i1:
                found, known = node, True
            case _:
                bit = apply("arith.andi", node, constant(node.type, 1))
                found, known = apply("arith.cmpi", bit, constant(node.type, 0), flag="ne"), False
        low_bit[node] = found
        if known or node.type is i1:
            truths.add(node)
    return low_bit[condition]


def _choose(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Scalar:
    return either(both(condition, chosen), both(negate(condition), otherwise))


def is_test(node: Scalar) -> bool:
    """Tell whether a part of a lifted condition is none of its logic."""
    return not (isinstance(node, Apply) and node.op in LOGIC)


def list_tests(condition: Scalar) -> list[Scalar]:
    nodes = scalar.walk([condition], is_test)
    return [node for node in nodes if is_test(node) and not isinstance(node, Constant)]


def list_conjuncts(condition: Scalar) -> list[Scalar]:
    """Return the parts of a lifted condition that must all hold."""
    found, stack = dict[Scalar, None](), [condition]
    while stack:
        match node := stack.pop():
            case Apply(op="arith.andi"):
                stack += node.args
            case Apply(op="arith.xori", operands=(Apply(op="arith.ori") as inner, _)):
                stack += map(negate, inner.args)
            case _:
                found[node] = None
    return list(found)


def bound_condition(condition: Scalar, is_known: Callable[[Scalar], bool]) -> tuple[Scalar, Scalar]:
    """Return when a lifted condition must hold and when it may, from its known tests alone."""
    bounds: dict[Scalar, tuple[Scalar, Scalar]] = {}
    for node in scalar.walk([condition], is_test):
        if is_test(node):
            is_exact = isinstance(node, Constant) or is_known(node)
            bounds[node] = (node, node) if is_exact else (FALSE, TRUE)
            continue
        assert isinstance(node, Apply)
        (x_must, x_may), (y_must, y_may) = (bounds[arg] for arg in node.args)
        if node.op == "arith.xori":  # In a lifted condition, this is only ever a negation.
            bounds[node] = negate(x_may), negate(x_must)
        else:
            join = both if node.op == "arith.andi" else either
            bounds[node] = join(x_must, y_must), join(x_may, y_may)
    return bounds[condition]
