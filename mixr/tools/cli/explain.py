"""`mixr explain` reports each kernel's ops, limits and estimate, and the IR after each pass."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import StringAttr

from mixr import targets
from mixr.backends.machine_code import Kernel
from mixr.compiler.roofline import find_ceilings
from mixr.dialects import functions
from mixr.dialects.multiprocessors import record_multiprocessors
from mixr.dialects.syntax import location_of
from mixr.frontend import mlir
from mixr.runtime.gpu import find_card, needs_simulation
from mixr.runtime.program import plan_of
from mixr.schedules.common.space import parse_perf_configs
from mixr.tools.cli import explain_sizes
from mixr.tools.command import format_count
from mixr.transforms import pipelines
from mixr.transforms.fuse.report import FusedKernel, FusionReport
from mixr.transforms.graph.calls import isolate_function
from mixr.verification.bound_fusion import BoundFusionReport
from mixr.verification.findings import format_op_entry, make_op_entry
from mixr.verification.joined_fusion import follow_plan
from mixr.verification.precision_loss import format_kept_lines, list_kept
from mixr.verification.under_test import ProgramUnderTest

SHOWN_LINES = 24


def explain(subject: ProgramUnderTest) -> dict[str, Any]:
    fusion = report_fusion(subject)
    kept = list_kept(subject.function)
    return {
        "kernels": describe_kernels(subject, fusion),
        "kept": kept,
        "stages": print_stages(subject),
    }


def report_fusion(subject: ProgramUnderTest) -> FusionReport:
    """Report on the graph as passes left it. For lowered IR, only its reference can tell."""
    is_graph = functions.is_graph(subject.source)
    if origin := subject.origin:
        symbolic = FusionReport(subject.source) if is_graph else origin.fusion
        report = BoundFusionReport(symbolic, subject.sizes)
    else:
        report = FusionReport(subject.source if is_graph else subject.function)
    return follow_plan(report, plan_of(subject.program))


def print_stages(subject: ProgramUnderTest) -> list[dict[str, str]]:
    module, function = isolate_function(subject.source)
    if subject.pin:
        function.attributes[functions.PERF_CONFIG] = StringAttr(subject.pin)
    record_multiprocessors(function, subject.target)
    found = [{"pass": "input", "ir": mlir.text_of(module)}]
    passes = pipelines.build_lowering_passes(subject.target.name)
    pipelines.run(
        passes, module, lambda each: found.append({"pass": each.name, "ir": mlir.text_of(module)})
    )
    return found


def _match_launches(subject: ProgramUnderTest, fusion: FusionReport) -> dict[int, FusedKernel]:
    """Return the fused ops of each launch by its number, unless the launches are not the graph's."""
    launch_groups = plan_of(subject.program).launch_groups
    if len(fusion.groups) != len(launch_groups):
        return {}
    return {n: group for group, numbers in zip(fusion.groups, launch_groups) for n in numbers}


def list_kernel_places(subject: ProgramUnderTest) -> list[str | None]:
    """Return where the main op of each launch is in the source."""
    groups = _match_launches(subject, report_fusion(subject)).values()
    return [location_of(group.main) for group in groups]


def describe_kernels(subject: ProgramUnderTest, fusion: FusionReport) -> list[dict[str, Any]]:
    program, entries = subject.program, []
    is_unmeasured = isinstance(subject.target, targets.Cpu) and needs_simulation(subject.target)
    roof = None if is_unmeasured else find_ceilings(subject.target)
    launch_groups, group_of = plan_of(program).launch_groups, _match_launches(subject, fusion)
    first_launches = [numbers[0] for numbers in launch_groups]
    for number, (launch, kernel) in enumerate(zip(plan_of(program).launches, program.kernels)):
        group = group_of.get(number)
        stops = fusion.explain_boundaries(group, first_launches) if group else ()
        seconds, bound = roof.estimate_time(launch) if roof else (None, None)
        entries.append({
            "number": number + 1,
            "name": launch.kernel,
            "continues": launch.continues,
            "ops": [make_op_entry(op) | {"type": op.type.brief} for op in (group.ops if group else ())],
            "stops": list(dict.fromkeys(stops)),
            "perf_config": launch.config,
            "tiles": _list_knobs(launch.config),
            "blocks": launch.blocks,
            "threads": launch.threads,
            "registers": _count_registers(kernel),
            "shared_bytes": launch.scratch_bytes,
            "operations": launch.operations,
            "bytes": launch.bytes,
            "roofline_microseconds": None if seconds is None else 1e6 * seconds,
            "bound": bound,
        })  # fmt: skip
    if subject.origin:
        for number, variants in zip(first_launches, explain_sizes.describe_variants(subject)):
            entries[number]["variants"] = variants
    return entries


def _list_knobs(perf_config: str) -> dict[str, int]:
    """Return each knob by its name, and again by its former name, which scripts may still read."""
    knobs: dict[str, int] = {}
    for config in parse_perf_configs(perf_config):
        knobs |= config.upgrade().knobs
        knobs |= {old: knobs[new] for old, new in config.current_names.items() if new in knobs}
    return knobs


@lru_cache(maxsize=256)
def _count_registers(kernel: Kernel) -> int | None:
    """Count the registers of a GPU's thread, or the vector registers that a CPU kernel names."""
    target = kernel._target
    if not isinstance(target, targets.Gpu):
        return len(set(re.findall(r"%[xyz]mm(\d+)|\bv(\d+)\.", kernel.assembly)))
    if target.platform == "hip":
        return next(map(int, re.findall(r"\.vgpr_count: +(\d+)", kernel.assembly)), None)
    if card := find_card(target):
        return card.count_registers(kernel.binary, kernel.name)
    # PTX has virtual registers, so only NVIDIA's assembler can say.
    in_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    if not (ptxas := next(in_wheel, None) or shutil.which("ptxas")):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(kernel.binary)
        command = [ptxas, "-v", f"-arch={target.name}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return next(map(int, re.findall(r"Used (\d+) registers", done.stderr)), None)


def format_resources(kernel: dict[str, Any], on_gpu: bool) -> str:
    size = f"{kernel['shared_bytes'] / 1024:.4g} KiB of"
    count = format_count(kernel["blocks"], "block" if on_gpu else "task")
    if not on_gpu:
        return f"{count}, {kernel['registers']} vector registers, {size} scratch memory"
    known = kernel["registers"] is not None
    registers = f"{kernel['registers']} registers" if known else "registers unknown without ptxas"
    return f"{count} of {kernel['threads']} threads, {registers}, {size} shared memory"


def format_estimate(kernel: dict[str, Any]) -> str:
    work = f"{kernel['operations']:,} operations and {kernel['bytes']:,} bytes"
    if kernel["bound"] is None:
        return f"{work}; a processor's rates are measured, and this one is not here"
    return f"at least {kernel['roofline_microseconds']:.3g} us, bound by {kernel['bound']}: {work}"


def format_lines(report: dict[str, Any], on_gpu: bool, whole: bool) -> Iterator[str]:
    if "symbols" in report:
        yield from explain_sizes.format_symbols(report)
    for kernel in report["kernels"]:
        yield f"kernel {kernel['number']}, {kernel['name']}"
        if kernel["continues"]:
            yield f"    it continues kernel {kernel['number'] - 1}, from what that left in the workspace"
        else:
            yield from (f"    {format_op_entry(op)} -> {op['type']}" for op in kernel["ops"])
            yield from (f"  fusion stops, since {stop}" for stop in kernel["stops"])
            yield f"  tiles: {kernel['perf_config']}"
            yield from explain_sizes.format_variants(kernel.get("variants", ()))
        yield f"  uses: {format_resources(kernel, on_gpu)}"
        yield f"  roofline: {format_estimate(kernel)}"
    yield from explain_sizes.format_sizes_table(report.get("by_size", ()))
    yield from format_kept_lines(report["kept"], most=None)
    for before, stage in zip([None, *report["stages"]], report["stages"]):
        title = f"IR after {stage['pass']}" if before else "IR as it was read"
        if before and before["ir"] == stage["ir"]:
            yield f"{title}: no change"
            continue
        text = stage["ir"].splitlines()
        yield f"{title}:"
        yield from (
            f"  {line}" if whole else f"  {line[:200]}"
            for line in text[: None if whole else SHOWN_LINES]
        )
        if not whole and len(text) > SHOWN_LINES:
            yield f"  ... and {len(text) - SHOWN_LINES} more lines, which --ir prints"
