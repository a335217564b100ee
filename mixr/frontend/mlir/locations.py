"""An op has two places: where it stands in the text, and where its `loc(...)` says it came from."""

import os
from collections.abc import Sequence
from functools import cache

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Attribute, Operation
from xdsl.utils.mlir_lexer import MLIRToken, MLIRTokenKind, StringLiteral

Mention = FileLineColLoc | str
"""A `loc(...)` mentions places, and aliases such as `#loc3` that stand for other locations."""


class LineCounter:
    """A line counter finds lines and columns, counting on from the last position it was asked for."""

    def __init__(self, source: str, name: str, first_line: int):
        self.source, self.file = source, StringAttr(name)
        self.start = self.last = 0, first_line, 0

    def locate(self, position: int) -> FileLineColLoc:
        known, line, line_start = self.last if self.last[0] <= position else self.start
        line += self.source.count("\n", known, position)
        line_start = self.source.rfind("\n", known, position) + 1 or line_start
        self.last = position, line, line_start
        return FileLineColLoc(self.file, IntAttr(line), IntAttr(position - line_start + 1))

    def describe(self, position: int) -> str:
        at = self.locate(position)
        return f"{at.filename.data}:{at.line.data}:{at.column.data}"


def read_mentions(tokens: Sequence[MLIRToken]) -> list[Mention]:
    """List what the tokens of a location mention, whether it is plain, named, fused or a call site."""
    mentions: list[Mention] = []
    for i, token in enumerate(tokens):
        if token.kind == MLIRTokenKind.HASH_IDENT:
            mentions.append(token.text)
        elif isinstance(token.span, StringLiteral):
            match [each.text for each in tokens[i + 1 : i + 5]]:
                case [":", line, ":", column] if line.isdecimal() and column.isdecimal():
                    file = StringAttr(token.span.bytes_contents.decode(errors="replace"))
                    mentions.append(FileLineColLoc(file, IntAttr(int(line)), IntAttr(int(column))))
                case _:
                    pass
    return mentions


class WrittenLocations:
    """These are the `loc(...)` of a text. They are resolved last, since aliases follow their uses."""

    def __init__(self) -> None:
        self.by_place: dict[Attribute, list[Mention]] = {}
        """An op is known by its place in the text, which an upgrade hands on to its replacement."""
        self.of_aliases: dict[str, list[Mention]] = {}

    def apply(self, module: Operation, even_missing_files: bool) -> None:
        """Give each op the first place that its location mentions.

        A line of a file that is not here is of no help in a message, so by default such an op keeps
        its place in the text. A model's node has no line, and its name helps anywhere.
        """
        is_file = cache(os.path.isfile)
        for op in module.walk() if self.by_place else ():
            found = self._resolve(self.by_place.get(op.location, []))
            if found and (even_missing_files or _is_node(found) or is_file(found.filename.data)):
                op.location = found

    def _resolve(self, mentions: list[Mention]) -> FileLineColLoc | None:
        for mention in mentions:
            if not isinstance(mention, str):
                return mention
            inner, self.of_aliases[mention] = self.of_aliases.get(mention, []), []  # Ends a cycle.
            if found := self._resolve(inner):
                self.of_aliases[mention] = [found]
                return found
        return None


def _is_node(location: FileLineColLoc) -> bool:
    return location.line.data == 0 and ": " in location.filename.data
