"""The tables of matrix instructions against the vendors' formulas, and the simulator's numerics."""

import numpy as np
import pytest
from programs import Graph

import mixr
from mixr import targets
from mixr.dtypes import f32

INSTRUCTIONS = [(name, each) for name, gpu in targets.GPUS.items() for each in gpu.instructions]


def mfma(instruction, lane, e):
    """CDNA ISA: a lane has consecutive k of one row of A, and four consecutive rows of D."""
    k = instruction.shape[2] // 4 * (lane // 16) + e
    return (lane % 16, k), (k, lane % 16), (4 * (lane // 16) + e, lane % 16)


def wmma_gfx11(instruction, lane, e):
    """RDNA 3 ISA: both halves of a wave hold all of A and B, and take D's rows in turn."""
    return (lane % 16, e), (e, lane % 16), (2 * e + lane // 16, lane % 16)


def wmma_gfx12(instruction, lane, e):
    """RDNA 4 ISA: the halves take 8 bytes of k in turn, and each has eight rows of D."""
    run = 8 // instruction.inputs.bytes
    k = e // run * 2 * run + lane // 16 * run + e % run
    return (lane % 16, k), (k, lane % 16), (8 * (lane // 16) + e, lane % 16)


def mma_sync(instruction, lane, e):
    """PTX ISA, in its terms of a group of four threads, and of 32-bit registers."""
    group, thread, word = lane >> 2, lane % 4, 4 // instruction.inputs.bytes
    register, k = e // word, thread * word + e % word
    a = group + 8 * (register % 2), k + 4 * word * (register // 2)
    return a, (k + 4 * word * register, group), (group + 8 * (e // 2), 2 * thread + e % 2)


FORMULAS = {"sm_": mma_sync, "gfx9": mfma, "gfx11": wmma_gfx11, "gfx12": wmma_gfx12}


@pytest.mark.parametrize("chip, instruction", INSTRUCTIONS, ids=lambda x: getattr(x, "name", x))
def test_lane_layouts(chip, instruction):
    (formula,) = (formula for prefix, formula in FORMULAS.items() if chip.startswith(prefix))
    fragments = zip((instruction.a, instruction.b, instruction.d), ("mk", "kn", "mn"))
    for which, (fragment, axes) in enumerate(fragments):
        assert 1 << len(fragment.lane) == targets.GPUS[chip].warp_size
        for lane, e in np.ndindex(targets.GPUS[chip].warp_size, fragment.elements):
            found = tuple(fragment.locate(axis, lane, e) for axis in axes)
            assert found == formula(instruction, lane, e)[which], (axes, lane, e)


def simulated_sum(chip, terms, dtype="f16", factor=1.0, **settings):
    """One entry of a product whose other operand is all `factor`."""
    g, depth = Graph(), len(terms)
    product = g.dot(
        g.argument((32, depth), dtype), g.argument((depth, 32), dtype), dtype=f32, **settings
    )
    program = mixr.compile(g.text(product), chip, simulate=True)
    numpy = program._plan.arguments[0].dtype.numpy
    return program(np.full((32, depth), terms, numpy), np.full((depth, 32), factor, numpy))[0][0, 0]


@pytest.mark.parametrize(
    "chip, total", [("gfx90a", 0), ("gfx942", 2**-13), ("gfx1100", 2**-13), ("sm_80", 2**-13)]
)
def test_only_gfx90a_flushes_subnormal_halves(chip, total):
    assert simulated_sum(chip, [2.0**-17] * 16) == total


def test_f8_does_not_pass_through_subnormal_halves_on_gfx90a():
    g = Graph()
    product = g.quant_dot(*(g.argument((32, 32), "f8E5M2") for _ in "ab"), dtype=f32)
    program = mixr.compile(g.text(product), "gfx90a", simulate=True)
    tiny = np.full((32, 32), 2.0**-16, program._plan.arguments[0].dtype.numpy)
    assert (program(tiny, tiny)[0] == 2.0**-27).all()


def test_small_softmax_weights_still_count_on_gfx90a():
    g, keys = Graph(), 2048
    scores = g.dot(g.argument((16, 16)), g.argument((16, keys)))
    text = g.text(g.dot(g.softmax(scores, axis=1), g.argument((keys, 16))))
    q, k, v = (
        np.eye(16, dtype=np.float16),
        np.zeros((16, keys), np.float16),
        np.ones((keys, 16), np.float16),
    )
    k[:, -1], v[-1] = 10.5, 0  # Every other weight is 2^-15 of this one.
    rest = (keys - 1) * np.exp(-10.5)
    (out,) = mixr.compile(text, "gfx90a", simulate=True)(q, k, v)
    np.testing.assert_allclose(out, rest / (1 + rest), rtol=2e-3)


def test_f32_products_round_after_each_term():
    terms = [2.0**24] + [0] * 3 + [1] + [0] * 3 + [1] + [0] * 7  # One instruction has all three.
    assert simulated_sum("gfx90a", terms, "f32") == 2**24


def test_gfx942_rounds_down_inside_its_sums():
    terms = [-(2.0**-14)] + [0] * 63 + [2.0**15, 2.0**-9, 2.0**-14, 2.0**-14] + [0] * 60
    assert simulated_sum("gfx942", terms) == 2.0**15
    assert simulated_sum("gfx950", terms) == 2.0**15 + 2.0**-8
