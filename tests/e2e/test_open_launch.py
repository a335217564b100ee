"""`launch` takes any size: through the stand-ins for the CUDA and HIP drivers, and on a real card."""

# ruff: noqa: F811 - tests name the fixtures that are imported here.

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from open_sizes import B, S, write_graph
from test_cuda import STREAM, allocate_tensors, cuda  # noqa: F401
from test_hip import hip  # noqa: F401
from test_open_programs import NeedBatch, layer

import mixr
from mixr.compiler import specialization
from mixr.dtypes import f16, f32
from mixr.runtime.gpu import find_card
from mixr.runtime.gpu import memory as card_memory
from mixr.runtime.program import executable_of, plan_of
from mixr.runtime.symbolic import bind_sizes, template_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need Linux")


def two_scans(g):
    """Sum along each row twice, which takes two kernels and a workspace."""
    once = g.op("prefix_scan_sum", g.argument((S, 64), f32), axis=1)
    return g.op("prefix_scan_sum", once, axis=1)


def make_tensors(cuda, program, **values):
    plan = plan_of(bind_sizes(program, values))
    return allocate_tensors(cuda, plan.arguments), allocate_tensors(cuda, plan.results)


def resize(tensors, length):
    """Return `two_scans`'s tensors with another length, at the same addresses."""
    interfaces = (x.__cuda_array_interface__ | {"strides": None} for (x,) in tensors)
    kind = type(tensors[0][0])
    return [[kind(__cuda_array_interface__=x | {"shape": (length, 64)})] for x in interfaces]


def list_allocations(launches):
    found = (x for launch in launches for x in launch.parameters)
    return {x.allocation for x in found if hasattr(x, "allocation")}


def test_a_graph_is_replayed_only_at_its_own_sizes(cuda):
    program = mixr.compile(write_graph(two_scans))
    tensors, launches = make_tensors(cuda, program, S=100), {}
    for length in 100, 99, 100, 99, 100, 99:
        program.launch(*resize(tensors, length), STREAM)
        assert launches.setdefault(length, [*cuda.executed]) == cuda.executed
        cuda.executed.clear()
    assert launches[99] != launches[100] and len(cuda.list_calls("cuGraphLaunch")) == 4
    assert len(cuda.list_calls("cuLibraryLoadData")) == len(set(template_of(program).kernels))


def test_graphs_are_bounded_and_all_is_freed(cuda, monkeypatch):
    monkeypatch.setattr("mixr.runtime.gpu.device.MAX_SYMBOLIC_GRAPHS", 8)
    program = mixr.compile(write_graph(two_scans))
    tensors, counts = make_tensors(cuda, program, S=200), []
    for length in range(200, 0, -1):
        for _ in range(2):
            program.launch(*resize(tensors, length), STREAM)
        counts.append((len(cuda.handles), len(cuda.allocations)))
    assert len(set(counts[10:])) == 1
    del program
    gc.collect()
    assert not cuda.handles and list(cuda.allocations) == [0, 1]


def test_an_outgrown_workspace_is_freed_only_after_its_stream_has_drained(cuda, monkeypatch):
    monkeypatch.setattr(card_memory, "MAX_RETIRED_BYTES", 0)
    program = mixr.compile(write_graph(two_scans))
    tensors = make_tensors(cuda, program, S=1000)
    program.launch(*resize(tensors, 100), STREAM)
    (old,) = list_allocations(launch for launch, _ in cuda.executed) - {0, 1}
    cuda.calls.clear()
    program.launch(*resize(tensors, 1000), STREAM)
    assert cuda.calls.index(("cuStreamSynchronize", STREAM)) < cuda.calls.index(
        ("cuMemFree_v2", old)
    )


def test_what_a_captured_graph_uses_stays(cuda, monkeypatch):
    monkeypatch.setattr(card_memory, "MAX_RETIRED_BYTES", 0)
    program = mixr.compile(write_graph(two_scans))
    tensors = make_tensors(cuda, program, S=10_000)
    program.launch(*resize(tensors, 10), STREAM)
    cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(STREAM), 0)
    for length in 100, 1000:
        program.launch(*resize(tensors, length), STREAM)
    used = list_allocations(cuda.captures.pop(STREAM))
    program.launch(*resize(tensors, 10_000), STREAM)
    assert len(used) == 4 and used <= cuda.allocations.keys()


@pytest.mark.slow
def test_ranges_give_the_workspace_its_size_at_once(cuda):
    program = mixr.compile(write_graph(two_scans), dims={"S": (1, 5000)})
    tensors = make_tensors(cuda, program, S=5000)
    for length in 1, 300, 5000:
        program.launch(*resize(tensors, length), STREAM)
    assert len(list_allocations(launch for launch, _ in cuda.executed)) == 3


def test_tensor_maps_follow_the_sizes_and_the_weights_are_uploaded_once(cuda):
    def build(g):
        return g.op("dot", g.argument((S, 128), f16), g.literal(np.eye(128), f16))

    program = mixr.compile(write_graph(build))
    for length in 1000, 1001:
        program.launch(*make_tensors(cuda, program, S=length), STREAM)
        maps = [x for x in cuda.executed[-1][0].parameters if hasattr(x, "box")]
        assert (128, length) in [x.shape[:2] for x in maps]
    assert len(cuda.list_calls("cuMemcpyHtoDAsync_v2")) == 1


@pytest.mark.slow
def test_static_programs_share_the_cards_weights_and_a_captured_one_stays(cuda, monkeypatch):
    monkeypatch.setattr(specialization, "MAX_PROGRAMS", 1)
    program = mixr.compile(layer(("batch", 32)), passes=NeedBatch(), precision="fp16")
    tensors = make_tensors(cuda, program, batch=64)
    cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(STREAM), 0)
    program.launch(*tensors, STREAM)
    del cuda.captures[STREAM]
    handles, uploads = set(cuda.handles), len(cuda.list_calls("cuMemcpyHtoDAsync_v2"))
    for batch in 65, 66:
        program.launch(*make_tensors(cuda, program, batch=batch), STREAM)
    gc.collect()
    assert handles <= cuda.handles.keys() and cuda.list_calls("cuLibraryUnload")
    assert len(cuda.list_calls("cuMemcpyHtoDAsync_v2")) == uploads == 2


def test_hip_gets_the_sizes(hip):
    program = mixr.compile(write_graph(lambda g: g.op("neg", g.argument((S, 3), f32))), "hip")
    for length in 1, 700, 5:
        x = np.arange(3 * length, dtype=np.float32).reshape(length, 3)
        np.testing.assert_array_equal(program(x)[0], -x)


def test_a_captured_graph_is_right_after_larger_calls(gpu):
    program = gpu.compile(write_graph(two_scans))
    card = find_card(executable_of(program).target)
    driver, rng = card.driver, np.random.default_rng(0)

    class OnCard:
        def __init__(self, array):
            self.array, self.address = array, driver.allocate(array.nbytes)
            driver.copy("HtoD", self.address, array.ctypes.data, array.nbytes, stream)
            self.__cuda_array_interface__ = array.__array_interface__ | {
                "data": (self.address, False)
            }

        def read(self):
            driver.copy("DtoH", self.array.ctypes.data, self.address, self.array.nbytes, stream)
            driver.call("StreamSynchronize", stream)
            driver.call("Free", ctypes.c_uint64(self.address))
            return self.array

    def make_pair(length):
        x = rng.standard_normal((length, 64), np.float32) / 8
        return OnCard(x), OnCard(np.zeros_like(x))

    with card.make_current():
        stream = driver.call_for_result("StreamCreate", 1)
        pairs = [make_pair(length) for length in (37, 1, 5000, 100_000)]
        (x, y), *others = pairs
        graph = driver.capture_graph(lambda: program.launch([x], [y], stream.value), stream)
        for a, b in others * 3:
            program.launch([a], [b], stream.value)
        driver.call("GraphLaunch", graph, stream)
        for a, b in pairs:
            np.testing.assert_allclose(b.read(), a.read().cumsum(1).cumsum(1), atol=1e-3)
        driver.call("GraphExecDestroy", graph)
        driver.call("StreamDestroy", stream)


def test_each_thread_has_a_workspace_for_its_default_stream(cuda):
    program = mixr.compile(write_graph(two_scans))
    tensors = make_tensors(cuda, program, S=100)
    program.launch(*tensors, card_memory.PER_THREAD_STREAM)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(program.launch, *tensors, card_memory.PER_THREAD_STREAM).result()
    assert len(list_allocations(launch for launch, _ in cuda.executed) - {0, 1}) == 2


def test_the_ends_of_the_ranges_need_not_fit_at_once(cuda):
    def multiply(g):
        x = g.argument((B * S, 64), f16)
        return [g.op("dot", x, g.argument((64, 50000), f16)), g.op("neg", g.argument((B,), f16))]

    program = mixr.compile(write_graph(multiply), dims={"B": (1, 1, 1024), "S": (1, 2, 32768)})
    program.launch(*make_tensors(cuda, program, B=1, S=2), STREAM)
    assert len(cuda.executed) == 2
