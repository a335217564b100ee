"""The page that `--html` writes. It has no script, and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixr import targets
from mixr.compiler.roofline import ceilings
from mixr.runtime.program import plan_of
from mixr.tools.cli import explain
from mixr.tools.report.graph import graph
from mixr.tools.report.markup import Markup, colour, tag
from mixr.tools.report.plots import heat_map, roofline
from mixr.transforms.fuse.report import Account
from mixr.verification.findings import Findings, format_op_entry
from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS
from mixr.verification.precision_loss import PrecisionLoss, describe_product
from mixr.verification.under_test import ProgramUnderTest

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STAGE_LINES = 3000

REPORT_STYLES = {PASS: "report", INCONCLUSIVE: "inconclusive", FAIL: "failed"}


def document(title: str, sections: Sequence[str]) -> str:
    """Each section is what `section` gave, perhaps in another process."""
    sections = list(map(Markup, sections))
    style = Markup(Path(__file__).with_name("style.css").read_text())
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    )
    body = tag("body", tag("h1", title), sections)
    return "<!doctype html>" + tag(
        "html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en"
    )


def section(
    heading: str,
    subject: ProgramUnderTest,
    details: dict[str, Any],
    lines: Sequence[str],
    report: Findings | None,
) -> Markup:
    """`details` is what the command's `--json` has for one function."""
    account, explained = Account(subject.function), "stages" in details
    kernels = details["kernels"] if explained else explain.kernels(subject, account)
    kernels = [ours | timed for ours, timed in zip(kernels, details.get("kernels", kernels))]
    wrong = (
        [group.number for group in report.wrong_kernel.groups]
        if report and report.wrong_kernel
        else []
    )

    parts = [tag("h2", heading)]
    if not explained:
        style = REPORT_STYLES[PASS if report is None else report.verdict]
        parts.append(tag("pre", "\n".join(lines), class_=style))
    if report is not None:
        parts += _errors(report)
        parts += _costs(report.loss) if report.loss else []
    table = _table(kernels, isinstance(subject.target, targets.Gpu), wrong)
    picture = tag("div", graph(account, subject.program.input_names, wrong), class_="scrolls")
    parts += (
        tag("h3", "Kernels"),
        tag("div", picture, tag("div", table, class_="scrolls wide"), class_="beside"),
    )
    if kernels and kernels[0]["bound"]:
        units = list(
            dict.fromkeys(launch.unit or "f32" for launch in plan_of(subject.program).launches)
        )
        measured = "microseconds" in kernels[0]
        caption = (
            "Each kernel at its measured rate."
            if measured
            else "Nothing was timed, so each kernel stands at the best rate that it could have."
        )
        plot = roofline(kernels, ceilings(subject.target), units)
        parts += tag("h3", "Roofline"), tag("figure", plot, tag("figcaption", caption))
    parts += (
        tag("h3", "Stages"),
        _stages(details["stages"] if explained else explain.stages(subject)),
    )
    return tag("section", parts)


def _errors(report: Findings) -> list[Markup]:
    parts = []
    if wrong := report.wrong_kernel:
        for verdict in (
            v for v in wrong.verdicts if not v.passed and len(report.subject.program.kernels) > 1
        ):
            parts += (
                tag("h3", f"Errors of kernel {wrong.groups[-1].number + 1}, on reference inputs"),
                heat_map(verdict),
            )
    for check in report.program_check, *filter(None, [report.expected]), *report.cross_checks:
        for name, verdict in check.verdicts.items():
            parts += (
                tag("h3", f"Errors of {name}" + f", from {check.producer}" * bool(check.producer)),
                heat_map(verdict),
            )
    return parts


def _costs(loss: PrecisionLoss) -> list[Markup]:
    """Tabulate the products that cost a lower precision the most, and those that stay in f32."""
    rows = [(describe_product(x), f"{100 * x['share']:.1f}%") for x in loss.costliest or ()]
    rows += [(describe_product(x), f"It stays in f32, since {x['reason']}") for x in loss.kept]
    if not rows:
        return []
    head = tag("tr", tag("th", "Product"), tag("th", "Share of the loss"))
    table = tag("table", head, [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return [tag("h3", f"Loss of {loss.precision} against f32"), tag("div", table, class_="scrolls")]


def _table(kernels: Sequence[dict[str, Any]], on_gpu: bool, wrong: Sequence[int]) -> Markup:
    rows = [
        tag("tr", [tag("th", name) for name in ("Kernel", "Ops", "Why fusion stops", "Schedule")])
    ]
    for k in kernels:
        swatch = tag("i", style=f"background:{colour(k['number'] - 1)}")
        mark = [tag("strong", " is wrong")] * (k["number"] - 1 in wrong)
        ops = [
            tag("span", op["op"].removeprefix("migraphx.") + " ", title=format_op_entry(op))
            for op in k["ops"]
        ]
        facts = [
            ", ".join(f"{name} {n}" for name, n in k["tiles"].items()),
            explain.resources(k, on_gpu),
            explain.estimate(k),
        ]
        facts += [f"measured: {k['microseconds']:.4g} us"] if "microseconds" in k else []
        cells = (
            [swatch, k["number"], mark, tag("div", k["name"])],
            ops,
            [tag("div", x) for x in k["stops"]],
            [tag("div", x) for x in facts],
        )
        rows.append(tag("tr", [tag("td", cell) for cell in cells]))
    return tag("table", rows)


def _stages(stages: Sequence[dict[str, str]]) -> Markup:
    columns: list[tuple[list[str], str]] = []
    for stage in stages:
        if columns and columns[-1][1] == stage["ir"]:
            columns[-1][0].append(stage["pass"])
        else:
            columns.append(([stage["pass"]], stage["ir"]))

    def column(names: list[str], text: str) -> Markup:
        lines = [line[:1000] for line in text.splitlines()]
        more = [f"... and {len(lines) - STAGE_LINES} more lines, which mixr explain --ir prints"]
        same = tag("small", f" (no change in {', '.join(names[1:])})" if names[1:] else "")
        shown = lines[:STAGE_LINES] + more * (len(lines) > STAGE_LINES)
        return tag("div", tag("h4", names[0], same), tag("pre", "\n".join(shown)), class_="stage")

    return tag("div", [column(*each) for each in columns], class_="stages")
