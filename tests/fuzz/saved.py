"""Saved programs: files with bytes or entries changed, and plans with any JSON in any field."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
from nets import Net

import mixr
from fuzz.common import WILD, damaged
from mixr.runtime import saved

X = np.arange(16 * 64, dtype=np.float32).reshape(16, 64) % 5
ODD = [
    None,
    True,
    1.5,
    "",
    "f16",
    "constant",
    "../x",
    [],
    {},
    [[]],
    [1],
    {"buffer": 1},
    10**30,
    *WILD,
]


@cache
def program(target, shape=X.shape):
    net = Net()
    y = net.Softmax(net.MatMul(net.input("x", shape), net.weight(64, 32)))
    made = mixr.compile(net.model(y), target, precision=None if target == "cpu" else "fp16")
    made.save("whole.mixr")
    return Path("whole.mixr").read_bytes(), made(X) if target == "cpu" else None


def _entries(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _write(entries, sealed=False):
    with zipfile.ZipFile("m.mixr", "w") as archive:
        for name, data in entries.items():
            if not sealed or name != saved.CHECKSUM:
                archive.writestr(name, data)
        if sealed:
            archive.writestr(saved.CHECKSUM, saved.compute_checksum(archive))


def mutation(random):
    """What still loads must give the same bits."""
    data, expected = program("cpu")
    if (chance := random.random()) < 0.15:  # The order of the entries does not count.
        entries = _entries(data)
        _write({name: entries[name] for name in random.sample(sorted(entries), len(entries))})
    elif chance < 0.65:
        Path("m.mixr").write_bytes(damaged(data, random))
    else:
        entries = _entries(data)
        name, other = random.choices(sorted(entries), k=2)
        entries[name] = random.choice([damaged(entries[name], random), entries[other], None])
        _write({name: data for name, data in entries.items() if data is not None})
    np.testing.assert_equal(mixr.load("m.mixr")(X), expected)


def _places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from _places(item)


def grammar(random):
    """With a checksum that matches. It is for a GPU, so that nothing runs unless it is simulated."""
    entries = _entries(program("sm_90a", random.choice([X.shape, ("rows", 64)]))[0])
    manifest = json.loads(entries["program.json"])
    for _ in range(random.choice([1, 1, 2])):
        places = list(_places(manifest))
        (holder, key), (other, its) = random.choices(places, k=2)
        if random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(random.choice([random.choice(ODD), other[its]])))
    _write(entries | {"program.json": json.dumps(manifest)}, sealed=True)
    loaded = mixr.load("m.mixr", simulate=random.random() < 0.02)
    assert all(isinstance(name, str) for name in loaded.input_names + loaded.output_names)
    assert all(isinstance(kernel.assembly, str) for kernel in loaded.kernels)
    assert len(loaded.infer_outputs(X.shape)) == len(loaded.outputs)
