"""The goals of gpu.py, and its table and plot."""

import statistics
from pathlib import Path
from typing import Any

Rows = dict[str, dict[str, Any]]

FAMILIES = {
    "attn-bias-relu": (1.8, ""),
    "attn-bert-mask": (1.3, ""),
    "attn-t5-bias": (1.4, "attn-bias-197"),
    "attn-long": (1.05, "attn-197 attn-1500 attn-d80"),
    "attn-causal": (1.0, "attn-causal-d96"),
    "attn-d40": (1.25, ""),
    "attn-decode": (0.95, "attn-decode attn-decode-one"),
    "gemm-4096": (0.98, "gemm-3000 gemm-3000-cubed gemm-50257 gemm-1500 gemm-deep"),
    "gemm-ffn-gelu": (1.3, "gemm-gelu"),
    "gemm-decode": (1.05, "gemm-decode gemm-decode-deep"),
    "gemm-tiny-batched": (0.97, ""),
    "gemm-tall": (0.95, ""),
    "conv-3x3-56": (1.0, "conv-57 conv-32-channels conv-3x3 conv-strided"),
    "conv-3x3-14": (0.9, ""),
    "conv-stem": (1.3, "conv-stem"),
    "resize-cubic-up": (3.3, "resize-cubic"),
    "resize-cubic-feat": (5.5, "resize-feat"),
    "resize-cubic-down": (0.95, ""),
    "resize-linear": (1.9, "resize-linear"),
    "resize-nearest": (0.97, ""),
    "reshape-heads": (0.97, ""),
    "reshape-nhwc": (0.95, "reshape-nhwc"),
    "softmax": (1.5, "softmax-50257 softmax-1500"),
    "add-layernorm": (0.97, "layernorm"),
    "model-resnet50-b64": (1.1, ""),
    "model-bert-b64": (1.4, ""),
    "model-bert-b1": (1.3, ""),
}
"""Each main problem's goal for the best peer's time over mixr's, and its kin at odd sizes."""
ODD_SHARE = 0.85
GOALS = {name: goal for name, (goal, _) in FAMILIES.items()} | {
    f"odd-{name}": ODD_SHARE * goal for goal, kin in FAMILIES.values() for name in kin.split()
}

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
    main = {name: row for name, row in rows.items() if name in FAMILIES}
    odd = {name: row for name, row in rows.items() if name not in FAMILIES}
    return {label: group for label, group in (("Main problems", main), ("Odd sizes", odd)) if group}


def _mean(rows: Rows) -> str:
    return f"geometric mean {statistics.geometric_mean(row['ratio'] for row in rows.values()):.2f}"


def summary(rows: Rows) -> list[str]:
    short = [name for name, row in rows.items() if row["ratio"] < GOALS[name]]
    means = [f"{label}: {_mean(group)}" for label, group in _groups(rows).items()]
    return [*means, f"Short of their goals: {', '.join(short) or 'none'}"]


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
