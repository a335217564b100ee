"""Turn the files of a command line into sources. A log or a config file gives several."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mixr.dialects import functions
from mixr.frontend import formats, mlir
from mixr.frontend.mlir.logs import Log, LoggedModule, read_log
from mixr.frontend.mlir.text import decode_text, read_bytes
from mixr.support.errors import Error, note
from mixr.tools.cli import paths
from mixr.tools.command import format_count
from mixr.tools.rocmlir import configs

MOST_LISTED = 5


@dataclass(frozen=True)
class Source:
    """A source is a file, one module of a log, or one problem of a config file."""

    file: str
    text: tuple[str, str, int] | None = None
    """This is what a log or a pipe gave: the text, its name for messages, and its first line."""
    module: LoggedModule | None = None
    config: configs.Config | None = None
    """A problem's module is generated in its job, so `module` has only its lines and its error."""

    @property
    def place(self) -> str:
        name = self.text[1] if self.config and self.text else self.file
        return f"{name}:{self.module.lines[0]}" if self.module else name

    def describe_module(self) -> str:
        """Return what follows the place in a summary, as in " (@mlir_dot, 3 times)"."""
        if not self.module or self.config:
            return ""
        facts = [f"@{name}" for name in self.module.functions[:1]]
        facts += [f"{len(self.module.lines)} times"] if self.module.lines[1:] else []
        return f" ({', '.join(facts)})" if facts else ""


def list_sources(files: Sequence[str], function: str | None, sweeps: bool = False) -> list[Source]:
    """List the sources of some files. `FILE:LINE` is one module of a log, as are those of `function`."""
    sources = [source for file in files for source in _read_sources(file, function, sweeps)]
    if sweeps and not any(source.config for source in sources):
        note("--sweep has no effect here, since it is for config files")
    return sources


def split_line(file: str) -> tuple[str, int | None]:
    """Return the file and the line that `FILE:LINE` names, unless a file has that very name."""
    found = re.fullmatch(r"(.+):([0-9]{1,12})", file)
    if found and not os.path.exists(file) and os.path.isfile(found[1]):
        return found[1], int(found[2])
    return file, None


def select_one(sources: Sequence[Source], action: str) -> Source:
    """Return the only source, for an action that takes no more."""
    first, *others = sources
    if others:
        whole, parts = ("file", "problems") if first.config else ("log", "modules")
        message = f"this {whole} has {len(sources)} {parts}, and `mixr {action}` takes one"
        raise Error(f"{message}; name it by its line, as in {first.place}", first.file)
    if first.module and first.module.error:
        raise first.module.error
    return first


def _read_sources(given: str, function: str | None, sweeps: bool) -> Iterator[Source]:
    file, line = split_line(given)
    if formats.is_imported(file) or paths.is_saved_program(file):
        yield Source(given)
        return
    try:
        data, name = read_bytes(file)
        text = decode_text(data, name, is_strict=False)
        if not file.lower().endswith(".mlir") and configs.is_config_file(text):
            yield from _list_problems(file, name, configs.read_configs(text, name, sweeps), line)
            return
        log = _find_log(text, name)
        if not log and paths.is_stream(file):
            yield Source(file, (decode_text(data, name), name, 1))
            return
    except Error:
        if paths.is_stream(file):
            raise
        log, name = None, file  # Its own job will say why, and the other files go on.
    if not log and line is not None:
        raise Error("a line names a module of a log, and this file is not one", file)
    if not log:
        yield Source(file)
        return
    modules = _select_modules(log, name, line, function)
    if line is None:
        note(_describe_log(log, name))
    for module in modules:
        if module.ignored:
            place = f"{name}:{', '.join(map(str, module.ignored[:MOST_LISTED]))}"
            note(f"{place}: this is no part of the module around it, and is left out")
        yield Source(file, (module.text, name, module.first_line), module)


def _list_problems(
    file: str, name: str, found: list[configs.Config], line: int | None
) -> Iterator[Source]:
    found = [config for config in found if line is None or line in config.lines]
    if not found:
        error = Error("there is no problem here", f"{name}:{line or 1}")
        found = [configs.Config([line or 1], "", error=error)]
    if places := [config.lines[0] for config in found if config.is_open]:
        note(
            f"{name}:{places[0]}{' and others' * (len(set(places)) > 1)}: what is not stated is "
            "taken as f32, forward, NCHW and not transposed; --sweep tries each choice, as rocMLIR does"
        )
    for config in found:
        module = LoggedModule(config.lines, config.lines[0], error=config.error)
        yield Source(file, ("", name, config.lines[0]), module, config)


def _find_log(text: str, name: str) -> Log | None:
    if name.lower().endswith(".log") and "func.func" not in text:
        return Log([], 0, False)
    if (log := read_log(text, name)) and log.may_be_one_module:
        try:
            functions.entry_points(mlir.parse(text, name))
        except Error:
            return log
        return None
    return log


def _select_modules(
    log: Log, name: str, line: int | None, function: str | None
) -> list[LoggedModule]:
    modules, lack = log.modules, ""
    if line is not None:
        extents = ((x, x.last_line - x.lines[0]) for x in modules)
        modules = [x for x, more in extents if any(0 <= line - at <= more for at in x.lines)][:1]
        lack = f" at line {line}"
    if function:
        modules = [x for x in modules if function.removeprefix("@") in x.functions]
        lack += f" with a function @{function.removeprefix('@')}"
    if modules:
        return modules
    message = f"this log has no module of the migraphx dialect{lack}"
    return [LoggedModule([line or 1], line or 1, error=Error(message, name))]


def _describe_log(log: Log, name: str) -> str:
    whole = [module for module in log.modules if not module.error]
    text = f"{name} has {format_count(len(whole), 'distinct module')}"
    if (copies := sum(len(module.lines) for module in whole)) > len(whole):
        text += f", printed {copies} times in all"
    return text + (f", and {log.lowered} in other dialects, left out" if log.lowered else "")
