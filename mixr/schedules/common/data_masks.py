"""This module finds masks that depend on data, by which a kernel can skip blocks of keys at run time.

Such a mask sets a score to -inf, under a condition that loads something. A block is hidden if the
condition fails for each query of a tile and each key of the block, and it is full if the condition
holds throughout. A hidden block is never read, and a full one skips the condition.

- A block mask has a table with one entry for many keys. Its tests are coarse: one sample tells for a
  whole cell. They alone then decide, and the other tests are taken to go either way.
- Any other mask is sampled at each pair of a query and a key.
- `edges.py` needs no samples, where the key is only compared with lengths or positions.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

from mixr.algebra import scalar, sizes
from mixr.algebra.guards import substitute_guarded
from mixr.algebra.hints import hint
from mixr.algebra.index import (
    Expr,
    RangeCheck,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Attention, Axes
from mixr.algebra.scalar import Apply, Constant, Input, InRange, Load, Scalar
from mixr.dtypes import i1
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.conditions import (
    FALSE,
    TRUE,
    both,
    bound_condition,
    lift_logic,
    list_tests,
    negate,
)

MIN_CELL = 16
"""A test is coarse if it has one value for so many neighbouring keys."""
MAX_COARSE_TESTS = 4


@dataclass(frozen=True)
class BlockSamples:
    """These samples tell what a mask shows of one block of keys to one tile of queries.

    The two conditions are over the batch, `tile`, `block`, `row` and `column`. A block is hidden if
    no sample `may_show` a key, and else full if none `may_hide` one. Past the end, neither holds.
    """

    tile: Var
    block: Var
    row: Var
    column: Var
    may_show: Scalar
    may_hide: Scalar

    @property
    def vars(self) -> frozenset[Var]:
        return self.may_show.vars | self.may_hide.vars


@dataclass(frozen=True)
class DataMask:
    """A key has a score of -inf unless `is_visible` holds, which is a lifted condition."""

    spec: Attention
    score: Scalar
    """This equals the spec's score, and has its conditions lifted."""
    is_visible: Scalar
    known_conditions: dict[Scalar, bool]
    """These conditions of the score have one value for a visible key."""

    @cached_property
    def query(self) -> Var:
        return Var("query", num_points(self.spec.seq_q))

    @cached_property
    def key(self) -> Var:
        return Var("key", num_points(self.spec.seq_kv))

    def flatten(self, node: Scalar) -> Scalar:
        """Return an expression with `query` and `key` in place of the spec's axes for those."""
        flat = delinearize_onto(self.query.expr, self.spec.seq_q)
        return scalar.substitute(node, flat | delinearize_onto(self.key.expr, self.spec.seq_kv))

    @cached_property
    def is_coarse(self) -> bool:
        """If this holds, a table with an entry for many keys can hide them."""
        tables = (x for x in list_tests(self.is_visible) if scalar.find_loads([x]))
        has_table = any(measure_cell([x], self.spec.seq_kv) >= MIN_CELL for x in tables)
        return has_table and bound_condition(self.is_visible, self._is_coarse_test)[1] is not TRUE

    def _is_coarse_test(self, test: Scalar) -> bool:
        return not 0 < measure_cell([test], self.spec.seq_kv) < MIN_CELL

    @cached_property
    def _bounds(self) -> tuple[Scalar, Scalar]:
        if self.is_coarse:
            return bound_condition(self.is_visible, self._is_coarse_test)
        return self.is_visible, self.is_visible

    @cached_property
    def cell(self) -> tuple[int, int]:
        """One sample tells for so many queries and keys. A 0 stands for all of them."""
        rows, columns = (measure_cell(self._bounds, x) for x in (self.spec.seq_q, self.spec.seq_kv))
        return rows, columns

    @property
    def visible_score(self) -> Scalar:
        """This is the score of a key that is known to be visible."""
        known: dict[Scalar, Scalar] = {}
        for node in scalar.walk([self.score]):
            is_select = isinstance(node, Apply) and node.op == "arith.select"
            if is_select and (truth := self.known_conditions.get(node.args[0])) is not None:
                known[node] = scalar.substitute(node.args[1 if truth else 2], {}, known)
        return scalar.substitute(self.score, {}, known)

    def find_tests_of_masked_blocks(self, block_m: int, block_n: int) -> dict[Scalar, bool]:
        """Return the coarse tests that have one value in each block that is neither hidden nor full."""
        must, may = self._bounds
        tests = list(dict.fromkeys(list_tests(must) + list_tests(may)))
        is_one_cell = self.cell[0] % block_m == 0 and self.cell[1] % block_n == 0
        if not self.is_coarse or not is_one_cell or len(tests) > MAX_COARSE_TESTS:
            return {}
        is_masked, cases = both(may, negate(must)), list[tuple[bool, ...]]()
        for case in product((False, True), repeat=len(tests)):
            values = {test: TRUE if x else FALSE for test, x in zip(tests, case)}
            if lift_logic(scalar.substitute(is_masked, {}, values)) is TRUE:
                cases.append(case)
        return {test: each[0] for test, each in zip(tests, zip(*cases)) if len(set(each)) == 1}

    def sample_blocks(self, block_m: int, block_n: int) -> BlockSamples:
        tile, row, query = _sample_axis(self.query, block_m, self.cell[0], "tile", "row")
        block, column, key = _sample_axis(self.key, block_n, self.cell[1], "block", "column")
        moved = {self.query: query, self.key: key}
        exists = simplify_predicate(RangeCheck(at, axis.extent) for axis, at in moved.items())
        must, may = (substitute_guarded(self.flatten(x), moved) for x in self._bounds)
        if not self.cell[0]:  # The tiles are all alike.
            exists = simplify_predicate([RangeCheck(key, self.key.extent)])
        inside = InRange(i1, exists) if exists else TRUE
        return BlockSamples(tile, block, row, column, both(inside, may), both(inside, negate(must)))


def _sample_axis(axis: Var, size: int, cell: int, outer: str, inner: str) -> tuple[Var, Var, Expr]:
    """Return an axis of tiles, an axis of samples in each, and the position of such a sample."""
    step = math.gcd(size, cell)
    span = size if sizes.is_symbolic(axis.extent) else min(size, axis.extent)
    tile, sample = Var(outer, ceil_div(axis.extent, size)), Var(inner, ceil_div(span, step))
    return tile, sample, tile.expr * size + sample.expr * step


def measure_cell(roots: tuple[Scalar, ...] | list[Scalar], axes: Axes) -> int:
    """Return the length of aligned runs along some axes over which expressions keep their values.

    The result is 0 if they do not depend on those axes.
    """
    flat, cell = Var("flat", num_points(axes)), 0
    positions = delinearize_onto(flat.expr, axes)
    for index in (x.substitute(positions) for node in scalar.walk(roots) for x in node.indices):
        if flat in index.vars:
            divisors = {x.by for x in index.find_divisions() if not sizes.is_symbolic(x.by)}
            runs = (n for n in divisors if _is_constant_in_runs(index, flat, n))
            cell = math.gcd(cell, max(runs, default=1))
    return cell


def _is_constant_in_runs(index: Expr, flat: Var, length: int) -> bool:
    run, within = Var("run", ceil_div(flat.extent, length)), Var("within", length)
    return within not in index.substitute({flat: run.expr * length + within.expr}).vars


def is_block_table(load: Load, spec: Attention) -> bool:
    """Tell whether a load has one value for many keys, so that it is no matrix of biases."""
    is_longer = hint(num_points(spec.seq_kv)) > MIN_CELL
    return not load.type.is_float and is_longer and measure_cell([load], spec.seq_kv) >= MIN_CELL


@cache_while_scheduling
def find_data_mask(spec: Attention) -> DataMask | None:
    """Return the mask of an attention's score, if data decide which keys that hides."""
    if not spec.softmax or not scalar.find_loads([spec.score]):
        return None
    conditions = _find_masking_conditions(spec.score)
    lifted = {condition: lift_logic(condition) for condition, _ in conditions}
    parts = (lifted[x] if truth else negate(lifted[x]) for x, truth in conditions)
    is_visible = reduce(both, parts, TRUE)
    if not scalar.find_loads([is_visible]) or is_visible.vars.isdisjoint(spec.seq_kv):
        return None
    known = {lifted[x]: truth for x, truth in conditions if not isinstance(lifted[x], Constant)}
    return DataMask(spec, scalar.substitute(spec.score, {}, lifted), is_visible, known)


def _find_masking_conditions(score: Scalar) -> list[tuple[Scalar, bool]]:
    """Return the conditions that must have a certain value for a score to be above -inf."""
    found: list[tuple[Scalar, bool]] = []
    stack, seen = [score], set[Scalar]()
    while stack:
        if (node := stack.pop()) in seen or not isinstance(node, Apply):
            continue
        seen.add(node)
        if node.op in ("arith.addf", "arith.extf", "arith.truncf"):
            stack += node.args
        elif node.op == "arith.mulf":
            stack += (x for x, y in (node.args, node.args[::-1]) if _is_positive_constant(y))
        elif node.op == "arith.select":
            condition, *sides = node.args
            uses_product = any(isinstance(x, Input) for x in scalar.walk([condition]))
            for truth, (kept, fill) in (True, sides), (False, sides[::-1]):
                if isinstance(fill, Constant) and fill.value == -math.inf:
                    found += [] if uses_product else [(condition, truth)]
                    stack.append(kept)
    return found


def _is_positive_constant(node: Scalar) -> bool:
    return isinstance(node, Constant) and 0 < node.value < math.inf
