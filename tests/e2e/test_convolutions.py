"""Each family of convolutions gets its own schedule on a GPU, and that gives the right values."""

import random
import re
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from programs import ROOT, Graph, check, knobs
from test_absent_terms import assert_same, convolve, draw, function_of
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr import targets
from mixr.dialects import signature, simt
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.program import plan_of, simulated_kernels_of
from mixr.schedules.common.space import PerfConfig, parse_perf_configs
from mixr.schedules.gpu.hopper import gemm as hopper_gemm
from mixr.tuning.tunable_kernels import KernelSequence

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclass(frozen=True)
class Layer:
    """A layer is a convolution and a bias. Its sizes are for the input, and for one group."""

    sides: tuple
    taps: tuple
    groups: int = 1
    inputs: int = 1
    outputs: int = 1
    images: int = 2
    stride: int = 1
    dilation: int = 1
    padding: int | None = None
    dtype: str = "f16"
    layouts: tuple = ("last", "last")
    transposed: bool = False
    output_padding: int = 0
    constant: bool = True
    pin: dict = field(default_factory=dict)

    def convolve(self, g):
        rank, channels = len(self.sides), self.groups * self.inputs
        to_first = 0, rank + 1, *range(1, rank + 1)
        if self.layouts[0] == "last":
            x = g.transpose(g.argument((self.images, *self.sides, channels), self.dtype), *to_first)
        else:
            x = g.argument((self.images, channels, *self.sides), self.dtype)
        pads = [
            self.dilation * (n // 2) if self.padding is None else self.padding for n in self.taps
        ]
        window = dict(
            padding=pads * 2, stride=[self.stride] * rank, dilation=[self.dilation] * rank
        )
        filters = self.groups * self.outputs
        if not self.transposed:
            w = g.transpose(g.argument((filters, *self.taps, self.inputs), self.dtype), *to_first)
            if self.dtype == "i8":
                return g.quant_convolution(x, w, group=self.groups, dtype=DTYPES["i32"], **window)
            return g.convolution(x, w, group=self.groups, **window)
        w = g.argument((channels, self.outputs, *self.taps), self.dtype)
        sides = [
            (n - 1) * self.stride + (taps - 1) * self.dilation + 1 - 2 * pad + self.output_padding
            for n, taps, pad in zip(self.sides, self.taps, pads)
        ]
        shape = self.images, filters, *sides
        return g.backwards_data_convolution(x, w, shape=shape, group=self.groups, **window)

    def lay_out(self, g, y):
        return g.transpose(y, 0, *range(2, shaped(y).rank), 1) if self.layouts[1] == "last" else y

    def build(self):
        g = Graph()
        y = self.convolve(g)
        bias = g.argument((shaped(y).shape[1], *[1] * len(self.sides)), shaped(y).dtype)
        return g.text(self.lay_out(g, g.add(y, g.broadcast(bias, shaped(y).shape))))

    def check(self, device, text=None):
        """Compare the layer, or a graph that holds it, with the reference. Return its knobs."""
        text = text or self.build()
        inputs = draw_arguments(function_of(text)[1], 0)
        return knobs(check(self.schedule(text, device), device, inputs=inputs, graph=text))

    def schedule(self, text, device):
        """Return a graph with the layer's pin, and with all but its first argument as weights."""
        module, function = function_of(text)
        if self.constant:
            signature.describe(function, ["x"], signature.output_names(function), [])
        if self.pin:
            config = PerfConfig(device.target, "contract", self.pin)
            function.attributes["perf_config"] = StringAttr(str(config))
        return mlir.text_of(module)


@pytest.fixture
def chip(device, multiprocessors):
    return device if device.target != "cpu" else pytest.skip("these are the schedules of GPUs")


NCHW, TO_LAST, TO_FIRST = ("first", "first"), ("first", "last"), ("last", "first")

DEPTHWISE = {
    "3x3": Layer((9, 11), (3, 3), 24, pin={"tile_height": 4, "tile_width": 4, "vector_width": 4}),
    "5x5-stride": Layer((13, 10), (5, 5), 6, stride=2, pin={"tile_height": 2, "tile_width": 3}),
    "7x7-rolled": Layer((7, 9), (7, 7), 8, pin={"unrolled": 0, "tile_height": 2, "tile_width": 4}),
    "many-channels": Layer((6, 5), (3, 3), 256, images=1, dtype="bf16"),
    "dilated": Layer((17, 14), (3, 3), 4, dilation=3, pin={"tile_height": 2, "tile_width": 3}),
    "dilated-stride": Layer((20, 23), (3, 3), 4, stride=2, dilation=3, pin={"tile_width": 3}),
    "unpadded": Layer((9, 12), (4, 3), 5, padding=0, pin={"tile_height": 4, "tile_width": 4}),
    "no-overlap": Layer((8, 10), (2, 2), 16, stride=2, padding=0),
    "multiplier": Layer((7, 9), (3, 3), 6, outputs=6, constant=False),
    "nchw": Layer((10, 16), (3, 3), 3, layouts=NCHW, pin={"tile_width": 8}),
    "nchw-column": Layer((12, 8), (7, 1), 3, layouts=NCHW, dtype="f32"),
    "to-last": Layer((7, 7), (3, 3), 8, layouts=TO_LAST),
    "to-first": Layer((7, 8), (3, 3), 8, layouts=TO_FIRST, dtype="f64"),
    "1d": Layer((50,), (31,), 8, images=3),
    "1d-long": Layer((600,), (66,), 2, layouts=NCHW),
    "3d": Layer((4, 5, 6), (3, 3, 3), 4),
    "int8": Layer((9, 7), (3, 3), 16, dtype="i8"),
    "f64-groups": Layer((7, 9), (3, 3), 3, inputs=4, outputs=8, dtype="f64"),
    "transposed": Layer((5, 6), (4, 4), 8, stride=2, padding=1, transposed=True),
    "transposed-3x3": Layer((5, 4), (3, 3), 4, stride=2, transposed=True),
}
GROUPED = {
    "4": Layer((9, 8), (3, 3), 32, 4, 4, images=3),
    "2": Layer((6, 7), (3, 3), 16, 2, 2, dtype="bf16"),
    "3": Layer((6, 7), (3, 3), 32, 3, 3),
    "odd-count": Layer((6, 7), (3, 3), 11, 8, 8),
    "odd-count-stride": Layer((12, 13), (3, 3), 11, 8, 8, stride=2),
    "widening": Layer((6, 7), (3, 3), 8, 4, 8, padding=0, images=4),
    "1x1": Layer((6, 7), (1, 1), 8, 8, 8),
    "int8": Layer((6, 7), (3, 3), 16, 4, 4, dtype="i8"),
    "nchw": Layer((6, 8), (3, 3), 8, 4, 4, layouts=NCHW),
    "transposed": Layer((6, 7), (3, 3), 8, 8, 8, stride=2, transposed=True, output_padding=1),
}
TRANSPOSED = {
    "4x4": Layer((9, 7), (4, 4), 1, 16, 40, stride=2, padding=1, transposed=True),
    "3x3-odd": Layer((6, 7), (3, 3), 1, 16, 32, stride=2, transposed=True),
    "2x2": Layer((5, 7), (2, 2), 1, 24, 16, stride=2, padding=0, transposed=True),
    "stride-3": Layer((30,), (5,), 1, 8, 16, stride=3, transposed=True, output_padding=2),
    "dilated": Layer((30,), (3,), 1, 8, 16, stride=4, dilation=2, transposed=True),
    "1x1": Layer((5, 6), (1, 1), 1, 16, 16, stride=2, transposed=True),
    "3d": Layer((3, 4, 3), (3, 3, 3), 1, 8, 16, stride=2, transposed=True, dtype="f32"),
    "nchw": Layer((5, 6), (4, 4), 1, 16, 16, stride=2, transposed=True, layouts=NCHW),
}


@pytest.mark.quick(4)
@pytest.mark.sampled
@pytest.mark.parametrize("name", DEPTHWISE)
def test_a_depthwise_convolution(name, chip):
    assert DEPTHWISE[name].check(chip)["tile_width"]


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", GROUPED)
def test_packed_groups(name, chip):
    """A layer this small may be faster unpacked, so the best packed candidate is pinned."""
    layer = GROUPED[name]
    (kernel,) = KernelSequence(function_of(layer.build())[1], targets.GPUS[chip.target]).kernels
    groups = next(n for x in kernel.candidates if (n := x.knobs.get("packed_groups", 0)) > 1)
    assert replace(layer, pin={"packed_groups": groups}).check(chip)["packed_groups"] == groups


@pytest.mark.quick(1)
@pytest.mark.parametrize("ping_pong", [0, 1])
def test_a_block_keeps_the_weights_of_its_own_pack(ping_pong, chip, monkeypatch):
    """Two packs divide the four multiprocessors, so all of a block's tiles have one pack."""
    if chip.target != "sm_90a":
        pytest.skip("only sm_90a keeps weights in shared memory")
    tilings, build = [], hopper_gemm._build
    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(hopper_gemm, "_build", lambda t: tilings.append(t) or build(t))
    pin = {
        "packed_groups": 16,
        "block_m": 64,
        "block_n": 64,
        "multicast": 0,
        "ping_pong": ping_pong,
    }
    pixels = 75 * targets.GPUS["sm_90a"].multiprocessors // 2
    Layer((pixels,), (3,), 32, 4, 4, pin=pin).check(chip)
    assert tilings[0].rhs_is_resident or not chip.simulate


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_convolution(name, chip):
    assert TRANSPOSED[name].check(chip)["phases"]


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("epilogue", ["mean", "windows", "gate"])
def test_the_work_around_a_depthwise_convolution(epilogue, chip):
    """A mean follows it in squeeze-and-excite, and a partition into windows splits its axes."""
    g, layer = Graph(), Layer((8, 12), (3, 3), 16)
    y = layer.lay_out(g, layer.convolve(g))
    if epilogue == "mean":
        results = [y, g.reduce_mean(y, axes=[1, 2])]
    elif epilogue == "windows":
        results = [g.transpose(g.reshape(y, 2, 2, 4, 3, 4, 16), 0, 1, 3, 2, 4, 5)]
    else:
        results = [g.mul(g.sigmoid(y), g.argument(shaped(y).shape))]
    assert layer.check(chip, g.text(*results))["tile_width"]


UNALIGNED = {
    "20-channels": Layer((7, 9), (3, 3), 1, 20, 36, pin={"packing": 2}),
    "odd-channels": Layer((9, 8), (3, 3), 1, 27, 35, stride=2, dilation=2, pin={"packing": 2}),
    "nchw": Layer((7, 9), (3, 3), 1, 24, 40, layouts=NCHW, pin={"packing": 2}),
    "patches": Layer((14, 21), (7, 7), 1, 5, 40, stride=7, padding=0, pin={"packing": 2}),
    "wide-window": Layer((17, 19), (9, 9), 1, 3, 40, stride=4, pin={"packing": 2}),
    "odd-groups": Layer((6, 7), (3, 3), 5, 3, 3, pin={"packing": 2}),
    "transposed": Layer((6, 7), (3, 3), 1, 52, 33, stride=2, transposed=True, pin={"packing": 2}),
    "one-filter": Layer((24, 23), (3, 3), 1, 16, 1),
}


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", UNALIGNED)
def test_unaligned_channels(name, chip):
    assert UNALIGNED[name].check(chip)["block_m"]


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("m, n, k", [(70, 101, 32), (130, 262, 40), (17, 68, 8), (40, 73, 203)])
def test_a_product_with_unaligned_rows(m, n, k, chip):
    """The tile is wide enough for staged stores. Hopper's may end within a panel."""
    g = Graph()
    text = g.text(g.relu(g.dot(g.argument((m, k)), g.argument((k, n)))))
    pin = {"block_n": min(128, -(-n // 8) * 8) if chip.target == "sm_90a" else 128}
    Layer((), (), pin=pin | {"packing": 2 if k % 8 else 1}).check(chip, text)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize(
    "layer",
    [
        DEPTHWISE["3x3"],
        DEPTHWISE["7x7-rolled"],
        DEPTHWISE["transposed-3x3"],
        Layer((8, 8), (2, 2), 4, 4, 4, images=1),
        Layer((32,), (3,), 9, 8, 8),
        Layer((20,), (3,), 1, 8, 8, stride=2, transposed=True),
        Layer((20,), (3,), 1, 20, 8, pin={"packing": 2}),
    ],
    ids=["3x3", "7x7", "transposed", "groups", "odd-groups", "phases", "packed-image"],
)
def test_an_infinity_reaches_only_the_sums_that_it_is_part_of(layer, chip):
    """It meets zeros: the padding, the weights between groups, and the taps that a phase lacks."""
    rng, g = random.Random(1), Graph()
    y = layer.convolve(g)
    text = layer.schedule(g.text(layer.lay_out(g, y)), chip)
    program = chip.compile(text)
    for specials in (2, 0), (0, 2):
        x, w = (draw(rng, *each) for each in zip(g.block.args, specials))
        filters = w if layer.transposed else np.moveaxis(w, -1, 1)
        expected = convolve(y.owner, np.moveaxis(x, -1, 1), filters)
        assert_same(program(x, w)[0], np.moveaxis(expected, 1, -1), 1e-3)


# ---- Schedules of large layers, which are only lowered


def lower(layer, target, text=None):
    """Return the knobs and the ops of a layer's last kernel."""
    text = layer.schedule(text or layer.build(), None)
    program = mixr.compile(text, target, simulate=True)
    launches = plan_of(program).launches
    (config,) = parse_perf_configs(launches[-1].config)
    return config.knobs, list(simulated_kernels_of(program)[len(launches) - 1].walk())


def count_tma_operands(ops):
    return len({op.tensor_map for op in ops if isinstance(op, simt.TmaLoadOp)})


@pytest.mark.quick(3)
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((56, 56), (3, 3), 144, images=64),
        Layer((56, 56), (5, 5), 72, images=64, stride=2),
        Layer((14, 14), (7, 7), 384, images=64, dtype="bf16"),
        Layer((65, 65), (3, 3), 728, images=8, dilation=4),
        Layer((1500,), (31,), 512, images=16, dtype="f32"),
        Layer((56, 56), (3, 3), 96, images=32, layouts=NCHW),
        Layer((64, 64), (4, 4), 64, images=16, stride=2, padding=1, transposed=True),
    ],
    ids=["3x3", "5x5", "7x7", "dilated", "1d", "nchw", "transposed"],
)
def test_a_depthwise_thread_reuses_its_pixels(layer, target):
    found, _ = lower(layer, target)
    assert found["tile_height"] * found["tile_width"] >= 6
    assert found["vector_width"] * DTYPES[layer.dtype].bytes >= 4 or layer.layouts == NCHW


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "layer, knob",
    [
        (Layer((56, 56), (3, 3), 64, 4, 4, images=16), "packed_groups"),
        (Layer((28, 28), (3, 3), 19, 8, 8, images=64, stride=2), "packed_groups"),
        (Layer((56, 56), (3, 3), 32, 3, 3, images=16), "packed_groups"),
        (Layer((64, 64), (4, 4), 1, 256, 128, 16, 2, padding=1, transposed=True), "phases"),
        (Layer((33, 33), (3, 3), 1, 128, 64, images=16, stride=2, transposed=True), "phases"),
        (Layer((128, 128), (2, 2), 1, 128, 64, 4, 2, padding=0, transposed=True), "phases"),
        (Layer((56, 56), (3, 3), 1, 50, 72, images=64), "packing"),
        (Layer((56, 56), (3, 3), 1, 64, 64, images=64, layouts=TO_LAST), "packing"),
        (Layer((128, 128), (3, 3), 1, 64, 1, images=8), "patch_taps"),
    ],
    ids=["groups", "19-groups", "3-channels", "4x4", "3x3", "2x2", "50", "nchw", "one-filter"],
)
def test_hopper_loads_both_operands_by_tma(layer, knob):
    found, ops = lower(layer, "sm_90a")
    assert found[knob]
    assert count_tma_operands(ops) == 2


def test_the_manual_has_each_knob():
    manual = (ROOT / "docs/tuning.md").read_text()
    section = manual.split("### Convolutions and packed operands")[1].split("\n#")[0]
    documented = set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", section))))
    found, _ = lower(Layer((6, 7), (3, 3), 8, 8, 8, stride=2, transposed=True), "sm_80")
    direct, _ = lower(Layer((6, 7), (3, 3), 8), "sm_80")
    assert (found | direct).keys() - {"block_m", "block_n", "warps", "stages"} == documented


def test_a_vocabulary_head_stores_whole_rows_from_shared_memory():
    g = Graph()
    text = g.text(g.dot(g.argument((6144, 768)), g.argument((768, 50257))))
    found, ops = lower(Layer((), ()), "sm_90a", text)
    assert found["packing"] == 1
    assert count_tma_operands(ops) == 2
    assert any(isinstance(op, simt.StoreMatrixOp) for op in ops)
