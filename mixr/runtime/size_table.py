"""A size table lists each distinct size once, as plain data that refers to earlier rows by number.

    0 ["symbol", "n", false]
    1 ["sum", [1, 0], [7]]       n + 7: each term is a coefficient and then the rows of its atoms
    2 ["sum", [8]]               8
    3 ["floordiv", 1, 2]
    4 ["sum", [1, 3]]            (n + 7) floordiv 8

A saved program holds such rows, and a call at new sizes evaluates all of them in one pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mixr.algebra import sizes
from mixr.algebra.sizes import Atom, Size, is_symbol_name

Row = list[Any]
MAX_DEGREE = 64
MAX_TEXT = 1 << 18
"""A few rows can stand for a size of any length, so one that is read may have this many characters."""

_ATOMS: dict[str, tuple[Any, int, str]] = {
    "floordiv": (sizes.Floor, 2, "v{0} // (v{1} or 1)"),
    "min": (sizes.Minimum, 2, "v{0} if v{0} < v{1} else v{1}"),
    "max": (sizes.Maximum, 2, "v{0} if v{0} > v{1} else v{1}"),
    "nonempty": (sizes.NonEmpty, 1, "v{0} if v{0} > 1 else 1"),
}
"""Each kind of row has its atom's class, its count of arguments, and the code that evaluates it."""
_KINDS = {type: kind for kind, (type, _, _) in _ATOMS.items()}


class SizeTable:
    """A table numbers the sizes that it is given. Row 0 is the number 0."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._numbers: dict[int | Atom, int] = {}
        self.add(0)

    def add(self, size: int) -> int:
        """Return the row of a size or a number, and add it if it is new."""
        if (number := self._numbers.get(size)) is None:
            terms = size.terms if isinstance(size, Size) else [((), size)]
            row = ["sum", *([int(k), *map(self._add_atom, atoms)] for atoms, k in terms)]
            number = self._append(size, row)
        return number

    def _add_atom(self, atom: Atom) -> int:
        if atom in self._numbers:
            return self._numbers[atom]
        if isinstance(atom, sizes.Symbol):
            return self._append(atom, ["symbol", atom.name, not atom.least])
        return self._append(atom, [_KINDS[type(atom)], *map(self.add, atom.args)])

    def _append(self, key: int | Atom, row: Row) -> int:
        self._numbers[key] = len(self.rows)
        self.rows.append(row)
        return len(self.rows) - 1

    def build_evaluator(self) -> Callable[[sizes.Values], Sequence[int]]:
        """Return a function that gives the value of every row, ten times as fast as a loop would.

        An axis that would be empty counts as 1, so its user must check `list_assumptions`. The code
        is made of row numbers and coefficients alone, and the names of symbols stay data.
        """
        names, lines = list[str](), ["def evaluate(values):"]
        for number, (kind, *args) in enumerate(self.rows):
            if kind == "symbol":
                code = f"values[names[{len(names)}]]"
                names.append(args[0])
            elif kind == "sum":
                code = " + ".join(map(_format_term, args))
            else:
                code = _ATOMS[kind][2].format(*args)
            lines.append(f" v{number} = {code}")
        lines.append(f" return ({''.join(f'v{i}, ' for i in range(len(self.rows)))})")
        exec("\n".join(lines), scope := dict[str, Any](names=names, __builtins__={}))
        return scope.pop("evaluate")


def _format_term(term: Sequence[int]) -> str:
    k, *atoms = term
    factors = [f"v{row:d}" for row in atoms]
    return "*".join(factors if k == 1 and atoms else [f"{k:d}", *factors])


def list_assumptions(size: int) -> list[int]:
    """Return what must be at least 0 for no axis within a size to be empty."""
    return [x.args[0] - 1 for x in sizes.walk_atoms(size) if isinstance(x, sizes.NonEmpty)]


def read_rows(rows: Sequence[Row]) -> dict[int, int]:
    """Return the sizes of a table from a file, by row. Damage raises ValueError or the like."""
    found, atoms = dict[int, int](), dict[int, Atom]()
    for number, (kind, *args) in enumerate(rows):
        if kind == "sum":
            if not all(type(k) is int and len(factors) <= MAX_DEGREE for k, *factors in args):
                raise ValueError("a size has a wrong term")
            found[number] = sizes.sum_terms(
                ([atoms[i] for i in factors], k) for k, *factors in args
            )
        elif kind == "symbol":
            name, may_be_zero = args
            if not is_symbol_name(name):
                raise ValueError("a symbol has a wrong name")
            atoms[number] = sizes.Symbol(name, bool(may_be_zero))
        else:
            build, count, _ = _ATOMS[kind]
            operands = [found[i] for i in args]
            if len(args) != count or sum(len(repr(x)) for x in operands) > MAX_TEXT:
                raise ValueError(f"a size has a wrong {kind}")
            atoms[number] = build(*operands)
    return found
