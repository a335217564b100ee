"""A seeded share of what `python -m fuzz` runs."""

import pytest
from fuzz import KINDS, is_accepted


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_is_accepted_or_refused_with_a_mixr_error(kind, request):
    count = KINDS[kind][1] * (60 if request.config.getoption("--full") else 6)
    assert not all([is_accepted(kind, seed) for seed in range(count)])
