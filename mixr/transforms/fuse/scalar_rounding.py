"""Where a scalar expression must be rounded, and where a back end may round it less often."""

from mixr.algebra.index import num_points
from mixr.algebra.scalar import Apply, At, Constant, Contraction, Input, Reduce, Scalar, cast, walk
from mixr.dtypes import DType, i1

SELECTIONS = {"arith.select", "arith.maximumf", "arith.minimumf", "arith.negf", "math.absf"}
PRODUCTS = {
    "arith.mulf",
    *(f"math.{kind}" for kind in ("exp", "log", "tanh", "erf", "powf", "sin", "cos", "atan")),
}
"""The ops that may end in a multiplication, once they are expanded."""


def is_widened(x: Scalar, dtype: DType) -> bool:
    return isinstance(x, Apply) and x.op == "arith.extf" and x.args[0].type is dtype


def round_to(x: Scalar, dtype: DType) -> Scalar:
    """Round a wide element to a narrow float, unless it only selects among such floats."""

    def selects(node: Scalar) -> bool:
        if node.type is not x.type:  # A condition or a position.
            return False
        if isinstance(node, Reduce):
            return node.combiner in SELECTIONS
        return isinstance(node, At) or (isinstance(node, Apply) and node.op in SELECTIONS)

    def is_exact(node: Scalar) -> bool:
        if node.type is not x.type or selects(node) or isinstance(node, Constant):
            return True
        is_truth = isinstance(node, Apply) and node.op == "arith.uitofp" and node.args[0].type is i1
        return is_truth or is_widened(node, dtype)

    if all(map(is_exact, walk([x], stop=lambda node: not selects(node)))):
        return x
    return cast(cast(x, dtype), x.type)


def may_be_product(x: Scalar) -> bool:
    """Return whether a back end might fuse the last step of `x` into an addition."""
    passing = "arith.negf", "arith.select", "arith.extf", "arith.truncf"

    def passes_on(node: Scalar) -> bool:
        if isinstance(node, Reduce):
            return num_points(node.axes) == 1
        return isinstance(node, At) or (isinstance(node, Apply) and node.op in passing)

    def multiplies(node: Scalar) -> bool:
        if isinstance(node, Reduce):
            return node.combiner in PRODUCTS
        # A contraction, and so a kernel's accumulator, may have only one term.
        return isinstance(node, Input | Contraction) or (
            isinstance(node, Apply) and node.op in PRODUCTS
        )

    return any(map(multiplies, walk([x], stop=lambda node: not passes_on(node))))
