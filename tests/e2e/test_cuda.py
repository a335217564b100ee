"""NVIDIA programs make the right calls of the CUDA driver. A stand-in records them, and runs no kernel."""

import ctypes
import gc
import json
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from commands import pipe
from control_graphs import parse
from cuda_stand_in import DEVICE_ATTRIBUTES, CudaStandIn
from nets import Net
from programs import ROOT, Graph

import mixr
from mixr import targets
from mixr.compiler.roofline import find_ceilings
from mixr.dialects import functions, signature
from mixr.dialects.syntax import to_attr
from mixr.dtypes import f16, f32
from mixr.frontend import mlir
from mixr.runtime.device import POISON
from mixr.runtime.gpu import Cuda
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import device_of, plan_of
from mixr.tuning.tunable_kernels import KernelSequence

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs Linux")

PROGRAMMATIC_STREAM_SERIALIZATION = 6
MULTIPROCESSOR_COUNT = 16
SWIZZLE_128B = 3
DLPACK_CUDA = 2
STREAM = 1 << 45
"""This handle does not fit in a C int."""


@pytest.fixture
def cuda(monkeypatch):
    library = CudaStandIn()
    driver = Cuda(library)
    monkeypatch.setattr(Cuda, "load", lambda: driver)
    find_ceilings.cache_clear()
    yield library
    find_ceilings.cache_clear()
    assert library.context_depth == 0


def allocate_tensors(cuda, specs, card=0):
    def allocate(spec):
        interface = {
            "shape": spec.shape,
            "typestr": spec.dtype.numpy.str,
            "strides": tuple(stride * spec.dtype.bytes for stride in spec.strides),
            "data": (cuda.allocate(spec.bytes, card), False),
        }
        return SimpleNamespace(__cuda_array_interface__=interface)

    return list(map(allocate, specs))


def share_by_dlpack(array):
    """Return a tensor that claims to be on the first card."""
    return SimpleNamespace(
        __dlpack__=lambda stream: array.__dlpack__(), __dlpack_device__=lambda: (DLPACK_CUDA, 0)
    )


def make_tensors(cuda, program):
    """Return a program's inputs and outputs. The first call's are allocations 0, 1 and so on."""
    plan = plan_of(program)
    return allocate_tensors(cuda, plan.arguments), allocate_tensors(cuda, plan.results)


def launch_single_kernel(cuda, program):
    program.launch(*make_tensors(cuda, program), STREAM)
    ((launch, stream),) = cuda.executed
    assert stream == STREAM
    return launch


def two_kernels():
    """Return a graph whose sum passes through the workspace."""
    g = Graph()
    x = g.argument((64, 64), f32)
    return g.text(g.add(x, g.reduce_sum(g.swap(g.softmax(x, axis=1)), axes=[1])))


def test_a_gemm_gets_a_tiled_tensor_map_for_each_operand(cuda):
    g = Graph()
    product = g.dot(g.argument((256, 192)), g.swap(g.argument((136, 192))))
    module = g.module("test", [product], perf_config="v1:sm_90a:contract:block_n=64,split_k=1")
    program = mixr.compile(mlir.text_of(module))
    launch, (planned,) = launch_single_kernel(cuda, program), plan_of(program).launches

    assert program.target == "sm_90a"
    assert (launch.grid, launch.block) == ((planned.blocks, 1, 1), (planned.threads, 1, 1))
    assert launch.shared_bytes == planned.scratch_bytes > 0
    maps = sorted((x.address, x.shape[:2], x.byte_strides[0]) for x in launch.parameters)
    assert maps == [((0, 0), (192, 256), 384), ((1, 0), (192, 136), 384), ((2, 0), (136, 256), 272)]
    for each in launch.parameters:
        assert (each.element_bytes, each.box[0], each.swizzle) == (2, 64, SWIZZLE_128B)


def test_a_strided_convolution_gets_an_im2col_tensor_map(cuda):
    g = Graph()
    x = g.argument((2, 64, 29, 30), strides=(29 * 30 * 64, 1, 30 * 64, 64))
    w = g.argument((128, 64, 3, 3), strides=(9 * 64, 1, 3 * 64, 64))
    y = g.convolution(x, w, padding=[1, 0, 1, 0], stride=[2, 3], dilation=[1, 1], group=1)
    launch = launch_single_kernel(cuda, mixr.compile(g.text(g.transpose(y, 0, 2, 3, 1))))

    (image,) = (each for each in launch.parameters if getattr(each, "corners", None))
    assert (image.address, image.shape) == ((0, 0), (64, 30, 29, 2))
    assert image.byte_strides == (128, 128 * 30, 128 * 30 * 29)
    assert (image.element_strides, image.corners) == ((1, 3, 2, 1), ((0, -1), (-2, -1)))


@pytest.mark.parametrize("target, has_pdl", [("sm_90a", True), ("sm_80", False)])
def test_a_launch_starts_early_only_if_its_kernel_waits(cuda, target, has_pdl):
    program = mixr.compile(two_kernels(), target)
    program.launch(*make_tensors(cuda, program))

    attributes = {PROGRAMMATIC_STREAM_SERIALIZATION: 1} if has_pdl else {}
    assert [launch.attributes for launch, _ in cuda.executed] == [attributes] * 2
    assert ["griddepcontrol.wait" in each.assembly for each in program.kernels] == [has_pdl] * 2


def test_several_kernels_replay_as_a_graph_once_their_addresses_recur(cuda):
    program = mixr.compile(two_kernels())
    tensors = make_tensors(cuda, program)
    for _ in range(3):
        program.launch(*tensors, STREAM)
    assert cuda.executed == cuda.executed[:2] * 3
    assert len(cuda.list_calls("cuStreamEndCapture")) == 1
    assert len(cuda.list_calls("cuGraphLaunch")) == 2

    program.launch(*make_tensors(cuda, program), STREAM)
    assert len(cuda.list_calls("cuGraphLaunch")) == 2 and cuda.executed[6:] != cuda.executed[:2]


def test_launches_join_the_callers_capture(cuda):
    program = mixr.compile(two_kernels())
    tensors = make_tensors(cuda, program)
    cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(STREAM), 0)
    for _ in range(2):
        program.launch(*tensors, STREAM)
    assert len(cuda.captures[STREAM]) == 4 and not cuda.executed


def test_each_stream_has_its_own_workspace_and_all_is_freed(cuda):
    program = mixr.compile(two_kernels())
    tensors = make_tensors(cuda, program)
    for stream in 0, STREAM, 0:
        program.launch(*tensors, stream)
    first, second, third = (set(launch.parameters) for launch, _ in cuda.executed[::2])
    assert first == third and first & second == {(0, 0)}

    del program
    gc.collect()
    assert not cuda.handles and list(cuda.allocations) == [0, 1]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda x: x.view(np.int32), "must be float32"),
        (lambda x: x[1:], r"shape \(63, 64\)"),
        (lambda x: x.T, "must have strides"),
        (lambda x: x.base[1:].reshape(64, 64), "must be aligned"),
    ],
)
def test_a_dlpack_tensor_unlike_what_was_compiled_is_refused(cuda, spoil, message):
    program = mixr.compile(two_kernels())
    cuda.allocate(4 * (64 * 64 + 1))
    x = np.frombuffer(cuda.allocations[0][1], np.float32)[:-1].reshape(64, 64)
    outputs = allocate_tensors(cuda, plan_of(program).results)
    with pytest.raises(mixr.Error, match=message):
        program.launch([share_by_dlpack(spoil(x))], outputs)
    assert not cuda.executed

    program.launch([share_by_dlpack(x)], outputs)
    assert all((0, 0) in launch.parameters for launch, _ in cuda.executed) and cuda.executed


def test_a_checked_run_poisons_the_whole_workspace(cuda, monkeypatch):
    monkeypatch.setattr("mixr.runtime.gpu.device.POISON_CHUNK_BYTES", 100)
    program, x = mixr.compile(two_kernels()), np.ones(64 * 64, np.float32)
    device_of(program).run_poisoned([x], [np.zeros_like(x)])

    (first, _), (second, _) = cuda.executed
    allocation, start = max(first.parameters)
    assert (allocation, start) in second.parameters and program.workspace_bytes > 100
    _, memory = cuda.allocations[allocation]
    assert memory[start:].rstrip(b"\0") == bytes([POISON]) * program.workspace_bytes


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_program_launches_as_its_file_says(cuda, name):
    with zipfile.ZipFile(path := ROOT / f"tests/stored/{name}.mixr") as archive:
        stored = json.loads(archive.read("program.json"))["launches"]
        weights = archive.read("constants/0")
    program = mixr.load(path)
    program(np.ones((16, 64), np.float32))

    for (launch, _), entry in zip(cuda.executed, stored, strict=True):
        assert (launch.grid[0], launch.block[0]) == (entry["blocks"], entry["threads"])
        assert bool(launch.attributes) == entry.get("starts_early", False)
    _, constants = cuda.allocations[0]
    assert constants[: len(weights)] == weights


def test_perf_and_explain_ask_the_card(cuda):
    (report,) = json.loads(pipe("mixr perf - --json", two_kernels()))["functions"]
    assert [kernel["microseconds"] for kernel in report["kernels"]] == pytest.approx([10, 10])
    assert report["peak_gbps"] == pytest.approx(3352, abs=1)
    assert "168 registers" in pipe("mixr explain -", two_kernels())


@pytest.mark.parametrize("last", ["mixr-runner", "mixr-driver -c | mixr-runner"])
def test_plain_loops_stay_on_the_cpu_beside_a_card(cuda, last):
    g = Graph()
    graph = g.text(g.neg(g.argument([8], f32)))
    output = pipe(f"mixr-gen - -ph -pv | mixr-opt - -p lower-to-loops | {last}", graph)
    assert output == "[1 1 1]\n" and not cuda.executed


def large_product(m=4096, n=4096, k=512):
    g = Graph()
    return g.text(g.dot(g.argument((m, k), f16), g.argument((k, n), f16)))


@pytest.mark.parametrize("count", [132, 114, 60, 16])
def test_a_persistent_grid_has_a_block_for_each_multiprocessor(count, cuda, monkeypatch):
    monkeypatch.setitem(DEVICE_ATTRIBUTES, MULTIPROCESSOR_COUNT, count)
    for target in "cuda", "sm_90a":
        (launch,) = plan_of(mixr.compile(large_product(), target)).launches
        assert launch.blocks == count


def test_a_function_names_a_count_in_place_of_the_cards(cuda):
    def compile_with(count):
        module = mlir.parse(large_product())
        (function,) = functions.entry_points(module)
        function.attributes["mixr.multiprocessors"] = to_attr(count)
        return mixr.compile(mlir.text_of(module), "sm_90a")

    assert plan_of(compile_with(20)).launches[0].blocks == 20
    for wrong in 1, "many":
        with pytest.raises(mixr.Error, match="mixr.multiprocessors must be an integer from 2"):
            compile_with(wrong)


def test_a_pin_from_a_larger_card_still_holds(cuda, monkeypatch):
    module = mlir.parse(large_product(128, 768, 4096))
    (function,) = functions.entry_points(module)
    usual, small = (
        {str(config) for config in KernelSequence(function, chip).kernels[0].candidates}
        for chip in (targets.SM90, targets.SM90.with_multiprocessors(16))
    )
    function.attributes["perf_config"] = to_attr(pin := min(usual - small))
    monkeypatch.setitem(DEVICE_ATTRIBUTES, MULTIPROCESSOR_COUNT, 16)
    assert plan_of(mixr.compile(mlir.text_of(module), "cuda")).launches[0].config == pin


@pytest.mark.parametrize("weights_are_inputs", [False, True])
def test_weights_are_packed_before_the_first_launch_that_reads_them(cuda, weights_are_inputs):
    """Weights that a function takes as inputs may change, so each call packs them anew."""
    g = Graph()
    x = g.argument((64, 64))
    w = g.argument((64, 33)) if weights_are_inputs else g.literal(np.eye(64, 33), f16)
    module = mlir.parse(g.text(g.dot(x, w)))
    signature.describe(functions.entry_points(module)[0], ["x"], ["y"], [])
    program = mixr.compile(mlir.text_of(module))
    tensors = make_tensors(cuda, program)
    for stream in 0, STREAM:
        program.launch(*tensors, stream)

    launches = [launch for launch, _ in cuda.executed]
    packings = launches[::2] if weights_are_inputs else launches[:1] * 2
    gemms = launches[1::2] if weights_are_inputs else launches[1:]
    for packing, gemm in zip(packings, gemms, strict=True):
        read = {x.address for x in gemm.parameters if hasattr(x, "address")}
        assert len(read & set(packing.parameters)) == 1
    assert (packings[0].parameters != packings[1].parameters) == weights_are_inputs


def test_a_launch_runs_on_the_card_of_its_tensors_unless_the_program_names_one(cuda):
    cuda.card_count, plan = 2, plan_of(program := mixr.compile(two_kernels()))
    for card in 1, 0, 1:  # The stand-in refuses a kernel or memory of another card.
        program.launch(*(allocate_tensors(cuda, x, card) for x in (plan.arguments, plan.results)))
    assert len(cuda.executed) == 6
    with pytest.raises(mixr.Error, match="is on GPU 0, but the program is loaded on GPU 1"):
        mixr.compile(two_kernels(), device=1).launch(*make_tensors(cuda, program))
    with pytest.raises(mixr.Error, match="GPU 2"):
        mixr.compile(two_kernels(), device=2)(np.zeros((64, 64), np.float32))


@pytest.mark.parametrize("stream, asked", [(STREAM, STREAM), (0, 1)])
def test_dlpack_is_told_the_stream_and_its_read_only_flag_holds(cuda, stream, asked):
    program, seen = mixr.compile(two_kernels()), []
    inputs, outputs = make_tensors(cuda, program)
    array = np.frombuffer(cuda.allocations[0][1], np.float32).reshape(64, 64)
    array.flags.writeable = False

    def export(stream, **options):
        seen.append(stream)
        return array.__dlpack__(**options)

    shared = SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (DLPACK_CUDA, 0))
    program.launch([shared], outputs, stream)
    assert seen == [asked]
    with pytest.raises(mixr.Error, match="is read-only"):
        program.launch(allocate_tensors(cuda, plan_of(program).arguments), [shared], stream)


@pytest.mark.parametrize("own, waits", [(None, 0), (STREAM, 0), (STREAM + 8, 1), (1, 1)])
def test_a_launch_waits_for_the_stream_of_the_array_interface(cuda, own, waits):
    inputs, outputs = make_tensors(cuda, program := mixr.compile(two_kernels()))
    inputs[0].__cuda_array_interface__["stream"] = own
    program.launch(inputs, outputs, STREAM)
    assert [stream for _, stream in cuda.list_calls("cuEventRecord")] == [own] * waits
    assert [stream for stream, _ in cuda.list_calls("cuStreamWaitEvent")] == [STREAM] * waits


def allocate_like(cuda, infos):
    specs = (SimpleNamespace(shape=x.shape, typestr=x.dtype.str) for x in infos)
    return [
        SimpleNamespace(__cuda_array_interface__=vars(x) | {"data": (cuda.allocate(4096), False)})
        for x in specs
    ]


def test_a_counted_loop_replays_as_one_graph_and_never_waits(cuda):
    program = mixr.compile(parse("scan"), shapes={"x": (3, 50), "k": (50,)})
    tensors = [allocate_like(cuda, each) for each in (program.inputs, program.outputs)]
    program.launch(*tensors, STREAM)
    first = [*cuda.executed]
    assert (12, 50, 12, 16) in cuda.list_calls("cuMemcpy2DAsync_v2")  # Each slice is aligned.
    for _ in range(2):
        cuda.calls.clear()
        cuda.executed.clear()
        program.launch(*tensors, STREAM)
        assert cuda.executed == first and len(first) > 50
    work = ("cuGraph", "cuLaunch", "cuMem", "cuStreamSynchronize")
    assert [name for name, *_ in cuda.calls if name.startswith(work)] == ["cuGraphLaunch"]

    cuda.executed.clear()
    program.launch(tensors[0], allocate_like(cuda, program.outputs), STREAM)
    assert cuda.executed != first


def test_a_launch_that_reads_a_size_is_not_replayed(cuda):
    program = mixr.compile(parse("masked-assignment"), shapes={"x": (3, 4)})
    tensors = [allocate_like(cuda, each) for each in (program.inputs, program.outputs)]
    for _ in range(3):
        cuda.calls.clear()
        program.launch(*tensors, STREAM)
        assert cuda.list_calls("cuMemcpyDtoHAsync_v2")


def test_a_size_from_data_cannot_be_captured(cuda):
    program = mixr.compile(parse("masked-assignment"), shapes={"x": (3, 4)})
    tensors = [allocate_like(cuda, each) for each in (program.inputs, program.outputs)]
    cuda.captures[STREAM] = []
    with pytest.raises(mixr.Error, match="no graph can capture it"):
        program.launch(*tensors, STREAM)


def test_a_new_size_does_not_ask_the_driver_about_the_card(cuda):
    """The query of a card's clocks takes milliseconds."""
    net = Net()
    program = mixr.compile(net.model(net.Neg(net.input("x", ("n",)))))
    for n in 5, 6:
        cuda.calls.clear()
        program(np.ones(n, np.float32))
    assert cuda.list_calls("cuLaunchKernelEx") and not cuda.list_calls("cuDeviceGetAttribute")


def test_a_result_takes_the_tensor_that_it_overwrites_or_a_copy_of_it(cuda):
    g = Graph()
    module = g.module("test", [g.add(g.argument((9, 7), f32), g.argument((9, 7), f32))])
    signature.mark_overwrites(functions.select(module), {0: 0})
    program = mixr.compile(mlir.text_of(module), "sm_80")
    (x, y), (other,) = make_tensors(cuda, program)
    cuda_x, cuda_other = (each.__cuda_array_interface__["data"][0] for each in (x, other))
    ctypes.memset(cuda_x, 7, 9 * 7 * 4)

    program.launch([x, y], [x])
    program.launch([x, y], [other])
    (first, _), (second, _) = cuda.executed
    assert (set(first.parameters), set(second.parameters)) == ({(0, 0), (1, 0)}, {(2, 0), (1, 0)})
    assert ctypes.string_at(cuda_other, 9 * 7 * 4) == bytes([7]) * (9 * 7 * 4)
    assert program.kernels[0].assembly.count("ld.global.nc") < program.kernels[0].assembly.count(
        "ld.global"
    )
    for inputs, outputs in ([x, y], [y]), ([x, x], [x]):
        with pytest.raises(mixr.Error, match="shares its memory"):
            program.launch(inputs, outputs)


def test_one_graph_serves_every_token_of_a_session_and_no_cache_moves(cuda):
    net = Net()
    rows = net.Concat(net.input("log", [1, "past", 64]), net.input("x", [1, "s", 64]), axis=1)
    program = mixr.compile(net.model(net.ReduceSum(rows, [1]), rows))
    session, feeds = program.session(capacity=512, pairs={"log": rows}), np.ones((1, 1, 64), "f4")
    session.run({"x": feeds})
    count, uploads = len(cuda.executed), len(cuda.list_calls("cuMemcpyHtoDAsync_v2"))
    for _ in range(5):
        session.run({"x": feeds})
    assert cuda.executed == cuda.executed[:count] * 6
    assert len(cuda.list_calls("cuStreamEndCapture")) == 1
    assert len(cuda.list_calls("cuGraphLaunch")) == 5
    assert (
        len(cuda.list_calls("cuMemcpyHtoDAsync_v2")) == uploads + 2 * 5
    )  # The row and the length.
    assert not cuda.list_calls("cuMemcpyDtoDAsync_v2")


def test_a_session_launches_on_device_tensors_and_never_waits(cuda):
    net = Net()
    rows = net.Concat(net.input("log", [1, "past", 64]), net.input("x", [1, "s", 64]), axis=1)
    program = mixr.compile(net.model(total := net.ReduceSum(rows, [1]), rows))
    session = program.session(capacity=4, pairs={"log": rows})
    x, y = allocate_tensors(cuda, [TensorSpec("", f32, (1, 1, 64), (64, 64, 1), 64)] * 2)
    session.launch({"x": x}, {total: y}, STREAM)
    waits = len(cuda.list_calls("cuStreamSynchronize"))
    with pytest.raises(mixr.Error, match="shares its memory"):
        session.launch({"x": x}, {total: x})
    with pytest.raises(mixr.Error, match=f"'{total}' is missing"):
        session.launch({"x": x}, {})
    for given in x, x, np.ones((1, 1, 64), "f4"):
        session.launch({"x": given}, {total: y}, STREAM)
    assert len(cuda.list_calls("cuStreamSynchronize")) == waits
    assert not cuda.list_calls("cuMemcpyDtoHAsync_v2")
    with pytest.raises(mixr.Error, match="the cache is full"):
        session.launch({"x": x}, {total: y})


def test_a_session_takes_an_input_that_grows_only_from_the_host(cuda):
    net = Net()
    rows = net.Concat(net.input("log", [1, "past", 64]), net.input("x", [1, "s", 64]), axis=1)
    total = net.ReduceSum(net.Mul(rows, net.input("mask", [1, "past + s", 64])), [1])
    session = mixr.compile(net.model(total, rows)).session(capacity=4, pairs={"log": rows})
    x, mask, y = allocate_tensors(cuda, [TensorSpec("", f32, (1, 1, 64), (64, 64, 1), 64)] * 3)
    with pytest.raises(mixr.Error, match="'mask' has an axis that grows with the cache"):
        session.launch({"x": x, "mask": mask}, {total: y})
    session.launch({"x": x, "mask": np.ones((1, 1, 64), "f4")}, {total: y})


def test_weights_that_are_only_packed_leave_the_card(cuda):
    net = Net()
    x = net.input("x", (64, 64), np.float16)
    program = mixr.compile(net.model(net.MatMul(x, np.eye(64, 33, dtype=np.float16))))
    program.launch(*make_tensors(cuda, program))
    (packing, _), (gemm, _) = cuda.executed
    read = {getattr(x, "address", x) for x in gemm.parameters}
    (packed,), (source,) = set(packing.parameters) & read, set(packing.parameters) - read
    assert packed.allocation in cuda.allocations and source.allocation not in cuda.allocations


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_compile_loads_its_kernels_only_onto_a_card_that_is_in_use(cuda, is_in_use, monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    cuda.active_cards = {0} if is_in_use else set()
    program = mixr.compile(two_kernels())
    assert len(cuda.list_calls("cuLibraryLoadData")) == 2 * is_in_use
    assert bool(cuda.active_cards) == is_in_use
    program.launch(*make_tensors(cuda, program))
    assert len(cuda.list_calls("cuLibraryLoadData")) == len(cuda.executed) == 2


def test_kernels_that_differ_only_in_their_tensor_maps_are_loaded_once(cuda):
    g = Graph()
    w = g.swap(g.argument((128, 128)))
    rows = [g.slice(g.argument((256, n)), axes=[1], starts=[0], ends=[128]) for n in (192, 256)]
    program = mixr.compile(g.text(*(g.dot(x, w) for x in rows)))
    program.launch(*make_tensors(cuda, program))
    first, second = program.kernels
    assert first.name != second.name and f".entry {second.name}(" in second.assembly
    assert len(cuda.list_calls("cuLibraryLoadData")) == 1
    strides = [launch.parameters[0].byte_strides[0] for launch, _ in cuda.executed]
    assert strides == [384, 512]


def test_equal_kernels_may_have_the_names_of_instructions():
    g = Graph()
    w = g.swap(g.argument((128, 128)))
    rows = [g.slice(g.argument((256, n)), axes=[1], starts=[0], ends=[128]) for n in (192, 256)]
    lowered = pipe(
        "mixr-driver -kernel-pipeline=migraphx,highlevel,gpu -arch sm_90a",
        g.text(*(g.dot(x, w) for x in rows)),
    )
    usual = mixr.compile(lowered, "sm_90a").kernels
    renamed = lowered.replace(usual[1].name, "mul").replace(usual[0].name, "add")
    for old, new in zip(usual, mixr.compile(renamed, "sm_90a").kernels):
        assert new.assembly == old.assembly.replace(old.name, new.name)


def test_ptx_that_the_driver_refuses_is_an_error_at_the_first_call(cuda, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setenv("MIXR_CACHE", "")
    cuda.active_cards = {0}
    monkeypatch.setattr(CudaStandIn, "LibraryGetModule", refuse)
    program = mixr.compile(two_kernels())
    with pytest.raises(mixr.Error, match="failed in cuLibraryGetModule"):
        program.launch(*make_tensors(cuda, program))
    assert len(cuda.list_calls("cuLibraryLoadData")) == len(cuda.list_calls("cuLibraryUnload"))
