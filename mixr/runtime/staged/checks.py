"""Refuse a driver unless each step has the tensors and the symbols that it uses, and they fit it."""

from collections.abc import Iterable, Sequence

from mixr.algebra import sizes
from mixr.runtime.plan import TensorSpec
from mixr.runtime.staged.driver import Body, Branch, Call, Driver, Loop, ReadSizes, Step
from mixr.support.errors import Error

Signature = tuple[Sequence[TensorSpec], Sequence[TensorSpec]]
"""A signature has a stage's arguments and its results."""


def check_driver(driver: Driver, stages: Sequence[Signature]) -> None:
    lengths = (n for tensor in driver.arguments for n in tensor.shape)
    checker, known = _Checker(driver.tensors, stages), set(sizes.find_symbols(*lengths))
    checker.expect_equal(driver.body.arguments, driver.arguments)
    checker.use(driver.requires, known)
    known = checker.check_body(driver.body, set(), known)
    checker.expect_equal(driver.body.results, driver.results)


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def _tells(size: int, symbol: int) -> bool:
    """Tell whether a size gives a symbol's value. In `min(symbol, limit)`, it is taken to be the size."""
    atoms = sizes.walk_atoms(size)
    limited = (x.args for x in atoms if isinstance(x, sizes.Minimum) and symbol in x.args)
    return bool(sizes.solve_for(size, symbol)) or any(size == sizes.minimum(*x) for x in limited)


class _Checker:
    def __init__(self, tensors: Sequence[TensorSpec], stages: Sequence[Signature]):
        self.tensors, self.stages = dict(enumerate(tensors)), dict(enumerate(stages))

    def expect_equal(self, numbers: Sequence[int], wanted: Sequence[TensorSpec]) -> None:
        def describe(x: TensorSpec) -> tuple[object, ...]:
            return x.shape, x.size, x.dtype.bytes

        found = [describe(self.tensors[number]) for number in numbers]
        _expect(found == list(map(describe, wanted)), "a call does not fit its function")

    def use(self, used: Iterable[int], known: set[str]) -> None:
        for name in sizes.find_symbols(*used).keys() - known:
            raise Error(f"the symbol '{name}' is used where nothing has defined it")

    def define(self, defining: Iterable[int], known: set[str]) -> None:
        for size in defining:
            unknown = {x: y for x, y in sizes.find_symbols(size).items() if x not in known}
            is_solvable = len(unknown) == 1 and _tells(size, *unknown.values())
            _expect(not unknown or is_solvable, f"the size {size} does not tell its new symbols")
            known.update(unknown)

    def list_lengths(self, numbers: Iterable[int]) -> list[int]:
        return [n for number in numbers for n in self.tensors[number].shape]

    def check_body(self, body: Body, made: set[int], known: set[str]) -> set[str]:
        """Return the symbols that are known at the body's end."""
        made, known = made | set(body.arguments), set(known)
        for step in body.steps:
            try:
                self._check_step(step, made, known)
            except Error as error:
                raise error.at(getattr(step, "location", None) or None) from None
            made.update(step.results)
        _expect(made.issuperset(body.results), "a body gives a tensor that nothing has made")
        self.use((each.least for each in body.requires), known)
        return known

    def _check_step(self, step: Step, made: set[int], known: set[str]) -> None:
        for number in set(step.operands) - made:
            is_length = isinstance(step, Call) and self.tensors[number].strides == (0,)
            _expect(is_length, "a step uses a tensor that nothing has made")
        self.use(self.list_lengths(step.operands), known)
        match step:
            case Call():
                arguments, results = self.stages[step.stage]
                self.expect_equal(step.operands, arguments)
                self.expect_equal(step.results, results)
                self.use(self.list_lengths(step.results), known)
            case ReadSizes():
                (source,) = step.operands
                _expect(self.tensors[source].bytes == 8 * len(step.sizes), "its sizes do not fit")
                self.define(step.sizes, known)
            case Branch():
                _expect(
                    [self.tensors[x].bytes for x in step.operands] == [1], "it has no condition"
                )
                for body in step.then, step.otherwise:
                    self.check_body(body, made, known)
                    self._expect_alike(body.results, step.results)
                self.define(self.list_lengths(step.results), known)
            case Loop():
                self._check_loop(step, made, known)

    def _check_loop(self, loop: Loop, made: set[int], known: set[str]) -> None:
        body, count, inner = loop.body, loop.states, set(known)
        self.use(loop.limit, known)
        _expect(len(loop.limit) == 1 or (loop.conditional and not loop.limit), "it has no end")
        self.define(self.list_lengths(body.arguments[:count]), inner)
        self.check_body(body, made, inner)
        self._expect_alike(loop.operands, body.arguments, first_stack=count)
        self._expect_alike(loop.results, body.results, first_stack=count)
        self._expect_alike(body.arguments[:count], body.results[:count])
        for whole, part in zip(loop.operands[count:], body.arguments[count:]):
            is_sliced = self.tensors[whole].shape == (*loop.limit, *self.tensors[part].shape)
            _expect(is_sliced, "its trips are not the first axis of what it scans")
        if loop.conditional:
            _expect(count and self.tensors[body.arguments[0]].bytes == 1, "it has no condition")
        self.define(self.list_lengths(loop.results), known)

    def _expect_alike(
        self, ours: Sequence[int], theirs: Sequence[int], first_stack: int | None = None
    ) -> None:
        """From `first_stack` on, ours have one more axis. The lengths are compared in each call."""
        _expect(len(ours) == len(theirs), "it has too few or too many tensors")
        for i, (a, b) in enumerate(
            zip(*(map(self.tensors.__getitem__, x) for x in (ours, theirs)))
        ):
            further = first_stack is not None and i >= first_stack
            is_alike = a.dtype is b.dtype and len(a.shape) == len(b.shape) + further
            _expect(is_alike and a.is_row_major and b.is_row_major, "its tensors are not row-major")
