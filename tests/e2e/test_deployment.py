"""Models, inputs and outputs come in the forms that a deployment has them in."""

import gc

import ml_dtypes
import numpy as np
import onnx
import pytest
from nets import Net
from programs import CPU, shell

import mixr
import mixr.onnx_backend
from mixr.runtime.cpu import device as cpu_device
from mixr.runtime.dlpack import DLTensor

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def negation(shape=X.shape, dtype=np.float32):
    net = Net()
    x = net.input("x", shape, dtype)
    net.nodes += (onnx.helper.make_node(op, [x], [y]) for op, y in (("Neg", "y"), ("Abs", "z")))
    return net.model("y", "z")


def test_a_model_is_read_from_bytes_and_under_any_name(tmp_path):
    (path := tmp_path / "weights.bin").write_bytes(data := negation().SerializeToString())
    for source in data, path:
        assert (CPU.compile(source)(X)[0] == -X).all()
    assert mixr.verify(data, target="cpu").passed
    assert "migraphx.neg" in shell(f"mixr-opt {path}").stdout
    with pytest.raises(mixr.Error, match="these bytes are not a whole ONNX model"):
        CPU.compile(data[:30])


def test_an_input_with_an_initializer_may_be_overridden(no_compiler):
    net = Net()
    model = net.model(net.Mul(net.input("x", ["n", 3]), np.ones(3, np.float32)))
    net.input(name := model.graph.initializer[0].name, [3])
    model.graph.input.append(net.inputs[-1])
    program = CPU.compile(model)
    assert program.input_names == ["x"]
    for factors in {}, {name: X[0]}, {name: X[1]}, {}:
        (y,) = program.run({"x": X} | factors).values()
        assert (y == X * factors.get(name, 1)).all()
        if factors:
            no_compiler()


@pytest.mark.quick(2)
@pytest.mark.parametrize("shape", [X.shape, ("n", 3)])
def test_outputs_go_into_the_callers_arrays(shape, device):
    y = np.zeros((3, 3), np.float32)
    found = device.compile(negation(shape)).run({"x": -X}, out={"y": y[1:]})
    assert y.tolist() == [[0, 0, 0], *X.tolist()] and np.shares_memory(found["y"], y)
    assert (found["z"] == X).all()


@pytest.mark.parametrize(
    "out, message",
    [
        ({"y": np.zeros((2, 3))}, "result y must be float32 with shape"),
        ({"y": np.zeros((3, 2), np.float32).T}, r"with strides \(3, 1\), but has \(1, 2\)"),
        ({"y": np.broadcast_to(X, X.shape)}, "must be an array that can be written"),
        ({"y": [*map(list, X)]}, "must be an array that can be written"),
        ({"y": X}, "shares its memory"),
        (dict.fromkeys("yz", X.copy()), "result z shares its memory"),
        ({"w": X}, "out must be a dict of arrays for some of y, z"),
    ],
)
def test_an_output_that_cannot_be_written_in_place_is_refused(out, message):
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(negation()).run({"x": X}, out=out)


class OnlyDLPack:
    """NumPy exports no bf16, so this relabels a capsule of 16-bit integers."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self):
        if self._array.dtype != ml_dtypes.bfloat16:
            return self._array.__dlpack__()
        DLTensor.of(capsule := self._array.view(np.uint16).__dlpack__()).code = 4
        return capsule


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(3, 2), ("n", 2)])
def test_host_tensors_come_by_dlpack(shape, dtype):
    program, y = CPU.compile(negation(shape, dtype)), np.zeros((3, 2), dtype)
    found = program.run({"x": OnlyDLPack(X.astype(dtype).T)}, out={"y": OnlyDLPack(y)})
    assert (y == -X.T).all()
    del y
    gc.collect()
    assert found["y"].dtype == dtype and (found["y"] == -X.T).all()


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "dtype, given, notice",
    [
        (np.float32, X / np.float64(3), "is rounded from float64 to float32"),
        (np.int32, X.astype(np.int64), "is converted from int64 to int32"),
        (np.int32, X.astype(np.int64) << 40, None),
        (np.int32, X.astype(np.uint32) - 1, None),
        (np.float16, X / 3, None),
        (np.float16, X * np.float64(1e5), None),
    ],
)
def test_an_input_file_is_converted_if_nothing_is_lost(dtype, given, notice, tmp_path):
    onnx.save(negation(dtype=dtype), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", given)
    done = shell("mixr run m.onnx --target cpu --inputs x.npy --outputs y.npz", cwd=tmp_path)
    assert (done.returncode == 0) == bool(notice) and (notice or "must be") in done.stderr
    assert not notice or (np.load(tmp_path / "y.npz")["y"] == -given.astype(dtype)).all()


def test_the_backend_says_what_it_can_run():
    net = Net()
    assert not mixr.onnx_backend.is_compatible(net.model(net.Det(net.input("x", (2, 2)))))
    assert mixr.onnx_backend.is_compatible(model := negation())
    assert not mixr.onnx_backend.is_compatible(model, "TPU")
    (y,) = mixr.onnx_backend.run_node(model.graph.node[0], [X], "CPU", [(X.dtype, X.shape)])
    assert (y == -X).all()


@pytest.mark.parametrize("to, dtype", [("i8", np.int8), ("f32", np.float32)])
def test_a_convert_may_extend_by_zeros(to, dtype):
    program = CPU.compile(f"""
        func.func @widen(%x: !migraphx.shaped<4xi4, 1>) -> !migraphx.shaped<4x{to}, 1> {{
          %y = migraphx.convert zero_extend %x : <4xi4, 1> to <4x{to}, 1>
          return %y : !migraphx.shaped<4x{to}, 1>
        }}""")
    (y,) = program(np.array([-8, -1, 0, 7], ml_dtypes.int4))
    assert y.dtype == dtype and y.tolist() == [8, 15, 0, 7]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_program_has_its_own_count_of_threads(threads, tmp_path, monkeypatch):
    asked, pool_of = [], cpu_device.pool_of
    monkeypatch.setattr(cpu_device, "pool_of", lambda count: asked.append(count) or pool_of(count))
    CPU.compile(negation(), threads=2).save(path := tmp_path / "p.mixr")
    for program in (
        CPU.compile(negation(("n", 3)), threads=threads),
        mixr.load(path, threads=threads),
    ):
        assert (program(X)[0] == -X).all()
    assert set(asked) == {threads}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"threads": 0}, "threads must be an integer"),
        ({"device": 0}, "names a GPU, but the target"),
    ],
)
def test_a_wrong_device_or_count_of_threads_is_refused(options, message):
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(negation(), **options)
