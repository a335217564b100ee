"""A paged cache keeps keys or values in pages, which a gather finds through a table."""

import numpy as np
from xdsl.ir import SSAValue

from mixr.dtypes import DType, i32
from mixr.reference.fills import GlibcRandom
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_positive
from mixr.tools.rocmlir.problems.problem import GeneratedProblem

MAX_PAGES = 1 << 18
"""The module lists each entry of a table, so a longer one would take minutes to read."""


def add_flags(flags: Flags) -> None:
    flags.switch("paged-attention", "read K and V through tables of pages")
    flags.value("page-size", "the elements in a page", type=parse_positive, metavar="N")
    flags.value("num-pages", "the pages of each batch entry", type=parse_positive, metavar="N")


class PagedCache:
    """The pages of one batch entry, in its table's order, hold `[heads, keys, width]`.

    The batch shares one pool. rocMLIR's tables hold addresses, and these hold numbers of pages.
    """

    def __init__(
        self, problem: GeneratedProblem, dtype: DType, batch: int, heads: int, keys: int, width: int
    ):
        self.problem, self.batch, self.shape = problem, batch, (batch * heads, keys, width)
        self.elements, self.page_size = heads * keys * width, problem.given.page_size
        if not self.page_size:
            raise Error("-paged-attention needs -page-size")
        needed = -(-self.elements // self.page_size)
        self.pages = problem.given.num_pages or needed
        if self.pages < needed:
            raise Error(
                f"-num-pages {self.pages} of -page-size {self.page_size} cannot hold "
                f"{heads} heads of {keys} keys of {width} elements, which need {needed}"
            )
        if batch * self.pages > MAX_PAGES:
            raise Error(f"a table lists at most {MAX_PAGES} pages; give a larger -page-size")
        self.pool = problem.graph.argument((batch * self.pages, self.page_size), dtype)

    def gather(self) -> SSAValue:
        """Add the table as an argument, and return the cache as `[batch * heads, keys, width]`."""
        g, count = self.problem.graph, self.batch * self.pages
        draws = GlibcRandom(len(g.block.args)).draw(count)  # Each table has a shuffle of its own.
        order = np.argsort(draws, kind="stable").reshape(self.batch, self.pages)
        pages = g.op("gather", self.pool, self.problem.add_listed_argument(order, i32), axis=0)
        flat = g.reshape(pages, self.batch, -1)
        if self.pages * self.page_size > self.elements:
            flat = g.op("slice", flat, axes=[1], starts=[0], ends=[self.elements])
        return g.reshape(flat, *self.shape)
