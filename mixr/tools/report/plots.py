"""Draw the roofline, and the map of a result's errors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixr.compiler.roofline import Ceilings
from mixr.reference.compare import Verdict
from mixr.tools.report.markup import Markup, pick_colour, svg, tag

WIDTH, HEIGHT, LEFT, BOTTOM = 640, 340, 64, 44
MAX_CELLS = 64, 96
SHADES = [
    (0.0, "#f3f5f7", "equal"),
    (0.1, "#cfe1f2", "under a tenth of its bound"),
    (1.0, "#8ab6dc", "within its bound"),
    (10.0, "#f6a04d", "up to 10 times its bound"),
    (np.finfo(float).max, "#d7301f", "more"),
    (math.inf, "#3b0a45", "a stray NaN or infinity"),
]


def draw_roofline(
    kernels: Sequence[dict[str, Any]], roof: Ceilings, units: Sequence[str]
) -> Markup:
    """Plot each kernel at its measured rate, or else on the roof."""
    rates = {
        unit: roof.operations_per_second.get(unit, roof.operations_per_second["f32"])
        for unit in units
    }
    points = []
    for kernel in kernels:
        if seconds := (kernel.get("microseconds") or kernel["roofline_microseconds"]) / 1e6:
            operations = max(kernel["operations"], kernel["bytes"] / 64, 1)
            points.append((operations / max(kernel["bytes"], 1), operations / seconds, kernel))
    knees = [rate / roof.bytes_per_second for rate in rates.values()]
    xs, ys = [x for x, _, _ in points] + knees, [y for _, y, _ in points] + list(rates.values())
    (x0, x1), (y0, y1) = (
        (math.floor(math.log10(min(v)) - 0.5), math.ceil(math.log10(max(v)) + 0.2))
        for v in (xs, ys)
    )

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        across, up = (math.log10(x) - x0) / (x1 - x0), (math.log10(y) - y0) / (y1 - y0)
        return LEFT + across * (WIDTH - LEFT - 20), (1 - up) * (HEIGHT - BOTTOM - 10) + 10

    parts = []
    for power in range(x0, x1 + 1):
        x, y = to_pixels(10.0**power, 10.0**y0)
        parts += (
            tag("path", d=f"M{x:.1f} 10V{y:.1f}", class_="grid"),
            tag("text", f"{10.0**power:g}", x=x, y=y + 16, text_anchor="middle"),
        )
    for power in range(y0, y1 + 1):
        x, y = to_pixels(10.0**x0, 10.0**power)
        parts += (
            tag("path", d=f"M{x:.1f} {y:.1f}H{WIDTH - 20}", class_="grid"),
            tag("text", f"{10.0 ** (power - 12):g}", x=x - 6, y=y + 4, text_anchor="end"),
        )
    start = max(10.0**x0, 10.0**y0 / roof.bytes_per_second)
    for (unit, rate), knee in zip(rates.items(), knees):
        corners = (
            to_pixels(start, start * roof.bytes_per_second),
            to_pixels(knee, rate),
            to_pixels(10.0**x1, rate),
        )
        parts.append(
            tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners), class_="roof")
        )
        parts.append(
            tag(
                "text",
                f"{rate / 1e12:.3g} TFLOP/s in {unit}",
                x=WIDTH - 24,
                y=corners[2][1] - 9,
                text_anchor="end",
            )
        )
    for intensity, rate, kernel in points:
        x, y = to_pixels(intensity, rate)
        title = tag("title", f"{kernel['number']}, {kernel['name']}: {rate / 1e12:.3g} TFLOP/s")
        parts.append(
            tag(
                "circle",
                title,
                cx=x,
                cy=y,
                r=7,
                fill=pick_colour(kernel["number"] - 1),
                class_="box",
            )
        )
    parts.append(
        tag(
            "text",
            f"operations a byte (memory gives {roof.bytes_per_second / 1e9:.0f} GB/s)",
            x=WIDTH // 2,
            y=HEIGHT - 6,
            text_anchor="middle",
        )
    )
    parts.append(
        tag(
            "text",
            "TFLOP/s",
            transform=f"translate(12 {HEIGHT // 2}) rotate(-90)",
            text_anchor="middle",
        )
    )
    return svg(WIDTH, HEIGHT, "The roofline", parts, class_="roofline")


def draw_heat_map(verdict: Verdict) -> Markup:
    """Draw errors with the last axis across and the others down. A cell shows its worst element."""
    excess = np.where(verdict.off, np.maximum(verdict.excess, 1.5), verdict.excess)
    shape = [n for n in excess.shape if n != 1] or [1]
    cells = excess.reshape(math.prod(shape[:-1]), shape[-1])
    if not cells.size:
        return tag("p", "It has no elements.")
    spans = [math.ceil(n / most) for n, most in zip(cells.shape, MAX_CELLS)]
    for axis, span in enumerate(spans):
        cells = np.maximum.reduceat(cells, range(0, cells.shape[axis], span), axis)
    levels = np.searchsorted([limit for limit, _, _ in SHADES], cells)
    high, wide = (min(24, most // n) for most, n in zip((320, 640), cells.shape))
    parts = []
    for y, row in enumerate(levels):
        starts = [0, *np.flatnonzero(np.diff(row)) + 1]
        for x, end in zip(starts, [*starts[1:], len(row)]):
            size = {"width": (end - x) * wide, "height": high}
            parts.append(tag("rect", x=x * wide, y=y * high, **size, fill=SHADES[row[x]][1]))
    picture = svg(
        cells.shape[1] * wide, cells.shape[0] * high, "Errors by position", parts, class_="heat"
    )
    key = [tag("span", tag("i", style=f"background:{shade}"), text) for _, shade, text in SHADES]
    sizes = "x".join(map(str, excess.shape)) or "1"
    caption = f"{sizes}, with {shape[-1]} across. A cell is the worst of {spans[0]} by {spans[1]} elements."
    return tag("figure", picture, tag("figcaption", tag("p", caption), tag("p", key, class_="key")))
