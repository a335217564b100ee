"""The manual's commands run. A `bash` block needs a card, a cluster or minutes, so it is only read."""

import re
import shlex
import sys

import pytest
from programs import ROOT, shell

from mixr.tools import options

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())
    return [(language, text) for language, text in found if language in languages]


def assert_prints(command, expected, folder):
    """Figures differ from one processor to the next, and `...` stands for anything."""
    done = shell(command, cwd=folder)
    assert done.returncode == ("FAIL" in expected) and "error" not in done.stderr, done.stderr
    printed, wanted = (re.sub(r"-?\d[\d.]*(e[-+]\d+)?", "#", x) for x in (done.stdout, expected))
    assert re.fullmatch(re.escape(wanted).replace(r"\.\.\.", ".*"), printed, re.S), done.stdout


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
    lines = [x for page in PAGES for _, text in blocks(page, "bash") for x in text.splitlines()]
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "mixr":
            options.parse(words)
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python":
            script = (ROOT / words[0]).read_text()
            assert all(f'"{word}"' in script for word in words if word.startswith("--")), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text()
        headings = (re.sub(r"[^\w -]", "", x).lower() for x in re.findall(r"(?m)^#+ (.*)", text))
        assert not anchor or anchor in [x.replace(" ", "-") for x in headings], f"{path}#{anchor}"
