"""Each family of models keeps its plan at full size: which kernels it has, and that they use TMA."""

import itertools
from dataclasses import replace

import families
import numpy as np
import pytest
from nets import Net
from plans import HOPPER, fuse, import_and_fuse, spell_kinds, uses_only_tma
from programs import Graph

import mixr
from mixr.algebra import scalar
from mixr.algebra.kernel_spec import ContractionSpec
from mixr.dtypes import f16, i32
from mixr.schedules.gpu.hopper import gemm_space


def plan(family, *sizes):
    g = Graph()
    results = family(g, *sizes)
    last = [g.transpose(x, 0, 2, 3, 1) if x.type.rank == 4 and is_image(x) else x for x in results]
    return fuse(g.module("test", last))


def is_image(x):
    return x.owner.operands[0].owner.name == "migraphx.convolution"


@pytest.mark.parametrize(
    "family, sizes, kinds",
    [
        (families.rotary_attention, (2048, 32, 128), "ACM"),
        (families.split_attention, (64, 197, 12, 64), "AC"),
        (families.gated_unit, (4096, 1024), "CCC"),
        (families.dense_block, (32, 56, 32, 3), "C" * 8 + "MMM"),
        (families.residual_dense_block, (8, 128, 64), "CCCCC"),
        (families.inception, (32, 35, 64), "CCCCC"),
        (families.skip_connection, (4, 64, 128), "CCCCMRR"),
        (families.shifted_windows, (64, 8, 96), "CM"),
        (families.single_head, (32, 3136, 32), "ACCCC"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_products_only_load_and_concats_are_not_copied(family, sizes, kinds):
    specs = plan(family, *sizes)
    assert "".join(sorted(spell_kinds(specs))) == kinds
    assert all(uses_only_tma(spec) for spec in specs if isinstance(spec, ContractionSpec))


@pytest.mark.parametrize("norms", [False, True])
def test_sines_are_taken_once_and_keys_are_turned_before_their_heads_repeat(norms):
    specs = plan(families.rotary_attention, 2048, 32, 128, norms)
    (table,) = (s for s in specs if any(getattr(x, "op", "") == "math.sin" for x in nodes(s)))
    assert [store.buffer.type.element_count() for store in table.stores] == [2048 * 128] * 2
    assert scalar.find_loads([specs[-1].key])[0].buffer.type.element_count() == 2 * 8 * 2048 * 128


def nodes(spec):
    return scalar.walk(spec.roots)


def test_each_layer_of_a_dense_block_writes_its_features_once():
    specs = plan(families.dense_block, 32, 56, 32, 6)
    assert [len(spec.stores) for spec in specs[1:]] == [1] * (len(specs) - 1)


@pytest.mark.parametrize(
    "family, sizes, kinds",
    [
        (families.rotary_attention, (16, 4, 16), "CA"),
        (families.gated_unit, (16, 32), "CC"),
        (families.dense_block, (1, 7, 8, 2), "C" * 6),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_problem_that_is_bound_by_launches_stays_fused(family, sizes, kinds):
    assert spell_kinds(plan(family, *sizes)) == kinds


@pytest.mark.parametrize("rows", [16, 4096])
@pytest.mark.parametrize("is_packed", [False, True])
def test_weights_are_dequantized_inside_their_product(rows, is_packed):
    g = Graph()
    w = g.argument((4096, 2048 if is_packed else 4096), "i8")
    w = g.convert(g.unpack(w, axis=1) if is_packed else w, f16)
    y = g.dot(g.argument((rows, 4096)), g.swap(g.mul(w, g.argument((4096, 1)))))
    assert spell_kinds(fuse(g.module("test", [y]))) == "C"


@pytest.mark.parametrize("pin, kinds", [(None, "MC"), ("v3:64,64,8,16,16,4,1,1,2,1,1", "C")])
def test_a_module_that_rocmlir_tuned_stays_one_kernel(pin, kinds):
    g = Graph()
    y = g.dot(g.sigmoid(g.argument((4096, 4096))), g.argument((4096, 4096)), perf_config=pin)
    assert spell_kinds(fuse(g.module("test", [y]))) == kinds


@pytest.mark.parametrize("family", [families.lstm, families.gated_scan])
def test_the_kernels_of_a_recurrence_grow_in_step_with_it(family):
    short, long = (plan(family, steps, 4, 64) for steps in (9, 27))
    assert sum(len(nodes(s)) for s in long) < 3.5 * sum(len(nodes(s)) for s in short)


def test_an_unrolled_scan_is_cut_into_small_kernels_that_share_its_weights(monkeypatch):
    monkeypatch.setattr("mixr.frontend.builder.control.MAX_UNROLLED_TRIPS", 32)
    net, body = Net(), Net()
    body.names = (f"inner{i}" for i in itertools.count())
    h, x = body.input("h", (4, 64)), body.input("x", (4, 64))
    gates = body.Add(body.Mul(h, body.weight(64)), x)
    step = body.model(body.Add(body.Mul(body.Sigmoid(gates), h), body.Tanh(gates))).graph
    last = net.Scan(
        net.input("first", (4, 64)), net.input("all", (32, 4, 64)), body=step, num_scan_inputs=1
    )
    specs, weight_bytes = import_and_fuse(net.model(last))
    assert weight_bytes == 64 * 4 and len(specs) < 10
    assert max(len(nodes(spec)) for spec in specs) < 100


def test_no_layer_takes_the_norms_of_earlier_layers_again():
    specs = plan(families.sandwich_norms, 8192, 1024, 6)
    assert max(len(scalar.find_reductions(spec.roots)) for spec in specs) <= 2


def test_a_short_reduction_does_not_tie_a_whole_image_into_one_row():
    *_, last = plan(families.response_norm, 32, 56, 160)
    assert not scalar.find_reductions(last.roots)


def test_stacked_embeddings_are_written_in_place_by_one_kernel():
    gathers, _ = plan(families.embeddings, 2048, 26, 128)
    assert len(gathers.stores) == 26


def test_a_pool_reads_a_group_norm_that_is_stored_channels_last():
    net = Net()
    x = net.Conv(net.input("x", (32, 8, 56, 56), np.float16), np.ones((64, 8, 1, 1), np.float16))
    one = np.ones(1, np.float16)
    normed = net.InstanceNormalization(net.Reshape(x, np.array([32, 1, -1])), 2 * one, one)
    image = net.Reshape(normed, np.array([32, 64, 56, 56]))
    scaled = net.Mul(image, np.arange(64, dtype=np.float16).reshape(64, 1, 1) ** 0.5)
    pooled = net.AveragePool(scaled, kernel_shape=[3, 3], pads=[1] * 4)
    *_, norm, pool = import_and_fuse(net.model(pooled))[0]
    (window,) = scalar.find_reductions(pool.roots)
    assert len(scalar.find_loads([window])) == 1 and norm.columns[-1].extent == 64


@pytest.mark.parametrize("is_constant", [True, False])
def test_gathers_that_could_not_share_launches_stay_in_their_concat(is_constant):
    g, parts = Graph(), []
    for i in range(48):
        if is_constant:
            parts.append(g.gather(g.argument((256, 4, 128)), g.literal([i % 4], i32), axis=1))
        else:
            table = g.argument((50, 64 + 8 * (i % 12)))
            parts.append(g.gather(table, g.argument((2048,), i32), axis=0))
    assert len(mixr.compile(g.text(g.concat(*parts, axis=1)), "sm_90a", simulate=True).kernels) == 1


def test_a_warped_image_is_gathered_by_whole_pixels():
    net = Net(opset=20)
    warped = net.GridSample(net.input("x", (4, 32, 64, 64)), net.input("grid", (4, 64, 64, 2)))
    specs, _ = import_and_fuse(net.model(warped))
    gathers = [any(isinstance(x, scalar.At) for x in nodes(spec)) for spec in specs]
    assert gathers == [False, True, False]


@pytest.mark.parametrize("k", [64, 1024])
def test_a_copied_tiling_keeps_no_stale_fact(k):
    g = Graph()
    product = g.dot(g.argument((16384, k)), g.argument((k, 256)))
    (spec,) = fuse(g.module("test", [g.add(product, g.argument((16384, 256)))]))
    for tiling, _ in itertools.islice(gemm_space.rank_tilings(spec, HOPPER), 20):
        for copy in tiling.with_rings(1, 4), tiling.with_raster_order(not tiling.raster_n):
            fresh = replace(copy)
            assert vars(copy) == {name: getattr(fresh, name) for name in vars(copy)}
