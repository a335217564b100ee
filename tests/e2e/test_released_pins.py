"""A pin that the first release accepted still compiles, though the default has another form now."""

from dataclasses import replace

import pytest
from programs import CPU, Device, Graph, check, knobs
from test_convolutions import NCHW, Layer
from test_order import fuse
from test_split_reductions import pin

from mixr import targets
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, i32
from mixr.schedules import cpu


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_convolution_to_few_channels_may_have_its_pixels_for_columns(target):
    released = {"rows": 16, "columns": 128, "warps": 4}
    layer = Layer((16, 16), (3, 3), 1, 64, 3, images=4, layouts=NCHW, pin=released)
    assert released.items() <= layer.check(Device(target, simulate=True)).items()


@pytest.mark.slow
def test_a_gemm_may_have_a_stage_in_place_of_its_staged_stores():
    g, device = Graph(), Device("sm_90a", simulate=True)
    text = g.text(g.dot(g.argument((2200, 512)), g.swap(g.argument((1001, 512)))))
    program = check(
        pin(text, device, "rows=128,columns=128,consumers=2,stages=7", "contract"), device
    )
    assert knobs(program)["stages"] == 7


def test_a_dilated_transposed_convolution_may_stay_whole_on_a_cpu():
    layer = Layer((9, 9), (3, 3), 1, 16, 16, stride=2, dilation=2, transposed=True, dtype="f32")
    (op,), host = fuse(layer.build()), targets.get_target("cpu")
    ranked = [each.knobs for each in cpu.candidates(kernel_spec.read(op), host)]
    unranked = (each.knobs for each in cpu.list_unranked_candidates(kernel_spec.read(op), host))
    released = next(each for each in unranked if each not in ranked)
    assert replace(layer, pin=released, constant=False).check(CPU) == released


def test_a_pin_of_map_reduce_is_ignored_where_a_scan_has_taken_its_place(capsys):
    g = Graph()
    text = g.text(g.prefix_scan_sum(g.argument((3, 20), "f32"), axis=1))
    check(pin(text, CPU, "lanes=8", "map_reduce"), CPU)
    assert "compiles to scan, so it is ignored" in capsys.readouterr().err


def test_ocp_f8_may_be_widened_on_a_chip_that_has_instructions_for_it():
    """In f8 this k is one step, which has no second stage."""
    g, device = Graph(), Device("gfx950", simulate=True)
    a, b = g.argument((32, 128), "f8E4M3FN"), g.argument((128, 32), "f8E4M3FN")
    text = pin(g.text(g.quant_dot(a, b, dtype=f32)), device, "rows=16,warps=1,stages=2", "contract")
    assert knobs(check(text, device))["stages"] == 2


def test_an_integer_product_may_have_a_register_tile_that_is_not_among_the_quickest():
    g, device = Graph(), Device("avx2", simulate=True)
    product = g.quant_dot(g.argument((48, 64), "si8"), g.argument((64, 384), "si8"), dtype=i32)
    text = pin(g.text(product), device, "tall=3,wide=24,across=0", "contract")
    assert "tall=3,wide=24" in device.compile(text)._plan.launches[0].config


def test_a_product_of_dequantized_operands_may_stay_a_float_product(capsys):
    g, device = Graph(), Device("sm_90a", simulate=True)
    levels = g.argument((64, 256), "si8"), g.argument((256, 64), "si8")
    a, b = (
        g.dequantizelinear(x, g.broadcast(g.literal(0.1, f16), shaped(x).shape)) for x in levels
    )
    text = pin(g.text(g.dot(a, b)), device, "rows=64,columns=64,depth=64,consumers=1", "contract")
    assert knobs(check(text, device))["depth"] == 64
    assert "multiplies its quantized operands as floats" in capsys.readouterr().err
