"""Name the loop variables of a kernel after what its axes mean."""

from collections.abc import Sequence

from mixr.algebra.index import Expr, Var
from mixr.algebra.kernel_spec import Contract, KernelSpec, Resample, find_main_load
from mixr.dialects import kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.transforms.loops.buffers import memref_of
from mixr.transforms.loops.subscripts import find_subscripts

Names = dict[Var | Expr, str]
"""These name a kernel's axes, and those of its subscripts that have a customary name."""


def choose_names(op: kernel.KernelOp, spec: KernelSpec) -> Names:
    """Return the names that the op declares, or the customary ones of a convolution or a resize."""
    names = Names(kernel_spec.name_axes(op).items())
    if isinstance(spec, Contract):
        names |= _name_convolution(spec)
    if isinstance(spec, Resample):
        letters = _choose_letters(len(spec.outputs), "zyx")
        names |= {axis: f"o{letter}" for axis, letter in zip(spec.outputs, letters)}
        if len(spec.kept) <= 2:
            names |= zip(reversed(spec.kept), "cn")
    # Beside the argument %q, the axis q is %iq.
    taken = {argument.name_hint for argument in op.parent.args} if op.parent else set[str]()
    return {axis: f"i{name}" if name in taken else name for axis, name in names.items()}


def _name_convolution(spec: Contract) -> Names:
    """A convolution shows in a subscript of its image that has both a pixel and a tap: oh + kh."""
    if (image := find_main_load(spec.lhs)) is None:
        return {}
    subscripts = find_subscripts(memref_of(image.buffer).type, image.offset, image.predicate)
    windows = [x for x in subscripts if x.vars.intersection(spec.m) and x.vars.intersection(spec.k)]
    if not windows:
        return {}
    names = Names()
    for window, letter in zip(windows, _choose_letters(len(windows), "dhw")):
        names[window] = f"i{letter}"
        names |= _number([axis for axis in spec.m if axis in window.vars], f"o{letter}")
        names |= _number([axis for axis in spec.k if axis in window.vars], f"k{letter}")
    for group, stem in (spec.batch, "group"), (spec.m, "n"), (spec.n, "oc"), (spec.k, "ic"):
        names |= _number([axis for axis in group if axis not in names], stem)
    return names


def _choose_letters(count: int, letters: str) -> Sequence[str]:
    """Return a letter for each spatial axis, the innermost last."""
    if count > len(letters):
        return [f"s{i}" for i in range(count)]
    return letters[len(letters) - count :]


def _number(axes: Sequence[Var], stem: str) -> Names:
    return {axis: stem if len(axes) == 1 else f"{stem}{i}" for i, axis in enumerate(axes)}
