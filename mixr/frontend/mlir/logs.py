"""Find the modules in a log, such as the one that MIGraphX prints with `MIGRAPHX_TRACE_MLIR=1`.

MIGraphX prints a module before it tunes it, and again for each candidate that it compiles. Between
those stand its own IR, tuning keys, and the same module in rocMLIR's lower dialects. Modules are
found by their braces and not by parsing, so one that is damaged leaves the others whole. Each keeps
the lines and columns that it has in the log.
"""

import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from mixr.frontend.mlir.text import STRING_OR_COMMENT, split_lines
from mixr.support.errors import Error

BODY = r'\{(?=\s*+(?:$|//|"|module\b|[a-z]++\.[a-z]))'
MODULE = (
    rf'(?:builtin\.)?module\s*+(?:@[\w$.-]++\s*+)?(?:attributes\s*+\{{|{BODY})|"builtin\.module"\('
)
FUNCTION = r'func\.func\s++(?:p[a-z]++\s++)?@|"func\.func"\('
START = re.compile(rf"(?<![a-z_.])(?:(?P<module>{MODULE})|{FUNCTION})")
NAME = re.compile(r'func\.func\s++(?:p[a-z]++\s++)?@"?([\w$.-]++)|sym_name = "([^"]*+)"')
ALIAS = re.compile(r"\s*+[#!][\w.$]++\s*+=(?P<location>\s*+loc\()?")
CODE = re.compile(
    r'\s*+(?:[%^"{}()<>:,]|->|//|$|(?:return|module|attributes)\b|[a-z_]++\.[a-z_.]++(?:[\s(]|$))'
)
"""A line of a module starts in one of these ways, unless it is indented or within brackets."""
GRAPH_OP = re.compile(r'%[\w$.]++\s*+=\s*+"?migraphx\.(?!mlir\.)')
"""`migraphx.mlir.*` are no such ops: they remain in a module after it is lowered."""
LOWER_OP = re.compile(
    r'(?m)(?:^|=)[ \t]*+"?(?:rock|tosa|linalg|gpu|llvm|rocdl)\.[\w.]++(?! *+[=,}])'
)
CLOSING = re.compile(r"\s*+\}(?!\s*+(?:loc|[){:}]))")
DIAGNOSTIC = re.compile(r"\b(?:error|warning|note|remark): ")
NUMBER = r"[a-fx]{0,16}+\d[\da-fx]*+"
MAX_PREFIX = 200


@dataclass
class LoggedModule:
    """This is one distinct module of a log, or a stretch of MLIR that is no whole module."""

    lines: list[int]
    """Each copy of it starts at one of these lines. The text is that of the first."""
    last_line: int
    text: str = ""
    first_line: int = 0
    """The text starts at this line, which is before the module's own if it has aliases."""
    error: Error | None = None
    ignored: list[int] = field(default_factory=list)
    """Another writer put these lines in the middle of it."""

    @property
    def functions(self) -> list[str]:
        return [plain or generic for plain, generic in NAME.findall(self.text)]


@dataclass
class Log:
    modules: list[LoggedModule]
    lowered: int
    """This many further modules are not in the migraphx dialect."""
    may_be_one_module: bool
    """Only the parser can tell whether the other lines are not MLIR too."""


@dataclass
class _Span:
    """A span is a module or a function that no other holds, at `start:end` among a log's lines."""

    start: int
    end: int
    is_module: bool
    is_whole: bool
    code: list[str]
    """These are its lines up to the end, with the aliases before it, and with no prefixes."""
    ignored: list[int]

    @property
    def is_function(self) -> bool:
        return self.is_whole and not self.is_module

    @property
    def name(self) -> str | None:
        """This is the name of its first function."""
        found = NAME.search("\n".join(self.code))
        return found and (found[1] or found[2])


class _Prefix:
    """A logger or a CI system may begin every line with text in which only numbers and ids change."""

    def __init__(self, text: str):
        words = (re.sub(NUMBER, lambda _: NUMBER, re.escape(word)) for word in text.split())
        is_plain = not text.strip() or len(text) > MAX_PREFIX
        self._pattern = None if is_plain else re.compile(r"\s*+" + r"\s*+".join(words))

    def blank(self, line: str) -> str:
        found = self._pattern and self._pattern.match(line)
        return " " * found.end() + line[found.end() :] if found else line


def read_log(text: str, name: str) -> Log | None:
    """Return the distinct modules of a text, or None if it has just one and nothing else."""
    lines = split_lines(text)
    spans, others = _find_spans(lines)
    others = [i for i in others if _is_foreign(lines[i])]
    names = [span.name for span in spans if not span.is_module]
    is_prefixed = any(lines[span.start] != span.code[span.start - span.end] for span in spans)
    is_dump = len(set(names)) < len(names) or (len(spans) > 1 and not names)
    if not spans or not (others or is_dump or is_prefixed):
        return None

    distinct, lowered = dict[str, LoggedModule](), 0
    broken = _list_stray_ops(lines, others, name)
    for span in _join_callers(spans):
        code, line = "\n".join(span.code), span.start + 1
        bare = _drop_comments(code)
        is_lowered = LOWER_OP.search(bare) and not GRAPH_OP.search(bare)
        if is_lowered or (span.is_whole and "migraphx." not in bare):
            lowered += 1
        elif not span.is_whole:
            error = Error("this module is cut short: its braces never close", f"{name}:{line}")
            broken.append(LoggedModule([line], span.end, code, error=error))
        else:
            first, ignored = span.end - len(span.code) + 1, [i + 1 for i in span.ignored]
            module = LoggedModule([], span.end, code, first, ignored=ignored)
            distinct.setdefault(" ".join(bare.split()), module).lines.append(line)
    modules = sorted([*distinct.values(), *broken], key=lambda each: each.lines)
    return Log(modules, lowered, not is_dump or not all(span.is_whole for span in spans))


def _drop_comments(code: str) -> str:
    return re.sub(STRING_OR_COMMENT, lambda found: found[0] * (found[0][0] == '"'), code)


def _is_foreign(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("//") and not ALIAS.match(line)


def _is_quoted(lines: list[str], i: int) -> bool:
    """Tell whether a line is in a comment, or is what a diagnostic shows of its source."""
    has_caret = i + 1 < len(lines) and lines[i + 1].rstrip().endswith("^")
    return has_caret or lines[i].lstrip().startswith("//")


def _find_start(line: str) -> re.Match[str] | None:
    return START.search(line) if "module" in line or "func.func" in line else None


def _find_spans(lines: list[str]) -> tuple[list[_Span], list[int]]:
    """Return the outer modules and functions, and the indices of all other lines."""
    spans, others, i, lines = list[_Span](), list[int](), 0, list(lines)
    while i < len(lines):
        if not (found := _find_start(lines[i])) or _is_quoted(lines, i):
            others.append(i)
            i += 1
            continue
        spans.append(span := _read_span(lines, i, found, spans[-1].end if spans else 0))
        i, closed = span.end, len(span.code[-1])
        if span.is_whole and _find_start(rest := " " * closed + lines[i - 1][closed:]):
            lines[i := i - 1] = rest  # The next module starts on the line where this one ends.
    return spans, others


def _read_span(lines: list[str], start: int, opening: re.Match[str], earliest: int) -> _Span:
    """Read from an opening to its closing brace, or up to where the next module cuts it short."""
    column, prefix = opening.start(), _Prefix(lines[start][: opening.start()])
    code = _read_aliases(lines, earliest, start, prefix)
    span = _Span(start, len(lines), bool(opening["module"]), False, code, [])
    follows = lines[start + 1] if start + 1 < len(lines) else ""
    margin = column if prefix.blank(follows) != follows or not lines[start][:column].strip() else 0
    braces = brackets = 0
    for i in range(start, len(lines)):
        line = " " * column + lines[i][column:] if i == start else prefix.blank(lines[i])
        if i > start and _starts_next(line, margin, span.is_module):
            span.end = i
            break
        if i > start and not brackets and line[: margin + 1].strip() and not CODE.match(line):
            span.ignored.append(i)
            line = ""
        if braces == 1 and not brackets and (closing := CLOSING.match(line)):
            line = closing[0]  # The next writer may not wait for the end of the line.
        code.append(line)
        bare = re.sub(STRING_OR_COMMENT, "", line)
        braces += bare.count("{") - bare.count("}")
        brackets += sum(map(bare.count, "([")) - sum(map(bare.count, ")]"))
        if braces <= 0 and brackets <= 0 and _ends_at(lines, i, bare, prefix):
            span.end, span.is_whole = i + 1, True
            break
    return span


def _ends_at(lines: list[str], i: int, bare: str, prefix: _Prefix) -> bool:
    """Tell a closing brace from the end of a signature whose body opens on a later line."""
    follows = prefix.blank(lines[i + 1]).lstrip() if i + 1 < len(lines) else ""
    if bare.lstrip().startswith("}"):
        return True
    return "}" in bare and not follows.startswith(("{", "->", "attributes"))


def _starts_next(line: str, margin: int, is_in_module: bool) -> bool:
    if not (found := _find_start(line)) or line.lstrip().startswith("//"):
        return False
    if not found["module"] and is_in_module:
        return False
    before = line[: found.start()].strip()
    return found.start() <= margin or (bool(before) and before[-1] not in '{}"')


def _read_aliases(lines: list[str], earliest: int, start: int, prefix: _Prefix) -> list[str]:
    """Return the aliases just before a module. Those of locations may be the last module's."""
    aliases = list[str]()
    for i in reversed(range(earliest, start)):
        if _is_foreign(line := prefix.blank(lines[i])):
            break
        aliases.append(line if (found := ALIAS.match(line)) and not found["location"] else "")
    return aliases[::-1]


def _join_callers(spans: list[_Span]) -> list[_Span]:
    """Join the functions that follow each other directly, if one of them calls another."""
    runs, names = list[list[_Span]](), set[str | None]()
    for last, span in pairwise([None, *spans]):
        assert span
        is_next = last and last.end == span.end - len(span.code) and last.is_function
        if not (is_next and span.is_function and span.name not in names):
            runs.append([])
            names.clear()
        runs[-1].append(span)
        names.add(span.name)
    joined = list[_Span]()
    for run in runs:
        code = [line for span in run for line in span.code]
        if run[1:] and re.search(r"\b(?:call|launch)\b", "\n".join(code)):
            ignored = [i for span in run for i in span.ignored]
            run = [_Span(run[0].start, run[-1].end, False, True, code, ignored)]
        joined += run
    return joined


def _list_stray_ops(lines: list[str], others: list[int], name: str) -> list[LoggedModule]:
    """Return an error for each run of ops outside every module, since those would go unchecked."""
    stray = [
        i
        for i in others
        if GRAPH_OP.search(lines[i]) and not (_is_quoted(lines, i) or DIAGNOSTIC.search(lines[i]))
    ]
    message = "this op is in no module: the start of its module is missing or damaged"
    runs = [[i + 1 for _, i in run] for _, run in groupby(enumerate(stray), lambda x: x[1] - x[0])]
    return [LoggedModule(x[:1], x[-1], error=Error(message, f"{name}:{x[0]}")) for x in runs]
