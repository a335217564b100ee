"""ATen's operators give eager PyTorch's results: a share of OpInfo's samples, and what those lack."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from opinfo.check import check_samples
from opinfo.judge import Run, find_fault
from opinfo.outcomes import COUNTED, CRASHED, PASSED, REFUSED, UNTRACED, WRONG, Settings, summarize
from opinfo.samples import Sample, list_ops, rank_samples
from programs import CARDS, CPU
from torch.utils._pytree import tree_map_only

aten, INF, NAN = torch.ops.aten, math.inf, math.nan
on_real_devices = pytest.mark.parametrize("device", [CPU, *CARDS], ids=str)


def settings_for(device):
    return Settings() if device is CPU else Settings("cuda", "float16")


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run(function, *args, device=CPU, **settings):
    settings = replace(settings_for(device), **settings)
    args = tree_map_only(torch.Tensor, lambda x: x.to(settings.device), args)
    (outcome,) = check_samples([Sample("case", 0, function, args, {})], settings)
    return outcome


def check(function, *args, **settings):
    outcome = run(function, *args, **settings)
    assert outcome.status == PASSED, str(outcome)


@pytest.mark.slow
@pytest.mark.seeds(1, 12)
@on_real_devices
def test_a_share_of_opinfo_passes(device, seed):
    settings = replace(settings_for(device), share=0, per_op=2, seed=seed)
    outcomes = [
        outcome
        for op in random.Random(seed).sample(list_ops(settings), 40)
        for outcome in check_samples([x for _, x in rank_samples(op, settings)], settings)
    ]
    statuses = [each.status for each in outcomes if each.status in COUNTED]
    assert not {WRONG, CRASHED} & {*statuses}, summarize(outcomes)
    assert statuses.count(PASSED) >= 0.85 * len(statuses) > 50, summarize(outcomes)


FAULTS = {
    "value": lambda x, y: y + 1e-4,
    "type": lambda x, y: y.double(),
    "shape": lambda x, y: y[None],
    "strides": lambda x, y: y.t().contiguous().t(),
    "aliases": lambda x, y: x,
    "mutation": lambda x, y: (x.zero_(), y)[1],
    "structure": lambda x, y: (y, y),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_the_suite_notices_each_kind_of_fault(kind):
    x, ours = draw(3, 4), draw(3, 4)
    eager, exact = Run([x], x.clone()), Run([x.double()], x.double())
    got = Run([ours], FAULTS[kind](ours, ours.clone()))
    sample = Sample("clone", 0, torch.clone, (x,), {})
    assert find_fault(sample, got, eager, lambda: exact).startswith(kind)


@pytest.mark.slow
def test_the_suite_passes_nothing_that_ran_in_eager():
    assert run(torch.linalg.inv, draw(3, 3)).status == REFUSED
    assert run(lambda x: x + 1 if x.sum() > 0 else x, draw(3)).status == UNTRACED


def apply_special_functions(x):
    functions = torch.erfc, torch.erfinv, torch.lgamma, torch.digamma, torch.i0, torch.angle
    steps = x.nextafter(x.flip(0)), x.frexp(), x.hypot(x.flip(0))
    return [f(x) for f in functions], x.polygamma(2), x.abs().polygamma(1), steps


def floor_logarithms(twos, tens):
    return (
        twos.log2().floor(),
        tens.log10().floor(),
        twos.log2().exp2() == twos,
    )


def differentiate_convolutions(x, w, y):
    settings, wanted = ([2, 3], [1, 0], [2, 1]), [True] * 3
    return (
        aten.convolution_backward(y, x, w, [6], *settings, False, [0, 0], 2, wanted),
        aten.convolution_backward(x, y, w, [4], *settings, True, [1, 2], 2, wanted),
    )


def differentiate_pools(x):
    settings = [3, 2], [2, 1], [1, 0], True, False, None
    return (
        aten.avg_pool2d_backward(aten.avg_pool2d(x, *settings), x, *settings),
        aten._adaptive_avg_pool2d_backward(x[..., :4, :3], x),
    )


def assign_by_mask(x, mask, rows):
    x[:, mask] = rows
    x.diagonal(1, 2, 0).mul_(2)


def select_by_data(x):
    return x[x > 0].sum(), x[:, x[0] > 0], (x > 1).nonzero(), x.round().unique(return_counts=True)


def order_with_nans(x):
    pooled = F.max_pool1d(x[None], 3, 1, return_indices=True), F.adaptive_max_pool1d(x, 2, True)
    return x.cummax(1), x.median(1).values, x.nanmedian(1).values, x.logcumsumexp(1), pooled


def embed_bags(table, indices):
    offsets = torch.tensor([0, 0, 3, 6], device=table.device)
    return [
        F.embedding_bag(*given, mode=mode, padding_idx=1)
        for given in [(indices, table), (indices.flatten(), table, offsets)]
        for mode in ("mean", "max")
    ]


EXTREMES = [0, -0.0, 1e-42, 1e-20, 0.3, 0.999, 1, 2, 2.6, 9, 17, 80, 1e30, -0.4, -1, -7.3, NAN]  # fmt: skip
CASES = {
    "special": (apply_special_functions, torch.tensor(EXTREMES)),
    "logarithms": (floor_logarithms, 2.0 ** torch.arange(-60, 60), 10.0 ** torch.arange(10)),
    "convolution_backward": (
        differentiate_convolutions, draw(2, 4, 8, 10), draw(6, 2, 3, 2), draw(2, 6, 3, 3),
    ),
    "pool_backward": (differentiate_pools, draw(2, 3, 6, 7)),
    "assignments": (assign_by_mask, draw(2, 4, 3), torch.tensor([1, 0, 1, 1]).bool(), draw(3, 3)),
    "selections": (select_by_data, draw(5, 6)),
    "nans": (order_with_nans, torch.tensor([[1, NAN, NAN, 3, 2], [-INF, -INF, 4, 4, INF]])),
    "bags": (embed_bags, draw(5, 4), torch.tensor([[1, 1], [0, 4], [2, 1]])),
    "one_selected": (lambda x: (x.nonzero(), x.masked_select(x > 9)), torch.ones(1)),
    "alpha": (lambda x: (x.add(x, alpha=2), x.sub(1, alpha=3)), draw(9).half()),
    "repeats": (torch.repeat_interleave, draw(4), torch.tensor([2, 0, 3, 1])),
    "dropout": (lambda x: F.dropout(x, training=False), draw(3)),
}  # fmt: skip


def make_encoder(**settings):
    torch.manual_seed(0)
    return torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings).eval()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_the_fast_paths_of_transformer_layers_compile(settings):
    layer, padding = make_encoder(**settings), torch.arange(5) >= torch.tensor([[5], [3]])
    causal = torch.ones(5, 5).triu(1).bool()

    def encode(x):
        masked = layer(x, src_key_padding_mask=padding), layer(x, causal, padding)
        # The module itself would take its slow path while some versions of Dynamo trace it.
        weights = layer.self_attn.parameters()
        attended = torch._native_multi_head_attention(
            x, x, x, 16, 2, *weights, padding, mask_type=1
        )
        return layer(x), masked, attended

    check(encode, draw(2, 5, 16))


@pytest.mark.slow
def test_results_lie_as_in_eager_where_tracing_would_not_say_so():
    def function(x, images, indices):
        normed = F.batch_norm(x, x[0, :, 0], x[0, :, 1].abs())
        unpooled = F.max_unpool2d(images, indices, 2)
        return normed.relu(), F.max_pool1d(x, 2), unpooled, F.channel_shuffle(images, 2)

    pooled = F.max_pool2d(draw(2, 4, 6, 4).permute(0, 3, 1, 2), 2, return_indices=True)
    check(function, draw(2, 6, 3).transpose(1, 2), *pooled)


@pytest.mark.slow
def test_integer_arguments_may_be_symbolic():
    def function(x, w, groups, steps):
        return F.conv2d(x, w, groups=groups), torch.linspace(-2.0, steps, steps)

    check(function, draw(2, 4, 6, 7), draw(8, 1, 3, 3), 4, 9, dynamic=True)


@pytest.mark.slow
def test_a_length_from_data_reaches_a_simulated_kernel():
    check(lambda x: x[x > 0] * 2, draw(9), target="sm_90a")


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", CASES)
@on_real_devices
def test_a_case_that_opinfo_lacks(name, device):
    check(*CASES[name], device=device)


@on_real_devices
def test_the_logarithm_of_a_power_of_two_is_exact_in_float64(device):
    """On a GPU, eager PyTorch's is not, so it is no reference here."""
    exponents = torch.arange(-60, 60, dtype=torch.float64)
    twos = torch.tensor([2.0**n for n in range(-60, 60)], dtype=torch.float64)
    compiled = torch.compile(lambda x: x.log2(), backend="mixr", options={"strict": True})
    assert torch.equal(compiled(twos.to(settings_for(device).device)).cpu(), exponents)


@on_real_devices
def test_distinct_columns_lie_as_eager_has_them(device):
    check(
        lambda x: (x.unique(dim=1), x.unique_consecutive(dim=1)), draw(3, 9).sign(), device=device
    )
