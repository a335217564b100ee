"""Tensors of more than 2^31 elements index rightly, and no index from data leaves its buffer.

Most tests here need little memory: they spread a few elements over pages that are never touched,
or only read the emitted IR. The dense ones need 9 GiB, and run on a GPU or with `--full`.
"""

import ctypes
import fcntl
import gc
import math
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
from amd_emulation import Emulated
from cpu_checks import checked_accesses
from index_ranges import furthest_elements
from nets import Net
from programs import CARDS, CPU, SIMULATORS, Graph, check
from xdsl.dialects.builtin import StringAttr
from xdsl.rewriter import Rewriter

import mixr
from mixr import targets
from mixr.dialects import functions
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DTYPES, f16, f32, i8, i32, i64
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime import arrays
from mixr.runtime.plan_reader import read_plan
from mixr.support import limits
from mixr.transforms import pipelines
from mixr.verification.reference_run import ReferenceRun

NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
DENSE_BYTES = 2**32

# A card would get a copy of every page that is never touched.
in_host_memory = pytest.mark.parametrize("device", [CPU, *SIMULATORS], ids=str)
on_hardware = pytest.mark.parametrize("device", [CPU, *CARDS], ids=str)


# ---- Programs. Entry i of the result's first axis needs only entry i of the arguments that have it.


def line(g, n):
    return g.abs(g.argument([n], i8))


def biased(g, n, width=37):
    return g.add(g.argument((n, width)), g.broadcast(g.argument([width]), (n, width)))


def transposed(g, n, height=33, width=41):
    return g.transpose(g.argument((n, height, width), i8), 0, 2, 1)


def padded(g, n, width=9):
    return g.pad(g.argument((n, width), i8), g.argument([1], i8), pads=[0, 2, 0, 4])


def softmax(g, n, width=777):
    return g.softmax(g.argument((n, width)), axis=1)


def summed_down(g, n, height=100, width=24):
    return g.reduce_sum(g.argument((n, height, width)), axes=[1])


def embedding(g, n, words=50, width=24):
    return g.gather(g.argument((words, width), i8), g.argument([n], i32), axis=0)


def gemm(g, n, columns=136, depth=24):
    product = g.dot(g.argument((n, depth)), g.argument((depth, columns)))
    return g.add(product, g.argument((n, columns)))


def batched_gemm(g, n, rows=264, columns=40, depth=40):
    return g.dot(g.argument((n, rows, depth)), g.argument((n, depth, columns)))


def ragged_gemm(g, n, rows=70, depth=133):
    return g.quant_dot(g.argument((n, rows, depth), i8), g.argument((n, depth, 19), i8), dtype=i32)


def convolution(g, n, channels=32, height=9, width=10, groups=1):
    x = g.transpose(g.argument((n, height, width, channels)), 0, 3, 1, 2)
    w = g.transpose(g.argument((32, 3, 3, channels // groups)), 0, 3, 1, 2)
    y = g.convolution(x, w, padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=groups)
    return g.transpose(y, 0, 2, 3, 1)


def depthwise(g, n):
    return convolution(g, n, groups=32)


def attention(g, n, rows=70, keys=136, width=24, depth=16):
    scores = g.dot(g.argument((n, rows, depth)), g.swap(g.argument((n, keys, depth))))
    scores = g.add(scores, g.argument((n, rows, keys)))
    return g.dot(g.softmax(scores, axis=2), g.argument((n, keys, width)))


def resize(g, n, height=20, width=24):
    return g.resize(g.argument((n, height, width)), mode="linear", sizes=[n, 24, 32])


def resize_of_channels(g, n, channels=8):
    return g.resize(g.argument((n, 10, 12, channels)), mode="cubic", sizes=[n, 13, 9, channels])


PROGRAMS = [line, biased, transposed, padded, softmax, summed_down, embedding, gemm, batched_gemm]
PROGRAMS += [ragged_gemm, convolution, depthwise, attention, resize, resize_of_channels]


def text_of(program, n, **sizes):
    g = Graph()
    return g.text(program(g, n, **sizes))


def trial_of(text):
    (function,) = functions.entry_points(mlir.parse(text))
    return ReferenceRun(function, [x.ravel() for x in draw_arguments(function)])


def assert_right(trial, program, result):
    (verdict,) = trial.check(program, [result])
    assert verdict.passed, verdict


def untouched(count, dtype):
    """Zeros that take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags), dtype)


# ---- A few elements, far apart


def spread_out(program, stride):
    """With so many elements from one entry to the next, in the arguments and in the result."""
    g, n = Graph(), 3
    (function,) = functions.entry_points(module := g.module("test", [program(g, n)]))
    for value in *function.args, *function.body.block.last_op.operands:
        if (type := shaped(value)).shape[0] == n:
            strides = stride(type.dtype), *type.strides[1:]
            Rewriter.replace_value_with_new_type(value, Shaped.of(type.shape, type.dtype, strides))
    function.update_function_type()
    return mlir.text_of(module), trial_of(text_of(program, n))


def run_in_place(program, trial, run):
    (result,) = program._plan.results
    inputs = [untouched(x.size, x.dtype.numpy) for x in program._plan.arguments]
    for flat, tensor, values in zip(inputs, program._plan.arguments, trial.arguments):
        arrays.view(flat, tensor)[...] = values
    run(inputs, [output := untouched(result.size, result.dtype.numpy)])
    assert_right(trial, program, arrays.view(output, result))


@pytest.mark.quick(4)
@pytest.mark.parametrize("program", PROGRAMS)
@in_host_memory
def test_offsets_past_two_to_the_31_and_32(program, device):
    text, trial = spread_out(program, lambda dtype: 2**31 + 64)
    with checked_accesses():
        compiled = device.compile(text)
        run_in_place(compiled, trial, compiled._device.run)


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [2**31 - 1, 2**32 - 1, 3 * 2**31])
@pytest.mark.parametrize("program", [biased, batched_gemm])
def test_amd_code_on_either_side_of_the_limit_of_a_buffer_instruction(program, size):
    """Its offset is 32 bits, and counts bytes. The simulator does not see it, so LLVM's text runs."""
    text, trial = spread_out(program, lambda dtype: size // 3 // 64 * 64 // dtype.bytes)
    compiled = mixr.compile(text, "gfx942")
    (launch,), (kernel,) = compiled._plan.launches, compiled.kernels
    assert ("buffer_store" in kernel.assembly) == (size < 2**31)

    def run(inputs, outputs):
        memory = {"argument": inputs, "result": outputs}
        addresses = [ctypes.c_size_t(memory[x.space][x.number].ctypes.data) for x in launch.buffers]
        parameters = (ctypes.c_size_t * len(addresses))(*map(ctypes.addressof, addresses))
        emulated, at = Emulated(kernel), ctypes.addressof(parameters)
        faults = emulated.launch(at, 0, launch.threads)
        assert emulated.launch(at, launch.blocks, launch.threads) == faults

    run_in_place(compiled, trial, run)


@pytest.mark.parametrize("dtype", ["i64", "ui32"])
@in_host_memory
def test_a_gather_from_a_table_of_more_than_two_to_the_32(dtype, device):
    g, n = Graph(), 2**32 + 9
    places = [3, 2**31 - 1, 2**31 + 3, 2**32 - 1] + [2**32 + 3, -2, n + 2**32] * (dtype == "i64")
    table = untouched(n, np.int8)
    table[np.minimum(places, n - 1)] = expected = range(1, len(places) + 1)
    text = g.text(g.gather(g.argument([n], i8), g.argument([len(places)], dtype), axis=0))
    (found,) = device.compile(text)(table, np.array(places, DTYPES[dtype].numpy))
    assert found.tolist() == list(expected)


@in_host_memory
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_resize_of_an_axis_of_more_than_two_to_the_32(axis, mode, device):
    """Output i is at source position i * step exactly."""
    g, count, step = Graph(), 300, 2**24 + 1
    shape = [(count * step, 2), (2, count * step)][axis]
    x = untouched(math.prod(shape), np.int8).reshape(shape)
    picked = np.moveaxis(x, axis, 0)[::step]
    picked[...] = counting(2 * count).reshape(count, 2)
    settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    text = g.text(g.resize(g.argument(shape, i8), axes=[axis], sizes=[count], **settings))
    (found,) = run_checked(device, text, x)
    assert (np.moveaxis(found, axis, 0) == picked).all()


def test_the_cpu_counts_past_two_to_the_32_along_one_axis():
    g, n = Graph(), 2**32 + 77
    x = untouched(n, np.int8)
    x[[0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, n - 1]] = 1, 2, 4, 8, 16, 32
    assert mixr.compile(g.text(g.reduce_sum(g.argument([n], i8), axes=[0])), "cpu")(x)[0] == 63


# ---- Kernels that are only read


def scheduled(text, target):
    (function,) = functions.entry_points(module := mlir.parse(text))
    pipelines.run(pipelines.build_lowering_passes(target), module)
    return read_plan(function)


LONG_AXES = [
    *((program, "n") for program in PROGRAMS),
    *((program, "width") for program in (biased, transposed, padded, softmax, summed_down)),
    *((gemm, axis) for axis in ("columns", "depth")),
    *((convolution, axis) for axis in ("channels", "height")),
    *((attention, axis) for axis in ("rows", "keys", "width")),
    (embedding, "words"),
    (summed_down, "height"),
    (resize_of_channels, "channels"),
]


@pytest.mark.quick(8)
@pytest.mark.seeds(1, 12)
@pytest.mark.parametrize("program, axis", LONG_AXES)
def test_no_position_wraps_however_long_an_axis_is(program, axis, seed):
    turn = LONG_AXES.index((program, axis)) + seed
    length = [2**32 + 64, 2**31, 2**34 + 5, 2**31 + 5][turn % 4]
    g = Graph()
    sample = program(g, **{"n": 2, axis: 1024}), *g.block.args
    length = min(length, limits.ELEMENTS.maximum // max(shaped(x).count for x in sample) * 1024 - 3)
    target = targets.get_target(["sm_90a", "gfx942", "cpu"][turn % 3])
    assert_nothing_wraps(text_of(program, **{"n": 2, axis: length}), target)


@pytest.mark.parametrize(
    "program, sizes",
    [
        (batched_gemm, {"n": 2**31 - 8, "rows": 16, "columns": 16, "depth": 16}),
        (batched_gemm, {"n": 2**31 + 9, "rows": 16, "columns": 16, "depth": 16}),
        (attention, {"n": 2**32 + 3, "rows": 8, "keys": 8, "width": 8}),
        (gemm, {"n": 2**31 - 2**20, "columns": 136}),
        (convolution, {"n": 1, "channels": 2**31}),
    ],
)
def test_counts_of_tiles_and_the_copy_engines_coordinates_do_not_wrap(program, sizes):
    assert_nothing_wraps(text_of(program, **sizes), targets.SM90)


def assert_nothing_wraps(text, target):
    plan, nests = scheduled(text, target.name)
    for numbers in plan.launch_groups:  # The launches of a split share the work on a buffer.
        reached = {}
        for number in numbers:
            launch = plan.launches[number]
            for i, furthest in furthest_elements(nests[number], launch.blocks).items():
                reached[launch.buffers[i]] = max(furthest, reached.get(launch.buffers[i], 0))
        for buffer, furthest in reached.items():
            assert furthest + 64 >= buffer.count, f"{buffer} is not all reached"
    for launch in plan.launches:
        assert all(n < 2**31 for given in launch.arguments for n in getattr(given, "shape", ()))
        if isinstance(target, targets.Gpu):
            assert launch.blocks < 2**31
            assert launch.blocks * launch.threads < 2**32 or target.platform == "cuda"


def test_attention_refuses_more_blocks_of_keys_than_it_can_count():
    module = mlir.parse(text_of(attention, 1, rows=2, keys=2**39, width=2, depth=2))
    (function,) = functions.entry_points(module)
    function.attributes["perf_config"] = StringAttr("v1:gfx942:attention:parts=1")
    with pytest.raises(
        mixr.Error, match=r":\d+: error: this kernel is too large: it would count to .* in i32"
    ):
        mixr.compile(mlir.text_of(module), "gfx942")


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "program, n, sizes",
    [
        (biased, 100, {}),
        (softmax, 5, {"width": 40001}),
        (summed_down, 7, {"height": 300}),
        (batched_gemm, 5, {}),
        (attention, 5, {}),
        (resize, 40, {}),
    ],
)
@pytest.mark.parametrize("device", [*SIMULATORS, *CARDS], ids=str)
def test_more_blocks_than_a_launch_can_have(program, n, sizes, device, monkeypatch):
    """The limit is lowered, so that each block takes two or three turns."""
    text = text_of(program, n, **sizes)
    chip = targets.get_target(device.target)
    if chip.wgmma_inputs and program in (batched_gemm, attention):
        pytest.skip("its launch does not grow with the problem")
    (whole,) = scheduled(text, chip.name)[0].launches
    most = (whole.blocks * 2 // 5) * whole.threads + 1
    monkeypatch.setitem(targets.GPUS, chip.name, replace(chip, threads_per_launch=most))
    monkeypatch.setenv("MIXR_CACHE", "")
    (launch,) = check(text, device)._plan.launches
    assert launch.blocks * launch.threads < most


# ---- Dense tensors


@pytest.fixture
def roomy(device, request, tmp_path_factory):
    """The device, for one test at a time."""
    if device is CPU and not request.config.getoption("--full"):
        pytest.skip("dense tensors of 4 GiB run on a GPU, or on the CPU with --full")
    with open(tmp_path_factory.getbasetemp().parent / "dense.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield device
        gc.collect()


@pytest.mark.parametrize("program", PROGRAMS)
@on_hardware
def test_dense_tensors(program, roomy):
    """The arguments repeat after an odd number of entries, so an offset that wraps finds others."""
    g = Graph()
    types = [shaped(value) for value in (program(g, 3), *g.block.args)]
    entry = max(math.prod(t.shape[1:]) * t.dtype.bytes for t in types if t.shape[0] == 3)
    period = (1 << 19) // entry | 1
    repeats, trial = DENSE_BYTES // (period * entry) + 2, trial_of(text_of(program, period))
    compiled = roomy.compile(text_of(program, period * repeats))
    inputs = [
        np.broadcast_to(x, (repeats, *x.shape)).reshape(-1, *x.shape[1:]) if len(x) == period else x
        for x in trial.arguments
    ]
    (result,) = compiled(*inputs)
    right = set()  # Repeats may round in a few different ways, as their alignment differs.
    for repeat in np.split(result, repeats):
        if (bits := repeat.tobytes()) not in right:
            assert_right(trial, compiled, repeat)
            right.add(bits)


def counting(count, period=251):
    """Element i is i % period - 125."""
    return np.tile((np.arange(period) - 125).astype(np.int8), -(-count // period))[:count]


@on_hardware
def test_a_dense_transposition(roomy):
    g, (height, width) = Graph(), (65539, 65545)
    x = counting(height * width).reshape(height, width)
    (y,) = roomy.compile(g.text(g.swap(g.argument(x.shape, i8))))(x)
    for i in 0, 32766, 32767, 32768, 65532, 65533, 65534, height - 1:
        assert (y[i] == x[:, i]).all() and (y[:, i] == x[i]).all()


@on_hardware
def test_a_dense_sum_along_one_axis(roomy):
    g, n = Graph(), 2**32 + 77
    text = g.text(g.reduce_sum(g.abs(g.convert(g.argument([n], i8), i64)), axes=[0]))
    expected = n // 251 * 125 * 126 + np.abs(counting(n % 251).astype(int)).sum()
    assert roomy.compile(text)(counting(n))[0] == expected


@on_hardware
def test_a_dense_product_that_is_deep(roomy):
    g, (rows, depth) = Graph(), (16, 2**28 + 48)
    a = g.argument((rows, depth), i8)
    x = counting(rows * depth).reshape(rows, depth)
    (found,) = roomy.compile(g.text(g.quant_dot(a, g.swap(a), dtype=i32)))(x)
    whole, rest = (x[:, :n].astype(int) for n in (251, depth % 251))
    assert (found == (depth // 251 * whole @ whole.T + rest @ rest.T).astype(np.int32)).all()


@on_hardware
def test_a_dense_workspace_of_more_than_4_gib(roomy, monkeypatch):
    """These two concats are stored, and are live at once. So one of them starts past 4 GiB."""
    monkeypatch.setattr("mixr.transforms.fuse.graph.MAX_CONCAT_ELEMENTS", 0)
    g, n = Graph(), 2**31 + 251
    x, y, places = g.argument([251], i8), g.argument([n % 251 + 3], i8), g.argument([6], i64)
    long = g.reshape(g.broadcast(x, (n // 251, 251)), n // 251 * 251)
    first, second = g.concat(long, long, y, axis=0), g.concat(y, y, axis=0)
    picked = (g.gather(each, places, axis=0) for each in (first, second))
    compiled = roomy.compile(g.text(g.sub(*picked)))
    assert max(buffer.offset for buffer in compiled._plan.allocations) > 2**32
    xs, ys = counting(251) // 2, np.arange(shaped(y).count).astype(np.int8) // 4
    at = np.array([0, 5, 2**31 - 1, 2**31, 2**32, -1])
    expected = np.append(xs[at[:-1] % 251], ys[-1]) - np.tile(ys, 2).take([0, 5, *[-1] * 4])
    assert (compiled(xs, ys, at)[0] == expected).all()


# ---- Indices out of range


def wild(dtype, length):
    """Those at the ends of the axis and of each type, and some whose low bits are in range."""
    low, high = DTYPES[dtype].limits
    edges = [0, length, *(2**bits for bits in (3, 7, 8, 15, 16, 31, 32, 40, 63, 64))]
    near = {sign * edge + step for edge in edges for sign in (1, -1) for step in (-1, 0, 1, 2)}
    return np.array(sorted(n for n in near if low <= n <= high), DTYPES[dtype].numpy)


def clamped(indices, length):
    counted = (n + length if n < 0 else n for n in map(int, indices.flat))
    return np.reshape([min(max(n, 0), length - 1) for n in counted], indices.shape)


def run_checked(device, source, *inputs):
    """The simulator always checks each access."""
    with checked_accesses():
        return device.compile(source)(*inputs)


@pytest.mark.quick(9)
@pytest.mark.parametrize(
    "dtype, length, axis",
    [("i64", 300, 0), ("i32", 300, 1), ("ui64", 5, 1), ("ui32", 300, 0)]
    + [("si8", 300, 1), ("ui8", 200, 0), ("si16", 5, 0), ("ui16", 1, 1)],
)
def test_a_gather_clamps_any_index(dtype, length, axis, device):
    g, indices = Graph(), wild(dtype, length)
    x = np.arange(length * 24, dtype=np.float32).reshape([(length, 24), (24, length)][axis])
    table = g.argument(x.shape, f32)
    given = g.argument(indices.shape, dtype), g.literal(indices, DTYPES[dtype])
    text = g.text(*(g.gather(table, each, axis=axis) for each in given))
    for found in run_checked(device, text, x, indices):
        assert (found == x.take(clamped(indices, length), axis)).all()


def test_wild_indices_beside_other_work(device):
    """Under a reduction, a pad and a product, and as the source of more indices."""
    g, indices = Graph(), wild("i64", 40)
    table, at = g.argument((40, 48), f16), g.argument(indices.shape, i64)
    rows = g.gather(table, at, axis=0)
    results = [
        g.softmax(rows, axis=1),
        g.reduce_max(g.gather(table, at, axis=1), axes=[1]),
        g.pad(
            g.gather(table, g.gather(at, at, axis=0), axis=0), g.literal(2, f16), pads=[3, 1, 2, 0]
        ),
        g.dot(g.gather(table, g.neg(at), axis=0), g.swap(table)),
    ]
    x = np.random.default_rng(0).standard_normal((40, 48)).astype(np.float16)
    with checked_accesses():
        check(g.text(*results), device, inputs=[x, indices])


def test_attention_with_any_length_of_keys_from_data(device):
    g, lengths = Graph(), np.int32([0, 1, 149, 150, 151, -1, 2**31 - 1, -(2**31)])
    q, k, v = (g.argument((len(lengths), n, 16)) for n in (3, 150, 150))
    scores = g.dot(q, g.swap(k))
    keys, last = g.literal(np.arange(150), i32), g.argument((len(lengths), 1, 1), i32)
    past = g.greater(*(g.broadcast(x, shaped(scores).shape) for x in (keys, last)))
    scores = g.where(g.convert(past, i8), g.full(-math.inf, scores), scores)
    text = g.text(g.dot(g.softmax(scores, axis=2), v))
    inputs = [*trial_of(text).arguments[:3], lengths.reshape(-1, 1, 1)]
    with checked_accesses():
        check(text, device, kernels=1, inputs=inputs)


def test_onnx_gathers_clamp_each_index_along_its_own_axis(device):
    net, indices = Net(), wild("i64", 5)
    n = len(indices)
    x, pairs = (
        np.arange(n * 5, dtype=np.float32).reshape(n, 5),
        np.stack([indices[::-1], indices], 1),
    )
    data, at, both = (
        net.input("x", x.shape),
        net.input("at", [n], np.int64),
        net.input("both", [n, 2], np.int64),
    )
    model = net.model(
        net.Gather(data, at, axis=1),
        net.GatherElements(data, both, axis=1),
        net.GatherND(data, both),
    )
    plain, elements, tuples = run_checked(device, model, x, indices, pairs)
    assert (plain == x[:, clamped(indices, 5)]).all()
    assert (elements == np.take_along_axis(x, clamped(pairs, 5), 1)).all()
    assert (tuples == x[clamped(pairs[:, 0], n), clamped(indices, 5)]).all()


def test_onnx_scatters_clamp_each_index_along_its_own_axis(device):
    net, indices = Net(), wild("i64", 5)[:, None]
    n = len(indices)
    x, updates = np.zeros((n, 5), np.float32), np.arange(1, n + 1, dtype=np.float32)[:, None]
    pairs = np.hstack([np.arange(n)[:, None], indices])
    data, at = net.input("x", x.shape), net.input("at", [n, 1], np.int64)
    both = net.input("both", [n, 2], np.int64)
    model = net.model(
        net.ScatterElements(data, at, updates, axis=1), net.ScatterND(data, both, updates[:, 0])
    )
    expected = x.copy()
    np.put_along_axis(expected, clamped(indices, 5), updates, 1)
    for found in run_checked(device, model, x, indices, pairs):
        assert (found == expected).all()
