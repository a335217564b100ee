"""Rotary embeddings and gated units join the epilogue of the product that they follow."""

import pytest
from commands import pipe
from families import cut, linear
from programs import CPU, Device, Graph, check, knobs

import mixr
from mixr.algebra import sizes
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.symbolic import bind_sizes
from mixr.transforms.fuse import costs
from mixr.verification.reference_run import ReferenceRun

HOPPER = Device("sm_90a", simulate=True)


def turn_halves(g, x, cos, sin):
    half = shaped(x).shape[-1] // 2
    low, high = cut(g, x, 3, half, half)
    return g.add(g.mul(x, cos), g.mul(g.concat(g.neg(high), low, axis=3), sin))


def turn_each_half(g, x, cos, sin):
    half = shaped(x).shape[-1] // 2
    (low, high), cos, sin = (
        cut(g, x, 3, half, half),
        cut(g, cos, 1, half)[0],
        cut(g, sin, 1, half)[0],
    )
    first, second = (
        g.sub(g.mul(low, cos), g.mul(high, sin)),
        g.add(g.mul(high, cos), g.mul(low, sin)),
    )
    return g.concat(first, second, axis=3)


def turn_pairs(g, x, cos, sin):
    even, odd = cut(g, g.reshape(x, *shaped(x).shape[:3], -1, 2), 4, 1, 1)
    swapped = g.reshape(g.concat(g.neg(odd), even, axis=4), *shaped(x).shape)
    return g.add(g.mul(x, cos), g.mul(swapped, sin))


def rotary(turn, length, size, heads=(3, 1, 1), batch=2, dtype="f16", **attributes):
    """Q and K of one projection are turned, and then each is scaled so that a kernel stores it."""
    g = Graph()
    x, (cos, sin) = (
        g.argument((batch, length, 64), dtype),
        (g.argument((length, size), dtype) for _ in "cs"),
    )
    width = sum(heads) * size
    y = g.add(
        g.dot(x, g.broadcast(g.argument((64, width), dtype), (batch, 64, width))),
        g.argument((width,), dtype),
    )
    q, k, _ = cut(
        g, g.transpose(g.reshape(y, batch, length, sum(heads), size), 0, 2, 1, 3), 1, *heads
    )
    return mlir.text_of(
        g.module("test", [turn(g, q, cos, sin), turn(g, k, cos, sin)], **attributes)
    )


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("size", [32, 128, 80])
@pytest.mark.parametrize("turn", [turn_halves, turn_each_half, turn_pairs])
def test_a_rotary_embedding_is_part_of_its_projection(turn, size, device):
    check(rotary(turn, 70, size), device, kernels=1)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "turn, size, pin",
    [
        (turn_halves, 64, "block_m=128,block_n=192"),
        (turn_halves, 128, "block_m=64,block_n=256,ping_pong=1"),
        (turn_each_half, 32, "block_m=128,block_n=64"),
        (turn_pairs, 80, "block_m=64,block_n=128"),
    ],
)
def test_hopper_reads_back_from_registers(turn, size, pin, device, multiprocessors):
    if device.target != "sm_90a":
        pytest.skip("this is for Hopper")
    text = rotary(
        turn, 38 * multiprocessors - 2, size, perf_config=f"v1:sm_90a:contract:read_back=1,{pin}"
    )
    assert len(check(text, device).kernels) == 1


def test_the_shifted_last_tile_is_found_in_32_bits():
    pin = "v1:sm_90a:contract:read_back=1,block_m=128,block_n=64"
    (kernel,) = mixr.compile(rotary(turn_each_half, 5014, 32, perf_config=pin), "sm_90a").kernels
    assert "min.u32" in kernel.assembly and "min.u16" not in kernel.assembly


def test_no_tile_parts_the_columns_of_one_head():
    with pytest.raises(
        mixr.Error, match="block_n=64, but with read_back=1 this kernel can have 128"
    ):
        HOPPER.compile(
            rotary(turn_halves, 64, 128, perf_config="v1:sm_90a:contract:read_back=1,block_n=64")
        )


def test_a_prefill_takes_one_launch_by_default():
    program = HOPPER.compile(rotary(turn_halves, 2048, 64, heads=(32, 4, 4), batch=1))
    assert knobs(program)["read_back"] == 1 and len(program.kernels) == 1


@pytest.mark.quick(1)
def test_the_length_may_be_open(device):
    program = device.compile(rotary(turn_halves, sizes.symbol("length"), 64))
    for length in 1, 130:
        (function,) = functions.entry_points(mlir.parse(rotary(turn_halves, length, 64)))
        inputs = draw_arguments(function, 0)
        bound = bind_sizes(program, {"length": length})
        assert len(bound._plan.launch_groups) == 1
        assert all(x.passed for x in ReferenceRun.for_program(bound, function, inputs).check(bound))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "passes",
    ["lower-to-loops", "split-reductions", "transpose-gemm", "small-gemm-to-reduce{tile=999999}"],
)
def test_the_fused_op_survives_each_rewrite(passes):
    text = rotary(turn_halves, 9, 16)
    check(pipe(f"mixr-opt - -p 'simplify-views,fuse,{passes}'", text), CPU, graph=text)


def test_an_earlier_pin_of_the_rotation_is_ignored(capsys):
    check(rotary(turn_halves, 9, 16, perf_config="v1:cpu:map_reduce:vector_width=8"), CPU)
    assert "so it is ignored" in capsys.readouterr().err


@pytest.mark.quick(1)
def test_the_halves_of_a_large_gated_unit_are_two_products(device, monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(costs, "is_large", lambda _: True)
    g = Graph()
    value, gate = cut(g, linear(g, g.argument((2, 35, 40)), 288), 2, 144, 144)
    program = check(g.text(g.mul(value, g.mul(gate, g.sigmoid(gate)))), device, kernels=2)
    assert all("contract" in kernel.name for kernel in program.kernels)
