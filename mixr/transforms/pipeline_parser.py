"""Read a list of passes, in xDSL's syntax `a,b{x=1}` or MLIR's `builtin.module(func.func(a),b{x=1})`."""

import re
from collections.abc import Collection, Iterable, Iterator

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from mixr import plugins
from mixr.support import limits
from mixr.support.errors import Error
from mixr.transforms import pipelines

ELEMENT = re.compile(r'\s*([\w.-]+)\s*(\{(?:"(?:[^"\\]|\\.)*+"|[^"}])*+\})?\s*')
"""This matches the name of a pass or an anchor, with any options."""
FUNCTION_ANCHORS = ("func.func", "any")

Passes = str | ModulePass | Iterable[str | ModulePass]


def resolve_passes(given: Passes) -> list[ModulePass]:
    """Return the passes for a text, a pass, or a list of either."""
    passes = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(item, str | ModulePass):
            raise Error(f"a pass is given by its name or as a ModulePass instance, not as {item!r}")
        passes += parse_passes(item) if isinstance(item, str) else [item]
    return passes


def parse_passes(text: str, ignored: Collection[str] = ()) -> list[ModulePass]:
    """Return the passes that a text names, without those in `ignored`.

    Every pass visits each function of the module, so `func.func(a)` means the same as `a`.
    """
    return [
        _build_pass(name, options)
        for name, options in _PipelineParser(text).parse()
        if name not in ignored
    ]


class _PipelineParser:
    def __init__(self, text: str):
        self.text, self.position = text, 0

    def parse(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the options of each pass."""
        yield from self._parse_list(depth=0)
        if self.text[self.position :].strip():
            raise self._error("expected ',' or the end")

    def _parse_list(self, depth: int) -> Iterator[tuple[str, str]]:
        limits.NESTING.check(depth, "this pipeline", None)
        if self.text[self.position :].lstrip()[:1] in ("", ")"):
            return
        yield from self._parse_element(depth)
        while self._accept(","):
            yield from self._parse_element(depth)

    def _parse_element(self, depth: int) -> Iterator[tuple[str, str]]:
        if not (found := ELEMENT.match(self.text, self.position)):
            raise self._error("expected the name of a pass")
        self.position, name = found.end(), found[1]
        if found[2] or not self._accept("("):
            yield name, found[2] or ""
            return
        if name not in FUNCTION_ANCHORS and (name != "builtin.module" or depth > 0):
            raise Error(
                f"passes cannot be nested under '{name}' here; "
                "they run on the outer builtin.module or on each func.func"
            )
        yield from self._parse_list(depth + 1)
        if not self._accept(")"):
            raise self._error("expected ',' or ')'")

    def _accept(self, mark: str) -> bool:
        rest = self.text[self.position :].lstrip()
        if rest.startswith(mark):
            self.position = len(self.text) - len(rest) + len(mark)
        return rest.startswith(mark)

    def _error(self, problem: str) -> Error:
        where = f"at character {self.position + 1}"
        return Error(f"cannot read the passes '{self.text}': {problem} {where}")


def _build_pass(name: str, options: str) -> ModulePass:
    definition = pipelines.find_pass(name)
    options = re.sub(r"^\{\s*|\s*\}$", lambda found: found[0].strip(), options)
    try:
        (spec,) = parse_pipeline(name + ("" if options == "{}" else options))
        return definition.from_spec(spec)
    except (ValueError, ArgSpecParseError) as error:
        reason = " ".join(str(error).split())
        raise Error(f"cannot read the passes '{name}{options}': {reason}") from None
    except Exception as error:
        if not plugins.is_foreign(definition):
            raise
        message = f"the pass '{name}' cannot be built: {plugins.describe_exception(error)}"
        raise plugins.explain_error(error) or Error(message, plugins.locate(definition)) from error
