"""Clean up text as editors, shells and chat windows leave it, keeping every line and column."""

import codecs
import re
import sys
from contextlib import nullcontext
from pathlib import Path

from mixr.support import files, limits
from mixr.support.errors import Error, describe_os_error

ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([^\0]\0){2}": "utf-16-le",
    rb"(\0[^\0]){2}": "utf-16-be",
}
"""A file's first bytes tell its encoding."""
STRING_OR_COMMENT = r'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*+'
ODD_SPACE = "[\xa0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
NOT_UTF8_CODE = "(?m)^(?:[^/\n\udc80-\udcff]++|/(?!/))*+[\udc80-\udcff]"
"""This matches a line that has a bad byte before any comment."""
TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|[()][0-B])")
"""This matches a colour or a movement, a title or a link, and a choice of character set."""
FENCE = r"(?m)^[ \t]*(?:```|~~~).*$"
START = (
    r'(?m)^[ \t]*(?:"?(?:builtin\.module|func\.func)\b'
    r"|module[ \t]*(?:[{@]|attributes)|[#!][\w.$]+[ \t]*=)"
)
"""This matches a line with which a module can begin."""


def read_text(path: str | Path) -> tuple[str, str]:
    """Return the text of a file and its name for messages. `-` is standard input."""
    data, name = read_bytes(path)
    return decode_text(data, name), name


def read_bytes(path: str | Path) -> tuple[bytearray, str]:
    name = "<stdin>" if path == "-" else str(path)
    try:
        if path == "-" and sys.stdin is None:
            raise Error("standard input is closed", name)
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            data = files.read_bounded(stream, name)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read this file: {describe_os_error(error)}", name) from None
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    if not data.isascii():
        limits.WIDE_TEXT.check(len(data), "this file", name)
    return data, name


def decode_text(data: bytearray, name: str, is_strict: bool = True) -> str:
    """Decode a file in the encoding that its first bytes tell. A log may have any bytes in it."""
    encoding = next((each for mark, each in ENCODINGS.items() if re.match(mark, data)), "utf-8")
    try:
        return data.decode(encoding, "strict" if is_strict else "replace")
    except UnicodeDecodeError as error:
        # A comment may be in any encoding.
        if encoding == "utf-8" and not re.search(
            NOT_UTF8_CODE, data.decode(errors="surrogateescape")
        ):
            return data.decode(errors="replace")
        raise Error(f"this is not MLIR text: byte {error.start} is not valid", name) from None


def split_lines(text: str) -> list[str]:
    """Split a log as an editor numbers it, without colours. A progress bar's returns end no line."""
    lines = TERMINAL_ESCAPE.sub("", text).split("\n" if "\n" in text else "\r")
    return [line.rstrip("\r").replace("\r", " ") for line in lines]


def normalize(text: str) -> str:
    """Make line ends and spaces plain. In a Markdown file, keep only the single fenced module."""
    text = text.removeprefix("\ufeff")
    for ending in "\r\n", "\r\n", "\r":  # A CRLF that was converted again is CR CR LF.
        text = text.replace(ending, "\n")
    if not text.isascii() and re.search(ODD_SPACE, text):
        text = re.sub(f"({STRING_OR_COMMENT})|{ODD_SPACE}", lambda found: found[1] or " ", text)
    fences = list(re.finditer(FENCE, text)) if "```" in text or "~~~" in text else []
    blocks = [(first.end(), last.start()) for first, last in zip(fences[::2], fences[1::2])]
    blocks = [(start, end) for start, end in blocks if re.search(START, text[start:end])]
    if len(blocks) == 1:
        return "\n" * text.count("\n", 0, blocks[0][0]) + text[slice(*blocks[0])]
    return text


def diagnose_surroundings(text: str, position: int) -> str:
    """Return a message if an error lies in text that was pasted around a module, and else nothing."""
    if fences := re.findall(FENCE, text):
        if len(fences) > 3:
            return "it has several Markdown fences; keep one module"
        return "remove its Markdown fence"
    start = re.search(START, text)
    if start and position < start.start():
        return "there is other text before the module, such as log lines; remove it"
    line = text.rfind("\n", 0, position) + 1
    code = re.sub(STRING_OR_COMMENT, "", text[:line]).rstrip()
    is_whole = "}" in code and code.count("{") == code.count("}") and code[-1] in "})"
    if start and is_whole and not re.match(START, text[line:]):
        return "there is other text after the module, such as log lines; remove it"
    if not start and re.search(r"func\.func\b|module \{", text):
        return "its lines begin with other text, such as a log's prefix; remove that"
    return ""
