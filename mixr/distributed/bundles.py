"""A job's files and tuning records on their way to a machine that has none of them, and back."""

import html
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixr import records
from mixr.distributed.fleet import Job
from mixr.distributed.machine import ProcessPool
from mixr.support import files, memory
from mixr.support.errors import Error, describe_os_error, escape_unprintable
from mixr.support.workers import Message


@dataclass(frozen=True)
class Parcel:
    job: Job
    contents: dict[str, dict[str, bytes]]
    """For each path that the job reads, its files by their names in the folder above it."""
    rows: records.Rows


def packed(job: Job) -> Parcel:
    paths = [path for listed in job.reads.values() for path in listed]
    return Parcel(
        job, {path: _contents(Path(path)) for path in paths}, records.rows_for(job.target)
    )


def _contents(path: Path) -> dict[str, bytes]:
    try:
        found = {path.name: path}
        if path.is_dir():
            found = {f"{path.name}/{x.name}": x for x in path.iterdir() if x.is_file()}
        elif path.suffix.lower() == ".onnx":
            from mixr.frontend.onnx.external_data import find_data_files

            found |= find_data_files(path)
        sizes = [each.stat().st_size for each in found.values()]
        if not all(each.is_file() for each in found.values()):
            raise Error("only a plain file can be sent to a worker", str(path))
        memory.require(2 * sum(sizes), "sending it", str(path))
        return {name: each.read_bytes() for name, each in found.items()}
    except OSError as fault:
        raise Error(f"cannot read this file: {describe_os_error(fault)}", str(path)) from None


def opened(parcel: Parcel, processes: ProcessPool, environment: Mapping[str, str]) -> Message:
    """Runs the job. Its reply gains the files and rows that it wrote, and what stood for each folder."""
    job = parcel.job
    with tempfile.TemporaryDirectory(prefix="mixr-job-") as temporary:
        paths = [*parcel.contents, *filter(None, [job.writes])]
        folders = {path: Path(temporary, str(i)) for i, path in enumerate(paths)}
        for path, folder in folders.items():
            folder.mkdir()
            for name, data in parcel.contents.get(path, {}).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        (tuning := records.Records(Path(temporary, "tuning.sqlite"))).merge(parcel.rows)
        moved = {path: str(folder / Path(path).name) for path, folder in folders.items()}
        request = {
            "options": job.options,
            "reads": {role: [moved[path] for path in listed] for role, listed in job.reads.items()},
            "writes": job.writes and moved[job.writes],
            "tuning": str(tuning.path),
        }
        reply = processes.ask(request, environment, job.timeout)
        written = folders[job.writes].iterdir() if job.writes else ()
        return reply | {
            "written": {each.name: each.read_bytes() for each in written},
            "rows": tuning.rows(job.target, every=True) - parcel.rows,
            "folders": {f"{folder}/": _above(path) for path, folder in folders.items()},
        }


def _above(path: str) -> str:
    return path.rstrip("/").removesuffix(Path(path).name)


def delivered(job: Job, reply: Message) -> Message:
    """Keeps what the job wrote, and gives the reply with this machine's names for the files."""
    folders, written, rows = (reply.pop(name) for name in ("folders", "written", "rows"))

    def renamed(value: Any, spell: Callable[[str], str] = str) -> Any:
        if isinstance(value, dict):
            return {
                k: renamed(v, html.escape if k == "sections" else spell) for k, v in value.items()
            }
        if isinstance(value, list):
            return [renamed(item, spell) for item in value]
        for there, here in folders.items() if isinstance(value, str) else ():
            value = value.replace(there, spell(here))
        return value

    if rows and (path := records.default_path()):
        records.Records(path).merge(rows)
    for name, data in written.items():
        with files.write_atomically(Path(job.writes or "").with_name(name)) as stream:
            is_text = name.lower().endswith(".mlir")
            stream.write(renamed(data.decode(), escape_unprintable).encode() if is_text else data)
    return renamed(reply)
