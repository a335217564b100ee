"""Whatever is past a limit, or cannot fit in memory, is refused before it takes any."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal
from nets import Net
from onnx import helper
from programs import CPU, ROOT, Graph, check, shell

import mixr
from mixr.dialects import functions
from mixr.dtypes import f32, i32
from mixr.frontend import mlir
from mixr.reference.evaluate import estimate_footprint, evaluate
from mixr.runtime.plan import TensorMapArgument
from mixr.support import limits, memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit and /proc")
T = "!migraphx.shaped<2xf32, 1>"
HUGE = 300_000, 300_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def function(body="", attributes="", type=T, name="f"):
    head = f"func.func @{name}(%x: {type}) -> {type} attributes {{{attributes}}}"
    return f"{head} {{\n{body}\nreturn %x : {type}\n}}\n"


def calls(depth, width):
    def body(i):
        return "\n".join(f"%{j} = call @f{i + 1}(%x) : ({T}) -> {T}" for j in range(width))

    return "".join(function(body(i) * (i < depth), name=f"f{i}") for i in range(depth + 1))


def one_op(kind, shape, **settings):
    g = Graph()
    return g.text(g.op(kind, g.argument(shape, f32), **settings))


def outer_product(reduced):
    g = Graph()
    product = g.dot(g.argument((HUGE[0], 1), f32), g.argument((1, HUGE[1]), f32))
    return g.text(g.reduce_max(g.softmax(product, axis=0), axes=[0]) if reduced else product)


ALIASES = "#a0 = [1]\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60))
MODULES = {
    "lists": (lambda: function(attributes="a = " + "[" * 10**5), "64 levels of nesting"),
    "types": (lambda: function(attributes="a = " + "tuple<" * 10**5), "64 levels of nesting"),
    "regions": (lambda: "module {" * 10**5, "64 levels of nesting"),
    "literals": (lambda: function(attributes="a = dense<" + "[" * 10**5), "64 levels of nesting"),
    "calls": (lambda: calls(70, 1), "chain of calls has more than 64"),
    "call tree": (lambda: calls(40, 2), "@f0, with its calls inlined, has more than 100,000"),
    "aliases": (lambda: ALIASES + function(attributes="a = #a60"), "10,000 aliases"),
    "items": (lambda: function(attributes=f"a = [{'1,' * 6 * 10**6}1]"), "5,000,000 list items"),
    "rank": (lambda: function(type=f"!migraphx.shaped<{'1x' * 10**6}f32>"), "24 axes"),
    "elements": (
        lambda: function(type="!migraphx.shaped<2x999999999999xf32, 0x0>"),
        "776 elements",
    ),
    "gaps": (lambda: function(type="!migraphx.shaped<2xf32, 999999999999>"), "776 elements"),
    "integers": (lambda: function(attributes="a = 1 : i9999999999"), "wider than any integer"),
    "taps": (lambda: one_op("resize", [4], sizes=[2**30]), "table of taps for axis 0"),
}


@pytest.mark.parametrize("case", MODULES)
def test_a_module_past_a_limit(case):
    text, complaint = MODULES[case]
    message = refusal("mixr compile - --target cpu", text())
    assert message.startswith("<stdin>") and complaint in message


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize(
    "line, complaint",
    [
        ("mixr-opt /dev/zero", "/dev/zero: error: this file has more than 268,435,456 bytes"),
        ("truncate -s 50G m.mlir; mixr-opt m.mlir", "m.mlir: error: this file has more than"),
        ("(echo // 🙂; head -c 250M /dev/zero) | mixr-opt", "bytes, not all of them ASCII"),
        ("ln -s /dev/zero m.onnx; mixr run m.onnx", "m.onnx: error: this file has more than"),
        (
            "yes '%1 = migraphx.abs %0 : <2xf32, 1> -> <2xf32, 1>' | head -n 2000000 | mixr-opt",
            "100,000 graph ops",
        ),
    ],
)
def test_a_huge_file_is_refused_within_a_gigabyte(line, complaint, tmp_path):
    done = shell(
        f"unset OPENBLAS_NUM_THREADS; ulimit -v 1000000; set +o pipefail; {line}", cwd=tmp_path
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and complaint in done.stderr


@pytest.mark.slow
@on_linux
def test_small_runs_work_under_a_cap_of_2_gb():
    lines = [
        "unset OPENBLAS_NUM_THREADS",
        "ulimit -v 2000000",
        "mixr verify examples/attention.mlir --target cpu",
        "mixr-gen --operation gemm -t f16 -m 64 -n 64 -k 64 --arch gfx90a -pv | mixr-driver -c | mixr-runner",
    ]
    done = shell(" && ".join(lines))
    assert done.returncode == 0 and done.stdout.endswith("[1 1 1]\n"), done.stderr


def loops(depth):
    def value(name):
        return helper.make_empty_tensor_value_info(name)

    def body(level):
        names = [f"{role}{level}" for role in ("trip", "going", "state", "next")]
        node = helper.make_node("Neg", names[2:3], names[3:])
        if level:
            node = helper.make_node("Loop", ["t1", "", names[2]], names[3:], body=body(level - 1))
        return helper.make_graph(
            [node], "body", [*map(value, names[:3])], [*map(value, names[1::2])]
        )

    net = Net()
    return net.model(net.Loop(np.int64(4), "", net.input("x", [2]), body=body(depth)))


def function_tree(depth):
    net = Net()
    model = net.model(net.F0(net.input("x", [2]), domain="ours"))
    for i in range(depth):
        inner = {"op_type": f"F{i + 1}", "domain": "ours"} if i + 1 < depth else {"op_type": "Neg"}
        nodes = [helper.make_node(inputs=[a], outputs=[b], **inner) for a, b in ("xy", "yz")]
        model.functions.append(helper.make_function("ours", f"F{i}", ["x"], ["z"], nodes, []))
    return model


def node(op_type, shape, *inputs, **attributes):
    net = Net()
    return net.model(getattr(net, op_type)(net.input("x", shape), *inputs, **attributes))


MODELS = {
    "loops": (lambda: loops(10), "model has more than 100,000"),
    "functions": (lambda: function_tree(40), "functions inlined, has more than 100,000"),
    "chain": (lambda: function_tree(70), "64 levels of nesting"),
    "rank": (lambda: node("Relu", [1] * 40), "24 axes"),
    "elements": (lambda: node("Expand", [1], [2**30, 2**30]), "776 elements"),
    "pool": (lambda: node("MaxPool", [1, 1, 2**32], kernel_shape=[9]), "table of positions"),
    "pad": (lambda: node("Pad", [4], [0, 2**35], mode="edge"), "table of positions"),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_past_a_limit(case):
    model, complaint = MODELS[case]
    onnx.save(model(), "m.onnx")
    message = refusal("mixr compile m.onnx --target cpu")
    assert message.startswith("m.onnx") and complaint in message


@pytest.mark.parametrize(
    "line, text, purpose",
    [
        ("mixr run - --target cpu", lambda: one_op("relu", HUGE), "running @test needs 671 GiB"),
        ("mixr perf - --target cpu", lambda: outer_product(False), "running @test needs 335 GiB"),
        ("mixr verify - --target sm_80 --simulate", lambda: outer_product(True), "needs"),
        ("mixr-runner", lambda: pipe("mixr-gen - -ph", one_op("relu", HUGE)), "harness's buffers"),
    ],
)
def test_a_shape_that_cannot_fit_is_refused_before_it_is_allocated(
    line, text, purpose, monkeypatch
):
    monkeypatch.setattr(memory, "find_available_bytes", lambda: 8 << 30)
    message = refusal(line, text())
    assert message.startswith("<stdin>:") and purpose in message and "8 GiB is available" in message


def test_the_api_refuses_what_cannot_fit(monkeypatch):
    monkeypatch.setattr(memory, "find_available_bytes", lambda: 8 << 30)
    column = np.ones((HUGE[0], 1), np.float32)
    with pytest.raises(mixr.Error, match="a call of this program needs 335 GiB"):
        mixr.compile(outer_product(False), "cpu")(column, column.T)
    g = Graph()
    total = g.text(g.reduce_sum(g.argument(HUGE, f32), axes=[0, 1]))
    with pytest.raises(mixr.Error, match="a copy of arg0 needs 335 GiB"):
        mixr.compile(total, "cpu")(np.broadcast_to(np.float32(1), HUGE))
    g = Graph()
    spread = g.broadcast(g.argument((1, 1), f32), HUGE)
    with pytest.raises(mixr.Error, match="against the float64 reference needs"):
        mixr.verify(g.text(g.reduce_sum(g.abs(spread), axes=[0])), target="cpu")


def test_a_huge_splat_takes_no_memory_and_prints_as_it_was():
    literal = "dense<1> : tensor<300000x300000xi32>"
    text = f"""func.func @f(%x: {T}) -> !migraphx.shaped<300000x300000xf32, 300000x1> {{
      %i = migraphx.literal ({literal}) : <300000x300000xi32, 0x0>
      %y = migraphx.gather %x, %i {{axis = 0}} : <2xf32, 1>, <300000x300000xi32, 0x0>
        -> <300000x300000xf32, 300000x1>
      return %y : !migraphx.shaped<300000x300000xf32, 300000x1>
    }}"""
    assert literal in pipe("mixr-opt", text) and len(mixr.compile(text, "sm_90a").kernels) == 1


def test_a_tensor_of_the_highest_rank(device):
    g, rank = Graph(), limits.RANK.maximum
    x = g.argument([2, 3, *[1] * (rank - 4), 4, 5], f32)
    y = g.softmax(g.dot(g.swap(x), g.abs(x)), axis=1)
    y = g.gather(g.transpose(y, *reversed(range(rank))), g.literal([3, 0], i32), axis=0)
    check(g.text(g.reduce_sum(y, axes=[1])), device)


@pytest.mark.slow
def test_a_long_chain_compiles_and_verifies():
    g = Graph()
    x = y = g.argument((4, 4), f32)
    for _ in range(400):
        y = g.swap(g.reshape(g.max(g.neg(y), x), 4, 4))
    check(g.text(y), CPU)


def _tree(g, x):
    values = [g.argument((6, 10), f32) for _ in range(600)]
    while values[1:]:
        values.append(g.add(values.pop(0), values.pop(0)))
    return values


def _shuffles(g, x):
    for shape in [(4, 15), (12, 5), (6, 10)] * 20:
        x = g.reshape(g.swap(x), *shape)
    return [x]


def _stencil(g, x):
    x = g.reshape(x, 60)
    for n in range(60, 10, -1):
        x = g.max(*(g.slice(x, axes=[0], starts=[i], ends=[n - 1 + i]) for i in (0, 1)))
    return [x]


def _concat(g, x):
    return [g.concat(*(g.argument((i % 3, 10), f32) for i in range(600)), axis=0)]


def _epilogue(g, x):
    product = g.dot(g.argument((64, 64)), g.argument((64, 64)))
    return [g.add(product, g.full(i, product)) for i in range(100)]


@pytest.mark.slow
@pytest.mark.parametrize("results", [_tree, _shuffles, _stencil, _concat, _epilogue])
def test_no_kernel_grows_with_the_graph(results):
    g = Graph()
    text = g.text(*results(g, g.argument((6, 10), f32)))
    assert len(check(text, CPU).kernels) > 2
    for launch in mixr.compile(text, "sm_90a")._plan.launches:
        assert sum(128 if isinstance(x, TensorMapArgument) else 8 for x in launch.arguments) < 4096


@pytest.mark.parametrize("results", [_tree, _concat, _epilogue])
def test_the_largest_kernels_fit_a_launch(results, gpu):
    g = Graph()
    check(g.text(*results(g, g.argument((6, 10), f32))), gpu)


def test_the_reference_frees_what_it_is_done_with_and_knows_what_it_needs():
    g, x = Graph(), np.ones((256, 256), np.float32)
    y = g.argument(x.shape, f32)
    for _ in range(100):
        y = g.neg(y)
    chain = functions.select(mlir.parse(g.text(y)))
    tracemalloc.start()
    evaluate(chain, [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < estimate_footprint(chain) < 8 * 8 * x.size


@pytest.mark.parametrize(
    "files, mebibytes",
    [
        ({}, 3000),
        ({"proc/self/limits": "Max address space   1073741824  1073741824 bytes"}, 1000),
        (
            {"sys/fs/cgroup/a/memory.max": str(600 << 20), "sys/fs/cgroup/a/b/memory.max": "max"},
            500,
        ),
        ({"sys/fs/cgroup/memory/c/memory.limit_in_bytes": str(900 << 20)}, 700),
    ],
)
def test_the_memory_that_is_available(files, mebibytes, tmp_path):
    machine = {
        "proc/meminfo": f"MemAvailable:  {2000 << 10} kB\nSwapFree: {1000 << 10} kB",
        "proc/self/status": f"VmSize:\t{24 << 10} kB\nVmData:\t8 kB",
        "proc/self/limits": "Max address space   unlimited  unlimited bytes",
        "proc/self/cgroup": "4:memory:/c\n0::/a/b",
        "sys/fs/cgroup/a/memory.stat": f"anon {100 << 20}\nfile {400 << 20}",
        "sys/fs/cgroup/memory/c/memory.stat": f"total_rss {200 << 20}",
    }
    for name, text in (machine | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert memory.find_available_bytes(tmp_path) == mebibytes << 20


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/limits.md").read_text()
    for most in (each.maximum for each in vars(limits).values() if isinstance(each, limits.Limit)):
        assert f"{most:,}" in page or f"2^{most.bit_length() - 1}" in page, most
