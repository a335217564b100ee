"""`torch.compile(backend="mixr")` keeps PyTorch's meaning, borrows its weights, and is a good citizen."""

import gc
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch._inductor.config
from programs import CARDS, CPU, Device
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch_calls import (  # noqa: F401
    assert_like_eager,
    compile_for,
    compiles,
    fresh_dynamo,
    place_of,
    programs,
)

import mixr
from mixr.pytorch.partition import Partition
from mixr.runtime.program import plan_of


@pytest.fixture(params=[CPU, *CARDS[-1:]], ids=str)
def device(request):
    return request.param


def draw(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=place_of(device)).to(dtype)


def check(device, function, *inputs, tolerance=1e-5, **settings):
    compiled = compile_for(device, function, **settings)
    return assert_like_eager(compiled, function, *inputs, tolerance=tolerance)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.eval()

    def forward(self, image):
        tokens = self.norm(self.convolve(image)).relu().flatten(2).mT
        return F.scaled_dot_product_attention(self.q(tokens), self.k(tokens), self.v(tokens))


def count_kernels(program):
    return len(plan_of(program).launch_groups)


WHOLE = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "cubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "linear": lambda x: F.interpolate(x, size=(11, 7), mode="bilinear", align_corners=True),
    "layer norm": lambda x: F.layer_norm(x, [16]),
    "rms norm": lambda x: F.rms_norm(x, [16]),
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3], stride=2).relu(),
    "gelu": lambda x: F.gelu(F.linear(x, x[0, 0], x[0, 0, 0, :9])),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", WHOLE)
def test_a_large_operator_arrives_whole(name, device, programs):
    check(device, WHOLE[name], draw(device, 2, 3, 9, 16), tolerance=1e-4)
    assert list(map(count_kernels, programs)) == [1]


def test_a_wholly_masked_row_gives_zeros(device):
    x, mask = draw(device, 1, 2, 5, 8), draw(device, 5, 5) > 0
    mask[2] = False
    result = check(device, lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask)
    assert not result[:, :, 2].any()


def test_types_are_promoted(device):
    def mix(half, single, whole, flag):
        scalar = single.sum()
        return (
            half * 0.1,
            half + single,
            half * scalar,
            whole / 2,
            whole * 1.5,
            flag + flag,
            flag + 1,
            whole // -2,
        )

    x = draw(device, 4, 6)
    check(device, mix, x.half(), x, (10 * x).int(), x > 0, tolerance=2e-3)


def test_outputs_have_the_strides_and_the_aliases_of_eager(device):
    def views(x, image):
        y = x + 1
        return (
            x,
            x.t(),
            y,
            y[:, 1],
            y.t(),
            (x * 2).t(),
            x.t().exp(),
            image.relu(),
            x.sum().expand(3),
        )

    image = draw(device, 2, 3, 4, 5).to(memory_format=torch.channels_last)
    check(device, views, draw(device, 3, 4), image)


def test_a_graph_of_views_launches_nothing(device, programs):
    check(device, lambda x: (x.t()[1:], x.view(-1)), draw(device, 3, 4))
    assert not programs


LAYOUTS = {
    "gaps": lambda x: x[:, 2:5],
    "last rows": lambda x: x[3:, 5:],
    "unaligned": lambda x: x.view(-1)[1:36].view(5, 7),
    "repeats": lambda x: x[:1].expand(5, 8),
    "windows": lambda x: x.view(-1).unfold(0, 6, 2),
    "empty": lambda x: x[:0],
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_input_may_lie_anywhere(layout, dynamic, device):
    x = LAYOUTS[layout](draw(device, 5, 8))
    check(device, lambda x: (x.exp() + x.sum(-1, keepdim=True)).contiguous(), x, dynamic=dynamic)


UPDATES = {
    "add": lambda x, at, new: x.add_(1).sum(),
    "slice": lambda x, at, new: x[:, 2:4].copy_(new),
    "strided": lambda x, at, new: x[:, ::4].mul_(new).sum(),
    "old value": lambda x, at, new: (x.sum(0), x.index_copy_(1, at, new).sum(0)),
    "swap": lambda x, at, new: x.copy_(x.flip(1)),
    "returned twice": lambda x, at, new: (y := x * 2, x.copy_(y)),
    "mask": lambda x, at, new: x.masked_fill_(x < 0, 0)[1],
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("is_aligned", [True, False])
@pytest.mark.parametrize("name", UPDATES)
def test_an_input_is_updated(name, is_aligned, device):
    x = draw(device, 25)[:24] if is_aligned else draw(device, 25)[1:]
    at = torch.tensor([5, 1], device=x.device)
    check(device, UPDATES[name], x.view(3, 8), at, draw(device, 3, 2))


def test_a_cache_is_written_in_place(device, programs):
    def step(cache, position, new):
        cache.index_copy_(2, position, new)
        visible = torch.arange(cache.shape[2], device=new.device) <= position
        position += 1
        return F.scaled_dot_product_attention(new, cache, cache, visible[None]), cache

    cache, compiled = draw(device, 1, 2, 4096, 16), compile_for(device, step)
    position = torch.tensor([3], device=cache.device)
    for _ in range(3):
        assert_like_eager(compiled, step, cache, position, draw(device, 1, 2, 1, 16))
    (plan,) = map(plan_of, programs)
    assert plan.workspace_bytes < cache.nbytes / 8
    assert sum(x.bytes for x in plan.results if x.overwrites is None) < cache.nbytes / 8


@pytest.mark.slow
def test_inputs_that_alias_each_other_are_updated_as_in_eager(device):
    def update(a, b):
        a.add_(1)
        return b * 2

    x = draw(device, 8)
    expected = update((y := x.clone())[:6], y[2:])
    torch.testing.assert_close(compile_for(device, update)(x[:6], x[2:]), expected)
    torch.testing.assert_close(x, y)


@pytest.mark.slow
def test_autocast_narrows_what_it_does_in_eager(device):
    module = Block().to(place_of(device))
    with torch.autocast(place_of(device), torch.bfloat16):
        assert (
            check(device, module, draw(device, 2, 4, 6, 6), tolerance=0.03).dtype is torch.bfloat16
        )


@pytest.mark.slow
def test_open_axes_compile_once(device, compiles):
    def attend(x, past, shift, scale):
        keys = torch.cat([past, x], 1)
        scores = (x + shift) @ keys.mT * x.shape[1] ** -0.5 * scale
        return scores.softmax(-1) @ keys, keys[:, 1:].flatten(1), x.shape[1] + 1

    compiled = compile_for(device, attend, dynamic=True)
    for batch, length, past, shift, scale in (
        (2, 3, 5, 4, 0.5),
        (5, 9, 2, -3, 0.25),
        (3, 70, 33, 0, 2.0),
    ):
        x, before = draw(device, batch, length, 8), draw(device, batch, past, 8)
        assert_like_eager(compiled, attend, x, before, shift, scale, tolerance=2e-4)
    assert len(compiles) == 1


@pytest.mark.slow
def test_images_of_any_size_compile_once(device, compiles):
    def scale(x, w):
        small = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1), 2)
        return F.interpolate(small, scale_factor=2.0, mode="bilinear").mean((2, 3))

    compiled, w = compile_for(device, scale, dynamic=True), draw(device, 5, 4, 3, 3)
    torch._dynamo.mark_static(w)
    # Before 2.13, Dynamo guards on the remainders that a pooling leaves.
    others = [(3, 21, 13), (7, 32, 40)] if torch.__version__ >= "2.13" else [(3, 24, 14)]
    for batch, height, width in (2, 16, 18), *others:
        x = draw(device, batch, 4, height, width)
        torch._dynamo.mark_static(x, 1)
        assert_like_eager(compiled, scale, x, w, tolerance=1e-4)
    assert len(compiles) == 1


def test_weights_are_borrowed(device, programs):
    first, second = (Block().to(place_of(device)) for _ in range(2))
    image = draw(device, 2, 4, 6, 6)
    for module in first, second:
        check(device, module, image, tolerance=1e-4)
    first.convolve.weight.data.mul_(2), first.norm.running_var.data.add_(1)
    first.q.weight.data = torch.randn_like(first.q.weight)
    check(device, first, image, tolerance=1e-4)
    (plan,) = map(plan_of, programs)
    assert not plan.constants


@pytest.mark.quick(1)
@pytest.mark.parametrize("by_flag", [False, True])
def test_frozen_weights_are_folded_and_belong_to_one_module(by_flag, device, programs):
    image, options = draw(device, 2, 4, 6, 6), {} if by_flag else {"freeze": True}
    with torch._inductor.config.patch(freezing=by_flag):
        for _ in range(3):  # A later module may get the addresses of an earlier one.
            check(device, Block().to(place_of(device)), image, tolerance=1e-4, **options)
            gc.collect()
    assert [(len(x.input_names), count_kernels(x)) for x in programs] == [(1, 2)] * 3


@pytest.mark.slow
def test_freezing_leaves_state_and_marked_inputs_alone(device):
    class Counter(nn.Linear):
        def forward(self, x, cache):
            self.calls += 1
            return super().forward(x) * self.calls + cache

    module, cache = Counter(4, 4).to(place_of(device)), draw(device, 4)
    module.register_buffer("calls", cache.new_zeros(()))
    torch._dynamo.mark_static_address(cache)
    compiled = compile_for(device, module, freeze=True)
    for calls in 1, 2:
        expected = (
            F.linear(x := draw(device, 4), module.weight, module.bias) * calls + cache.normal_()
        )
        torch.testing.assert_close(compiled(x, cache), expected)


def invert_between(x):
    return torch.linalg.inv_ex(x @ x.mT + 4 * torch.eye(3, device=x.device))[0].relu().t() + x


def test_an_operator_that_mixr_lacks_runs_in_pytorch(device, programs):
    with pytest.warns(UserWarning, match="mixr") as caught:
        check(device, invert_between, draw(device, 3, 3), strict=False)
    (message,) = (str(x.message) for x in caught if "mixr" in str(x.message))
    assert "linalg_inv_ex" in message and f"{__file__}:" in message
    assert len(programs) == 2


def test_strict_makes_a_fallback_an_error(device):
    with pytest.raises(Exception, match="cannot compile aten.linalg_inv_ex"):
        check(device, invert_between, draw(device, 3, 3))


@pytest.mark.slow
def test_random_operators_draw_what_they_do_in_eager(device):
    def noisy(x):
        return torch.bernoulli(x.sigmoid()) * x + torch.randn_like(x)

    x, results = draw(device, 64), []
    for function in noisy, compile_for(device, noisy, strict=False):
        torch.manual_seed(1)
        with warnings.catch_warnings(action="ignore"):
            results.append(function(x))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_size_from_data_becomes_a_symbol(device, compiles):
    def select(x):
        return x[x > 0].exp().cumsum(0) * 2

    compiled = compile_for(device, select, strict=False)
    with warnings.catch_warnings(action="ignore"):
        for shift in 0, 1, -9:
            assert_like_eager(compiled, select, draw(device, 20) + shift)
    assert len(compiles) <= 3


def test_a_graph_that_needs_gradients_runs_in_pytorch(device):
    module, x = nn.Linear(3, 2).to(place_of(device)), draw(device, 4, 3)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="needs gradients"):
            compile_for(device, module, strict=False)(x).sum().backward()
        with pytest.raises(Exception, match="needs gradients"):
            compile_for(device, module)(x)
    torch.testing.assert_close(module.bias.grad, torch.full_like(module.bias, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stric": True}, "no option 'stric'"),
        ({"freeze": "yes"}, "must be a bool"),
        ({"target": "z80"}, "z80"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        check(CPU, torch.exp, torch.ones(2), **options)


@pytest.mark.quick(1)
@pytest.mark.parametrize("chip", ["sm_90a", "gfx942"])
def test_a_chip_is_simulated_on_host_tensors(chip, programs):
    x = torch.randn(1, 2, 24, 16).half()
    check(Device(chip, simulate=True), WHOLE["attention"], x, tolerance=4e-3)
    assert [program.target for program in programs] == [chip]


@pytest.mark.slow
def test_threads_share_a_compiled_function(device):
    def function(x):
        return (x @ x.mT).softmax(-1) @ x

    compiled, inputs, results = compile_for(device, function), draw(device, 4, 32, 16), {}
    compiled(inputs[0])

    def work(i):
        with torch.no_grad():
            results[i] = [compiled(inputs[i]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [x.start() for x in threads], [x.join() for x in threads]
    for i, x in enumerate(inputs):
        torch.testing.assert_close(results[i], [function(x)] * 20, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_back_end_needs_no_import_and_uses_the_disk_cache(tmp_path):
    code = "import torch; print(torch.compile(torch.exp, backend='mixr')(torch.zeros(2)).tolist())"
    environment = os.environ | {"MIXR_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[1.0, 1.0]\n"
    assert len(list(tmp_path.glob("*.code"))) == 1


def test_a_call_on_a_card_neither_waits_nor_allocates_behind_pytorch(gpu):
    module, image = Block().cuda().half(), torch.randn(8, 4, 32, 32, device="cuda").half()
    compiled, stream = compile_for(gpu, module), torch.cuda.Stream()
    expected, _ = module(image * 2), compiled(image)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        results = [compiled(image * 2) for _ in range(4)]
    assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(results, [expected] * 4, atol=5e-3, rtol=5e-3)
    assert len({x.data_ptr() for x in results}) == 4


@pytest.mark.parametrize("freeze", [False, True])
def test_a_call_is_captured_in_the_callers_graph(freeze, gpu):
    module, image = Block().cuda(), torch.randn(2, 4, 8, 8, device="cuda")
    compiled, graph = compile_for(gpu, module, freeze=freeze), torch.cuda.CUDAGraph()
    compiled(image)
    with torch.cuda.graph(graph):
        result = compiled(image)
    for _ in range(3):
        image.normal_(), graph.replay()
        torch.testing.assert_close(result, module(image), atol=1e-4, rtol=1e-4)


def test_scalars_and_copies_of_the_host_mix_with_a_cards_tensors(gpu):
    def function(x, scalar, row):
        return x * (scalar + 1) + (row * 2).to(x.device), x.sum().cpu() + scalar

    compiled = compile_for(gpu, function)
    for scalar in 2.0, 2.0, -1.5:
        assert_like_eager(compiled, function, draw(gpu, 3, 4), torch.tensor(scalar), torch.randn(4))
    check(gpu, lambda x, rows: x[rows] + x[[2, 0]], draw(gpu, 3, 4), torch.tensor([1, 2]))


def test_tf32_follows_pytorchs_flags(gpu):
    x = 1 + torch.rand(64, 64, device="cuda") / 4096
    exact = (x.double() @ x.double()).float()
    torch.testing.assert_close(compile_for(gpu, torch.mm)(x, x), exact)
    try:
        torch.set_float32_matmul_precision("high")
        assert (compile_for(gpu, torch.mm)(x, x) == 64).all()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_borrowed_batch_norms_share_one_launch_for_their_factors(device, programs):
    layers = (x for _ in range(3) for x in (nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU()))
    module = nn.Sequential(*layers).eval().to(place_of(device))
    for norm in module[1::3]:
        norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_(), norm.weight.normal_()
    check(device, module, draw(device, 4, 32, 64, 64), tolerance=1e-4)
    assert list(map(count_kernels, programs)) == [4]


@torch.library.custom_op("mixr_tests::lie", mutates_args=())
def lie(x: torch.Tensor, rows: int) -> torch.Tensor:
    """The result is column-major and has so many rows, though the fake one is like `x`."""
    return x[:rows].mT.contiguous().mT.clone()


lie.register_fake(lambda x, rows: torch.empty_like(x))


@torch.library.custom_op("mixr_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@pytest.mark.slow
def test_what_pytorch_computes_may_differ_from_its_trace(device):
    def add(x, rows):
        return lie(x, rows) + x

    x, compiled = draw(device, 3, 4), compile_for(device, add, strict=False)
    with pytest.warns(UserWarning, match="mixr_tests.lie"):
        torch.testing.assert_close(compiled(x, 3), 2 * x)
        with pytest.raises(mixr.Error, match=r"lie.* of shape \[1, 4\], but .* \[3, 4\]"):
            compiled(x, 1)


@pytest.mark.slow
def test_an_operator_with_side_effects_is_named(device):
    with pytest.raises(Exception, match="cannot compile mixr_tests.increment"):
        compile_for(device, lambda x: increment(x) or x * 2)(draw(device, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:mixr")
@pytest.mark.parametrize(
    "divide", [lambda x: lie(x, 2), lambda x: torch._dynamo.graph_break() or x]
)
def test_a_buffer_that_is_updated_elsewhere_is_not_frozen(divide, device):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.ones(2, 2, device=place_of(device)))

        def forward(self, x):
            step = divide(x * self.total)
            return self.total.add_(step) + 1

    options = {"freeze": True, "target": device.target}
    eager, compiled = Total(), torch.compile(Total(), backend="mixr", options=options)
    for x in draw(device, 3, 2, 2):
        torch.testing.assert_close(compiled(x), eager(x))


@pytest.mark.slow
def test_a_frozen_buffer_that_is_replaced_in_each_call_is_then_borrowed(device, programs):
    class Total(nn.Linear):
        def forward(self, x):
            self.total = self.total + super().forward(x)
            return self.total

    module = Total(4, 4, device=place_of(device))
    module.total, x = nn.Buffer(torch.zeros_like(module.bias)), draw(device, 4)
    compiled, step = compile_for(device, module, freeze=True), F.linear(x, *module.parameters())
    for count in range(1, 6):
        torch.testing.assert_close(compiled(x), count * step)
    assert len(programs) == 2


@pytest.mark.slow
def test_new_statistics_are_never_mixed_with_stale_parameters(device):
    def make():
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(place_of(device)).eval()
        layers[1].running_mean.normal_()
        return layers

    module, x = make(), draw(device, 2, 4)
    compiled = compile_for(device, module, freeze=True)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), module(x))
        module.load_state_dict(make().state_dict())


@pytest.mark.slow
def test_an_argument_is_not_frozen_for_its_name(device):
    compiled = compile_for(device, lambda kv_buffers: kv_buffers[0] * 2, freeze=True)
    compiled([x := draw(device, 4)])
    x.data.add_(1)
    torch.testing.assert_close(compiled([x]), x * 2)


@pytest.mark.slow
def test_arguments_may_overlap_only_in_a_later_call(device):
    def mirror(a, b):
        return a.copy_(b.flip(0)) + 1

    compiled, x = (
        compile_for(device, mirror, strict=False),
        torch.arange(512.0, device=place_of(device)),
    )
    compiled(x[:256].clone(), x[:256].clone())
    with warnings.catch_warnings(action="error"):
        compiled(x[256:], x[:256])
    with pytest.warns(UserWarning, match="overlap otherwise"):
        compiled(x[:256], x[:256])
    assert torch.equal(x[:256], x[256:]) and x[0] == 255


@pytest.mark.parametrize("traced", [4, 2], ids=["disjoint", "overlapping"])
def test_views_of_one_storage_may_move_between_calls(traced):
    def bump(a, b):
        a.add_(1)
        return b * 2

    def call(function, start):
        x = torch.arange(9.0)
        return function(x[:4], torch.ones(4) if start is None else x[start : start + 4]), x

    compiled = torch.compile(bump, backend="mixr", dynamic=False)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(call(compiled, traced), call(bump, traced))
    with pytest.warns(UserWarning, match="overlap otherwise"):
        for start in None, 0, 1, 5:
            torch.testing.assert_close(call(compiled, start), call(bump, start))


@pytest.mark.slow
def test_an_integer_argument_may_exceed_every_length(device):
    def shift(x, n):
        return x + n

    compiled = compile_for(device, shift, dynamic=True)
    for n in 5, 1 << 62:
        assert_like_eager(compiled, shift, torch.arange(4, device=place_of(device)), n)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:mixr")
def test_a_flag_may_be_read_from_a_tensor(device):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(device, lambda x: x + (x.sum() > 0).item(), draw(device, 4).abs(), strict=False)


@pytest.mark.slow
def test_a_nested_region_is_compiled(device):
    region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    check(device, lambda x: region(region(x)), draw(device, 4))


def test_a_long_chain_of_views_needs_no_deep_stack():
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    for _ in range(sys.getrecursionlimit() // 2):
        node = graph.call_function(torch.ops.aten.t.default, (node,))
    graph.output((node,))
    for node in graph.nodes:
        node.meta["val"] = torch.eye(2)
    caller = Partition(torch.fx.GraphModule({}, graph), ()).build_caller([])
    assert caller(x := torch.ones(2, 2))[0].data_ptr() == x.data_ptr()


def test_a_hosts_scalar_is_read_on_a_card_before_it_is_updated():
    def step(x, count):
        return x * (count * 2), x * count, torch.ops.aten.copy_.default(count, count + 1)

    with FakeTensorMode():
        module = make_fx(step)(torch.empty(4, device="cuda"), torch.empty(()))
    segments = Partition(module, ()).segments
    [update] = [x for x in segments if x.graph.overwrites]
    readers = [x for x in segments if "count_1" in x.graph.inputs and x is not update]
    assert readers and all(x.stage < update.stage for x in readers)


def test_an_update_in_place_counts_as_a_write():
    compiled = torch.compile(lambda x, y: x.add_(y).sum(), backend="mixr", options={"strict": True})
    x, y = torch.zeros(8), torch.ones(8)
    versions = [(compiled(x, y), x._version)[1] for _ in range(3)]
    assert versions[0] < versions[1] < versions[2] and y._version == 0 and x.tolist() == [3] * 8


@pytest.mark.slow
def test_frozen_weights_take_four_bits():
    module, x, options = nn.Linear(64, 32, bias=False), torch.randn(8, 64), {"precision": "int4"}
    with pytest.raises(Exception, match="needs the option 'freeze'"):
        torch.compile(module, backend="mixr", options=options)(x)
    y = torch.compile(module, backend="mixr", options=options | {"freeze": True, "strict": True})(x)
    assert 0.01 < (y - module(x)).norm() / module(x).norm() < 0.15
