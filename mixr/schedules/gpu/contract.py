"""This module chooses the form in which a GPU computes a `kernel.contract`.

Most are GEMMs as they are written. Others are first rewritten: split into phases, with their groups
packed, or with an operand copied. A depthwise convolution is computed directly, and a GEMM with
little reuse as a reduction. The kernel as written stays in the search space, for pins that name it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from mixr.algebra import sizes
from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract, find_main_load, measure_step
from mixr.schedules.builder import round_up
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import has_little_reuse
from mixr.schedules.gpu import map_reduce
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.spaces import join_families, merge_by_estimate
from mixr.schedules.gpu.convolution import direct
from mixr.schedules.gpu.convolution.direct_tiling import MAX_DEPTH
from mixr.schedules.gpu.convolution.groups import SmallGroups
from mixr.schedules.gpu.convolution.phases import arrange_phases
from mixr.schedules.gpu.hopper import gemm as hopper_gemm
from mixr.schedules.gpu.hopper.gemm_space import can_load_lhs_by_tma, steps_by_tap
from mixr.schedules.gpu.hopper.wgmma import select_wgmma
from mixr.schedules.gpu.multistage import gemm as multistage_gemm
from mixr.schedules.gpu.multistage.warp_mma import select_warp_mma
from mixr.schedules.gpu.packing import (
    OperandCopy,
    is_packed_once,
    list_with_copies,
    may_copy,
    pack_lhs,
    pack_rhs,
)
from mixr.targets import Gpu

SMALL_TILE = 64
MIN_THIN_ROWS = 1024
"""A convolution to very few channels is a GEMM if it has this many pixels. Tiles then reuse them."""
MIN_DEEP_SIDE, MIN_DEEP_K = 8, 512
MIN_TERMS_TO_COPY = 1 << 24
"""A GEMM of fewer multiply-adds takes about as long as a launch, so it keeps to one."""
MAX_SERIAL_TERMS, MIN_OUTPUTS_PER_TERM = 64, 16
"""A thread of a direct convolution takes whole sums. Longer ones need enough outputs to fill the chip."""


def list_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    phased = arrange_phases(spec)
    has_mma = _select_mma(spec, gpu) is not None
    is_small = has_little_reuse(spec, SMALL_TILE)
    slides = bool(find_conv_axes(phased))
    groups = SmallGroups.match(phased) if has_mma and (slides or not is_small) else None
    is_direct = _suits_direct(phased, has_mma and not groups)
    is_thin = slides and has_mma and count_typical(spec.m) >= MIN_THIN_ROWS and not is_direct
    is_thin = is_thin or is_small_but_deep(spec, gpu)

    spaces: list[Iterator[Candidate]] = []
    if groups or is_thin or not is_small:
        spaces.append(_list_gemms(spec, phased, groups, gpu))
    if is_direct:
        spaces.insert(1 if groups else 0, direct.list_candidates(phased, gpu))
    found = chain.from_iterable(spaces)
    yield from (first := [*islice(found, 1)])
    yield from found
    if is_small or not first:  # An operand may take so many loads that no tile fits the registers.
        yield from map_reduce.list_candidates(spec.to_map_reduce(), gpu)


def list_basic_gemms(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the tilings of the GEMM as written, with n along the result however few its channels."""
    if measure_step(spec.stores[0].offset, spec.m[-1]) == 1:
        spec = spec.transpose()
    if gpu.wgmma_inputs:
        return hopper_gemm.list_basic_candidates(spec, gpu)
    pinned = multistage_gemm.list_candidates(spec, gpu) if gpu.pins_order else ()
    return chain(pinned, multistage_gemm.list_plain_candidates(spec, gpu))


def _select_mma(spec: Contract, gpu: Gpu) -> Mma | None:
    product = gpu, (spec.lhs, spec.rhs), spec.accumulator, spec.tf32
    return select_wgmma(*product, promotes=True) if gpu.wgmma_inputs else select_warp_mma(*product)


def is_small_but_deep(spec: Contract, gpu: Gpu) -> bool:
    """Tell whether a GEMM of few results still has enough reuse and terms for matrix instructions."""
    has_reuse = min(count_typical(spec.m), count_typical(spec.n)) >= MIN_DEEP_SIDE
    return has_reuse and count_typical(spec.k) >= MIN_DEEP_K and _select_mma(spec, gpu) is not None


def _suits_direct(spec: Contract, is_mma_better: bool) -> bool:
    """Tell whether it is a convolution whose groups have so few channels that a thread takes one."""
    terms, outputs = num_points(spec.k), count_typical(spec.batch + spec.m + spec.n)
    if sizes.is_symbolic(terms):
        return False
    if terms > MAX_SERIAL_TERMS and outputs < MIN_OUTPUTS_PER_TERM * terms:
        return False
    if not spec.m or any(store.combiner for store in spec.stores):
        return False
    is_small = has_little_reuse(spec, SMALL_TILE)
    if not (sliding := find_conv_axes(spec)):
        return is_small and _has_interleaved_batch(spec)
    depth = terms // num_points(axis.tap for axis in sliding)
    if is_small:
        return depth <= MAX_DEPTH
    image = find_main_load(spec.lhs)
    is_grouped = image is not None and not {*map(image.offset.stride, spec.batch)} <= {0, None}
    return is_grouped and depth <= (1 if is_mma_better else MAX_DEPTH)


def _has_interleaved_batch(spec: Contract) -> bool:
    """Tell whether a batch axis is inside the rows of A, as the channels of an image are."""
    if (image := find_main_load(spec.lhs)) is None:
        return False
    row_step = min(measure_step(image.offset, axis) for axis in spec.m)
    return any(0 < measure_step(image.offset, axis) < row_step for axis in spec.batch)


# ---- The forms of a GEMM


@dataclass(frozen=True)
class _GemmForm:
    """A form is a GEMM that computes the kernel, once its `copies` are made."""

    spec: Contract
    phases: bool = False
    packed_groups: int = 0
    packing: int = 0
    """This is 1 if B is copied, and 2 if A is, whether or not B is too."""
    copies: tuple[OperandCopy, ...] = ()

    @property
    def copies_in_each_call(self) -> bool:
        return any(not copy.alloc.constant for copy in self.copies)

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "phases": int(self.phases),
            "packed_groups": self.packed_groups,
            "packing": self.packing,
        }


def _list_gemms(
    spec: Contract, phased: Contract, groups: SmallGroups | None, gpu: Gpu
) -> Iterator[Candidate]:
    """Yield the tilings of the promising forms in the order of their estimates, and then the rest."""
    as_written = _GemmForm(spec)
    rewritten = [as_written if phased is spec else _GemmForm(phased, phases=True)]
    if groups:
        # Hopper's loads fill a line of shared memory or waste it. Other chips multiply more slowly.
        widths = (64, 32) if gpu.wgmma_inputs else (32, 16)
        counts = [n for n in dict.fromkeys(map(groups.choose_pack_size, widths)) if n > 1]
        packed = [_GemmForm(groups.pack(n), phased is not spec, packed_groups=n) for n in counts]
        rewritten = packed if len(packed) == len(widths) else packed + rewritten
    forms = [each for form in rewritten for each in _list_packings(form, gpu)]
    is_tiny = count_typical(spec.axes) < MIN_TERMS_TO_COPY
    ranked = [form for form in forms if not (is_tiny and form.copies_in_each_call)]
    rest = [form for form in forms if is_tiny and form.copies_in_each_call]
    if not any(form is as_written for form in forms):
        rest.append(as_written)
    names = [name for name in as_written.knobs if any(form.knobs[name] for form in forms)]

    yield from merge_by_estimate([_list_tilings(form, names, gpu) for form in ranked])
    for form in rest:
        yield from (replace(each, estimate=None) for each in _list_tilings(form, names, gpu))


def _list_packings(form: _GemmForm, gpu: Gpu) -> list[_GemmForm]:
    """Return a form with each choice of copies that may pay."""
    spec, mma = form.spec, _select_mma(form.spec, gpu) or Fma(form.spec.accumulator)
    if _is_gathered(spec, mma):
        return [form]

    def wants_copy(side: Contract) -> bool:
        return _loads_lhs_slowly(side, mma, gpu) and may_copy(side.lhs, side.m + side.k)

    def copy_rhs(form: _GemmForm) -> _GemmForm:
        is_block_diagonal = form.packed_groups > 0 and may_copy(form.spec.rhs)
        if not is_block_diagonal and not wants_copy(form.spec.transpose()):
            return form
        packed, copy = pack_rhs(form.spec, bool(gpu.wgmma_inputs) and steps_by_tap(form.spec, mma))
        return replace(form, spec=packed, packing=form.packing or 1, copies=(*form.copies, copy))

    forms = [copy_rhs(form)]
    if forms[0] is not form and not is_packed_once(spec.rhs):
        forms.append(form)
    if wants_copy(spec) and (packed := pack_lhs(spec)):
        forms.append(copy_rhs(replace(form, spec=packed[0], packing=2, copies=(packed[1],))))
    return forms


def _is_gathered(spec: Contract, mma: Mma) -> bool:
    """Tell whether A is an image of so few channels that a copy would be mostly padding."""
    lhs = mma.make_operand(spec.lhs, spec.m, spec.k)
    return lhs.with_tile(SMALL_TILE, round_up(count_typical(spec.k), mma.k_granule)).is_gathered


def _loads_lhs_slowly(spec: Contract, mma: Mma, gpu: Gpu) -> bool:
    """Tell whether A cannot take the chip's fast loads. Only on Hopper does fused work count."""
    load = find_main_load(spec.lhs)
    if load is None or not spec.k:
        return False
    if gpu.wgmma_inputs and spec.lhs.type is mma.inputs:
        return not can_load_lhs_by_tma(spec, mma)
    return not TiledOperand(load, spec.m, spec.k).has_vector_loads


def _list_tilings(form: _GemmForm, names: Sequence[str], gpu: Gpu) -> Iterator[Candidate]:
    """Yield a form's candidates, with those of its own knobs that are named."""
    hopper, multistage = (x.list_candidates(form.spec, gpu) for x in (hopper_gemm, multistage_gemm))
    gemms = join_families(hopper, multistage, gpu, _may_suit_multistage(form.spec, gpu))
    return list_with_copies(gemms, form.copies, {name: form.knobs[name] for name in names}, gpu)


def _may_suit_multistage(spec: Contract, gpu: Gpu) -> bool:
    """Tell whether Hopper's own GEMM would leave an operand to its few producer threads."""
    mma = _select_mma(spec, gpu)
    if not gpu.wgmma_inputs or mma is None:
        return False
    has_tma = all(can_load_lhs_by_tma(side, mma) for side in (spec, spec.transpose()))
    return not has_tma and not _is_gathered(spec, mma)
