"""Recurrent modules compile whole under mixr's back end, and under no other."""

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch_calls import assert_like_eager, fresh_dynamo, programs  # noqa: F401

from mixr.runtime.staged.program import find_stages

MODULES = {
    "lstm": lambda: nn.LSTM(6, 5, batch_first=True),
    "stacked": lambda: nn.LSTM(6, 5, 2, bias=False, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(6, 5),
    "relu": lambda: nn.RNN(6, 5, nonlinearity="relu"),
}


def compile_whole(function, dynamic=None, **options):
    options |= {"strict": True}
    return torch.compile(function, backend="mixr", fullgraph=True, dynamic=dynamic, options=options)


@pytest.mark.slow
@pytest.mark.few(1)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_a_loop_for_all_lengths(name, programs):  # noqa: F811
    module = MODULES[name]().eval()
    compiled = compile_whole(module, dynamic=True)
    for shape in (9, 7, 6), (4, 11, 6):
        assert_like_eager(compiled, module, torch.randn(shape))
    assert len(programs) == 1 and find_stages(programs[0])


@pytest.mark.slow
def test_a_state_is_updated_and_frozen_weights_work():
    layers = nn.GRU(6, 5).eval()

    def step(x, state):
        y, last = layers(x, state)
        state.copy_(last)
        return y + 1

    assert_like_eager(compile_whole(step, freeze=True), step, torch.randn(9, 6), torch.randn(1, 5))


@pytest.mark.slow
def test_a_packed_sequence_and_autocast_run_in_pytorch():
    module, x = nn.LSTM(6, 5).eval(), torch.randn(4, 2, 6)
    compiled = torch.compile(module, backend="mixr")
    packed = nn.utils.rnn.pack_padded_sequence(x, [4, 2])
    torch.testing.assert_close(compiled(packed)[1], module(packed)[1])
    module = nn.GRU(6, 5).eval()
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="is under autocast"):
        torch.testing.assert_close(torch.compile(module, backend="mixr")(x), module(x))


@pytest.mark.parametrize("dropout, reason", [(0, "needs gradients"), (0.5, "has dropout")])
def test_a_layer_never_falls_back_in_silence(dropout, reason):
    module, x = nn.GRU(6, 5, 2, dropout=dropout), torch.randn(3, 2, 6)
    with torch.set_grad_enabled(not dropout):
        with pytest.raises(BackendCompilerFailed, match=f"this recurrent layer {reason}"):
            torch.compile(module, backend="mixr", options={"strict": True})(x)
        with pytest.warns(UserWarning, match=f"this recurrent layer {reason}"):
            torch.compile(module, backend="mixr")(x)


def test_other_back_ends_are_left_as_they_were():
    module, x, graphs = nn.LSTM(6, 5), torch.randn(3, 2, 6), []
    with torch.enable_grad(), pytest.raises(BackendCompilerFailed):
        compile_whole(module)(x)
    torch.compile(lambda x: module(x), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert not graphs and not torch._dynamo.config.allow_rnn
