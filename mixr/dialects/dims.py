"""A function with symbolic sizes says what values its symbols take, and what it assumes of them.

    attributes {mixr.dims = {batch = [1, 8, 64], length = [1, 128]}, mixr.requires = [...]}

Each entry of `mixr.dims` has the least value, a typical one, and maybe the greatest. The function holds
only where each size in `mixr.requires` is at least 0.
"""

from collections.abc import Iterable, Mapping

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.hints import Scenario, SizeRange
from mixr.dialects.control import has_control_flow
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.syntax import attr_value, get_attr, to_attr

DIMS = "mixr.dims"
REQUIRES = "mixr.requires"
FEW_VARIANTS = "mixr.few_variants"
"""On a CPU, each kernel of a function with this mark gets one variant, as those of a large one do."""


def find_symbols(function: FuncOp) -> dict[str, int]:
    """Return the symbols in the types of a function's arguments, by name."""
    types = (type for type in function.function_type.inputs if isinstance(type, Shaped))
    return sizes.find_symbols(*(n for type in types for n in type.shape + type.strides))


def read_stated_ranges(function: FuncOp) -> dict[str, SizeRange]:
    """Return the ranges that `mixr.dims` lists."""
    given = function.attributes.get(DIMS)
    stated = given.data if isinstance(given, DictionaryAttr) else {}
    return {name: SizeRange(*attr_value(entry)) for name, entry in stated.items()}


def read_ranges(function: FuncOp) -> dict[str, SizeRange]:
    """Return the range of each of a function's symbols. It is empty for a static function."""
    stated = read_stated_ranges(function)
    return {
        name: stated.get(name, SizeRange(low=sizes.find_least(symbol)))
        for name, symbol in find_symbols(function).items()
    }


def write_ranges(function: FuncOp, ranges: Mapping[str, SizeRange]) -> None:
    entries = {
        name: to_attr([n for n in (each.low, each.typical, each.high) if n is not None])
        for name, each in ranges.items()
    }
    function.attributes[DIMS] = DictionaryAttr(entries)


def read_scenario(function: FuncOp) -> Scenario:
    return Scenario(read_ranges(function))


def read_requirements(function: FuncOp) -> tuple[int, ...]:
    return get_attr(function, REQUIRES, ())


def add_requirements(function: FuncOp, conditions: Iterable[int]) -> None:
    """Record that the function holds only where each of some sizes is at least 0."""
    both = dict.fromkeys([*read_requirements(function), *conditions])
    if needed := [size for size in both if not sizes.is_nonnegative(size)]:
        function.attributes[REQUIRES] = to_attr(needed)


def inherit_conditions(caller: FuncOp, callee: FuncOp) -> None:
    """Let a function assume what one that it inlines does."""
    if unstated := read_stated_ranges(callee).keys() - read_stated_ranges(caller).keys():
        given = {name: read_ranges(callee)[name] for name in unstated & find_symbols(caller).keys()}
        write_ranges(caller, dict(sorted((read_stated_ranges(caller) | given).items())))
    known = list_facts(caller)
    add_requirements(caller, (x for x in list_facts(callee) if not sizes.follows_from(x, known)))


def derive_requirements(function: FuncOp) -> None:
    """Record what a graph's ops and lengths assume, before a rewrite leaves some of them out."""
    if not find_symbols(function) or has_control_flow(function):
        return
    ops = [op for op in function.body.ops if isinstance(op, TensorOp)]
    types = dict.fromkeys([*function.function_type.inputs, *(op.type for op in ops)])
    lengths = (n for type in types if isinstance(type, Shaped) for n in type.shape)
    needed = dict.fromkeys(size for op in ops for size in op.list_requirements())
    atoms = sizes.walk_atoms(*dict.fromkeys(lengths), *needed)
    assumed = sorted({atom for atom in atoms if isinstance(atom, sizes.NonEmpty)})
    open_questions = [size for size in needed if not sizes.is_nonnegative(size)]
    results = (type for type in function.function_type.outputs if isinstance(type, Shaped))
    gaps = (gap for type in results for gap in type.list_gaps() if not sizes.is_nonnegative(gap))
    conditions = [*(atom.args[0] - 1 for atom in assumed), *open_questions, *gaps]
    add_requirements(function, map(sizes.drop_assumptions, conditions))


def list_facts(function: FuncOp) -> tuple[int, ...]:
    """Return the sizes that are at least 0 in each call, by a requirement or by a symbol's range."""
    facts, symbols = [*read_requirements(function)], find_symbols(function)
    for name, each in read_ranges(function).items():
        facts.append(symbols[name] - each.low)
        if each.high is not None:
            facts.append(each.high - symbols[name])
    return tuple(fact for fact in facts if not sizes.is_nonnegative(fact))
