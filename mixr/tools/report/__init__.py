"""`--html` writes this page. It has no script, and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixr import targets
from mixr.compiler.roofline import find_ceilings
from mixr.runtime.program import plan_of
from mixr.tools.cli import explain, explain_sizes
from mixr.tools.report.error_map import draw_error_map
from mixr.tools.report.graph import draw_graph
from mixr.tools.report.markup import Markup, pick_colour, tag
from mixr.tools.report.plots import draw_roofline
from mixr.verification.findings import Findings, format_op_entry, has_images
from mixr.verification.joined_fusion import follow_plan
from mixr.verification.outcomes import FAIL, INCONCLUSIVE, PASS
from mixr.verification.precision_loss import PrecisionLoss, describe_product
from mixr.verification.under_test import ProgramUnderTest

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STAGE_LINES = 3000

REPORT_STYLES = {PASS: "report", INCONCLUSIVE: "inconclusive", FAIL: "failed"}


def render_document(title: str, sections: Sequence[str]) -> str:
    """Make a page of sections that `render_section` gave, perhaps in another process."""
    sections = list(map(Markup, sections))
    style = Markup(Path(__file__).with_name("style.css").read_text())
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    )
    body = tag("body", tag("h1", title), sections)
    return "<!doctype html>" + tag(
        "html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en"
    )


def render_label(text: str) -> Markup:
    """Render the name of the file, module or problem whose sections follow."""
    return tag("h1", text)


def render_text(heading: str, lines: Sequence[str], verdict: str | None) -> Markup:
    """Render a section that has only lines."""
    text = tag("pre", "\n".join(lines), class_=REPORT_STYLES[verdict or PASS])
    return tag("section", tag("h2", heading), text)


def render_section(
    heading: str,
    subject: ProgramUnderTest,
    details: dict[str, Any],
    lines: Sequence[str],
    report: Findings | None,
) -> Markup:
    """Render one function's section. `details` is what the command's `--json` has for it."""
    explained = "stages" in details
    # A check numbers its kernels by the reference.
    fusion = report.run.fusion_report if report is not None else explain.report_fusion(subject)
    fusion = follow_plan(fusion, plan_of(subject.program))
    kernels = details["kernels"] if explained else explain.describe_kernels(subject, fusion)
    kernels = [ours | timed for ours, timed in zip(kernels, details.get("kernels", kernels))]
    launches = [numbers[0] for numbers in plan_of(subject.program).launch_groups]
    if len(launches) != len(fusion.groups):
        launches = [group.number for group in fusion.groups]
    wrong = (
        [launches[group.number] for group in report.wrong_kernel.groups]
        if report and report.wrong_kernel
        else []
    )

    parts = [tag("h2", heading)]
    if not explained:
        style = REPORT_STYLES[PASS if report is None else report.verdict]
        parts.append(tag("pre", "\n".join(lines), class_=style))
    if report is not None:
        parts += _render_errors(report)
        parts += _render_precision_loss(report.loss) if report.loss else []
    if subject.origin:
        parts += _render_symbols(explain_sizes.describe_symbols(subject.origin))
        if explained and details["by_size"]:
            parts.append(
                tag("pre", "\n".join(explain_sizes.format_sizes_table(details["by_size"])))
            )
    table = _render_kernel_table(kernels, isinstance(subject.target, targets.Gpu), wrong)
    picture = tag(
        "div", draw_graph(fusion, launches, subject.program.input_names, wrong), class_="scrolls"
    )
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
        plot = draw_roofline(kernels, find_ceilings(subject.target), units)
        parts += tag("h3", "Roofline"), tag("figure", plot, tag("figcaption", caption))
    stages = details["stages"] if explained else explain.print_stages(subject)
    parts += tag("h3", "Stages"), _render_stages(stages, _list_assembly(subject, wrong))
    return tag("section", parts)


def _list_assembly(subject: ProgramUnderTest, wrong: Sequence[int]) -> str:
    """Return the code of each distinct kernel, a wrong one's first, until a pane is full."""
    kernels, listings, lines = subject.program.kernels, dict[str, str](), 0
    for kernel in (*(kernels[n] for n in wrong if n < len(kernels)), *kernels):
        if kernel.name not in listings and lines <= STAGE_LINES:
            listings[kernel.name] = kernel.assembly.expandtabs(2)
            lines += listings[kernel.name].count("\n")
    return "\n".join(listings.values())


def _render_symbols(details: dict[str, Any]) -> list[Markup]:
    """Tabulate a program's symbols, and list what it requires of them."""
    head = tag("tr", [tag("th", name) for name in ("Symbol", "Least", "Typical", "Most")])
    rows = [
        tag(
            "tr",
            [tag("td", cell) for cell in (name, x["low"], x["typical"], x["high"] or "no limit")],
        )
        for name, x in details["symbols"].items()
    ]
    facts = [tag("p", f"It requires {fact}.") for fact in details["requires"]]
    return [tag("h3", "Open axes"), tag("div", tag("table", head, rows), class_="scrolls"), *facts]


def _render_errors(report: Findings) -> list[Markup]:
    parts = []
    if (wrong := report.wrong_kernel) and len(report.subject.program.kernels) > 1:
        first, *_ = plan_of(report.subject.program).launch_groups[wrong.groups[-1].number]
        for verdict in (each for each in wrong.verdicts if not each.passed):
            parts += (
                tag("h3", f"Errors of kernel {first + 1}, on reference inputs"),
                draw_error_map(verdict, has_images(wrong.run)),
            )
    for check in report.program_check, *filter(None, [report.expected]), *report.cross_checks:
        for name, verdict in check.verdicts.items():
            source = f", from {check.producer}" if check.producer else ""
            parts += tag("h3", f"Errors of {name}{source}"), draw_error_map(verdict, check.is_image)
    return parts


def _render_precision_loss(loss: PrecisionLoss) -> list[Markup]:
    """Tabulate the products that cost a lower precision the most, and those that stay in f32."""
    rows = [(describe_product(x), f"{100 * x['share']:.1f}%") for x in loss.costliest or ()]
    rows += [
        (describe_product(x), f"It stays in {x.get('width', 'f32')}, since {x['reason']}")
        for x in loss.kept
    ]
    if not rows:
        return []
    head = tag("tr", tag("th", "Product"), tag("th", "Share of the loss"))
    table = tag("table", head, [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return [tag("h3", f"Loss of {loss.precision} against f32"), tag("div", table, class_="scrolls")]


def _render_kernel_table(
    kernels: Sequence[dict[str, Any]], on_gpu: bool, wrong: Sequence[int]
) -> Markup:
    rows = [
        tag("tr", [tag("th", name) for name in ("Kernel", "Ops", "Why fusion stops", "Schedule")])
    ]
    for k in kernels:
        swatch = tag("i", style=f"background:{pick_colour(k['number'] - 1)}")
        mark = tag("strong", " is wrong") if k["number"] - 1 in wrong else ""
        ops = [
            tag("span", op["op"].removeprefix("migraphx.") + " ", title=format_op_entry(op))
            for op in k["ops"]
        ]
        facts = [
            k["perf_config"].rpartition(":")[2].replace(",", ", ").replace("=", " "),
            explain.format_resources(k, on_gpu),
            explain.format_estimate(k),
        ]
        facts += map(str.strip, explain_sizes.format_variants(k.get("variants", ())))
        facts += [f"measured: {k['microseconds']:.4g} us"] if "microseconds" in k else []
        cells = (
            [swatch, k["number"], mark, tag("div", k["name"])],
            ops,
            [tag("div", x) for x in k["stops"]],
            [tag("div", x) for x in facts],
        )
        rows.append(tag("tr", [tag("td", cell) for cell in cells]))
    return tag("table", rows)


def _render_stages(stages: Sequence[dict[str, str]], assembly: str) -> Markup:
    columns: list[tuple[list[str], str]] = []
    for stage in stages:
        if columns and columns[-1][1] == stage["ir"]:
            columns[-1][0].append(stage["pass"])
        else:
            columns.append(([stage["pass"]], stage["ir"]))

    def render_column(names: list[str], text: str, command: str = "mixr explain --ir") -> Markup:
        lines = [line[:1000] for line in text.splitlines()]
        same = tag("small", f" (no change in {', '.join(names[1:])})" if names[1:] else "")
        shown = lines[:STAGE_LINES]
        if len(lines) > len(shown):
            shown.append(f"... and more lines, which {command} prints")
        return tag("div", tag("h4", names[0], same), tag("pre", "\n".join(shown)), class_="stage")

    last = render_column(["assembly"], assembly, "mixr-translate --mlir-to-asm")
    return tag("div", [render_column(*each) for each in columns], last, class_="stages")
