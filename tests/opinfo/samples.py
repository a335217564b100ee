"""Choose the ops and the samples of a run. A seed fixes the choice, and each sample's elements."""

import math
import random
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

LEFT_ASIDE = {
    "sparse": "sparse.* to_sparse",
    "linalg": "linalg.* cholesky* geqrf logdet lu lu_* matrix_exp norm.nuc ormqr p*_lowrank pinverse qr svd* "
    "triangular_solve",
    "fft": "fft.* stft istft",
    "special": "special.*",
}
"""A run has these only if it names them. Samples that draw random numbers are found as they run."""


@cache
def _load_ops():
    """Return OpInfo's ops by name. Its import takes seconds, and would lock PyTorch's global flags."""
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal import common_methods_invocations as infos

    # Dynamo cannot trace the seeding, and it would hide which samples draw random numbers.
    infos.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in infos.op_db}


class Sample(NamedTuple):
    op: str
    number: int
    function: Callable
    args: tuple
    kwargs: dict

    def describe(self):
        def show(x):
            strides = "" if x.layout != torch.strided or x.is_contiguous() else x.stride()
            return f"{str(x.dtype)[6:]}{list(x.shape)}{strides}"

        return str(tree_map_only(torch.Tensor, show, (self.args, self.kwargs))).replace("'", "")


def _put_channels_last(x):
    """Make axis 1 the innermost. A matrix is transposed."""
    axis = int(x.dim() > 2)
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if x.dim() else x


def _leave_gaps(x):
    """Put a NaN or the like after each element."""
    return torch.stack([x, torch.full_like(x, math.nan if x.is_floating_point() else 1)], -1)[
        ..., 0
    ]


LAYOUTS = {"gaps": _leave_gaps, "channels-last": _put_channels_last}


def _matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def list_ops(settings, patterns=()):
    """Return the names of the ops that take the run's type on its device."""
    if unknown := [x for x in patterns if not any(fnmatchcase(name, x) for name in _load_ops())]:
        raise ValueError(f"OpInfo has no op {unknown[0]}")
    dtype, aside = getattr(torch, settings.dtype), " ".join(LEFT_ASIDE.values()).split()
    return [
        name
        for name, op in _load_ops().items()
        if (_matches(name, patterns) if patterns else not _matches(name, aside))
        and dtype in op.supported_dtypes(settings.device)
        and (op.reference_inputs_func or not settings.reference_inputs)
    ]


def rank_samples(name, settings):
    """Return an op's chosen samples, each after a rank from 0 to 1.

    Those below any rank are a fair share of all. The first `per_op` ones have the rank 0.
    """
    op = _load_ops()[name]
    make = op.reference_inputs if settings.reference_inputs else op.sample_inputs
    with warnings.catch_warnings(action="ignore"):
        given = list(make(settings.device, getattr(torch, settings.dtype)))
    generator, ranked = random.Random(f"{name} {settings.seed}"), []
    offset = generator.random()
    for place, number in enumerate(generator.sample(range(len(given)), len(given))):
        if place < settings.per_op or place + offset < settings.share * len(given):
            rank = 0 if place < settings.per_op else (place + offset) / len(given) / settings.share
            args, kwargs = (given[number].input, *given[number].args), given[number].kwargs
            if settings.layout != "given":
                args = tree_map_only(torch.Tensor, LAYOUTS[settings.layout], args)
            ranked.append((rank, Sample(name, number, op.op, args, kwargs)))
    return ranked
