"""The rules for a function's symbols: where they come from, and what is said of them."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, IntegerAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Data, Operation, ParametrizedAttribute

from mixr.algebra import sizes
from mixr.algebra.equations import plan_steps
from mixr.algebra.formula import Formula
from mixr.algebra.sizes import Size
from mixr.dialects import control, dims, simt
from mixr.dialects.migraphx import Shaped
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import attr_value
from mixr.dialects.typed_op import blame, require

MAX_VALUE = 2**62


def verify_symbols(function: FuncOp) -> None:
    """Check that a call's shapes give each symbol of a function. Its ops need not be valid yet."""
    if not isinstance(function.properties.get("function_type"), FunctionType):
        return
    if simt.is_kernel(function):
        return  # Its buffers have the types that its launches give them.
    given = dims.find_symbols(function)
    known = control.find_defined_symbols(function) | given
    for op in function.walk():
        if found := list(find_sizes(op)):
            with blame(op):
                _verify_uses(found, known)
    with blame(function):
        _verify_solvable(function, given)
        _verify_ranges(function, known)
        _verify_requirements(function)


def find_sizes(op: Operation) -> Iterator[Size]:
    pending: list[object] = [*op.result_types, *op.properties.values(), *op.attributes.values()]
    while pending:
        item = pending.pop()
        if isinstance(item, Shaped):
            yield from (n for n in item.shape + item.strides if isinstance(n, Size))
        elif isinstance(item, ParametrizedAttribute):
            pending += item.parameters
        elif isinstance(item, Data):
            data: object = getattr(item, "data")  # noqa: B009
            if isinstance(data, Size):
                yield data
            elif isinstance(data, Formula):
                yield from (n for n in data.find_numbers() if isinstance(n, Size))
            elif isinstance(data, tuple):
                pending += data


def _verify_uses(used: list[Size], known: dict[str, int]) -> None:
    for atom in sizes.walk_atoms(*dict.fromkeys(used)):
        if isinstance(atom, sizes.Symbol):
            name = atom.name
            require(
                name in known,
                f"uses the symbol '{name}', which is in the shape of no argument of its function",
            )
            require(
                sizes.format_bare(known[name]) == atom.text,
                f"has both '{name}' and '{name}?'; a symbol is written one way in a function",
            )


def _verify_solvable(function: FuncOp, known: dict[str, int]) -> None:
    types = (type for type in function.function_type.inputs if isinstance(type, Shaped))
    lengths = dict.fromkeys(n for type in types for n in type.shape if isinstance(n, Size))
    unknown = plan_steps(lengths)[1] or known.keys() - sizes.find_symbols(*lengths).keys()
    require(
        not unknown,
        f"cannot work out {' and '.join(map(repr, sorted(unknown)))} from its arguments' lengths,"
        " which must be sums and multiples of their symbols",
    )


def _verify_ranges(function: FuncOp, known: dict[str, int]) -> None:
    if (given := function.attributes.get(dims.DIMS)) is None:
        return
    require(
        isinstance(given, DictionaryAttr),
        f"needs a dictionary for {dims.DIMS}, such as {{batch = [1, 8, 64]}}",
    )
    assert isinstance(given, DictionaryAttr)
    for name, entry in given.data.items():
        require(
            name in known,
            f"has a range for '{name}', but its symbols are: {', '.join(known) or 'none'}",
        )
        is_list = isinstance(entry, ArrayAttr) and all(isinstance(n, IntegerAttr) for n in entry)
        values = list(attr_value(entry)) if is_list else []
        require(
            len(values) in (2, 3) and values == sorted(values) and values[0] >= 0,
            f"needs [least, typical] or [least, typical, greatest] for '{name}' in {dims.DIMS},"
            " from 0 up and in order",
        )
        require(values[-1] < MAX_VALUE, f"needs the range of '{name}' to end below 2^62")


def _verify_requirements(function: FuncOp) -> None:
    if (given := function.attributes.get(dims.REQUIRES)) is None:
        return
    require(
        isinstance(given, ArrayAttr)
        and all(isinstance(n, IntegerAttr | SymbolicSizeAttr) for n in given),
        f"needs a list of sizes for {dims.REQUIRES}, such as [#migraphx.size<512 - length>]",
    )
    for size in dims.read_requirements(function):
        require(not sizes.is_below(size, 0), f"requires {size} to be at least 0, which it never is")
