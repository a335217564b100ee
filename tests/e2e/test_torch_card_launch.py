"""The back end's launches on a card, with host tensors and the stand-in driver, which runs no kernel."""

import gc
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from cuda_stand_in import CudaStandIn
from torch import nn
from torch_calls import fresh_dynamo  # noqa: F401

from mixr.pytorch import addresses, card_launch, segments
from mixr.runtime.gpu.cuda import Cuda

STREAM = 77


@pytest.fixture
def cuda(monkeypatch):
    """Pose as the driver, and as PyTorch's functions for a card. Equal requests get the same memory."""
    library, blocks = CudaStandIn(), {}
    driver = Cuda(library)
    locate, library.is_capturing = library.locate, False

    def locate_or_keep(pointer, size=0):
        with suppress(AssertionError):
            return locate(pointer, size)
        return pointer

    library.locate = locate_or_keep

    def allocate(shape, strides, dtype):
        return blocks.setdefault((shape, dtype), torch.empty_strided(shape, strides, dtype=dtype))

    core = SimpleNamespace(
        _dynamo=SimpleNamespace(guards=SimpleNamespace(_empty_strided_cuda=allocate)),
        _cuda_getDevice=lambda: None,
        _cuda_getCurrentRawStream=lambda _: STREAM,
        _cuda_isCurrentStreamCapturing=lambda: library.is_capturing,
    )
    monkeypatch.setattr(Cuda, "load", lambda: driver)
    monkeypatch.setattr(segments, "Launcher", card_launch.CardLauncher)
    monkeypatch.setattr(
        segments.SegmentCompiler,
        "simulates",
        property(lambda _: False, lambda *_: None),
        raising=False,
    )
    monkeypatch.setattr(card_launch, "CORE", core)
    monkeypatch.setattr(addresses, "LEAST_FOR_NATIVE", 0)
    yield library
    torch._dynamo.reset()
    gc.collect()


def make_layers(**options):
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    return module, torch.compile(module, backend="mixr", options={"target": "sm_90a", **options})


def watch(cuda, function, x):
    """Return the addresses that a call's kernels get, and whether they ran as a graph."""
    cuda.executed.clear(), cuda.calls.clear()
    function(x)
    assert {stream for _, stream in cuda.executed} == {STREAM}
    names = {name for name, *_ in cuda.calls}
    return {at for launch, _ in cuda.executed for at in launch.parameters}, "cuGraphLaunch" in names


def test_a_graph_replays_only_for_the_same_addresses(cuda):
    (first, compiled), (second, other), x = make_layers(), make_layers(), torch.ones(4, 8)
    for is_replayed in False, True, True:
        for module, function in (first, compiled), (second, other):
            seen, as_graph = watch(cuda, function, x)
            assert {t.data_ptr() for t in (x, *module.parameters())} <= seen
            assert as_graph == is_replayed
    assert [name for name, *_ in cuda.calls] == ["cuGraphLaunch"]

    first[0].weight.data = weight = torch.ones(8, 8)
    assert weight.data_ptr() in watch(cuda, compiled, x)[0]
    assert (y := x.clone()).data_ptr() in watch(cuda, other, y)[0]
    cuda.is_capturing = True
    assert not watch(cuda, other, x)[1]


def test_the_native_reader_gives_the_addresses_that_python_does():
    x, read = torch.ones(9), addresses.choose_reader(100)
    for tensors in [], [x, x[3:], nn.Parameter(x), x[:0], torch.empty(0), x.bool()]:
        assert read(tensors) == addresses.read_in_python(tensors)


def test_an_unaligned_input_is_copied_in_each_call(cuda):
    (_, compiled), x = make_layers(), torch.ones(33)[1:].view(4, 8)
    for _ in range(3):
        assert not any(at % 16 for at in watch(cuda, compiled, x)[0])


@pytest.mark.slow
def test_each_frozen_module_has_its_own_weights(cuda):
    (first, compiled), (_, other), x = (
        make_layers(freeze=True),
        make_layers(freeze=True),
        torch.ones(4, 8),
    )
    own, others = (watch(cuda, function, x)[0] for function in (compiled, other))
    assert own != others and own.isdisjoint(t.data_ptr() for t in first.parameters())
    for _ in range(2):
        assert [watch(cuda, function, x)[0] for function in (compiled, other)] == [own, others]


@pytest.mark.slow
def test_indices_on_the_host_are_uploaded(cuda, monkeypatch):
    start = card_launch.CardLauncher.__init__

    def take_all_for_the_hosts(self, *given):
        start(self, *given)
        self._on_host = [0, 1]

    monkeypatch.setattr(card_launch.CardLauncher, "__init__", take_all_for_the_hosts)
    x, at = torch.ones(4, 8), torch.tensor([0, 2])
    compiled = torch.compile(lambda at: x[at], backend="mixr", options={"target": "sm_90a"})
    assert at.data_ptr() not in watch(cuda, compiled, at)[0]


@pytest.mark.slow
def test_a_recurrent_layer_is_aligned_replayed_and_captured(cuda):
    """cuDNN makes the weights views of one buffer, so they need not be aligned."""
    module, x = nn.GRU(6, 5).eval(), torch.ones(9, 3, 6)
    nn.utils.vector_to_parameters(torch.ones(195), module.parameters())
    compiled = torch.compile(module, backend="mixr", options={"target": "sm_90a", "strict": True})
    launches = set()
    for _ in range(3):
        seen, as_graph = watch(cuda, compiled, x)
        assert x.data_ptr() in seen and not any(getattr(at, "offset", at) % 16 for at in seen)
        launches.add(len(cuda.executed))
    assert as_graph and not cuda.list_calls("cuStreamSynchronize")

    cuda.executed.clear()
    cuda.is_capturing, cuda.captures[STREAM] = True, []
    compiled(x)
    assert launches == {len(cuda.captures[STREAM])} and not cuda.executed
