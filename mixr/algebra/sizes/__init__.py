"""A size is an integer, or a polynomial in symbols whose values are known only at a call.

    batch, length = symbol("batch"), symbol("length")
    rows = batch * length                # [batch*length]
    (768 * rows - 1) // (768 * length)   # [batch - 1]

A `Size` takes the place of an `int` in shapes, strides and indices, and nothing is assumed of it in
silence. `==` means "equal for all values", so `n % 8 == 0` means "always a multiple of 8". An order
that does not hold for all values, like any use as a number, raises `NeedsStatic`. Code that only
chooses between right answers asks for a typical value instead, with `hints.hint`.
"""

from mixr.algebra.monomials import Atom, Monomial
from mixr.algebra.sizes.atoms import (
    Floor,
    Maximum,
    Minimum,
    NonEmpty,
    Symbol,
    estimate,
    find_symbols,
    is_symbol_name,
    map_atoms,
    measure_magnitude,
    substitute,
    symbol,
    walk_atoms,
)
from mixr.algebra.sizes.division import divide_terms, divides, find_multiple, gcd, solve_for
from mixr.algebra.sizes.lengths import as_length, drop_assumptions, is_length, maximum, minimum
from mixr.algebra.sizes.polynomial import (
    NeedsStatic,
    Size,
    Unfit,
    Values,
    bound_magnitude,
    find_degree,
    format_bare,
    is_symbolic,
    refuse,
    split_constant,
    sum_terms,
)
from mixr.algebra.sizes.proofs import (
    find_least,
    follows_from,
    is_at_most,
    is_at_most_by_terms,
    is_below,
    is_nonnegative,
)

__all__ = [
    "Atom",
    "Floor",
    "Maximum",
    "Minimum",
    "Monomial",
    "NeedsStatic",
    "NonEmpty",
    "Size",
    "Symbol",
    "Unfit",
    "Values",
    "as_length",
    "bound_magnitude",
    "divide_terms",
    "divides",
    "drop_assumptions",
    "estimate",
    "find_degree",
    "find_least",
    "find_multiple",
    "find_symbols",
    "follows_from",
    "format_bare",
    "gcd",
    "is_at_most",
    "is_at_most_by_terms",
    "is_below",
    "is_length",
    "is_nonnegative",
    "is_symbol_name",
    "is_symbolic",
    "map_atoms",
    "maximum",
    "measure_magnitude",
    "minimum",
    "refuse",
    "solve_for",
    "split_constant",
    "substitute",
    "sum_terms",
    "symbol",
    "walk_atoms",
]
