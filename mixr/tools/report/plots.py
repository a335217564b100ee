"""Draw the roofline."""

import math
from collections.abc import Sequence
from typing import Any

from mixr.compiler.roofline import Ceilings
from mixr.tools.report.markup import Markup, pick_colour, svg, tag

WIDTH, HEIGHT, LEFT, BOTTOM = 640, 340, 64, 44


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
