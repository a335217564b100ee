"""An exported mask stays in terms of positions, so that attention skips what it hides."""

import masks
import numpy as np
import pytest
from nets import Net, assert_near, check_model, normal_inputs, peer
from plans import import_and_fuse, measure_visited_share
from programs import CPU

import mixr
from mixr.algebra import scalar


def get_name(x):
    return getattr(x, "__name__", None)


def assert_skips(model):
    (spec,), weight_bytes = import_and_fuse(model)
    assert weight_bytes <= 1024 and measure_visited_share(spec) < 0.6


@pytest.mark.quick(10)
@pytest.mark.parametrize("way", masks.WAYS)
@pytest.mark.parametrize("mask", [*masks.COMPUTED, *masks.FOLDED], ids=get_name)
def test_hidden_blocks_are_skipped(mask, way):
    net, length = Net(), 1024 if mask in masks.FOLDED else 32768
    assert_skips(masks.attend(net, mask(net, length), length, way))


@pytest.mark.parametrize("length", [1024, 4096, 131072])
@pytest.mark.parametrize("options", [{}, {"left_window_size": 200}], ids=["causal", "window"])
def test_the_attention_operator_skips_blocks_at_any_length(length, options):
    net = Net(opset=25)
    q, k, v = (net.input(name, (1, 2, length, 64), np.float16) for name in "qkv")
    assert_skips(net.model(net.Attention(q, k, v, is_causal=1, **options)))


@pytest.mark.parametrize("mask", [masks.ranges, masks.folded_band], ids=get_name)
def test_a_mask_that_is_given_to_the_attention_operator_skips_blocks(mask):
    net = Net(opset=23)
    assert_skips(masks.attend(net, mask(net, 1024), 1024, "operator"))


def pad_and_attend(length, way, dtype=np.float16):
    net = Net()
    visible = net.And(masks.ranges(net, length), net.input("real", (2, 1, 1, length), np.bool_))
    return masks.attend(net, visible, length, way, dtype)


@pytest.mark.parametrize("way", ["add inf", "add least", "where least"])
def test_padding_from_an_input_leaves_a_causal_mask_its_blocks(way):
    assert_skips(pad_and_attend(32768, way))


@pytest.mark.quick(1)
def test_rows_that_are_all_padding_take_every_key_and_other_batches_skip(device, multiprocessors):
    """One sequence is padded on the left. The other has NaN in values that nothing may read."""
    positions = np.arange(300 if device.simulate else 1024 + 32 * multiprocessors)
    model = pad_and_attend(len(positions), "add least", np.float32)
    inputs = normal_inputs(model)
    inputs["real"] = np.stack([positions >= 70, positions < 250])[:, None, None]
    (expected,) = peer(model, inputs)
    inputs["v"][1, :, -1] = np.nan
    (found,) = device.compile(model).run(inputs).values()
    assert_near([found[0], found[1, :, :64]], [expected[0], expected[1, :, :64]])


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("mask", [*masks.COMPUTED, *masks.FOLDED], ids=get_name)
def test_values(mask, device):
    net, way = Net(), masks.WAYS[len(mask.__name__) % len(masks.WAYS)]
    check_model(masks.attend(net, mask(net, 136), 136, way, np.float32), device, kernels=1)


@pytest.mark.parametrize("way", ["where least", "add least"])
def test_a_row_that_a_finite_fill_hides_wholly_still_takes_every_key(way):
    net = Net()
    row, column = masks.count(net, 300)
    check_model(masks.attend(net, net.Less(column, row), 300, way, np.float32), CPU)


def test_a_mask_with_one_stray_element_stays_in_memory():
    net, visible = Net(), np.tri(256, dtype=np.bool_)
    visible[100, 200] = True
    (spec,), _ = import_and_fuse(masks.attend(net, net.Identity(visible), 256, "add inf"))
    assert scalar.find_loads([spec.score])


CONSTANTS = {
    "ramp": np.arange(-600, 600).reshape(30, 40)[::-1] * 3,
    "stairs": (np.arange(40) + 3) // 7 * -2 + 5,
    "uneven stairs": np.arange(40) ** 2 // 100,
    "band": np.where(abs(np.arange(40) - np.arange(30)[:, None] - 4) < 3, -0.0, 0.0),
    "triangle": np.where(np.tri(30, 40, -5), np.inf, 2.5),
    "corner": np.where(np.tri(30, 40, -29), 1, 0),
    "padding": np.where(np.arange(40) < 33, 0, -np.inf),
    "column": np.where(np.arange(30)[:, None] < 7, -3e38, 1),
}


def test_constants_that_are_built_from_positions_keep_their_bits():
    net, ones = Net(), np.ones((30, 40), np.float32)
    x = net.input("x", ones.shape)
    model = net.model(*(net.Mul(x, each.astype(np.float32)) for each in CONSTANTS.values()))
    assert import_and_fuse(model)[1] == 4 * CONSTANTS["uneven stairs"].size
    for found, each in zip(CPU.compile(model)(ones), CONSTANTS.values()):
        assert found.tobytes() == (ones * each.astype(np.float32)).tobytes()


def test_positions_that_were_not_folded_can_still_decide_a_shape():
    net = Net()
    total = net.ReduceSum(net.Cast(masks.ranges(net, 40), to=7), keepdims=0)
    corner = net.Reshape(net.Slice(net.Add(*masks.count(net, 40)), [1, 1], [2, 2]), [1])
    shape = net.Concat(corner, net.Unsqueeze(net.Div(total, 2), [0]), axis=0)
    check_model(net.model(net.Reshape(net.Relu(net.input("x", [820])), shape)), CPU)


@pytest.mark.parametrize("length", [2**24 + 1, 2**31 + 1])
def test_the_index_of_a_maximum_needs_no_table_at_any_length(length):
    net = Net()
    (spec,), weight_bytes = import_and_fuse(net.model(net.ArgMax(net.input("x", [length]))))
    assert not weight_bytes and len({load.buffer for load in scalar.find_loads(spec.roots)}) == 1


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements"])
def test_indices_that_are_made_from_positions_are_still_checked(op_type):
    net = Net()
    y = getattr(net, op_type)(net.input("x", (38, 40)), net.Sub(*masks.count(net, 40)))
    with pytest.raises(mixr.Error, match="an index that is out of range for the length 38"):
        CPU.compile(net.model(y))
