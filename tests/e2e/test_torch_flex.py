"""`flex_attention` under `torch.compile` is one attention kernel, and gives what PyTorch does."""

import math

import pytest
from programs import CARDS, CPU

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = pytest.mark.filterwarnings("ignore:.*called without torch.compile")

BATCH, HEADS, QUERIES, KEYS = 2, 4, 200, 330
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=[CPU, *CARDS], ids=str)
def device(request):
    return request.param


@pytest.fixture
def place(device):
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield "cuda" if device in CARDS else "cpu"


@pytest.fixture
def kernels(monkeypatch):
    """This has the kinds of the kernel ops of each function that is scheduled."""
    from mixr.transforms.lower import schedule

    found, begin = [], schedule.Scheduler.__init__

    def record(self, function, *others):
        found.append([op.kind for op in function.body.ops if op.name.startswith("kernel.")])
        begin(self, function, *others)

    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(schedule.Scheduler, "__init__", record)
    return found


def compile_strictly(function=flex.flex_attention, **settings):
    from mixr.pytorch.backend import compile_graph_module

    return torch.compile(
        function, backend=compile_graph_module, options={"strict": True}, fullgraph=True, **settings
    )


def draw(place, queries=QUERIES, keys=KEYS, kv_heads=HEADS, dtype=torch.float32, batch=BATCH):
    shapes = (HEADS, queries), (kv_heads, keys), (kv_heads, keys)
    return [torch.randn(batch, *shape, 16).to(place, dtype) for shape in shapes]


def make_block_mask(place, mask_mod, batch=BATCH, heads=None, queries=QUERIES, keys=KEYS, size=64):
    return flex.create_block_mask(mask_mod, batch, heads, queries, keys, place, BLOCK_SIZE=size)


def check(compiled, operands, **settings):
    """Compare with eager PyTorch in f64, which applies `mask_mod` to every score."""
    expected = flex.flex_attention(*(x.double() for x in operands), **settings)
    actual, tolerance = compiled(*operands, **settings), TOLERANCES[operands[0].dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
    return actual


def causal(b, h, q, k):
    return q >= k


def list_mods(place="cpu"):
    documents, starts = (torch.rand(BATCH, KEYS) < 0.01).cumsum(1), torch.arange(KEYS) * 20
    slopes, bias = torch.rand(HEADS) / 16, torch.randn(BATCH, HEADS, QUERIES, KEYS)
    table, limit = torch.randn(HEADS, 17).bfloat16(), torch.tensor(100)
    captured = documents, starts, slopes, bias, table, limit
    documents, starts, slopes, bias, table, limit = (x.to(place) for x in captured)
    return {
        "plain": (None, None),
        "causal": (None, causal),
        "window": (None, lambda b, h, q, k: (q - k).abs() <= 40),
        "alibi": (lambda x, b, h, q, k: x + (k - q) * slopes[h], causal),
        "computed slopes": (
            lambda x, b, h, q, k: x + (k - q) * torch.exp2(-(h + 1) * 8 / HEADS),
            causal,
        ),
        "soft cap": (lambda x, b, h, q, k: 3 * torch.tanh(x / 3), causal),
        "documents": (None, lambda b, h, q, k: documents[b, q] == documents[b, k]),
        "starts": (None, lambda b, h, q, k: k >= starts[documents[b][q]]),
        "bias": (lambda x, b, h, q, k: x + bias[b][h][q][k], None),
        "distances": (
            lambda x, b, h, q, k: x + table[h, (q - k).clamp(-8, 8) + 8] * table[h][0],
            None,
        ),
        "empty rows": (None, lambda b, h, q, k: (q < limit) & (k // 50 % 2 == b)),
        "mask in the score": (lambda x, b, h, q, k: torch.where(q - 9 >= k, x, -math.inf), None),
    }


@pytest.mark.few(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", list_mods())
def test_mods_become_the_score_of_one_attention(case, dtype, place, kernels):
    score_mod, mask_mod = list_mods(place)[case]
    block_mask = mask_mod and make_block_mask(place, mask_mod)
    check(compile_strictly(), draw(place, dtype=dtype), score_mod=score_mod, block_mask=block_mask)
    (kinds,) = kernels
    assert kinds[-1] == "attention" and len(kinds) <= 1 + bool(mask_mod) + (case == "starts")


@pytest.mark.few(0)
@pytest.mark.parametrize(
    "queries, kv_heads, heads, size",
    [
        (1, 1, None, 128),
        (200, 2, HEADS, (32, 128)),
        (130, 2, None, 100),
        (7, 4, None, 8),
        (200, 4, None, 512),
    ],
)
def test_any_block_size_with_grouped_heads(queries, kv_heads, heads, size, place):
    def mask_mod(b, h, q, k):
        return k <= q + (h * 70 if heads else 150)

    block_mask = make_block_mask(place, mask_mod, BATCH, heads, queries, size=size)
    q, k, v = draw(place, queries, kv_heads=kv_heads, dtype=torch.float16)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    settings = {"block_mask": block_mask, "enable_gqa": True, "scale": 0.3}
    result = check(compile_strictly(), [q, k[:1], v[:1, ..., :8]], **settings)
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.few(0)
def test_the_statistics_come_from_the_same_kernel(place, kernels):
    block_mask = make_block_mask(place, lambda b, h, q, k: q - 9 >= k)
    request = flex.AuxRequest(lse=True, max_scores=place == "cuda")
    _, statistics = check(
        compile_strictly(), draw(place), block_mask=block_mask, return_aux=request
    )
    assert (statistics.lse[..., :9] == -math.inf).all()
    assert kernels == [["map_reduce", "attention"]]


@pytest.mark.slow
def test_the_block_mask_overrules_mask_mod_and_may_change(place, kernels):
    compiled, (q, k, v) = compile_strictly(), draw(place, 128, 256)
    for partial, full in (0, 1), (3, 0):
        counts = torch.ones(1, 1, 2, dtype=torch.int32, device=place)
        lists = [
            torch.full((1, 1, 2, 4), block, dtype=torch.int32, device=place)
            for block in (partial, full)
        ]
        block_mask = flex.BlockMask.from_kv_blocks(
            counts, lists[0], counts + 0, lists[1], 64, causal
        )
        rows, keys = torch.arange(128)[:, None], torch.arange(256)
        mask = (keys // 64 == full) | ((keys // 64 == partial) & (rows >= keys))
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.to(place))
        torch.testing.assert_close(compiled(q, k, v, block_mask=block_mask), expected)
    assert len(kernels) == 1


@pytest.mark.few(0)
def test_dynamic_shapes_compile_once(place, kernels):
    compiled = compile_strictly(dynamic=True)
    for batch, length in (3, 300), (2, 450), (5, 257):
        documents = (torch.rand(batch, length) < 0.01).cumsum(1).to(place)

        def mask_mod(b, h, q, k, documents=documents):
            return (documents[b, q] == documents[b, k]) & (q >= k)

        block_mask = make_block_mask(place, mask_mod, batch, None, length, length, 32)
        check(compiled, draw(place, length, length, batch=batch), block_mask=block_mask)
    assert [kinds.count("attention") for kinds in kernels] == [1]


@pytest.mark.slow
def test_a_mod_that_reduces_a_row_is_refused_by_name(place):
    features = torch.randn(KEYS, 3).to(place)
    with pytest.raises(Exception, match=r"in its score_mod, aten.index.Tensor at .* one element"):
        compile_strictly()(*draw(place), score_mod=lambda x, b, h, q, k: x + features[k].sum())
