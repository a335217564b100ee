"""The CPU's own forms of the f32 elementary functions, against float64."""

import numpy as np
import pytest
from programs import CPU, Graph

import mixr
from mixr.dtypes import f32

FUNCTIONS = {
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "atan": np.arctan,
    "sin": np.sin,
    "cos": np.cos,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply_op(kind, count):
    g = Graph()
    return g.text(g.op(kind, g.argument([count], f32)))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_is_within_two_ulp_in_every_binade(kind):
    everywhere = np.arange(0, 1 << 32, 1 << 15).astype(np.uint32).view("f4")
    ordinary = np.geomspace(2**-5, 110, 1 << 18).astype("f4")
    near_zeros = (np.arange(1, 1 << 22, 997) * np.pi / 2).astype("f4")
    x = np.concatenate([everywhere, ordinary, -ordinary, near_zeros])
    (actual,), exact = CPU.compile(apply_op(kind, len(x)))(x), FUNCTIONS[kind](x.astype("f8"))
    rounded = exact.astype("f4")
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    assert (np.abs(actual - exact) <= 2.0 * np.spacing(np.abs(rounded)).astype("f8"))[
        is_finite
    ].all()
    assert (np.signbit(actual) == np.signbit(rounded))[is_finite].all()


def test_a_huge_angle_does_not_change_the_sines_beside_it():
    x = np.random.default_rng(0).uniform(-1e4, 1e4, 1 << 16).astype("f4")
    program = CPU.compile(apply_op("sin", len(x)))
    (alone,) = program(x)
    x[::2] = 1e30
    np.testing.assert_array_equal(program(x)[0][1::2], alone[1::2])


@pytest.mark.parametrize("kind", ["sigmoid", "tanh"])
def test_an_activation_takes_one_formula_and_one_division(kind):
    (kernel,) = mixr.compile(apply_op(kind, 8), "avx2").kernels
    assert kernel.assembly.count("vdivps") == 1 and "vblendvps" not in kernel.assembly
