"""Write the checks of whole loop nests again: `python tests/filecheck/update_checks.py FILE...`.

Each RUN line that schedules the file has a block of checks with its prefix, which this replaces.
Read the difference, and the comment above the block: the checks pin whatever mixr printed.
"""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

RUN = r"(?m)^// RUN: mixr-opt %s -p '(.*)' \| filecheck %s --check-prefix=(\w+)$"
OTHER_NAMES = {"thread_id": "thread", "block_id": "block", "for": "loop", "func": "arg"}


def choose_stem(line, before):
    """Return a name for a value that this line defines. An integer constant is named by its value."""
    if number := re.search(r"arith\.constant (-?\d+) : i(\d+)", line):
        return f"c{number[1]}_i{number[2]}".replace("-", "m")
    if "scf.for" in before:
        return "carried" if "iter_args" in before else "i"
    kind = re.search(r"\w+\.(\w+)", line)
    return OTHER_NAMES.get(kind[1], kind[1]) if kind else "task"


def make_checks(text, prefix):
    names, counts = {}, Counter()

    def name_value(match):
        if match[0] in names:
            return f"%[[{names[match[0]]}]]"
        stem = choose_stem(match.string, match.string[: match.start()])
        names[match[0]] = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        return f"%[[{names[match[0]]}:.*]]"

    checks = []
    for line in text.strip().splitlines()[1:-1]:
        if line.startswith("  func.func"):
            names.clear()
        line = re.sub(r", simt\.config = .*", "{{.*}}", re.sub(r"%\d+", name_value, line[2:]))
        checks.append(f"// {prefix}-NEXT: {line}\n" if checks else f"// {prefix}:      {line}\n")
    return "".join(checks)


def update(path):
    text = path.read_text()
    for passes, prefix in re.findall(RUN, text):
        command = [Path(sys.executable).with_name("mixr-opt"), path, "-p", passes]
        checks = make_checks(subprocess.check_output(command, text=True), prefix)
        block = re.search(rf"(?m)(^// {prefix}(-NEXT)?:.*\n)+", text)
        text = text[: block.start()] + checks + text[block.end() :]
    path.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        update(Path(name))
