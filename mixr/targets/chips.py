"""Each chip is a record of data. A schedule asks what a target can do, never what it is called."""

from dataclasses import dataclass, replace

from mixr.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, i8
from mixr.support.lazy_fields import cached_property
from mixr.targets import instructions
from mixr.targets.instructions import MmaInstruction

KiB = 1024
MiB = KiB * KiB
MIN_MULTIPROCESSORS, MAX_MULTIPROCESSORS = 2, 4096
"""Some schedules launch their blocks in pairs."""
SMS_PER_FULL_GPC = 16


@dataclass(frozen=True)
class Target:
    """A target is what mixr compiles for: a `Gpu` or a `Cpu`."""

    name: str
    native_floats: tuple[DType, ...]
    """The hardware converts these floats of under 32 bits. `expand-math` spells out the others."""


@dataclass(frozen=True)
class Gpu(Target):
    """This describes one GPU architecture.

    A multiprocessor is NVIDIA's SM, or AMD's compute unit. Their count, the cache's size and the
    rates are those of the largest card, and only guide the choice of schedules. A card that is
    present gives its own count.
    """

    platform: str
    """The platform is `cuda` or `hip`."""
    warp_size: int
    """A warp, which AMD calls a wave, has this many lanes."""
    sms_per_gpc: tuple[int, ...]
    """Each graphics processing cluster (GPC) has so many multiprocessors. A cluster of blocks
    stays within one GPC. A chip that has no clusters of blocks lists only its total."""
    shared_bytes_per_block: int
    registers_per_block: int
    threads_per_launch: int
    cache_bytes: int
    """This is the size of the last-level cache."""
    bytes_per_cycle: int
    """This is the bandwidth of device memory, for the whole chip."""
    rates: tuple[tuple[str, int], ...]
    """A multiprocessor does so many operations a cycle on each type. A multiply-add is two."""
    megahertz: int
    truncation_error_per_term: float
    """Matrix instructions truncate their sums, by at most this many f32 epsilons for each term."""
    instructions: tuple[MmaInstruction, ...] = ()
    """A warp runs these matrix instructions from its registers: mma.sync, MFMA or WMMA."""
    registers_per_thread: int = 256
    """A schedule may count on this many."""
    has_cp_async: bool = False
    """With cp.async, a thread copies from global to shared memory without a register."""
    has_ldmatrix: bool = False
    """With ldmatrix, a warp reads a tile in an operand's layout, and can transpose it."""
    has_paired_cvt: bool = False
    """One instruction rounds two f32 to a pair of 16-bit floats."""
    has_direct_loads: bool = False
    """A wave can load 16 bytes a lane straight to shared memory, where they land side by side."""
    has_transposed_loads: bool = False
    """A load from shared memory can transpose 16-bit elements across lanes."""
    has_nan_max: bool = True
    """One instruction takes a maximum of floats that keeps a NaN."""
    has_split_registers: bool = False
    """Half of the registers can hold only accumulators."""
    pins_order: bool = False
    """No assembler reorders what LLVM emits, so a main loop fixes the order of its instructions."""
    multiprocessors_per_chiplet: int = MAX_MULTIPROCESSORS
    """Blocks go to the chiplets in turn, and each of those has its own L2 cache."""
    wgmma_inputs: tuple[DType, ...] = ()
    """wgmma multiplies these types. A chip with wgmma also has TMA and mbarriers."""
    max_cluster: int = 1
    """A cluster has at most this many blocks."""
    has_pdl: bool = False
    """With programmatic dependent launch (PDL), a launch overlaps the end of the one before."""
    has_own_count: bool = False
    """The count of multiprocessors is a card's or the user's, and not that of the table below."""

    @cached_property
    def multiprocessors(self) -> int:
        return sum(self.sms_per_gpc)

    @property
    def chiplets(self) -> int:
        return -(-self.multiprocessors // self.multiprocessors_per_chiplet)

    def with_multiprocessors(self, count: int) -> "Gpu":
        """Return this chip with another count of multiprocessors, as on a smaller card or a MIG slice.

        No driver tells how they are grouped. They are taken to fill whole GPCs, and the rest to
        hold only small clusters.
        """
        if count == self.multiprocessors:
            groups = self.sms_per_gpc
        elif self.max_cluster == 1 or count <= SMS_PER_FULL_GPC:
            groups = (count,)
        else:
            full, rest = divmod(count, SMS_PER_FULL_GPC)
            groups = (SMS_PER_FULL_GPC,) * full + tuple(min(2, n) for n in range(rest, 0, -2))
        return replace(self, sms_per_gpc=groups, has_own_count=True)

    def find_instruction(self, name: str) -> MmaInstruction | None:
        return next((each for each in self.instructions if each.name == name), None)


def _list_rates(half: int, **others: int) -> tuple[tuple[str, int], ...]:
    """Return a chip's `rates`, where `half` is that of f16 and bf16."""
    return tuple(({"f16": half, "bf16": half} | others).items())


# CUDA C++ Programming Guide, "Compute Capabilities". An A100 gives a block 163 KiB, but the later
# cards that also run this code give 99 KiB.
SM80 = Gpu(
    name="sm_80",
    native_floats=(f16, bf16),
    platform="cuda",
    warp_size=32,
    sms_per_gpc=(108,),
    shared_bytes_per_block=99 * KiB,
    registers_per_block=64 * KiB,
    threads_per_launch=(2**31 - 1) * 32,  # A grid has at most 2^31 - 1 blocks.
    cache_bytes=40 * MiB,
    bytes_per_cycle=1400,
    rates=_list_rates(2048, i8=4096, tf32=1024, f32=128, f64=64),
    megahertz=1410,
    truncation_error_per_term=1 / 16,
    instructions=instructions.AMPERE,
    has_cp_async=True,
    has_ldmatrix=True,
    has_paired_cvt=True,
)
# This is a Titan RTX. A T4 has 40 multiprocessors.
SM75 = replace(
    SM80,
    name="sm_75",
    sms_per_gpc=(72,),
    shared_bytes_per_block=64 * KiB,
    cache_bytes=6 * MiB,
    bytes_per_cycle=380,
    rates=(("f16", 1024), ("i8", 2048), ("f32", 128), ("f64", 4)),
    megahertz=1770,
    instructions=instructions.TURING,
    has_cp_async=False,
    has_paired_cvt=False,
)
# Cards differ in which multiprocessors are fused off. These GPCs hold as few clusters as any seen.
SM90 = replace(
    SM80,
    name="sm_90a",
    sms_per_gpc=(18,) * 2 + (16,) * 5 + (6,) + (2,) * 5,
    shared_bytes_per_block=227 * KiB,
    cache_bytes=50 * MiB,
    bytes_per_cycle=1700,
    rates=_list_rates(4096, i8=8192, f8E4M3FN=8192, f8E5M2=8192, tf32=2048, f32=256, f64=128),
    megahertz=1980,
    wgmma_inputs=(f16, bf16, i8, f8e4m3, f8e5m2),
    max_cluster=8,
    has_pdl=True,
)

# ROCm's "Accelerator and GPU hardware specifications": one die of an MI250X, an MI300X, an MI355X,
# an RX 7900 XTX, an RX 9060 XT and an RX 9070 XT. On the last three, a multiprocessor is a pair of
# compute units.
GFX90A = Gpu(
    name="gfx90a",
    native_floats=(f16, bf16),
    platform="hip",
    warp_size=64,
    sms_per_gpc=(110,),
    shared_bytes_per_block=64 * KiB,
    registers_per_block=128 * KiB,
    threads_per_launch=2**32 - 1,
    cache_bytes=8 * MiB,
    bytes_per_cycle=960,
    rates=_list_rates(1024, i8=1024, f32=256, f64=128),
    megahertz=1700,
    truncation_error_per_term=0.0,
    instructions=instructions.CDNA2,
    has_nan_max=False,
    pins_order=True,
)
GFX942 = replace(
    GFX90A,
    name="gfx942",
    sms_per_gpc=(304,),
    cache_bytes=256 * MiB,
    bytes_per_cycle=2500,
    rates=_list_rates(2048, i8=4096, f8E4M3FNUZ=4096, f8E5M2FNUZ=4096, tf32=1024, f32=256, f64=128),
    megahertz=2100,
    truncation_error_per_term=1 / 8,
    instructions=instructions.CDNA3,
    multiprocessors_per_chiplet=38,
)
GFX950 = replace(
    GFX942,
    name="gfx950",
    sms_per_gpc=(256,),
    shared_bytes_per_block=160 * KiB,
    bytes_per_cycle=3300,
    rates=_list_rates(4096, i8=8192, f8E4M3FN=8192, f8E5M2=8192, f4E2M1FN=16384, f32=256, f64=128),
    megahertz=2400,
    instructions=instructions.CDNA4,
    multiprocessors_per_chiplet=32,
    has_direct_loads=True,
    has_transposed_loads=True,
    has_nan_max=True,
)
GFX1100 = replace(
    GFX90A,
    name="gfx1100",
    warp_size=32,
    registers_per_thread=216,  # It has 256, but LLVM reads its wide fragments far ahead.
    sms_per_gpc=(48,),
    registers_per_block=192 * KiB,
    cache_bytes=96 * MiB,
    bytes_per_cycle=380,
    rates=_list_rates(1024, i8=1024, f32=512, f64=16),
    megahertz=2500,
    truncation_error_per_term=1 / 2,
    instructions=instructions.RDNA3,
)
GFX1200 = replace(
    GFX1100,
    name="gfx1200",
    sms_per_gpc=(16,),
    cache_bytes=32 * MiB,
    bytes_per_cycle=100,
    rates=_list_rates(2048, i8=4096, f8E4M3FN=4096, f8E5M2=4096, f32=512, f64=16),
    megahertz=3130,
    instructions=instructions.RDNA4,
    has_nan_max=True,
)
GFX1201 = replace(
    GFX1200,
    name="gfx1201",
    sms_per_gpc=(32,),
    cache_bytes=64 * MiB,
    bytes_per_cycle=215,
    megahertz=2970,
)

# An MI100, an RX 6900 XT, an RX 7800 XT, an RX 7600, and the Radeon 780M, 890M and 8060S. The last
# three share the memory of their processor.
GFX908 = replace(
    GFX90A,
    name="gfx908",
    sms_per_gpc=(120,),
    bytes_per_cycle=820,
    rates=(("f16", 1024), ("bf16", 512), ("i8", 1024), ("f32", 256), ("f64", 64)),
    megahertz=1502,
    instructions=instructions.CDNA1,
    has_split_registers=True,
)
GFX1030 = replace(
    GFX1100,
    name="gfx1030",
    sms_per_gpc=(40,),
    registers_per_block=128 * KiB,
    cache_bytes=128 * MiB,
    bytes_per_cycle=230,
    rates=(("f32", 256), ("f64", 16)),
    megahertz=2250,
    truncation_error_per_term=0.0,
    instructions=(),
)
SMALLER_RDNA3 = [
    replace(
        GFX1100,
        name=name,
        sms_per_gpc=(count,),
        registers_per_block=registers * KiB,
        cache_bytes=cache * MiB,
        bytes_per_cycle=bandwidth,
        megahertz=megahertz,
    )
    for name, count, registers, cache, bandwidth, megahertz in [
        ("gfx1101", 30, 192, 64, 256, 2430),
        ("gfx1102", 16, 128, 32, 108, 2655),
        ("gfx1103", 6, 128, 2, 43, 2800),
        ("gfx1150", 8, 128, 2, 41, 2900),
        ("gfx1151", 20, 192, 32, 88, 2900),
    ]
]

_NVIDIA, _CDNA = (SM75, SM80, SM90), (GFX908, GFX90A, GFX942, GFX950)
_RDNA = GFX1030, GFX1100, *SMALLER_RDNA3, GFX1200, GFX1201
GPUS = {gpu.name: gpu for gpu in (*_NVIDIA, *_CDNA, *_RDNA)}
ALIASES = {"sm_90": "sm_90a"} | dict.fromkeys(("sm_86", "sm_89", "sm_100", "sm_120"), "sm_80")
