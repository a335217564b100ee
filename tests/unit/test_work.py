"""The operations and bytes that a roofline is drawn from, against counts by hand."""

import problems
import pytest
from programs import Graph

import mixr
from mixr.dtypes import f16, i64


def gather():
    g = Graph()
    return g.text(g.gather(g.argument((5000, 64)), g.argument([10], i64), axis=0))


def embeddings():
    """Three tables give a row each for every token, and the sum is normalised."""
    g = Graph()
    rows = [g.gather(g.argument((n, 64)), g.argument((2, 5), i64), axis=0) for n in (9000, 512, 2)]
    return g.text(g.softmax(g.add(g.add(*rows[:2]), rows[2]), axis=2))


def joined_tables(axis):
    """Each gather is a part of a concat, so it is read for only a quarter of the result."""
    g = Graph()
    rows = [g.gather(g.argument((5000, 64)), g.argument([10], i64), axis=0) for _ in range(4)]
    return g.text(g.concat(*rows, axis=axis))


def repeated_rows():
    g = Graph()
    rows = g.gather(g.argument((5000, 64)), g.argument([10], i64), axis=0)
    return g.text(g.add(g.broadcast(rows, (30, 10, 64)), g.argument((30, 10, 64))))


def gather_by_a_gather():
    g = Graph()
    tokens = g.gather(g.argument([7000], i64), g.argument([10], i64), axis=0)
    return g.text(g.gather(g.argument((5000, 64)), tokens, axis=0))


def text_of(problem, *sizes, **settings):
    return lambda: problem(*sizes, **settings).text


CASES = {
    "gemm": (text_of(problems.gemm, 100, 200, 304), 2 * 100 * 200 * 304, 2 * (304 * 300 + 20000)),
    "convolution": (
        text_of(problems.convolution, 2, 16, 32, 10, 3, 1),
        2 * 200 * 32 * 144,
        2 * (200 * 16 + 32 * 144 + 32 + 200 * 32),
    ),
    "shared heads": (
        text_of(problems.attention, 1, 8, 50, 32, keys=70, shared=2),
        4 * 8 * 50 * 70 * 32,
        2 * 32 * (2 * 8 * 50 + 2 * 2 * 70),
    ),
    "softmax": (text_of(problems.softmax, 30, 500), None, 2 * 2 * 15000),
    "copy": (text_of(problems.reshape, (6, 70), (1, 0), [420]), 0, 2 * 2 * 420),
    "gather": (gather, None, 2 * 2 * 640 + 80),
    "embeddings": (embeddings, None, 2 * (640 + 640 + 128 + 640) + 3 * 80),
    "tables side by side": (lambda: joined_tables(1), None, 4 * (2 * 2 * 640 + 80)),
    "tables end to end": (lambda: joined_tables(0), None, 4 * (2 * 2 * 640 + 80)),
    "repeated rows": (repeated_rows, None, 2 * (640 + 2 * 30 * 640) + 80),
    "gather by a gather": (gather_by_a_gather, None, 2 * 2 * 640 + 2 * 80),
    "resize": (text_of(problems.resize, (1, 3, 20, 20), f16, "nearest", 2.0), 0, 2 * 3 * 2000),
}


@pytest.mark.parametrize("name", CASES)
def test_counts(name):
    text, operations, moved = CASES[name]
    (launch,) = mixr.compile(text(), "sm_90a")._plan.launches
    assert launch.bytes == moved and operations in (None, launch.operations)


def test_blocks_that_a_mask_hides_do_not_count():
    whole, causal = (
        mixr.compile(problems.attention(4, 16, 2048, 64, causal=c).text, "sm_90a")._plan.launches[0]
        for c in (False, True)
    )
    assert 0.5 < causal.operations / whole.operations < 0.6
