"""Find the problems among the lines of a config file, a tuning database or a log of commands."""

import re
from collections.abc import Iterator

from mixr.frontend.mlir.text import split_lines

MLIR = re.compile(r'(?m)^[^#\n]*?(?:func\.func\b|= *"?migraphx\.\w|\bmodule (?:attributes )?\{)')
PROBLEM = re.compile(r"(?<!\S)--?(?:[mnkH]|seq_len\w*|in_h|batchsize|operation)(?:\s++|=)\w")
COMMENT = re.compile(r"(?:^|\s)(?:#|//).*")
COMMAND = re.compile(r"(?:^|.*[\s/\\])(?:MIOpenDriver|rocmlir-gen|mixr-gen)(?:\.exe)?\s+([^|]*)")
TIME = r"\[[^\]]*+\]|\d{4}-\d\d-\d\d\S*+|\d++:\d\d\S*+"
CHIP = r"(?:Problem:\s++)?(?:amdgcn-amd-amdhsa:)?(?:gfx|sm_)\d\S*+(?:\s++\d++\b)*+"
PREFIX = re.compile(rf"(?:(?:{TIME}|{CHIP})\s++)*+")
"""A logger puts a time before a line, and a key starts with its chip and its counts of units."""
LOG_MARK = re.compile(r"\bMIOpen\(|\bProblem: ")
"""MIOpen and MIGraphX print these, among lines of other programs."""


def is_config_file(text: str) -> bool:
    if MLIR.search(text):
        return False
    return any(PROBLEM.search(COMMENT.sub("", line)) for line in split_lines(text))


def list_problems(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the words of each line that is meant to state a problem."""
    is_log = bool(LOG_MARK.search(text))
    for number, line in _join_continued_lines(text):
        if command := COMMAND.match(line):
            yield number, " ".join(command[1].split())
        elif "MIOpen(" in line or "testVector" in line:  # The latter heads a tuning database.
            continue
        elif (problem := _strip_columns(line)) and (not is_log or PROBLEM.search(problem)):
            yield number, problem


def _join_continued_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line without its comment. As in a shell, one that ends in a backslash goes on."""
    parts = list[str]()
    for number, line in enumerate([*split_lines(text), ""], 1):
        line = COMMENT.sub("", line.lstrip("\ufeff")).strip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number + 1 - len(parts), " ".join(parts)
            parts.clear()


def _strip_columns(line: str) -> str:
    """Strip a line of its prefix, and of the other columns of a tuning database."""
    columns = [column for column in line.split("\t") if " -" in column]
    is_row = len(columns) == 1 and not re.match(r"-|conv", line)
    return " ".join(PREFIX.sub("", f"{columns[0] if is_row else line} ", count=1).split())
