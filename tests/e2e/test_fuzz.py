"""A seeded share of what `python -m fuzz` runs."""

from statistics import mean

import pytest
from fuzz import KINDS, is_accepted

LEAST_ACCEPTED = {  # About half of the share that is accepted.
    "mlir-mutation": 0.04,
    "mlir-grammar": 0.17,
    "mlir-symbols": 0.05,
    "lowered-mutation": 0.07,
    "kernel-mutation": 0.12,
    "flags-mutation": 0.04,
    "flags-grammar": 0.2,
    "onnx-mutation": 0.24,
    "onnx-grammar": 0.18,
    "saved-mutation": 0.08,
    "saved-grammar": 0.04,
}
MOST_ACCEPTED = 0.75


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", KINDS)
def test_an_input_is_accepted_or_refused_with_a_mixr_error(kind, request):
    """A reader that refused everything, or nothing, would raise no other exception either."""
    count = KINDS[kind][1] * (60 if request.config.getoption("--full") else 6)
    share = mean(is_accepted(kind, seed) for seed in range(count))
    assert LEAST_ACCEPTED[kind] <= share <= MOST_ACCEPTED
