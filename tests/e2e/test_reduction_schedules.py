"""Each family of reductions fills a GPU and reads memory in wide vectors, whatever its layout."""

import pytest
from programs import Device, Graph, check, knobs
from test_split_reductions import attention, gemm, group_norm, pin, reduction, softmax, standardize

from mixr import targets
from mixr.dialects import host
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import f32
from mixr.runtime.program import simulated_kernels_of


def norm(shape, axes):
    g = Graph()
    return g.text(g.convert(standardize(g, g.convert(g.argument(shape), f32), axes), "f16"))


def scale_and_shift(shape, operand_shape):
    g = Graph()
    x, (a, b) = g.convert(g.argument(shape), f32), (g.argument(operand_shape, f32) for _ in "ab")
    return g.text(g.convert(g.add(g.mul(x, a), b), "f16"))


def matrix_vector(k, n):
    g = Graph()
    return g.text(g.dot(g.argument((1, k)), g.argument((k, n))))


FAMILIES = {
    "total": (lambda: reduction((8191, 4097), [0, 1]), 1),
    "column-sums": (lambda: reduction((65536, 512), [0]), 1),
    "odd-columns": (lambda: reduction((30011, 1001), [0]), 1),
    "three-columns": (lambda: reduction((9999991, 3), [0], f32), 1),
    "pool-channels-last": (lambda: reduction((16, 112 * 112, 96), [1], kind="mean"), 1),
    "pool-of-7x7": (lambda: reduction((256, 2048, 49), [2], kind="mean"), 1),
    "matrix-vector": (lambda: matrix_vector(16384, 1024), 1),
    "groups-of-10": (lambda: group_norm(2, 128, 128, 320, 32), 3),
    "groups-of-15": (lambda: group_norm(6, 150, 61, 180, 12), 3),
    "groups-nchw": (lambda: group_norm(1, 512, 512, 256, 32, False, False), 3),
    "groups-nchw-to-nhwc": (lambda: group_norm(4, 64, 64, 320, 32, False, True), 3),
    "instance-norm": (lambda: group_norm(4, 256, 256, 64, 64), 3),
    "norm-of-rgb": (lambda: norm((4, 1080 * 1920, 3), [1]), 3),
    "one-long-softmax": (lambda: softmax((1, 20000003)), 3),
    "many-short-softmaxes": (lambda: softmax((1 << 20, 21)), 2),
    "scale-of-7x7": (lambda: scale_and_shift((101, 961, 49), (101, 961, 1)), 2),
}
"""Each has the passes over its tensor that it may make, reads and writes together."""


def measure_widest_accesses(kernel, size):
    """Return the bytes of the widest access to each buffer that is at least half of this size."""
    widths = set()
    for buffer in kernel.args:
        if host.buffer_bytes(buffer) >= size / 2:
            ops = [use.operation for use in buffer.uses]
            widths.add(max(op.run_length for op in ops) * dtype_of(buffer.type).bytes)
    return widths


@pytest.mark.quick(10)
@pytest.mark.parametrize("chip", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_large_reduction_fills_the_chip_with_wide_loads(family, chip):
    make, passes = FAMILIES[family]
    program = Device(chip, simulate=True).compile(make())
    launches, size = program._plan.launches, max(x.bytes for x in program._plan.arguments)

    assert sum(launch.bytes for launch in launches) < (passes + 0.2) * size
    for launch, kernel in zip(launches, simulated_kernels_of(program)):
        if launch.bytes > size / 2:
            assert launch.blocks >= targets.GPUS[chip].multiprocessors
            least = 8 if family == "groups-of-15" else 16  # 180 channels are not whole vectors.
            assert min(measure_widest_accesses(kernel, size)) >= least


@pytest.mark.quick(2)
@pytest.mark.parametrize("chip", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize(
    "make", [lambda: gemm(64, 128, 1 << 18), lambda: attention(2, 4, 1 << 16, 128)], ids=["k", "kv"]
)
def test_a_long_sum_with_few_tiles_fills_the_chip(make, chip):
    first, *_ = Device(chip, simulate=True).compile(make())._plan.launches
    assert 2 * first.blocks >= targets.GPUS[chip].multiprocessors


@pytest.mark.parametrize(
    "make",
    [lambda: softmax((4096, 4096)), lambda: reduction((300, 70), [0]), lambda: gemm(64, 64, 512)],
)
def test_a_kernel_that_is_small_or_fills_the_chip_stays_whole(make):
    assert len(Device("sm_80", simulate=True).compile(make()).kernels) == 1


@pytest.fixture
def small_gpu(device, multiprocessors):
    return device if device.simulate else pytest.skip("it needs a chip with few multiprocessors")


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: softmax((515, 21)),
        lambda: softmax((641, 9), dtype=f32),
        lambda: reduction((3, 173, 49), [2], kind="mean"),
        lambda: reduction((513, 33), [1], "si8", "max"),
    ],
)
def test_short_rows_pass_through_shared_memory(make, small_gpu):
    assert knobs(check(make(), small_gpu))["staged_rows"]


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "shape, operand_shape",
    [((3, 131, 24), (3, 1, 24)), ((7, 27, 49), (7, 27, 1)), ((2801, 3), (3,))],
)
def test_broadcast_operands_leave_the_vectors_wide(shape, operand_shape, small_gpu):
    assert knobs(check(scale_and_shift(shape, operand_shape), small_gpu))["vector_width"] == 8


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "schedule", ["", "threads_per_row=16", "threads_per_row=128,vector_width=1"]
)
@pytest.mark.parametrize("shape", [(131, 520), (2, 129, 264)])
def test_strips_of_interleaved_rows_may_overhang(shape, schedule, small_gpu):
    g, axis = Graph(), len(shape) - 2
    x, counts = g.argument(shape), g.argument(shape, "si64")
    peak = g.convert(g.reduce_max(counts, axes=[axis]), "f16")
    text = g.text(g.add(g.softmax(x, axis=axis), peak))
    program = check(pin(text, small_gpu, f"parts=1,{schedule}".rstrip(",")), small_gpu, kernels=1)
    assert knobs(program)["vector_width"] == (1 if "vector_width" in schedule else 8)
