"""`mixr perf` reports each kernel's time, its rates, and how near it is to the roofline."""

from collections.abc import Sequence
from typing import Any

from mixr.compiler.roofline import find_ceilings
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of, executable_of, plan_of
from mixr.verification.size_requests import format_sizes

HEADING = f"{'time, us':>10} {'share':>6} {'TFLOP/s':>8} {'GB/s':>7} {'roofline':>9} {'bound by':<10}  kernel"


def measure(program: Program, inputs: Sequence[Array], repeats: int) -> dict[str, Any]:
    plan = plan_of(program)
    flat = list(map(arrays.to_flat, inputs, plan.arguments))
    timing = device_of(program).time(flat, list(map(arrays.allocate_result, plan.results)), repeats)
    roof, kernels = find_ceilings(executable_of(program).target), []
    for launch, seconds in zip(plan.launches, timing.per_launch):
        floor, bound = roof.estimate_time(launch)
        kernels.append({
            "name": launch.kernel,
            "microseconds": 1e6 * seconds,
            "share": seconds / sum(timing.per_launch),
            "operations": launch.operations,
            "bytes": launch.bytes,
            "tflops": launch.operations / seconds / 1e12,
            "gbps": launch.bytes / seconds / 1e9,
            "roofline_microseconds": 1e6 * floor,
            "roofline_share": floor / seconds,
            "bound": bound,
            "perf_config": launch.config,
        })  # fmt: skip
    peaks = {launch.unit: roof.rate_for(launch) / 1e12 for launch in plan.launches if launch.unit}
    return {
        "microseconds": 1e6 * sum(timing.per_launch),
        "in_a_row_microseconds": 1e6 * timing.total,
        "peak_gbps": roof.bytes_per_second / 1e9,
        "peak_tflops": peaks,
        "kernels": kernels,
    }


def format_table(report: dict[str, Any]) -> list[str]:
    kernels, lines = report["kernels"], [HEADING]
    for k in kernels:
        rates = f"{k['tflops']:8.{3 if k['tflops'] < 10 else 1}f} {k['gbps']:7.1f}"
        roofline = f"{k['roofline_share']:9.0%} {k['bound']:<10}"
        name = f"{k['name']} at {k['place']}" if k.get("place") else k["name"]
        lines.append(f"{k['microseconds']:10.1f} {k['share']:6.0%} {rates} {roofline}  {name}")
    if len(kernels) > 1:
        together = f"{report['in_a_row_microseconds']:.1f} us when they run in a row"
        lines.append(f"{report['microseconds']:10.1f} in all, and {together}")
    peaks = [f"{rate:.4g} TFLOP/s in {unit}" for unit, rate in report["peak_tflops"].items()]
    peaks.append(f"{report['peak_gbps']:.0f} GB/s")
    return [*lines, f"The roofline is {' and '.join(peaks)}."]


def format_sizes_table(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Return a line for each size, with the rates of all its kernels in a row."""
    lines = [f"{'time, us':>10} {'launches':>8} {'TFLOP/s':>8} {'GB/s':>7} {'roofline':>9}  sizes"]
    for row in rows:
        time = max(row["in_a_row_microseconds"], 1e-3)
        operations, moved, least = (
            sum(kernel[key] for kernel in row["kernels"])
            for key in ("operations", "bytes", "roofline_microseconds")
        )
        rates = f"{operations / time / 1e6:8.3f} {moved / time / 1e3:7.1f} {least / time:9.0%}"
        lines.append(f"{time:10.1f} {len(row['kernels']):8} {rates}  {format_sizes(row['sizes'])}")
    return lines
