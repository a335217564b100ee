import numpy as np
import pytest
from programs import Graph, check

from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.resize import CHOICES
from mixr.dtypes import f32

MODES = [{"mode": "nearest", "nearest_mode": rounding} for rounding in CHOICES["nearest_mode"]]
MODES += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5}]


def resized(device, values, dtype="f32", **settings):
    g = Graph()
    x = g.argument(np.shape(values), dtype)
    return device.compile(g.text(g.resize(x, **settings)))(np.array(values, shaped(x).dtype.numpy))[
        0
    ]


@pytest.mark.few(30)
@pytest.mark.quick(3)
@pytest.mark.parametrize("coordinates", CHOICES["coordinate_transformation_mode"])
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
@pytest.mark.sampled
def test_every_mode_up_and_down(mode, coordinates, device):
    g, settings = Graph(), {"coordinate_transformation_mode": coordinates, **mode}
    x = g.argument((2, 11, 12), f32)
    amounts = {"scales": [1.0, 2.0, 2.0]}, {"scales": [1.0, 0.6, 1.7]}, {"sizes": [2, 1, 5]}
    check(g.text(*(g.resize(x, **amount, **settings) for amount in amounts)), device, kernels=3)


@pytest.mark.quick(8)
@pytest.mark.parametrize("mode", CHOICES["mode"])
@pytest.mark.parametrize(
    "shape, strides, sizes",
    [
        ([9], None, [31]),
        ([1, 1], None, [3, 4]),
        ([5, 6], None, [5, 6]),
        ([2, 7, 9, 8], None, [2, 15, 4, 8]),
        ([2, 3, 70, 33], [6930, 1, 99, 3], [2, 3, 150, 64]),
        ([3, 6, 5], [0, 8, 1], [4, 13, 16]),
        ([2, 3, 4, 3, 5], None, [3, 2, 7, 5, 4]),
    ],
)
def test_any_rank_and_strides(shape, strides, sizes, mode, device):
    g = Graph()
    check(
        g.text(g.resize(g.argument(shape, f32, strides), sizes=sizes, mode=mode)), device, kernels=1
    )


@pytest.mark.quick(6)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f64", "ui8", "i32"])
@pytest.mark.parametrize("mode", CHOICES["mode"])
def test_element_types(mode, dtype, device):
    g = Graph()
    check(
        g.text(g.resize(g.argument((2, 9, 16), dtype), scales=[1.0, 2.0, 2.0], mode=mode)),
        device,
        kernels=1,
    )


@pytest.mark.few(30)
@pytest.mark.quick(9)
@pytest.mark.parametrize("mode", CHOICES["mode"])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("scales", [(2.0, 2.0), (1.5, 1.5), (4.0, 0.5), (0.5, 4.0), (3.0, 1.3)])
def test_taps_that_repeat_and_a_last_tile_that_overhangs(scales, dtype, mode, device):
    g = Graph()
    x = g.argument((2, 19, 20), dtype)
    check(g.text(g.resize(x, scales=[1.0, *scales], mode=mode)), device, kernels=1)


@pytest.mark.parametrize("scale", [0.7, 1.3])
def test_many_planes_of_odd_width(scale, gpu):
    g = Graph()
    x = g.argument((1024, 210, 211))
    check(g.text(g.resize(x, scales=[1.0, scale, scale], mode="linear")), gpu, kernels=1)


def test_neighbouring_views_and_elementwise_work_join_it(device):
    g = Graph()
    x = g.resize(
        g.relu(g.transpose(g.argument((9, 10, 4)), 2, 0, 1)), sizes=[4, 20, 16], mode="cubic"
    )
    check(
        g.text(g.reshape(g.transpose(g.add(x, g.argument((4, 20, 16))), 1, 2, 0), 320, 4)),
        device,
        kernels=1,
    )


def test_coordinates_use_the_given_scale_and_not_the_rounded_size(device):
    by_scale = resized(device, [0, 10, 20], mode="linear", scales=[1.5])
    np.testing.assert_allclose(by_scale, [0, 5, 35 / 3, 55 / 3], atol=1e-5)
    assert resized(device, [0, 10, 20], mode="linear", sizes=[4]).tolist() == [0, 6.25, 13.75, 20]


def test_align_corners_reads_position_zero_for_a_length_of_one(device):
    settings = {
        "mode": "linear",
        "coordinate_transformation_mode": "align_corners",
        "sizes": [1, 5],
    }
    assert resized(device, [[2, 4, 8], [16, 32, 64]], **settings).tolist() == [[2, 3, 4, 6, 8]]


def test_integer_pixels_round_and_saturate(device):
    pixels = resized(device, [0, 0, 255, 255], "ui8", mode="cubic", sizes=[8])
    assert pixels.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_resizes_of_equal_sizes_but_other_weights_do_not_share_code(device):
    g = Graph()
    results = (
        g.resize(
            g.argument((2, 16, 16)),
            mode="linear",
            scales=[1.0, 2.0, 2.0],
            coordinate_transformation_mode=mode,
        )
        for mode in ("half_pixel", "asymmetric", "align_corners")
    )
    check(g.text(*results), device, kernels=3)


def test_a_scale_that_leaves_nothing(device):
    g = Graph()
    check(g.text(g.resize(g.argument([2]), mode="cubic", antialias=1, scales=[1e-30])), device)
