"""`mixr explain`, the pages of `--html`, and names that try to be more than text."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, run
from mutations import lowered, two_layers
from nets import Net
from programs import Graph

from mixr.dtypes import f32
from mixr.frontend import mlir

HOSTILE = '</pre></title><img src=x onerror="document.title=1"><script>1</script>\x1b[2J\u202e\nPASS ../../x'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def explained(text, target="cpu"):
    return json.loads(pipe(f"mixr explain - --target {target} --json", text))["functions"][0]


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["cpu", "neon", "sm_90a", "gfx942"])
def test_each_kernels_ops_tiles_limits_and_stages(target):
    report = explained(text := two_layers("f16"), target)
    for kernel in report["kernels"]:
        for op in kernel["ops"]:
            assert op["op"] in text.splitlines()[int(op["place"].split(":")[1]) - 1]
        assert [op["op"] for op in kernel["ops"]].count("migraphx.dot") == 1
        assert kernel["tiles"]["block_m"] == kernel["tiles"]["rows"] > 0
        assert 0 < kernel["registers"] <= 512 and kernel["shared_bytes"]
        assert kernel["operations"] == 2 * 40 * 288 * 288
        assert target == "neon" or kernel["roofline_microseconds"] > 0
    stages = {stage["pass"]: stage["ir"] for stage in report["stages"]}
    assert len(report["kernels"]) == stages["fuse"].count("kernel.contract") == 2
    assert "migraphx.dot" in stages["input"] and "host.launch" in stages["schedule"]
    mlir.parse(stages["plan-memory"])


def test_the_text_has_the_start_of_each_stage_or_all_of_it():
    short, whole = (
        pipe(f"mixr explain - --target gfx942 {x}", two_layers("f16")) for x in ("", "--ir")
    )
    assert "IR after fuse:" in short and "which --ir prints" in short and "shared memory" in short
    assert "which --ir prints" not in whole and "host.launch" in whole


def stops(after):
    g = Graph()
    y = g.dot(g.argument((64, 40), f32), g.argument((40, 300), f32))
    return " ".join(stop for k in explained(g.text(after(g, y)))["kernels"] for stop in k["stops"])


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "after, words",
    [
        (lambda g, y: g.dot(y, g.argument((300, 300), f32)), "its dot uses each element in many"),
        (lambda g, y: g.softmax(y, axis=1), "its softmax needs elements that different tiles hold"),
        (lambda g, y: g.reduce_sum(y, axes=[0]), "begins it and that one ends it"),
        (lambda g, y: g.broadcast(y, (20, 64, 300)), "more than 8 copies"),
        (
            lambda g, y: g.add(y, g.dot(g.argument((64, 9), f32), g.argument((9, 300), f32))),
            "joined it",
        ),
        (lambda g, y: g.relu(g.concat(y, y, axis=0)), "it is written in place in a concat"),
        (lambda g, y: g.softmax(g.softmax(y, axis=1), axis=0), "over other rows"),
    ],
)
def test_why_a_fusion_stopped(after, words):
    assert words in stops(after)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def having(self, name, kind=None):
        return [
            each for tag, each in self.tags if tag == name and kind in (None, each.get("class"))
        ]


MEASURE = """<!doctype html><iframe src="page.html" width=1300 height=900 onload="
  const boxes = name => [...this.contentDocument.querySelectorAll(name)].map(each => {
    const box = each.getBoundingClientRect();
    return {x: box.x, y: box.y, width: box.width, height: box.height, fill: getComputedStyle(each).fill};
  });
  const found = {title: this.contentDocument.title, width: this.contentDocument.documentElement.scrollWidth};
  const panes = [...this.contentDocument.querySelectorAll('.stage pre')];
  found.overflows = panes.filter(each => each.scrollWidth > each.clientWidth).length;
  const names = '.graph rect|.stage|.roofline|.roofline circle|.heat|.heat rect|img,script';
  for (const name of names.split('|'))
    found[name] = boxes(name);
  document.body.textContent = JSON.stringify(found);
"></iframe>"""


def in_a_browser():
    """Where the parts of page.html stand, once Chromium has laid it out."""
    names = "chromium", "chromium-browser", "google-chrome"
    browser = next(filter(None, map(shutil.which, names)), None) or pytest.skip("needs Chromium")
    Path("measure.html").write_text(MEASURE)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    )
    flags += " disable-component-update allow-file-access-from-files dump-dom user-data-dir=profile"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        Path("measure.html").resolve().as_uri(),
    ]
    return json.loads(
        Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout).text
    )


@pytest.mark.slow
def test_the_page_of_a_failure_in_a_browser():
    text = lowered(two_layers("f32"), "highlevel", "cpu")
    head, _, tail = text.rpartition("(m: 40)")
    assert run("mixr verify - --target cpu --html page.html", f"{head}(m: 30){tail}").status == 1

    seen = in_a_browser()

    assert seen["width"] <= 1300
    boxes, stages = seen[".graph rect"], seen[".stage"]
    assert len({box["fill"] for box in boxes}) == 3, "inputs, and two kernels"
    assert len({(box["x"], box["y"]) for box in boxes}) == len(boxes)
    assert len({stage["x"] for stage in stages}) == 2 and seen["overflows"] == 0
    (plot,) = seen[".roofline"]
    assert [0 < dot["x"] - plot["x"] < plot["width"] for dot in seen[".roofline circle"]] == [
        True
    ] * 2
    picture = seen[".heat"][-1]
    unwritten = [
        c for c in seen[".heat rect"] if c["fill"] == "rgb(59, 10, 69)" and c["y"] > picture["y"]
    ]
    assert (min(cell["y"] for cell in unwritten) - picture["y"]) / picture[
        "height"
    ] == pytest.approx(0.75)


def hostile_model():
    net = Net()
    y = net.Relu(net.MatMul(net.input(f"x{HOSTILE}", (8, 8)), np.full((8, 8), 6e4, "f4")))
    model = net.model(y := net.MatMul(y, net.weight(8, 300)))
    model.graph.name = HOSTILE
    for node in model.graph.node:
        node.name = HOSTILE
    model.graph.node[-1].output[0] = model.graph.output[0].name = f"{y}{HOSTILE}"
    onnx.save(model, "m.onnx")


@pytest.mark.quick(2)
@pytest.mark.parametrize("action", ["verify --fp16 --reduce r.mlir", "explain", "perf", "run"])
def test_names_stay_text(action):
    hostile_model()
    outcome = run(f"mixr {action} m.onnx --target cpu" + " --html page.html" * (action != "run"))
    assert outcome.status == ("verify" in action), outcome.err
    assert not re.search("[\x1b\u202e]|(?m:^ *PASS \\.\\.)", outcome.out + outcome.err)
    assert set(os.listdir()) <= {"m.onnx", "page.html", "r.mlir", "r.npz"}
    if action != "run":
        page = Page(Path("page.html").read_text())
        assert "<script>1</script>" in page.text and page.having("svg", "roofline")
        assert not page.having("script") and not page.having("img")
        assert not any({"src", "href", "onerror"} & set(attributes) for _, attributes in page.tags)


def test_names_stay_text_in_a_browser():
    hostile_model()
    pipe("mixr explain m.onnx --target cpu --html page.html")
    seen = in_a_browser()
    assert seen["title"] == "mixr explain m.onnx" and not seen["img,script"] and seen[".graph rect"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942"])
def test_a_functions_name_does_not_reach_generated_code(target):
    text = two_layers("f16").replace("@test", '@"a\\"(){}\\0A.evil ../\\1B[2J"')
    outcome = run(f"mixr verify - --target {target} --simulate", text)
    assert outcome.status == 0 and "\x1b" not in outcome.out and outcome.out.count("\n") == 4
    assert all(
        re.fullmatch(r"\w+", k["name"], re.ASCII) for k in explained(text, target)["kernels"]
    )
    assert "\x1b" not in run("mixr verify - --function absent", text).err
