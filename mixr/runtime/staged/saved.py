"""A staged program is saved in format 5.

Its `program.json` has the `driver`, and the names of the `stages`. The folder `stages/N/` has the entries
of stage N, as they would be in an archive of its own. One checksum covers them all.
"""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import mixr
from mixr import targets
from mixr.algebra.hints import SizeRange
from mixr.runtime import saved
from mixr.runtime.executable import Executable
from mixr.runtime.plan import TensorSpec
from mixr.runtime.plan_checks import expect
from mixr.runtime.size_table import SizeTable, read_rows
from mixr.runtime.staged.checks import check_driver
from mixr.runtime.staged.driver import Body, Driver
from mixr.support.errors import Error

FIELDS = {
    "name": str,
    "tensors": tuple[TensorSpec, ...],
    "body": Body,
    "arguments": tuple[TensorSpec, ...],
    "results": tuple[TensorSpec, ...],
    "requires": tuple[int, ...],
}


@dataclasses.dataclass(frozen=True)
class SavedStages:
    target: targets.Target
    driver: Driver
    names: Sequence[str]
    executables: Sequence[Executable]


def write(stages: SavedStages, stream: IO[bytes]) -> None:
    driver, table = stages.driver, SizeTable()
    manifest = {
        "format": saved.CONTROL_FORMAT,
        "written_by": f"mixr {mixr.__version__}",
        "target": stages.target.name,
        "processor": targets.list_host_requirements(stages.target),
        "stages": stages.names,
        "driver": {name: getattr(driver, name) for name in FIELDS},
        "ranges": {name: dataclasses.astuple(each) for name, each in driver.ranges.items()},
        "sizes": table.rows,  # The table is filled as the driver is written.
    }
    with saved.create_archive(stream) as archive:
        archive.writestr(
            saved.MANIFEST, json.dumps(manifest, default=partial(saved.to_json, table))
        )
        for number, executable in enumerate(stages.executables):
            saved.write_executable(archive, f"stages/{number}/", executable)


def read(path: Path) -> Executable | SavedStages:
    """Read a saved program of any format."""
    with saved.open_archive(path) as (archive, manifest):
        saved.check_archive(archive, manifest)
        if "driver" in manifest:
            return _read_stages(archive, manifest)
        return saved.read_executable(archive, "", manifest)


def _read_stages(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> SavedStages:
    target, table = targets.get_target(manifest["target"]), read_rows(manifest["sizes"])
    fields = {x: saved.from_json(manifest["driver"][x], type, table) for x, type in FIELDS.items()}
    ranges = {name: SizeRange(*numbers) for name, numbers in manifest["ranges"].items()}
    driver, names = (
        Driver(ranges=ranges, **fields),
        saved.from_json(manifest["stages"], tuple[str, ...]),
    )
    folders = (f"stages/{number}/" for number in range(len(names)))
    executables = [
        saved.read_executable(archive, x, saved.read_manifest(archive, x)) for x in folders
    ]
    expect(
        all(x.target.name == target.name for x in executables), "its stages differ in their targets"
    )
    try:
        check_driver(driver, [(x.plan.arguments, x.plan.results) for x in executables])
    except Error as error:
        expect(False, error.message)
    return SavedStages(target, driver, names, executables)
