"""`program.launch` on the GPU tensors of PyTorch, CuPy and JAX."""

import numpy as np
import pytest
from control_graphs import list_calls, parse
from nets import Net, assert_near, peer
from programs import Graph

import mixr

N = 512


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture
def program(gpu):
    """Two products too wide to fuse, so that one passes through the workspace."""
    g = Graph()
    a, b = g.argument((N, N)), g.argument((N, N), strides=(1, N))
    program = gpu.compile(g.text(g.dot(g.relu(g.dot(a, b)), b)))
    assert program.workspace_bytes
    return program


def tensors(torch, seed):
    """Mostly zeros, and else 1 or -1, so that f16 holds every sum exactly."""
    torch.manual_seed(seed)
    a, b = (torch.randn(N, N, device="cuda").div(2).trunc().sign().half() for _ in "ab")
    return a, b.T, torch.full((N, N), torch.nan, dtype=torch.half, device="cuda")


def is_right(a, b, out):
    return out.double().equal((a.double() @ b.double()).relu() @ b.double())


def test_results(torch, program):
    a, b, out = tensors(torch, 0)
    program.launch([a, b], [out])
    assert is_right(a, b, out)


def test_the_cuda_array_interface(torch, program):
    class Shared:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    a, b, out = tensors(torch, 0)
    program.launch([Shared(a), Shared(b)], [Shared(out)])
    assert is_right(a, b, out)


@pytest.mark.parametrize("warm", [True, False])
def test_capture_in_a_cuda_graph(torch, program, warm):
    (a, b, out), graph = tensors(torch, 0), torch.cuda.CUDAGraph()
    if warm:
        program.launch([a, b], [out])
    with torch.cuda.graph(graph):
        program.launch([a, b], [out], torch.cuda.current_stream())
    for seed in 1, 2:
        a.copy_(tensors(torch, seed)[0])
        graph.replay()
        assert is_right(a, b, out)


def test_two_streams_do_not_share_a_workspace(torch, program):
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    work = [tensors(torch, seed) for seed in range(40)]
    torch.cuda.synchronize()
    for stream in streams:  # Both queues fill while they wait, and so run side by side.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    for i, (a, b, out) in enumerate(work):
        program.launch([a, b], [out], streams[i % 2].cuda_stream)
    torch.cuda.synchronize()
    assert all(is_right(*each) for each in work)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda a: a.float(), "must be float16"),
        (lambda a: a[1:], r"shape \(511, 512\)"),
        (lambda a: a.T, "must have strides"),
        (lambda a: a.new_empty(N * N + 1)[1:].view(N, N), "must be aligned"),
        (lambda a: a.cpu(), "in GPU memory"),
        (lambda a: a.cpu().numpy(), "in GPU memory"),
    ],
)
def test_a_tensor_unlike_what_was_compiled_is_refused(torch, program, spoil, message):
    a, b, out = tensors(torch, 0)
    for inputs, outputs in ([spoil(a), b], [out]), ([a, b], [spoil(out)]):
        with pytest.raises(mixr.Error, match=message):
            program.launch(inputs, outputs)
    assert out.isnan().all()


def test_cupy_arrays_on_their_own_stream(program):
    cupy = pytest.importorskip("cupy")
    a, b = (np.random.default_rng(i).integers(-1, 2, (N, N)).astype(np.float16) for i in (0, 1))
    a[:, 8:] = 0
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.zeros((N, N), np.float16)
        program.launch([cupy.asarray(a), cupy.asarray(b).T], [out], stream)
        assert (out.get() == np.maximum(a @ b.T.astype(float), 0) @ b.T.astype(float)).all()


def test_jax_arrays_that_are_still_being_computed(torch, gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    g = Graph()
    program, stream = (
        gpu.compile(g.text(g.neg(g.argument((4096, 4096), "f32")))),
        torch.cuda.Stream(),
    )
    out, x = torch.empty(4096, 4096, device="cuda"), jax.numpy.eye(4096)
    for step in range(1, 4):
        program.launch([pending := x @ x @ x @ x * step], [out], stream)
        stream.synchronize()
        assert out.equal(torch.eye(4096, device="cuda") * -step) and pending.shape == out.shape


@pytest.mark.parametrize("name", ["scan", "masked-assignment", "while-loop", "nested-loops"])
def test_control_flow_on_device_tensors(torch, gpu, name):
    program, stream = gpu.compile(model := parse(name)), torch.cuda.Stream()
    for feeds in list_calls(name):
        expected = peer(model, feeds)
        inputs, outputs = (
            [torch.tensor(x).cuda() for x in each] for each in (feeds.values(), expected)
        )
        for _ in range(3):  # Later calls replay a graph.
            for each in outputs:
                each.fill_(-7)
            torch.cuda.synchronize()
            program.launch(inputs, outputs, stream)
            stream.synchronize()
            assert_near([each.cpu().numpy() for each in outputs], expected, 2e-5)


def test_a_session_in_the_stream_of_its_user(torch, gpu):
    net = Net()
    rows = net.Concat(net.input("log", [1, "past", 64]), net.input("x", [1, "s", 64]), axis=1)
    program = gpu.compile(net.model(total := net.ReduceSum(rows, [1]), rows))
    session = program.session(capacity=12, pairs={"log": rows})
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, y = (torch.ones(1, 1, 64, device="cuda") for _ in "xy")
        for _ in range(11):
            session.launch({"x": x}, {total: y}, stream)
            x.copy_(y)
        assert (y == 2**10).all()
    assert (session.run({"x": np.zeros((1, 1, 64), np.float32)})[total] == 2**10).all()
