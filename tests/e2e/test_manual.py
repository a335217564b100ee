"""The manual's commands run. A `bash` block needs a card, a cluster or minutes, so it is only read."""

import re
import shlex
import sys

import pytest
from programs import ROOT, shell

from mixr.tools.cli import options

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())
    return [(language, text) for language, text in found if language in languages]


def mask_measurements(text):
    """Put # for each timing and measured value. They differ from one processor to the next."""
    number, unit = r"-?\d+(\.\d+)?(e[-+]\d+)?", r" ([mu]?s|GB/s|TFLOP/s)\b"
    text = re.sub(rf"\b(error|largest|reaches|rms|atol|rtol) {number}", r"\1 #", text)
    return re.sub(rf"{number}(?={unit})|-?\b\d+(\.\d+)?e[-+]\d+|-?\b\d+\.\d++(?!%)", "#", text)


def test_counts_sizes_and_places_are_not_masked():
    kept = "4 kernels for sm_90a at a.mlir:72:5, 16.7% of 6x10xf32 in 320 terms"
    measured = "RMS error 0, largest 9.5e-06, it reaches 344224 in 12 us, off by 0.25."
    assert mask_measurements(kept) == kept
    assert mask_measurements(measured) == "RMS error #, largest #, it reaches # in # us, off by #."


def assert_prints(command, expected, folder):
    """All but the measurements must be as the manual says, where `...` stands for anything."""
    done = shell(command, cwd=folder)
    status = 1 if "FAIL" in expected else 3 if "INCONCLUSIVE" in expected else 0
    assert done.returncode == status and "error" not in done.stderr, done.stderr
    printed, wanted = map(mask_measurements, (done.stdout, expected))
    assert re.fullmatch(re.escape(wanted).replace(r"\.\.\.", ".*"), printed, re.S), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh", "console", "python")],
    ids=lambda x: x.name,
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXR_TUNING", str(tmp_path / "tuning.sqlite"))
    for name in "examples", "tests", "mixr":
        (tmp_path / name).symlink_to(ROOT / name)
    if page.name == "README.md":
        assert shell("python examples/make_model.py", cwd=tmp_path).returncode == 0
    for language, text in blocks(page, "sh", "console", "python"):
        if language == "console":
            for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text):
                assert_prints(command, expected, tmp_path)
            continue
        command = (
            f"set -e\n{text}" if language == "sh" else shlex.join([sys.executable, "-c", text])
        )
        done = shell(command, cwd=tmp_path)
        assert done.returncode == 0, f"{text}\n{done.stdout[-2000:]}{done.stderr}"


def test_the_commands_that_are_only_read_exist():
    texts = (text.replace("\\\n", " ") for page in PAGES for _, text in blocks(page, "bash"))
    lines = [line for text in texts for line in text.splitlines()]
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "mixr":
            options.parse(words)
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python":
            path = f"tests/{words[1]}/__main__.py" if words[0] == "-m" else words[0]
            script = (ROOT / path).read_text()
            assert all(f'"{word}"' in script for word in words if word.startswith("--")), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text()
        headings = (re.sub(r"[^\w -]", "", x).lower() for x in re.findall(r"(?m)^#+ (.*)", text))
        assert not anchor or anchor in [x.replace(" ", "-") for x in headings], f"{path}#{anchor}"
