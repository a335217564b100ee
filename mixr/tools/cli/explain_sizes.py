"""For a program with open axes, `mixr explain` also reports its symbols and its kernels' variants."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mixr import targets
from mixr.algebra.hints import SizeRange
from mixr.compiler.roofline import find_ceilings
from mixr.runtime.gpu import needs_simulation
from mixr.runtime.program import plan_of
from mixr.verification.open_subject import OpenSubject
from mixr.verification.size_requests import format_sizes
from mixr.verification.size_space import format_range
from mixr.verification.under_test import ProgramUnderTest


def explain(subject: ProgramUnderTest, samples: Sequence[ProgramUnderTest]) -> dict[str, Any]:
    """Describe a subject's open axes. `samples` are the same program at a few sizes of a range."""
    assert subject.origin
    rows = [_describe_size(subject.origin, each) for each in samples if len(samples) > 1]
    return describe_symbols(subject.origin) | {"by_size": rows}


def describe_symbols(origin: OpenSubject) -> dict[str, Any]:
    symbols = {name: asdict(each) for name, each in origin.plan.ranges.items()}
    return {"symbols": symbols, "requires": origin.list_requirements()}


def describe_variants(subject: ProgramUnderTest) -> Iterator[list[dict[str, Any]]]:
    """Yield the variants of each kernel op that runs at a subject's sizes."""
    for variants in subject.origin.variants if subject.origin else ():
        entries = [each.as_dict() | {"runs": each.runs_at(subject.sizes)} for each in variants]
        if any(entry["runs"] for entry in entries):
            yield entries


def _describe_size(origin: OpenSubject, subject: ProgramUnderTest) -> dict[str, Any]:
    plan, target = plan_of(subject.program), subject.target
    microseconds = None
    if not isinstance(target, targets.Cpu) or not needs_simulation(target):
        microseconds = 1e6 * sum(find_ceilings(target).estimate_time(x)[0] for x in plan.launches)
    return {
        "sizes": origin.name_sizes(subject.sizes),
        "kernels": [launch.kernel for launch in plan.launches],
        "workspace_bytes": plan.workspace_bytes,
        "roofline_microseconds": microseconds,
    }


def format_symbols(details: dict[str, Any]) -> Iterator[str]:
    for name, each in details["symbols"].items():
        yield f"{name} is open: {format_range(SizeRange(**each))}, typically {each['typical']}"
    yield from (f"it requires {fact}" for fact in details["requires"])


def format_variants(variants: Sequence[dict[str, Any]]) -> Iterator[str]:
    for each in variants:
        when = " and ".join(each["when"]) or "all sizes"
        mark = ", which runs here" if each["runs"] and len(variants) > 1 else ""
        knobs = each["perf_config"].rpartition(":")[2]
        yield f"  variant {each['name']} for {when}{mark}: {knobs}"
        if each["requires"]:
            yield f"    it requires {' and '.join(each['requires'])}"


def format_sizes_table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    if rows:
        yield f"{'launches':>8} {'workspace, KiB':>15} {'roofline, us':>13}  sizes"
    for row in rows:
        least = (
            "" if row["roofline_microseconds"] is None else f"{row['roofline_microseconds']:.1f}"
        )
        memory = f"{row['workspace_bytes'] / 1024:15,.0f}"
        yield f"{len(row['kernels']):8} {memory} {least:>13}  {format_sizes(row['sizes'])}"
