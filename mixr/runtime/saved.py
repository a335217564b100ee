"""A saved program is a zip archive.

Its entries are `program.json`, `graph.mlir`, one for each distinct kernel and each constant, and
from format 2 a `checksum`, which ties them together. It holds no pickle, but it does hold machine
code: load only files you trust.

`graph.mlir` has no op of a plug-in, so a program loads without one. If its graph had such ops,
`plugin-graph.mlir` keeps them, and stands for the graph wherever their dialects are loaded.

The field names of the plan's dataclasses are keys in `program.json`, so they are part of the format.

Format 4 adds symbols. Its `sizes` are the rows of a `SizeTable`, and `{"size": row}` stands in the
plan for a number that depends on symbols. A program without them is still written in format 3.

Format 5 adds control flow, as `staged/saved.py` describes. Only a program that has it is written so.

Format 6 adds results that overwrite arguments. Again, only a program that has one is written so.
"""

import dataclasses
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import IO, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

import mixr
from mixr import plugins, targets
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Size
from mixr.backends.machine_code import Kernel
from mixr.dtypes import DTYPES, DType
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorSpec
from mixr.runtime.plan_checks import check_plan, expect
from mixr.runtime.size_table import SizeTable, read_rows
from mixr.support import files, limits, memory
from mixr.support.errors import Error, convert_resource_error, describe_os_error

FORMAT, CONTROL_FORMAT, SYMBOLIC_FORMAT, STATIC_FORMAT = 6, 5, 4, 3
MANIFEST, CHECKSUM = "program.json", "checksum"
STORED_NAMES = {"pdl": "starts_early"}
"""The fields of a plan whose key in `program.json` is another word."""
LATER_FIELDS = "sizes", "when", "requires", "joins"
"""These fields of a launch are new in formats 4 and 6, and are left out where they are empty."""
PLUGIN_GRAPH = "plugin-graph.mlir"


def write(executable: Executable, stream: IO[bytes], key: str = "") -> None:
    """Write an executable. A cache entry has a `key`, and is written without its weights."""
    with create_archive(stream, key) as archive:
        write_executable(archive, "", executable, key)


@contextmanager
def create_archive(stream: IO[bytes], key: str = "") -> Iterator[zipfile.ZipFile]:
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        yield archive
        archive.writestr(CHECKSUM, compute_checksum(archive, key))


def write_executable(
    archive: zipfile.ZipFile, folder: str, executable: Executable, key: str = ""
) -> None:
    """Write an executable's entries. Their names start with `folder`."""
    plan, target = executable.plan, executable.target
    # A cache entry is read only with the plug-ins that it was made with.
    graph_text, dialects = (
        (executable.graph_text, []) if key else executable.stored_graph.decompose()
    )
    has_sizes = plan.ranges or any(launch.sizes for launch in plan.launches + plan.init_launches)
    overwrites = any(result.overwrites is not None for result in plan.results)
    is_latest = overwrites or any(launch.joins for launch in plan.launches)
    manifest: dict[str, Any] = {
        "format": FORMAT if is_latest else SYMBOLIC_FORMAT if has_sizes else STATIC_FORMAT,
        "written_by": f"mixr {mixr.__version__}",
        "target": target.name,
        "processor": targets.list_host_requirements(target),
        "arguments": plan.arguments,
        "results": plan.results,
        "launches": plan.launches,
        "preparations": plan.init_launches,
        "allocations": plan.allocations,
        "workspace_bytes": plan.workspace_bytes,
        "weights": executable.weight_count,
        "constants": len(plan.constants),
    }
    if dialects:
        manifest["plugin_dialects"] = dialects
    table = SizeTable()
    if plan.ranges:  # The table is filled as the entries before it are written.
        ranges = {name: dataclasses.astuple(each) for name, each in plan.ranges.items()}
        manifest |= {"ranges": ranges, "requires": plan.requires, "sizes": table.rows}
    archive.writestr(folder + MANIFEST, json.dumps(manifest, default=partial(to_json, table)))
    archive.writestr(f"{folder}graph.mlir", graph_text)
    if dialects:
        archive.writestr(folder + PLUGIN_GRAPH, executable.graph_text)
    for kernel in {kernel.name: kernel for kernel in executable.kernels}.values():
        archive.writestr(f"{folder}kernels/{kernel.name}.bin", kernel.binary)
        archive.writestr(f"{folder}kernels/{kernel.name}.ll", kernel._llvm)
    for i in range(executable.weight_count if key else 0, len(plan.constants)):
        data = plan.constants[i].view(np.uint8).data
        archive.writestr(f"{folder}constants/{i}", data, zipfile.ZIP_STORED)


def compute_checksum(archive: zipfile.ZipFile, key: str = "") -> bytes:
    """Hash each entry's name, size and CRC. zipfile checks an entry against those as it reads."""
    entries = (x for x in archive.infolist() if x.filename != CHECKSUM and not x.is_dir())
    listed = sorted(f"{x.filename} {x.file_size} {x.CRC}\n" for x in entries)
    return hashlib.sha256("".join([key, *listed]).encode()).hexdigest().encode()


def to_json(table: SizeTable, record: Any) -> Any:
    if isinstance(record, DType):
        return record.name
    if isinstance(record, Size):
        return {"size": table.add(record)}
    fields = ((field.name, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {
        STORED_NAMES.get(name, name): value
        for name, value in fields
        if value is not None and (name not in LATER_FIELDS or value)
    }


def read(path: Path, weights: Sequence[Array] = (), key: str = "") -> Executable:
    """Read an executable. A cache entry needs its `key`, and the `weights` that it left out."""
    with open_archive(path) as (archive, manifest):
        # The open file is asked, since its name could lead to another by now.
        if key and archive.fp and (exposure := files.find_exposure(os.fstat(archive.fp.fileno()))):
            raise Error(f"this entry is not run, since {exposure}")
        if "driver" in manifest:
            raise Error("this program has control flow, so it is not one function")
        check_archive(archive, manifest, key)
        return read_executable(archive, "", manifest, weights)


def read_target(path: Path) -> str:
    """Return the name of a saved program's target, without reading its kernels."""
    with open_archive(path) as (_, manifest):
        return targets.get_target(manifest["target"]).name


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Yield the archive and its manifest, and turn any failure in reading them into an Error."""
    try:
        if path.exists() and not path.is_file():
            raise Error("a saved program must be a plain file")
        with zipfile.ZipFile(path) as archive:
            manifest = read_manifest(archive, "")
            if (found := manifest["format"]) > FORMAT:
                raise Error(
                    f"it has format {found}, and this mixr reads up to {FORMAT}; upgrade mixr"
                )
            yield archive, manifest
    except Error as error:
        raise error.at(str(path)) from None
    except MemoryError as error:
        raise convert_resource_error(error, str(path)) from None
    except Exception as error:  # Damage fails in zipfile, zlib or json, each in its own way.
        if isinstance(error, OSError) and error.filename:
            raise Error(f"cannot read this file: {describe_os_error(error)}", str(path)) from None
        message = f"this is not a saved program, or it is damaged ({str(error)[:80]})"
        raise Error(message, str(path)) from None


def read_manifest(archive: zipfile.ZipFile, folder: str) -> dict[str, Any]:
    limits.TEXT.check(archive.getinfo(folder + MANIFEST).file_size, f"its {MANIFEST}")
    return json.loads(archive.read(folder + MANIFEST))


def check_archive(archive: zipfile.ZipFile, manifest: dict[str, Any], key: str = "") -> None:
    """Refuse an archive for another processor, a damaged one, and one that memory cannot hold."""
    target = targets.get_target(manifest["target"])
    if missing := sorted(set(manifest["processor"]) - set(targets.list_host_requirements(target))):
        raise Error(
            f"it was compiled for a processor with {', '.join(missing[:8])}, which this one lacks"
        )
    if key or manifest["format"] != 1 or CHECKSUM in archive.NameToInfo:
        expect(
            archive.read(CHECKSUM) == compute_checksum(archive, key), "its checksum does not match"
        )
    memory.require(sum(entry.file_size for entry in archive.infolist()), "loading it")


def read_executable(
    archive: zipfile.ZipFile, folder: str, manifest: dict[str, Any], weights: Sequence[Array] = ()
) -> Executable:
    def read(name: str) -> bytes:
        return archive.read(folder + name)

    target = targets.get_target(manifest["target"])
    optional = {"preparations": [], "allocations": [], "ranges": {}, "requires": [], "sizes": []}
    manifest = optional | manifest
    table = read_rows(from_json(manifest["sizes"], list))

    def field(name: str, type: Any) -> Any:
        return from_json(manifest[name], type, {} if type is int else table)

    stored = range(len(weights), field("constants", int))
    plan = Plan(
        field("arguments", tuple[TensorSpec, ...]),
        field("results", tuple[TensorSpec, ...]),
        (*weights, *(np.frombuffer(read(f"constants/{i}"), np.uint8) for i in stored)),
        field("workspace_bytes", int),
        field("launches", tuple[Launch, ...]),
        field("preparations", tuple[Launch, ...]),
        field("allocations", tuple[BufferSlice, ...]),
        {name: SizeRange(*numbers) for name, numbers in field("ranges", dict).items()},
        field("requires", tuple[int, ...]),
    )
    check_plan(plan, table.values())
    expect(0 <= field("weights", int) <= len(plan.constants), "it has too few weights")

    @cache
    def kernel(name: str) -> Kernel:
        binary, llvm = (read(f"kernels/{name}.{kind}") for kind in ("bin", "ll"))
        return Kernel(name, binary, target, llvm.decode())

    kernels = [kernel(launch.kernel) for launch in plan.launches + plan.init_launches]
    dialects = from_json(manifest.get("plugin_dialects", []), tuple[str, ...])
    has_plugins = bool(dialects) and all(map(plugins.find_dialect, dialects))
    graph_text = read(PLUGIN_GRAPH if has_plugins else "graph.mlir").decode()
    return Executable(target, plan, kernels, graph_text, manifest["weights"])


_hints = cache(get_type_hints)


def from_json(value: Any, type: Any, table: Mapping[int, int] | None = None) -> Any:
    """Convert a value from JSON to the type that the plan declares, and refuse any other."""
    if type is DType:
        return DTYPES[value]
    if type is int and table and isinstance(value, dict):
        return table[value["size"]]
    if get_origin(type) is tuple:
        return tuple(from_json(item, get_args(type)[0], table) for item in from_json(value, list))
    if type == int | None:  # None is written by leaving the field out.
        return from_json(value, int)
    if isinstance(type, UnionType):
        kinds = (each for each in get_args(type) if _hints(each).keys() >= value.keys())
        return from_json(value, next(kinds), table)
    if dataclasses.is_dataclass(type):
        names = {key: name for name, key in STORED_NAMES.items()}
        fields = [(names.get(key, key), item) for key, item in from_json(value, dict).items()]
        return type(**{name: from_json(item, _hints(type)[name], table) for name, item in fields})  # pyright: ignore
    fits = value in get_args(type) if get_origin(type) is Literal else value.__class__ is type
    expect(fits, f"its plan has a stray {value.__class__.__name__}")
    return value
