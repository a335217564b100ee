"""All that a program is made of, and the file that holds it.

The file is a zip archive of `program.json`, `graph.mlir`, and one entry for each distinct kernel
and each constant. It holds no pickle, but it does hold machine code: load only files you trust.
"""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from xdsl.dialects.func import FuncOp

import mixr
from mixr import targets
from mixr.backends.codegen import Kernel
from mixr.dialects import functions
from mixr.dtypes import DTYPES, DType
from mixr.errors import Error
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.plan import Buffer, Launch, Plan, Tensor, TensorMap

FORMAT = 1


@dataclass(frozen=True)
class Executable:
    target: targets.Target
    plan: Plan
    kernels: list[Kernel]
    """One for each launch, and then one for each preparation."""
    graph_text: str
    """The function before lowering, or empty if it came lowered. Weights are its last arguments."""
    weight_count: int
    """The first constants of the plan are the weights."""

    @cached_property
    def graph(self) -> FuncOp:
        if not self.graph_text:
            raise Error("this program was compiled from lowered IR, so it has no graph")
        return functions.outer_functions(mlir.parse(self.graph_text, "graph.mlir"))[0]

    @property
    def weights(self) -> list[Array]:
        return list(self.plan.constants[: self.weight_count])


def write(executable: Executable, stream: IO[bytes], with_weights: bool = True) -> None:
    plan, target = executable.plan, executable.target
    manifest = {
        "format": FORMAT,
        "written_by": f"mixr {mixr.__version__}",
        "target": target.name,
        "processor": targets.processor(target),
        "arguments": plan.arguments,
        "results": plan.results,
        "launches": plan.launches,
        "preparations": plan.preparations,
        "allocations": plan.allocations,
        "workspace_bytes": plan.workspace_bytes,
        "weights": executable.weight_count,
        "constants": len(plan.constants),
    }
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("program.json", json.dumps(manifest, default=_plain))
        archive.writestr("graph.mlir", executable.graph_text)
        for kernel in {kernel.name: kernel for kernel in executable.kernels}.values():
            archive.writestr(f"kernels/{kernel.name}.bin", kernel.binary)
            archive.writestr(f"kernels/{kernel.name}.ll", kernel._llvm)
        for i in range(0 if with_weights else executable.weight_count, len(plan.constants)):
            archive.writestr(
                f"constants/{i}", plan.constants[i].view(np.uint8).data, zipfile.ZIP_STORED
            )


def _plain(record: Any) -> Any:
    if isinstance(record, DType):
        return record.name
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def read(path: Path, weights: Sequence[Array] = ()) -> Executable:
    """`weights` supplies those that the file was written without."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, weights)
    except Error as fault:
        raise Error(fault.message, str(path)) from None
    except OSError as fault:
        raise Error(f"cannot read this file: {fault.strerror or fault}", str(path)) from None
    except (
        Exception
    ) as fault:  # A damaged archive fails in zipfile, zlib or json, each in its own way.
        raise Error(
            f"this is not a saved program, or it is damaged ({str(fault)[:80]})", str(path)
        ) from None


def _read(archive: zipfile.ZipFile, weights: Sequence[Array]) -> Executable:
    manifest = json.loads(archive.read("program.json"))
    if manifest["format"] > FORMAT:
        raise Error(
            f"it has format {manifest['format']}, and this mixr reads up to {FORMAT}; upgrade mixr"
        )
    target = targets.named(manifest["target"])
    if missing := sorted(set(manifest["processor"]) - set(targets.processor(target))):
        raise Error(
            f"it was compiled for a processor with {', '.join(missing[:8])}, which this one lacks"
        )

    stored = range(len(weights), manifest["constants"])
    plan = Plan(
        tuple(Tensor(**_fields(entry)) for entry in manifest["arguments"]),
        tuple(Tensor(**_fields(entry)) for entry in manifest["results"]),
        (*weights, *(np.frombuffer(archive.read(f"constants/{i}"), np.uint8) for i in stored)),
        manifest["workspace_bytes"],
        tuple(map(_launch, manifest["launches"])),
        tuple(map(_launch, manifest.get("preparations", []))),
        tuple(Buffer(**_fields(entry)) for entry in manifest.get("allocations", [])),
    )
    kernels = {
        name: Kernel(
            name,
            archive.read(f"kernels/{name}.bin"),
            target,
            archive.read(f"kernels/{name}.ll").decode(),
        )
        for name in {launch.kernel for launch in plan.launches + plan.preparations}
    }
    each = [kernels[launch.kernel] for launch in plan.launches + plan.preparations]
    return Executable(target, plan, each, archive.read("graph.mlir").decode(), manifest["weights"])


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    def field(name: str, value: Any) -> Any:
        return (
            DTYPES[value] if name == "dtype" else tuple(value) if isinstance(value, list) else value
        )

    return {name: field(name, value) for name, value in entry.items()}


def _launch(entry: dict[str, Any]) -> Launch:
    entry["arguments"] = tuple(map(_bound, entry["arguments"]))
    return Launch(**entry)


def _bound(entry: dict[str, Any]) -> Buffer | TensorMap:
    if "buffer" not in entry:
        return Buffer(**_fields(entry))
    fields = _fields(entry)
    return TensorMap(Buffer(**_fields(fields.pop("buffer"))), **fields)
