"""Call a function through `torch.compile`, and compare all that it does with eager PyTorch."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mixr.compiler import lowering
from mixr.pytorch.launch import Launcher


def place_of(device):
    """Return where PyTorch keeps the tensors for one of mixr's devices."""
    return "cpu" if device.simulate or device.target == "cpu" else "cuda"


def compile_for(device, function, dynamic=None, **options):
    options = {"strict": True, "target": device.target} | options
    return torch.compile(function, backend="mixr", dynamic=dynamic, fullgraph=True, options=options)


def copy_exactly(x):
    """Copy a tensor with its strides, its offset and all of its storage."""
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def assert_like_eager(compiled, function, *inputs, tolerance=1e-5):
    """Values, types, strides, aliases and the changes to inputs must all be the same."""
    theirs = tree_map_only(torch.Tensor, copy_exactly, inputs)
    expected, actual = function(*theirs), compiled(*inputs)
    close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True, "check_stride": True}
    torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(inputs, theirs, **close)
    assert list_aliases((inputs, actual)) == list_aliases((theirs, expected))
    return actual


def list_aliases(tree):
    storages = [x.untyped_storage().data_ptr() for x in tree_leaves(tree) if torch.is_tensor(x)]
    return [storages.index(address) for address in storages]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Each test starts with no compiled code and no gradients, and keeps f32 whole on a card."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def programs(monkeypatch):
    """Return a list that gets each program that the back end makes."""
    made, start = [], Launcher.__init__

    def record(self, graph, program, *others):
        made.append(program)
        start(self, graph, program, *others)

    monkeypatch.setattr(Launcher, "__init__", record)
    return made


@pytest.fixture
def compiles(monkeypatch):
    """Return a list that gets an entry for each compile, also one that the disk cache answers."""
    made, make = [], lowering.make_program
    monkeypatch.setattr(lowering, "make_program", lambda *given: made.append(1) or make(*given))
    return made
