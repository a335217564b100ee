"""Build HTML and SVG so that every string is escaped unless it is markup already."""

import html
from collections.abc import Iterable

from mixr.support.errors import escape_unprintable


class Markup(str):
    """Markup is a string that is HTML already, and so is not escaped again."""


def _escape(content: object) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_escape, content))
    return html.escape("\n".join(map(escape_unprintable, str(content).split("\n"))))


def tag(name: str, *content: object, **attributes: object) -> Markup:
    """Build an element. In an attribute's name `_` stands for `-`, and a last one is dropped."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(f"{x:.1f}" if isinstance(x, float) else x)}"'
        for key, x in attributes.items()
    )
    return Markup(f"<{name}{listed}>{_escape(content)}</{name}>")


def svg(width: float, height: float, label: str, *content: object, **attributes: object) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag(
        "svg",
        *content,
        width=width,
        height=height,
        viewBox=box,
        role="img",
        aria_label=label,
        **attributes,
    )


def pick_colour(kernel: int) -> str:
    """Return a kernel's colour. Kernels that follow each other are far apart in hue."""
    return f"hsl({(210 + 137.5 * kernel) % 360:.0f} 70% 80%)"
