"""This module writes the table of gpu.py and breadth.py, and draws the plot of gpu.py."""

import statistics
from pathlib import Path
from typing import Any

Rows = dict[str, dict[str, Any]]

HEADING = (
    "| Problem | mixr, us | Best peer | Peer, us | Ratio | Compile, s | torch.compile, s |\n"
    "|---|--:|---|--:|--:|--:|--:|"
)


def line(name: str, row: dict[str, Any]) -> str:
    theirs = row["torch_compile_seconds"]
    cells = [name, f"{row['mixr_us']:.1f}", row["peer"], f"{row['peer_us']:.1f}"]
    cells.append(f"{row['ratio']:.2f}")
    cells += [f"{row['compile_seconds']:.1f}", f"{theirs:.1f}" if theirs else ""]
    return f"| {' | '.join(cells)} |"


def _groups(rows: Rows) -> dict[str, Rows]:
    main = {name: row for name, row in rows.items() if not name.startswith("odd-")}
    odd = {name: row for name, row in rows.items() if name not in main}
    return {label: group for label, group in (("Main problems", main), ("Odd sizes", odd)) if group}


def _mean(rows: Rows) -> str:
    return f"geometric mean {statistics.geometric_mean(row['ratio'] for row in rows.values()):.2f}"


def summary(rows: Rows) -> list[str]:
    return [f"{label}: {_mean(group)}" for label, group in _groups(rows).items()]


def plot(rows: Rows, machine: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    groups = _groups(rows)
    height = 1.4 + 0.22 * max(map(len, groups.values()))
    figure = Figure((5.5 * len(groups), height), layout="constrained")
    for axes, (label, group) in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups.items()
    ):
        names, ratios = list(group), [row["ratio"] for row in group.values()]
        colours = ["#2a78b5" if ratio >= 1 else "#d9742b" for ratio in ratios]
        axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        for name, ratio in zip(names, ratios):
            axes.text(1.04 * max(ratio, 1), name, f"{ratio:.2f}", va="center", size=8)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.6, 12), ylim=(len(names) - 0.4, -0.6))
        axes.set(title=f"{label}: {_mean(group)}", xlabel="The best peer's time over mixr's")
        axes.set_xticks([1, 2, 4, 8], ["1", "2", "4", "8"])
        axes.minorticks_off()
        axes.tick_params(labelsize=8)
    figure.suptitle(machine, size=9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
