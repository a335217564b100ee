"""A few rows' norm, products, rotation and cache writes are one launch on an NVIDIA GPU."""

import json
from types import SimpleNamespace

import pytest
from commands import pipe
from programs import Device, check, knobs

import mixr
from mixr import records, targets
from mixr.dialects import functions, signature
from mixr.dialects.syntax import to_attr
from mixr.dtypes import bf16, f16, f32, i64
from mixr.frontend import mlir
from mixr.frontend.builder.tensors import TensorBuilder
from mixr.runtime.program import executable_of
from mixr.tuning.search import Tuner
from mixr.tuning.tunable_kernels import KernelSequence

HOPPER, HEAD = Device("sm_90a", simulate=True), 16


@pytest.fixture
def nvidia(device):
    if not device.target.startswith("sm_") or device.target == "sm_75":
        pytest.skip("it needs cp.async")
    return device


def norm(x):
    wide = x.to(f32)
    scale = ((wide * wide).reduce("mean", [1]) + 1e-5).op("rsqrt")
    return (wide * scale).to(x.dtype) * x.builder.argument(x.shape[1:], x.dtype)


def project(x, columns):
    return x.op("dot", x.builder.argument((columns, x.shape[1]), x.dtype).transpose(1, 0))


def rotate(x, cos, sin, is_interleaved):
    x = x.reshape(x.shape[0], -1, *((HEAD // 2, 2) if is_interleaved else (2, HEAD // 2)))
    axis = 3 if is_interleaved else 2
    turned = x.take_run(axis, 1, 1).op("neg").op("concat", x.take_run(axis, 0, 1), axis=axis)
    x, turned = (each.reshape(x.shape[0], -1, 1, HEAD) for each in (x, turned))
    return x * cos + turned * sin


def finish(builder, results, overwritten=(), pin=None):
    attributes = {"perf_config": f"v1:sm_90a:contract:{pin}"} if pin else {}
    module = builder.graph.module("test", [x.value for x in results], **attributes)
    function = next(iter(module.ops))
    signature.mark_overwrites(function, {i: x.value.index for i, x in enumerate(overwritten)})
    return mlir.text_of(module)


def make_attention_input(rows, width, is_merged=False, is_interleaved=False, dtype=f16):
    """Each sequence writes its keys and values at a position of its own."""
    builder = TensorBuilder()
    x = norm(builder.argument((rows, width), dtype))
    if is_merged:
        merged = project(x, 8 * HEAD)
        q, k, v = (merged.take_run(1, i * HEAD, n * HEAD) for i, n in ((0, 4), (4, 2), (6, 2)))
    else:
        q, k, v = (project(x, n * HEAD) for n in (4, 2, 2))
    turn = *(builder.argument((rows, 1, 1, HEAD), dtype) for _ in "cs"), is_interleaved
    caches = [builder.argument((rows, 2, 5, HEAD), dtype) for _ in "kv"]
    at = builder.argument((rows, 1, 1, 1), i64)
    new = rotate(k, *turn), v.reshape(rows, 2, 1, HEAD)
    updated = [old.op("scatter_none", at, row, axis=2) for old, row in zip(caches, new)]
    return finish(builder, [*updated, rotate(q, *turn)], caches)


def make_mlp(rows, width, hidden, columns, dtype=f16, pin=None):
    """It has a gated unit, a residual, and a last product whose norm is a result too."""
    builder = TensorBuilder()
    normed = norm(x := builder.argument((rows, width), dtype))
    gate = project(normed, hidden)
    x = x + project(gate * gate.op("sigmoid") * project(normed, hidden) * 0.01, width)
    return finish(builder, [project(normed := norm(x), columns), normed], pin=pin)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [
        (1, 128, {}),
        (3, 200, {"is_merged": True, "dtype": bf16}),
        (1, 136, {"is_merged": True, "is_interleaved": True}),
        (20, 128, {"is_interleaved": True}),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_norm_projections_rotation_and_cache_writes_are_one_launch(rows, width, options, nvidia):
    check(make_attention_input(rows, width, **options), nvidia, kernels=1)


@pytest.mark.quick(1)
@pytest.mark.parametrize("sizes", [(1, 264, 136, 33), (9, 272, 128, 47, bf16)], ids=str)
@pytest.mark.sampled
def test_a_gated_unit_is_one_launch_and_a_residual_joins_its_product(sizes, nvidia):
    check(make_mlp(*sizes), nvidia, kernels=3)


@pytest.mark.slow
@pytest.mark.parametrize("pin", ["ring=2,k_warps=4,tiles_per_block=4", "ring=3,lead=2,k_warps=16"])
def test_a_ring_goes_round_and_on_to_the_next_tile(pin, device):
    if device.target != "sm_90a":
        pytest.skip("the pin is for Hopper")
    check(make_mlp(2, 264, 648, 75, pin=pin), device, kernels=3)


@pytest.mark.slow
def test_many_rows_stay_in_registers(nvidia):
    builder = TensorBuilder()
    x = builder.argument((29, 2040), f16)
    program = check(finish(builder, [project(x, 40), project(x, 33)]), nvidia, kernels=1)
    assert knobs(program)["rows_in_registers"]


WEIGHTS = {
    "misaligned": lambda make: make((40, 136), f16).take_run(1, 4, 128),
    "one row for all": lambda make: make((1, 128), f16).broadcast((40, 128)),
    "one element for each": lambda make: make((40, 1), f16, (8, 1)).broadcast((40, 128)),
    "padded": lambda make: pad_with_zeros(make((40, 125), f16, (128, 1)), [0, 0, 0, 3]),
}


def pad_with_zeros(x, pads):
    return x.op("pad", x.builder.constant([0], f16), pads=pads)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_that_cp_async_cannot_copy_keep_their_usual_schedule(kind):
    builder = TensorBuilder()
    x, weights = norm(builder.argument((2, 128), f16)), WEIGHTS[kind](builder.argument)
    check(finish(builder, [x.op("dot", weights.transpose(1, 0))]), HOPPER, kernels=2)


def test_a_norm_with_three_reductions_leaves_room_for_them():
    builder = TensorBuilder()
    x = builder.argument((1, 14848), f16).to(f32)
    scale = (x * x).reduce("mean", [1]) + x.op("abs").reduce("max", [1])
    text = finish(builder, [project(((x - x.reduce("mean", [1])) / scale).to(f16), 32)])
    (launch,) = Device("sm_86", simulate=True).compile(text)._plan.launches
    assert launch.scratch_bytes <= targets.get_target("sm_86").shared_bytes_per_block


def test_a_run_ends_before_its_launch_has_too_many_parameters():
    builder = TensorBuilder()
    x = builder.argument((1, 128), f16)
    results = [
        sum((builder.argument((1, 32), f16) for _ in range(35)), project(x, 32)) for _ in "abc"
    ]
    launches = HOPPER.compile(finish(builder, results))._plan.launches
    assert [launch.joins for launch in launches] == [1, 0]


def test_products_with_different_pins_stay_apart():
    builder = TensorBuilder()
    x = builder.argument((2, 128), f16)
    results = [project(x, 32), project(x, 40)]
    for result, ring in zip(results, (2, 3)):
        result.value.owner.attributes["perf_config"] = to_attr(f"v1:sm_90a:contract:ring={ring}")
    launches = HOPPER.compile(finish(builder, results))._plan.launches
    assert ["ring=2" in launch.config for launch in launches] == [True, False]


def test_only_a_products_winner_splits_a_run_and_tuning_again_forgets_it(tmp_path, capsys):
    builder = TensorBuilder()
    text = finish(builder, [project(norm(builder.argument((2, 128), f16)), 32)])
    (graph,) = functions.entry_points(mlir.parse(text))
    (kept := records.Records(tmp_path / "t.db")).create()
    with records.use_file(str(tmp_path / "t.db")):
        for kernel, launches in zip(
            KernelSequence(graph, targets.get_target("sm_90a")).kernels, (1, 2)
        ):
            kept.add("sm_90a", kernel.key, "card", records.Winner(str(kernel.candidates[0]), 1, 2))
            assert len((program := HOPPER.compile(text)).kernels) == launches
        subject = SimpleNamespace(
            program=program,
            origin=None,
            target=executable_of(program).target,
            sizes={},
            make_run=list,
        )
        assert not list(Tuner(kept, None, 1).tune(subject, [], again=True))
        assert "2 of 2 kernels are not tuned" in capsys.readouterr().err
        assert len(HOPPER.compile(text).kernels) == 1


def test_only_launches_after_the_first_read_weights_early():
    program = HOPPER.compile(make_mlp(1, 264, 128, 32))
    texts = [kernel.assembly for kernel in program.kernels]
    is_early = [x.index("cp.async.cg") < x.index("griddepcontrol.wait") for x in texts]
    assert is_early == [False, True, True]
    assert texts[0].index("griddepcontrol.wait") < texts[0].index("launch_dependents")


def test_a_fault_is_found_in_its_joined_launch_and_explain_lists_its_ops(tmp_path):
    (path := tmp_path / "mlp.mlir").write_text(make_mlp(1, 264, 128, 32))
    (entry,) = json.loads(pipe(f"mixr explain {path} --target sm_90a --json"))["functions"]
    dots = [sum("dot" in str(op) for op in kernel["ops"]) for kernel in entry["kernels"]]
    assert dots == [2, 1, 1]
    lowered = pipe(f"mixr-opt {path} -p 'keep-reference,fuse,schedule{{target=sm_90a}}'")
    head, tail = lowered.rsplit("arith.addf", 1)
    report = mixr.verify(f"{head}arith.subf{tail}", target="sm_90a", simulate=True)
    assert not report.passed and "wrong kernel is 3 of 3" in str(report)


def test_joined_launches_are_saved(tmp_path):
    program = HOPPER.compile(make_mlp(1, 264, 128, 32))
    program.save(tmp_path / "m.mixr")
    loaded = mixr.load(tmp_path / "m.mixr")
    assert [launch.joins for launch in loaded._plan.launches] == [2, 0, 1]
