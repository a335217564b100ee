"""Plug-ins add passes and dialects to mixr, from a Python file or from an installed package.

A file needs no registration call: each `ModulePass` subclass and each `Dialect` in its namespace
counts, except those of xDSL and of mixr. A package lists its own in an `xdsl.universe` entry point.
Scanning for entry points is slow, so that happens only when a name is not known otherwise.
"""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from mixr.support import files
from mixr.support.errors import Error, describe_os_error, note

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from xdsl.ir import Dialect
    from xdsl.passes import ModulePass

ENTRY_POINT_GROUP = "xdsl.universe"
HOST_PACKAGES = ("xdsl", "mixr")

Definition = TypeVar("Definition")


@dataclass(frozen=True, eq=False)
class Plugin:
    """A plug-in holds the passes and dialects of one file or one installed package, by name."""

    name: str
    """This is a file's path as it was given, or a package's name."""
    sources: tuple[Path, ...]
    """These are its Python files. A file comes first, then the modules beside it that it imports."""
    digest: str
    passes: Mapping[str, Callable[[], type[ModulePass]]]
    dialects: Mapping[str, Callable[[], Dialect]]
    version: str = ""


_files: list[Plugin] = []


def loaded_files() -> tuple[Plugin, ...]:
    return tuple(_files)


def load_file(
    path: str | os.PathLike[str],
    reserved_passes: Collection[str],
    reserved_dialects: Collection[str],
) -> None:
    """Run a file and register what it defines. A file that has changed replaces its earlier self."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a plug-in is given by its path, not as a {type(path).__name__}")
    name = os.fspath(path)
    source, file = _read_source(name), Path(name).resolve()
    if earlier := next((each for each in _files if each.sources[0] == file), None):
        if earlier.digest == _digest_files(earlier.sources):
            return
        _unload(earlier)
    imported_before = set(sys.modules)
    try:
        module = _find_module(file) or _run_file(file, source, name)
        sources = (file, *_find_neighbours(file, imported_before))
        passes, dialects = _collect_passes(module), _collect_dialects(module)
        plugin = Plugin(name, sources, _digest_files(sources), passes, dialects)
        _refuse_clashes(plugin, reserved_passes, reserved_dialects)
    except Error:
        _forget_modules([file, *_find_neighbours(file, imported_before)])
        raise
    if not passes and not dialects:
        note(f"{name} defines no ModulePass subclass and no Dialect")
    _files.append(plugin)


@contextmanager
def unload_on_exit() -> Iterator[None]:
    """Drop the files that are loaded inside the block when it ends."""
    before, search_path = loaded_files(), list(sys.path)
    try:
        yield
    finally:
        if added := [plugin for plugin in _files if plugin not in before]:
            for plugin in added:
                _unload(plugin)
            sys.path[:] = search_path


def _read_source(name: str) -> bytes:
    try:
        with open(name, "rb") as stream:
            return bytes(files.read_bounded(stream, name))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read this plug-in: {describe_os_error(error)}", name) from None


def _find_module(file: Path) -> ModuleType | None:
    """Return the module that the program has made of a file already, so its classes stay the same."""
    for module in list(sys.modules.values()):
        source = _source_of(module)
        if source and source.name == file.name and source.resolve() == file:
            return module
    return None


def _run_file(file: Path, source: bytes, name: str) -> ModuleType:
    """Run a file as a module that can import its neighbours, and that they can import."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # At the end, so that it hides no installed module.
    importlib.invalidate_caches()
    module_name = _choose_module_name(file)
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(file)
    # Python takes cached bytecode for current after an edit within the same second.
    wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(source, str(file), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise explain_error(error, [file]) or Error(describe_exception(error), name) from error
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
    return module


def _choose_module_name(file: Path) -> str:
    """Return the file's stem, unless importing that would give another module."""
    if file.stem.isidentifier() and file.stem not in sys.modules:
        found = importlib.util.find_spec(file.stem)
        if found and found.origin and Path(found.origin).resolve() == file:
            return file.stem
    return f"mixr_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"


def _source_of(module: ModuleType | None) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if isinstance(file, str) else None


def _find_neighbours(file: Path, imported_before: set[str]) -> list[Path]:
    """List the newly imported modules that are in the file's folder, or in packages there."""
    found = set[Path]()
    for name in set(sys.modules) - imported_before:
        top, source = name.partition(".")[0], _source_of(sys.modules.get(name))
        if source is None or top in HOST_PACKAGES:
            continue
        if source == file.with_name(f"{top}.py") or source.is_relative_to(file.parent / top):
            found.add(source)
    return sorted(found - {file})


def _digest_files(sources: Collection[Path]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        with suppress(OSError):  # A file that has gone changes the digest too.
            digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()


def _unload(plugin: Plugin) -> None:
    _files.remove(plugin)
    _forget_modules(plugin.sources)


def _forget_modules(sources: Collection[Path]) -> None:
    for name, module in list(sys.modules.items()):
        if _source_of(module) in sources and name != "__main__":
            del sys.modules[name]


def is_foreign(definition: type) -> bool:
    """Return whether a class comes from neither xDSL nor mixr."""
    return definition.__module__.partition(".")[0] not in HOST_PACKAGES


def _collect_passes(module: ModuleType) -> dict[str, Callable[[], type[ModulePass]]]:
    from xdsl.passes import ModulePass  # A saved program runs without xDSL.

    found: dict[str, type[ModulePass]] = {}
    for value in vars(module).values():
        if not (isinstance(value, type) and issubclass(value, ModulePass) and is_foreign(value)):
            continue
        name = getattr(value, "name", None)
        if name is None and (value.__subclasses__() or inspect.isabstract(value)):
            continue  # It is a base class of passes.
        if not isinstance(name, str):
            raise Error(f"the pass {value.__name__} needs a string as its name", locate(value))
        if inspect.isabstract(value):
            raise Error(f"the pass '{name}' needs a method apply(self, ctx, op)", locate(value))
        if found.setdefault(name, value) is not value:
            message = f"the pass '{name}' is already defined at {locate(found[name])}"
            raise Error(message, locate(value))
    return {name: _constant(value) for name, value in found.items()}


def _collect_dialects(module: ModuleType) -> dict[str, Callable[[], Dialect]]:
    from xdsl.ir import Dialect

    found: dict[str, Dialect] = {}
    for value in vars(module).values():
        if not isinstance(value, Dialect) or not any(map(is_foreign, _list_members(value))):
            continue
        if found.setdefault(value.name, value) is not value:
            raise Error(f"the dialect '{value.name}' is defined twice", _locate_dialect(value))
        _check_members(value)
    return {name: _constant(value) for name, value in found.items()}


def _constant(value: Definition) -> Callable[[], Definition]:
    return lambda: value


def _list_members(dialect: Dialect) -> list[type]:
    members = (*dialect.operations, *dialect.attributes)
    return [member if isinstance(member, type) else type(member) for member in members]


def _check_members(dialect: Dialect) -> None:
    """Refuse an op or attribute that the parser could not find by its name."""
    for member in _list_members(dialect):
        name = getattr(member, "name", None)
        if not isinstance(name, str) or not name.startswith(f"{dialect.name}."):
            message = (
                f"{member.__name__} is in the dialect '{dialect.name}', so its name must begin"
            )
            raise Error(f"{message} with '{dialect.name}.', but it is {name!r}", locate(member))
    seen = set[str]()
    for op in dialect.operations:
        if op.name in seen:
            raise Error(f"the dialect '{dialect.name}' has two ops '{op.name}'", locate(op))
        seen.add(op.name)


def _refuse_clashes(
    plugin: Plugin, reserved_passes: Collection[str], reserved_dialects: Collection[str]
) -> None:
    for name, get_pass in plugin.passes.items():
        owners = [x.name for x in _files if name in x.passes and x.passes[name]() is not get_pass()]
        if owner := "mixr" if name in reserved_passes else next(iter(owners), None):
            raise Error(f"{owner} already has a pass named '{name}'", locate(get_pass()))
    for name, get in plugin.dialects.items():
        owners = [x.name for x in _files if name in x.dialects and x.dialects[name]() is not get()]
        if owner := "mixr" if name in reserved_dialects else next(iter(owners), None):
            raise Error(f"{owner} already has a dialect named '{name}'", _locate_dialect(get()))


@cache
def installed_packages() -> tuple[Plugin, ...]:
    """Load every package that has an entry point. A broken one is named, and spoils no other."""
    from importlib.metadata import entry_points

    found = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP)):
        if entry.module.partition(".")[0] not in HOST_PACKAGES:
            try:
                found.append(_load_package(entry))
            except Error as error:
                note(f"the installed plug-in '{entry.name}' is left out: {error}")
    return tuple(found)


def _load_package(entry: EntryPoint) -> Plugin:
    from xdsl.universe import Universe

    sources: tuple[Path, ...] = ()
    try:
        sources = _list_package_sources(entry.module.partition(".")[0])
        universe = entry.load()
    except (Exception, SystemExit) as error:
        raise explain_error(error, sources) or Error(describe_exception(error)) from error
    if not isinstance(universe, Universe):
        raise Error(f"{entry.value} is not an xdsl.universe.Universe")
    name, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.name, "")
    digest = _digest_files(sources)
    return Plugin(name, sources, digest, universe.all_passes, universe.all_dialects, version)


def _list_package_sources(package: str) -> tuple[Path, ...]:
    spec = importlib.util.find_spec(package)
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return tuple(sorted(file for folder in folders for file in folder.rglob("*.py")))
    return (Path(spec.origin),) if spec and spec.origin else ()


def active_plugins() -> tuple[Plugin, ...]:
    """Return the plug-ins whose code has run in this process."""
    has_scanned = installed_packages.cache_info().currsize > 0
    return (*_files, *(installed_packages() if has_scanned else ()))


def fingerprint_packages() -> dict[str, str]:
    """Return the version and source digest of each installed plug-in, by its name."""
    return {each.name: f"{each.version} ({each.digest[:12]})" for each in installed_packages()}


def refuse_other_versions(expected: Mapping[str, str]) -> None:
    """Refuse a job from a machine that has another version of a plug-in that is installed here."""
    for name, theirs in expected.items():
        if (ours := fingerprint_packages().get(name, theirs)) != theirs:
            raise Error(f"the plug-in {name} is {theirs} here, but {ours} on the worker")


def list_sources(path: Path) -> dict[str, Path]:
    """Return the files of a loaded plug-in, by their names in its folder."""
    file = path.resolve()
    neighbours = (each for plugin in _files if plugin.sources[0] == file for each in plugin.sources)
    return {each.relative_to(file.parent).as_posix(): each for each in neighbours}


def find_pass(name: str) -> type[ModulePass] | None:
    return _find(f"the pass '{name}'", lambda plugin: plugin.passes.get(name))


def find_dialect(name: str) -> Dialect | None:
    return _find(f"the dialect '{name}'", lambda plugin: plugin.dialects.get(name))


def _find(
    subject: str, look_up: Callable[[Plugin], Callable[[], Definition] | None]
) -> Definition | None:
    """Search the files first, so that a file can stand in for a package while it is edited."""
    owners = [plugin for plugin in _files if look_up(plugin)][:1]
    owners = owners or [plugin for plugin in installed_packages() if look_up(plugin)]
    if len(owners) > 1:
        raise Error(f"{owners[0].name} and {owners[1].name} both define {subject}")
    if owners and (get_definition := look_up(owners[0])):
        with report_errors():
            return get_definition()
    return None


def list_pass_names() -> list[str]:
    plugins = (*_files, *installed_packages())
    return list(dict.fromkeys(name for plugin in plugins for name in plugin.passes))


def locate(definition: type) -> str | None:
    """Return `file:line` for a class, or as much of that as is known."""
    file = _source_of(sys.modules.get(definition.__module__))
    try:
        return f"{_shorten(str(file))}:{inspect.getsourcelines(definition)[1]}"
    except (OSError, TypeError):
        return _shorten(str(file)) if file else None


def _locate_dialect(dialect: Dialect) -> str | None:
    """Return the place of a dialect's first op, since an object does not record its own."""
    return locate(next(filter(is_foreign, _list_members(dialect))))


def _shorten(file: str) -> str:
    with suppress(OSError, ValueError):
        return str(Path(file).relative_to(Path.cwd()))
    return file


def describe_exception(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    text = " ".join(text.split("\n\n")[0].split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def explain_error(error: BaseException, sources: Collection[Path] = ()) -> Error | None:
    """Turn an exception into an error at the last line of a plug-in that it passed through.

    `sources` are further files that count as plug-ins. The result is None if it passed through none.
    """
    known = {*sources, *(source for plugin in active_plugins() for source in plugin.sources)}
    folders = {source.parent for source in sources}
    places = [
        f"{_shorten(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (file := Path(frame.f_code.co_filename)) in known or file.parent in folders
    ]
    if isinstance(error, SyntaxError) and error.filename and (places or sources):
        places.append(f"{_shorten(error.filename)}:{error.lineno}:{error.offset}")
    if not places:
        return None
    if isinstance(error, Error):
        return error.at(places[-1])
    return Error(describe_exception(error), places[-1])


@contextmanager
def report_errors() -> Iterator[None]:
    """Raise an `Error` for an exception from a plug-in's code, and let any other through."""
    try:
        yield
    except (Error, MemoryError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        if explained := explain_error(error):
            raise explained from error
        raise
