"""Compare a compiled sample with eager PyTorch: its values, types, shapes, strides, aliases and inputs."""

from typing import Any, NamedTuple

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves

EAGER_ERRORS = 2
"""A float may be as far from the result in float64 as this many times eager's own worst element is."""
IMPRECISE_ERRORS = 8
"""Up to this many times, a sample that fails is only imprecise, as a sum in another order can be."""


class Run(NamedTuple):
    """A run has the arguments as the call left them, and its result."""

    arguments: Any
    result: Any


def _ignore_values(sample, run):
    return [torch.zeros_like(x) for x in tree_leaves(run.result)]


def _look_up_indices(sample, run):
    """Replace indices by the elements that they name, once it is known that no two are the same."""
    *values, indices = tree_leaves(run.result)
    x, axis = sample.args[0], _find_axis(sample)
    if sample.kwargs.get("stable") or not x.dim() or not indices.numel():
        return [*values, indices]
    kept = indices if indices.dim() == x.dim() else indices.unsqueeze(axis)
    is_repeated = kept.sort(axis).values.diff(dim=axis) == 0
    return [*values, x.gather(axis, kept), is_repeated]


def _find_axis(sample):
    position = 2 if sample.op in ("topk", "kthvalue") else 1
    return sample.kwargs.get("dim", [*sample.args[position:], -1][0])


def _look_up_index_of_row(sample, run):
    is_whole = isinstance(run.result, torch.Tensor)
    return [run.result] if is_whole else _look_up_indices(sample, run)


UNSPECIFIED = {
    # The elements are whatever the memory held.
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": _ignore_values,
    # Of equal elements, any may be named, unless the sort is stable.
    "sort argsort topk": _look_up_indices,
    "kthvalue median nanmedian mode": _look_up_index_of_row,
}
"""PyTorch leaves a part of these results open. Each function returns the part that is specified."""
UNDECLARED_VIEWS = "unsafe_split", "unsafe_chunk"
"""Their schemas declare new tensors, and forbid a use that could tell that eager gives views."""


def find_fault(sample, got, eager, run_exactly, factor=EAGER_ERRORS):
    """Return how a run differs from eager's, or None. `run_exactly` gives eager's in float64, or None."""
    ours, theirs = tree_leaves(got.result), tree_leaves(eager.result)
    if len(ours) != len(theirs):
        return f"structure: {len(ours)} results, not {len(theirs)}"
    for i, (a, b) in enumerate(zip(ours, theirs)):
        fault = _compare_layouts(a, b)
        if not fault and sample.op not in UNDECLARED_VIEWS:
            fault = _compare_aliases(a, got, b, eager)
        if fault:
            return f"{fault} in result {i}"
    specified = next((f for ops, f in UNSPECIFIED.items() if sample.op in ops.split()), None)

    def list_values(run):
        results = specified(sample, run) if specified else tree_leaves(run.result)
        inputs = [x for x in tree_leaves(run.arguments) if isinstance(x, torch.Tensor)]
        named = {f"value of result {i}": x for i, x in enumerate(results)}
        return named | {f"mutation of input {i}": x for i, x in enumerate(inputs)}

    ours = list_values(got)
    for name, theirs in list_values(eager).items():
        if _compare_values(ours[name], theirs, None, factor):
            exact = run_exactly() and list_values(run_exactly()).get(name)
            if fault := _compare_values(ours[name], theirs, exact, factor):
                return f"{name}: {fault}"
    return None


def _compare_layouts(a, b):
    """A stride counts only if it leads to a second element, as in PyTorch's own tests."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return None if type(a) is type(b) else f"type: {type(a).__name__}, not {type(b).__name__}"
    if (a.dtype, a.device) != (b.dtype, b.device):
        return f"type: {a.dtype} on {a.device}, not {b.dtype} on {b.device}"
    if a.shape != b.shape:
        return f"shape: {list(a.shape)}, not {list(b.shape)}"
    if a.numel() and any(n > 1 and s != t for n, s, t in zip(a.shape, a.stride(), b.stride())):
        return f"strides: {a.stride()}, not {b.stride()}, for {list(a.shape)}"
    return None


def _list_aliased_inputs(x, run):
    inputs = (each for each in tree_leaves(run.arguments) if isinstance(each, torch.Tensor))
    return [i for i, each in enumerate(inputs) if torch._C._is_alias_of(x, each)]


def _compare_aliases(a, got, b, eager):
    if not isinstance(a, torch.Tensor) or not a.numel():
        return None
    ours, theirs = _list_aliased_inputs(a, got), _list_aliased_inputs(b, eager)
    return None if ours == theirs else f"aliases: the inputs {ours}, not {theirs}"


def _find_eager_error(eager, exact):
    """Return eager's worst error, scaled down for elements that are smaller than where it arose.

    An error that is no rounding, such as a step of a floor, says nothing of other elements.
    """
    errors, sizes = ((x.abs().nan_to_num(0, 0, 0)) for x in (eager.double() - exact, exact))
    sizes = sizes + sizes.median() + torch.finfo(torch.float64).tiny
    roundings = torch.where(errors < sizes / 16, errors, 0)
    return ((roundings / sizes).max() * sizes).clamp(max=roundings.max()).maximum(errors)


def _compare_values(a, b, exact, factor):
    """A float passes if `assert_close` takes it for eager's or the exact one, or by eager's error."""
    if not isinstance(b, torch.Tensor):
        return None if a == b or (a != a and b != b) else f"{a}, not {b}"
    if a.shape != b.shape:
        return f"the shape {list(a.shape)}, not {list(b.shape)}"
    a, b = a.detach().cpu(), b.detach().cpu()
    if not b.is_floating_point():
        fits = a == b
    else:
        rtol, atol = default_tolerances(b)
        fits = torch.isclose(a.double(), b.double(), rtol, atol, equal_nan=True)
        if exact is not None and exact.shape == b.shape and b.numel():
            exact = exact.detach().cpu().double()
            fits |= torch.isclose(a.double(), exact, rtol, atol, equal_nan=True)
            fits |= a == exact.to(a.dtype)
            fits |= (a.double() - exact).abs() <= factor * _find_eager_error(b, exact)
    if fits.all():
        return None
    at = tuple((~fits).nonzero()[0].tolist())
    wide = (
        f" ({exact[at].item()} in float64)" if exact is not None and exact.shape == b.shape else ""
    )
    return (
        f"{(~fits).sum()} of {a.numel()} differ; {a[at].item()}, not {b[at].item()}{wide}, at {at}"
    )
