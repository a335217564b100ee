"""rocMLIR's command lines, with the tools renamed."""

import numpy as np
import pytest
from commands import pipe, printed, refusal, run, runner
from programs import Graph, shell

from mixr import targets
from mixr.runtime.gpu import find_card

PASSED = "[1 1 1]\n"


def biased_attention():
    """The bias comes first among the arguments, so a wrong binding shows."""
    g = Graph()
    bias, q, k, v = (g.argument((1, 2, 40, 40)) for _ in range(4))
    scores = g.dot(q, g.swap(k))
    scores = g.add(g.mul(scores, g.full(0.125, scores)), bias)
    text = g.text(g.relu(g.dot(g.softmax(scores, axis=3), v)))
    marks = 'attributes {arch = "gfx90a:sramecc+:xnack-", kernel = "mixr", num_cu = 110 : i64}'
    return text.replace("> {\n", f"> {marks} {{\n", 1)


def stages(target):
    return [
        f"mixr-gen -fut test --arch {target} --clone-harness -",
        "mixr-driver -kernel-pipeline=migraphx",
        "mixr-driver -host-pipeline=migraphx,highlevel",
        "mixr-gen -ph -rand 1 -rand_type float -fut test_wrapper -absDiff_threshold 7e-03"
        " -relDiff_threshold 7e-03 -RMS_threshold 5e-03 --verifier clone -",
        "mixr-driver -host-pipeline mhal -kernel-pipeline full",
    ]


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["cpu", "sm_90a", "sm_80", "gfx90a", "gfx942", "gfx1100"])
def test_the_whole_pipe_in_a_shell(target):
    last = "mixr-runner --shared-libs=ignored.so --entry-point-result=void"
    done = shell(" | ".join([*stages(target), last]), biased_attention())
    assert (done.returncode, done.stdout) == (0, PASSED), done.stderr
    simulated = target != "cpu" and find_card(targets.get_target(target)) is None
    assert done.stderr.count("\n") == done.stderr.count("in the simulator") == simulated


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["cpu", "sm_90a", "sm_80", "gfx90a:sramecc+:xnack-"])
def test_each_stage_does_its_own_share(target):
    marks = ["mhal.launch", "kernel.attention", "host.verify", "host.launch"]
    shares = [[1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]
    text = biased_attention()
    for stage, share in zip(stages(target), shares):
        text = pipe(stage, text)
        assert [text.count(mark) for mark in marks] == share, stage
        assert text.count("migraphx.softmax") >= 1, "the reference is never lowered"
        assert pipe("mixr-opt", text) == text
        if "-ph" not in stage:
            assert pipe(stage, text) == text
    assert pipe("mixr-opt -mlir-print-op-generic | mixr-opt", text) == text
    assert f"v1:{target.partition(':')[0]}:attention" in text


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "line",
    [
        "mixr-gen -pv -arch T -",
        "mixr-gen -fut test -arch T -clone-harness -ph -verifier clone -",
        "mixr-driver -kernel-pipeline migraphx,highlevel | mixr-gen - -pv | mixr-driver -arch T -c",
        "mixr-driver -c -targets T | mixr-gen -fut test_wrapper -verifier=clone -",
        "mixr-driver -kernel-pipeline highlevel | mixr-gen -fut test -arch T -clone-harness -"
        " | mixr-gen -fut test -pv - | mixr-opt -convert-linalg-to-loops -lower-affine",
        "mixr-driver -kernel-pipeline migraphx-linalg | mixr-driver -host-pipeline"
        " partition,highlevel -targets T | mixr-gen -ph -fut test -verifier clone -"
        " | mixr-driver -host-pipeline mhal,runner -kernel-pipeline gpu,binary --verify-passes",
    ],
)
def test_stages_in_other_orders(line, device):
    line = line.replace(" T", f" {device.target}").replace("mixr-gen", "mixr-gen -rand 1")
    assert pipe(f"{line} | {runner(device)} -O2", biased_attention()) == PASSED


T = "!migraphx.shaped<4xf32, 1>"


def module(*parts):
    return "\n".join(parts).replace("TYPE", T)


def pair(name, attributes="", first="add"):
    return f"""
    func.func private @{name}(%a: TYPE {{mhal.read_access}}, %b: TYPE {{func.read_access}})
        -> (TYPE {{mhal.write_access}}, TYPE) attributes {{{attributes}}} {{
      %0 = migraphx.{first} %a, %b : TYPE, TYPE -> TYPE
      %1 = migraphx.sub %a, %b : TYPE, TYPE -> TYPE
      return %0, %1 : TYPE, TYPE
    }}"""


def clone(first="add"):
    kernel = pair("f", "rock.kernel, original_func = @f", first)
    return f'module @__xmodule_ attributes {{mhal.arch = "cpu", mhal.module}} {{{kernel}}}'


LAUNCHES = """
    func.func @f_wrapper(%a: TYPE, %b: TYPE) -> (TYPE, TYPE) {
      %token, %r:2 = mhal.launch @f (%a, %b) : (TYPE, TYPE) -> (TYPE, TYPE)
      mhal.await %token : !mhal.token
      return %r#0, %r#1 : TYPE, TYPE
    }"""
CALLS = """
    func.func @f_wrapper(%a: TYPE, %b: TYPE) -> (TYPE, TYPE) {
      %r:2 = call @f(%a, %b) : (TYPE, TYPE) -> (TYPE, TYPE)
      return %r#0, %r#1 : TYPE, TYPE
    }"""
REORDERS = LAUNCHES.replace("%r#0, %r#1", "%r#1, %r#0").replace("@f (%a, %b)", "@f (%b, %a)")
INTEGERS = "mixr-gen -rand 1 -pv -pi -pr -"


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["", "-fut f", "-fut f_wrapper"])
@pytest.mark.parametrize(
    "form",
    [
        lambda first: module(pair("f"), LAUNCHES, clone(first)),
        lambda first: module(pair("f"), CALLS, clone(first)),
        lambda first: module(pair("f", 'rock.arch = "cpu"', first), pair("f_cpu_host")),
    ],
    ids=["launch", "call", "cpu_host"],
)
def test_a_written_harness_runs_its_kernel_against_its_reference(form, name):
    output = pipe(f"{INTEGERS} {name} | mixr-driver -c | mixr-runner", form("add"))
    a, b, total, difference = printed(output)
    assert output.startswith(2 * PASSED)
    assert (total == a + b).all() and (difference == a - b).all()

    wrong = pipe(f"mixr-gen -pv -print-verify-results=off {name} - | mixr-driver -c", form("mul"))
    outcome = run("mixr-runner", wrong)
    assert (outcome.status, outcome.out) == (1, "[0 1 0]\n" + PASSED)


def test_a_wrapper_that_does_more_takes_the_target_of_its_kernel():
    text = module(pair("f"), REORDERS, clone().replace('"cpu"', '"sm_90a"'))
    lowered = pipe(f"{INTEGERS} | mixr-driver -c", text)
    a, b, difference, total = printed(pipe("mixr-runner --simulate", lowered))
    assert (total == a + b).all() and (difference == b - a).all()
    assert 'mixr.target = "cpu"' not in lowered


@pytest.mark.parametrize("first", ["", "mixr-gen -clone-harness -arch cpu -fut main - |"])
def test_a_function_named_main(first):
    output = pipe(
        f"{first} {INTEGERS} -fut main | mixr-driver -c | mixr-runner", module(pair("main"))
    )
    assert output.startswith(2 * PASSED) and len(printed(output)) == 4


def test_without_fut_every_uncalled_function_runs():
    text = module(
        """func.func @constant() -> TYPE {
          %0 = migraphx.literal(dense<[1.0, 2.5, 0x7FC00000, -0.0]> : tensor<4xf32>) : TYPE
          return %0 : TYPE
        }
        func.func @same(%a: TYPE) -> TYPE { return %a : TYPE }
        func.func @twice(%a: TYPE) -> TYPE {
          %0:2 = call @f(%a, %a) : (TYPE, TYPE) -> (TYPE, TYPE)
          return %0#0 : TYPE
        }""",
        pair("f"),
    )
    line = (
        "mixr-driver -kernel-pipeline highlevel | mixr-gen -ph -pr - | mixr-driver -c | mixr-runner"
    )
    lines = pipe(line, text).splitlines()
    assert lines[1::2] == ["[1,  2.5,  nan,  -0]", "[0.5,  -1,  0.75,  0.5]", "[1,  -2,  1.5,  1]"]
    assert lines[0].startswith("Unranked Memref base@ = 0x")
    assert lines[0].endswith(" rank = 1 offset = 0 sizes = [4] strides = [1] data = ")


def filled(flags, dtype="f32", op="abs", **settings):
    g = Graph()
    x = g.argument([3], dtype)
    text = g.text(g.op(op, x, **settings))
    return printed(pipe(f"mixr-gen -ph -pi -pr {flags} - | mixr-runner -arch cpu", text))


DRAWS = np.array([1804289383, 846930886, 1681692777])


@pytest.mark.parametrize(
    "flags, dtype, expected",
    [
        ("", "f16", [0.5, -1, 0.75]),
        ("-rand fixed -rand_min 3 -rand_max 9", "i8", [1, -1, 2]),
        ("-rand none", "f32", [1, 1, 1]),
        ("-rand none -rand_type float", "f32", [0.1] * 3),
        ("-rand 1", "f32", DRAWS % 10 - 5),
        ("-rand=1 -rand_min_int 1 -rand_max_int 1024", "i32", DRAWS % 1023 + 1),
        ("--rand 1 --rand_type=float", "f32", DRAWS / (2**31 - 1)),
        ("-rand 1 -rand_type float -rand_min -2 -rand_max 2", "f32", DRAWS / 2**29 - 2),
        ("-rand 1 -rand_type float", "i32", [0, 0, 0]),
        ("-rand 1 -rand_type float -rand_min 3 -rand_max 3", "f32", [0.3] * 3),
        ("-rand 1 -rand_type float -rand_type_int_for_inputs=0", "f32", DRAWS % 10 - 5),
    ],
)
def test_inputs_are_those_of_rocmlir(flags, dtype, expected):
    np.testing.assert_allclose(filled(flags, dtype)[0], expected, rtol=1e-5)


def test_a_packed_argument_is_filled_by_nibbles():
    assert filled("", "i8", "unpack", axis=0)[1].tolist() == [1, -1, 2, 1, -1, 2]


def test_gaps_of_a_result_are_counted_and_keep_their_fill():
    text = """func.func @f(%a: !migraphx.shaped<2x2xf32, 2x1>) -> !migraphx.shaped<2x2xf32, 4x1> {
      %0 = migraphx.neg %a : <2x2xf32, 2x1> -> <2x2xf32, 4x1>
      return %0 : !migraphx.shaped<2x2xf32, 4x1>
    }"""
    output = pipe("mixr-gen -pv -pr -rand none -print-verify-results=always - | mixr-runner", text)
    assert "relDiff = 0     : 8/8 (100.000000%)" in output
    assert printed(output)[0].tolist() == [-1, -1, 1, 1, -1, -1, 1, 1]


@pytest.mark.parametrize(
    "flags, verdict",
    [
        ("", "[0 1 0]"),
        ("-RMS_threshold 1", "[1 1 0]"),
        ("-RMS_threshold 1 -relDiff_threshold 2 -absDiff_threshold 2.9", "[1 0 1]"),
        ("-RMS_threshold 1 -relDiff_threshold 2 -absDiff_threshold 3", "[1 1 1]"),
        ("-comparator=allclose -atol 0.5 -rtol 1", "[0 0 0]"),
        ("-comparator=allclose -atol 1 -rtol 1", "[1 1 1]"),
    ],
)
def test_each_threshold_decides_its_own_place(flags, verdict):
    """At worst, the kernel gives -1 * -1 where the reference gives -1 + -1."""
    text = pipe(f"mixr-gen -pv {flags} -", module(pair("f"), LAUNCHES, clone("mul")))
    outcome = run("mixr-runner", text)
    assert outcome.out.splitlines()[-2] == verdict
    assert outcome.status == ("0" in verdict) == ("Histogram" in outcome.out)


def test_a_scheduled_function_is_not_run_for_another_target():
    text = pipe("mixr-gen -pv - | mixr-driver -c -arch cpu", module(pair("f")))
    for line in "mixr-driver -c -arch sm_90a", "mixr-runner -arch sm_90a --simulate":
        assert "already scheduled for cpu" in refusal(line, text)


def test_output_goes_to_a_file_only_when_it_is_whole(tmp_path):
    path = tmp_path / "out.mlir"
    assert pipe(f"mixr-driver -c -arch cpu -o {path}", module(pair("f"))) == ""
    before = path.read_text()
    refusal(f"mixr-driver -c -arch gfx0 -o {path}", module(pair("f")))
    assert "host.launch" in before and path.read_text() == before
