"""The harness's three-part check."""

import math

import numpy as np
import pytest

from mixr.reference.compare import Difference

NAN, INF = math.nan, math.inf


def parts(actual, expected, dtype=np.float32):
    d = Difference(np.array(actual, dtype), np.array(expected, dtype))
    return d.rms, d.absolute, d.relative


def test_the_three_parts():
    assert parts([1, 2, 8, 3], [1, 4, 5, 0]) == pytest.approx((math.sqrt(22 / 4) / 8, 3, 0.6))


@pytest.mark.parametrize("values", [[0, 0], [NAN, 1], [INF, -INF], []])
def test_equal_buffers_pass_whatever_they_hold(values):
    assert parts(values, values) == (0, 0, 0)


def test_zeros_of_either_sign_agree():
    assert parts([0.0], [-0.0]) == (0, 0, 0)


@pytest.mark.parametrize("pair", [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (INF, -INF), (NAN, INF)])
def test_a_stray_nan_or_infinity_fails_every_part(pair):
    assert parts([pair[0], 1], [pair[1], 1]) == (INF, INF, INF)


def test_a_shared_infinity_hides_no_other_error():
    assert parts([INF, 2], [INF, 1]) == pytest.approx((math.sqrt(1 / 2) / 2, 1, 1))


def test_the_relative_part_skips_zeros_and_subnormals():
    assert parts([1, 1e-39], [0, 1e-40])[1:] == (1, 0)


def test_large_integers_that_differ_by_one():
    assert parts([2**62], [2**62 + 1], np.int64)[1] == 1
