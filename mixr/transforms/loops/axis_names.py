"""Name the loop variables of a kernel after what its axes mean."""

from collections.abc import Sequence

from mixr.algebra.index import Var
from mixr.algebra.kernel_spec import Axes, Contract, KernelSpec, Resample, find_main_load
from mixr.dialects import kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.transforms.loops.buffers import memref_of
from mixr.transforms.loops.subscripts import find_subscripts


def choose(op: kernel.KernelOp, spec: KernelSpec) -> dict[Var, str]:
    """Return the names that the op declares, or the customary ones of a convolution or a resize."""
    names = dict(kernel_spec.name_axes(op))
    if isinstance(spec, Contract):
        names |= _name_convolution(spec)
    if isinstance(spec, Resample):
        names |= _name_spatial(spec.outputs, "o", "zyx")
        if len(spec.kept) <= 2:
            names |= zip(reversed(spec.kept), "cn")
    # Beside the argument %q, the axis q is %iq.
    taken = {argument.name_hint for argument in op.parent.args} if op.parent else set[str]()
    return {axis: f"i{name}" if name in taken else name for axis, name in names.items()}


def _name_convolution(spec: Contract) -> dict[Var, str]:
    """A convolution shows in a subscript of its image that has both a pixel and a tap: oh + kh."""
    if (image := find_main_load(spec.lhs)) is None:
        return {}
    pixels, taps = list[Var](), list[Var]()
    for subscript in find_subscripts(memref_of(image.buffer).type, image.offset, image.predicate):
        rows = [axis for axis in spec.m if axis in subscript.vars]
        depths = [axis for axis in spec.k if axis in subscript.vars]
        if len(rows) == len(depths) == 1 and rows[0] not in pixels and depths[0] not in taps:
            pixels += rows
            taps += depths
    if not pixels:
        return {}
    names = _name_spatial(pixels, "o", "dhw") | _name_spatial(taps, "k", "dhw")
    for group, stem in (spec.batch, "group"), (spec.m, "n"), (spec.n, "oc"), (spec.k, "ic"):
        names |= _number(tuple(axis for axis in group if axis not in names), stem)
    return names


def _name_spatial(axes: Sequence[Var], prefix: str, letters: str) -> dict[Var, str]:
    if len(axes) > len(letters):
        return {axis: f"{prefix}s{i}" for i, axis in enumerate(axes)}
    return {axis: prefix + letter for axis, letter in zip(axes, letters[-len(axes) :])}


def _number(axes: Axes, stem: str) -> dict[Var, str]:
    return {axis: stem if len(axes) == 1 else f"{stem}{i}" for i, axis in enumerate(axes)}
