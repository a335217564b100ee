"""Workers share no disk, so a job travels in a bundle with its files and its tuning records."""

import html
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixr import plugins, records
from mixr.distributed.fleet import Job
from mixr.distributed.machine import ProcessPool
from mixr.frontend import formats
from mixr.support import files, memory
from mixr.support.errors import Error, describe_os_error, escape_unprintable
from mixr.support.workers import Message


@dataclass(frozen=True)
class JobBundle:
    """A bundle holds all that a job reads."""

    job: Job
    contents: dict[str, dict[str, bytes]]
    """Each path that the job reads maps to its files, by their names in that path's parent folder."""
    rows: records.Rows


def pack_job(job: Job) -> JobBundle:
    """Read a job's files, and the tuning records for its target, into a bundle."""
    paths = [path for listed in job.reads.values() for path in listed]
    return JobBundle(
        job,
        {path: _read_files(Path(path)) for path in paths},
        records.read_rows_to_share(job.target),
    )


def _read_files(path: Path) -> dict[str, bytes]:
    """Read a file, a model with its data, a plug-in with its modules, or the files in a folder."""
    try:
        found = {path.name: path}
        if path.is_dir():
            found = {f"{path.name}/{x.name}": x for x in path.iterdir() if x.is_file()}
        elif formats.is_model(path):
            from mixr.frontend.onnx.external_data import find_data_files

            found |= find_data_files(path)
        else:
            found |= plugins.list_sources(path)
        sizes = [each.stat().st_size for each in found.values()]
        if not all(each.is_file() for each in found.values()):
            raise Error("only a plain file can be sent to a worker", str(path))
        memory.require(2 * sum(sizes), "sending it", str(path))
        return {name: each.read_bytes() for name, each in found.items()}
    except OSError as error:
        raise Error(f"cannot read this file: {describe_os_error(error)}", str(path)) from None


def run_bundle(
    bundle: JobBundle, processes: ProcessPool, environment: Mapping[str, str]
) -> Message:
    """Unpack a bundle into a temporary folder, and run its job.

    The reply gains the files and the tuning rows that the job wrote, and for each temporary folder
    the client's folder that it stood for.
    """
    job = bundle.job
    with tempfile.TemporaryDirectory(prefix="mixr-job-") as temporary:
        paths = [*bundle.contents, *filter(None, [job.writes])]
        folders = {path: Path(temporary, str(i)) for i, path in enumerate(paths)}
        for path, folder in folders.items():
            folder.mkdir()
            for name, data in bundle.contents.get(path, {}).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        tuning = records.Records(Path(temporary, "tuning.sqlite"))
        tuning.merge(bundle.rows)
        local_paths = {path: str(folder / Path(path).name) for path, folder in folders.items()}
        request = {
            "options": job.options,
            "reads": {
                role: [local_paths[path] for path in listed] for role, listed in job.reads.items()
            },
            "writes": local_paths[job.writes] if job.writes else None,
            "tuning": str(tuning.path),
        }
        reply = processes.request(request, environment, job.timeout)
        written = folders[job.writes].iterdir() if job.writes else ()
        return reply | {
            "written": {each.name: each.read_bytes() for each in written},
            "rows": tuning.rows(job.target, every=True) - bundle.rows,
            "folders": {f"{folder}/": _parent_prefix(path) for path, folder in folders.items()},
        }


def _parent_prefix(path: str) -> str:
    return path.rstrip("/").removesuffix(Path(path).name)


def collect_results(job: Job, reply: Message) -> Message:
    """Store what a remote job wrote, and return its reply with this machine's paths in it."""
    folders, written, rows = reply.pop("folders"), reply.pop("written"), reply.pop("rows")

    def restore_paths(value: Any, escape: Callable[[str], str] = str) -> Any:
        if isinstance(value, dict):
            return {
                key: restore_paths(item, html.escape if key == "sections" else escape)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [restore_paths(item, escape) for item in value]
        if isinstance(value, str):
            for remote, local in folders.items():
                value = value.replace(remote, escape(local))
        return value

    if rows and (path := records.default_path()):
        records.Records(path).merge(rows)
    for name, data in written.items():
        with files.write_atomically(Path(job.writes or "").with_name(name)) as stream:
            if name.lower().endswith(".mlir"):
                data = restore_paths(data.decode(), escape_unprintable).encode()
            stream.write(data)
    return restore_paths(reply)
