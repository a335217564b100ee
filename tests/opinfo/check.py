"""Run samples through `torch.compile`. With `fullgraph` and `strict`, none of their ops runs in eager."""

import re
import traceback
import warnings
from functools import cache, partial

import torch
from torch.utils._pytree import tree_map

import mixr
from mixr.support.errors import Error
from opinfo.judge import IMPRECISE_ERRORS, Run, find_fault
from opinfo.outcomes import (
    CRASHED,
    IMPRECISE,
    INVALID,
    PASSED,
    RANDOM,
    REFUSED,
    UNTRACED,
    WRONG,
    Outcome,
)

NARROW_FLOATS = torch.float16, torch.bfloat16, torch.float32


def _copy_tensor(x, dtype):
    """Copy a tensor with all its storage, which `as_strided` may read."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone()
    whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    copy = whole.to(dtype, copy=True).untyped_storage()
    return x.new_empty(0, dtype=dtype).set_(copy, x.storage_offset(), x.shape, x.stride())


def _copy_arguments(sample, widens=False):
    def copy(x):
        if isinstance(x, torch.Tensor):
            return _copy_tensor(x, copy(x.dtype))
        is_widened = widens and isinstance(x, torch.dtype) and x in NARROW_FLOATS
        return torch.float64 if is_widened else x

    return tree_map(copy, (sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size))


def _run_eagerly(sample, widens=False):
    args, kwargs = arguments = _copy_arguments(sample, widens)
    return Run(arguments, sample.function(*args, **kwargs))


def _run_exactly(sample):
    try:
        return _run_eagerly(sample, widens=True)
    except (RuntimeError, TypeError):  # It has no such kernel.
        return None


def _read_generators(device):
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def _call_each(functions, arguments):
    return [function(*args, **kwargs) for function, (args, kwargs) in zip(functions, arguments)]


def _run_compiled(samples, settings):
    torch._dynamo.reset()
    options = {"strict": True, "target": settings.target}
    compiled = torch.compile(
        _call_each, backend="mixr", fullgraph=True, dynamic=settings.dynamic, options=options
    )
    arguments = list(map(_copy_arguments, samples))
    results = compiled([sample.function for sample in samples], arguments)
    if settings.device == "cuda":
        torch.cuda.synchronize()
    return list(map(Run, arguments, results))


def _shorten(error):
    return re.sub(r" at \S+:\d+: [^:]+", "", str(error).strip().partition("\n")[0])[:200]


def _classify(error):
    """Return the status and the reason for a failure. Only mixr's own `Error` is a refusal."""
    error = getattr(error, "inner_exception", error)
    if isinstance(error, Error):
        return REFUSED, _shorten(error)
    frames = traceback.extract_tb(error.__traceback__)
    traced = max((i for i, x in enumerate(frames) if x.name == "aot_module_simplified"), default=0)
    own = [x for x in frames[traced:] if x.filename.startswith(mixr.__path__[0])]
    reason = f"{type(error).__name__}: {_shorten(error)}"
    if own:
        return CRASHED, f"{reason} at {own[-1].filename}:{own[-1].lineno}"
    is_tracing = any(re.search("convert_frame|aot_module", x.filename + x.name) for x in frames)
    return UNTRACED if is_tracing or "_dynamo" in type(error).__module__ else CRASHED, reason


def _report(sample, status, reason=""):
    arguments = "" if status == PASSED else sample.describe()
    return Outcome(sample.op, sample.number, status, reason, arguments)


def _check_together(pairs, settings):
    """Compile some samples as one graph. If that fails, compile each alone."""
    try:
        runs = _run_compiled([sample for sample, _ in pairs], settings)
    except Exception as error:
        if settings.device == "cuda":
            torch.cuda.synchronize()  # A fault of a kernel ends the process, whose context is lost.
        status, reason = _classify(error)
        if len(pairs) == 1:
            return [_report(pairs[0][0], status, reason)]
        outcomes = [x for pair in pairs for x in _check_together([pair], settings)]
        if status == CRASHED and all(x.status == PASSED for x in outcomes):
            outcomes[0] = _report(pairs[0][0], status, f"only in its batch: {reason}")
        return outcomes
    outcomes = []
    for (sample, eager), got in zip(pairs, runs):
        judge = partial(find_fault, sample, got, eager, cache(partial(_run_exactly, sample)))
        if not (fault := judge()):
            outcomes.append(_report(sample, PASSED))
        else:
            outcomes.append(_report(sample, WRONG if judge(IMPRECISE_ERRORS) else IMPRECISE, fault))
    return outcomes


def check_samples(samples, settings):
    """Return the outcome of each sample."""
    outcomes, pairs = [], []
    no_tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), no_tf32:
        for sample in samples:
            before = _read_generators(settings.device)
            try:
                eager = _run_eagerly(sample)
            except Exception as error:
                outcomes.append(_report(sample, INVALID, _shorten(error)))
                continue
            if before == _read_generators(settings.device):
                pairs.append((sample, eager))
            else:
                outcomes.append(_report(sample, RANDOM))
        return outcomes + (_check_together(pairs, settings) if pairs else [])
