"""Draw a function's ops from top to bottom, each in the colour of the kernel that computes it."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import location_of
from mixr.tools.report.markup import Markup, pick_colour, svg, tag
from mixr.transforms.fuse.report import FusionReport

WIDTH, HEIGHT, GAP = 168, 36, 16
LETTERS = 25


def draw_graph(
    fusion: FusionReport, launches: Sequence[int], inputs: Sequence[str], wrong: Sequence[int]
) -> Markup:
    """Draw the graph without its weights and literals.

    `launches` has the number of each fused kernel's first launch, and `wrong` those to mark.
    """
    owners: dict[mx.TensorOp, list[int]] = defaultdict(list)
    for group in fusion.groups:
        for op in group.ops:
            owners[op].append(launches[group.number])
    names: dict[SSAValue, str] = dict(zip(fusion.function.args, inputs))
    ops, shown = list[mx.TensorOp](), set(names)
    for op in fusion.function.body.ops:
        if (
            op in owners
            and isinstance(op, mx.TensorOp)
            and (not shown.isdisjoint(op.operands) or not names)
        ):
            ops.append(op)
            shown.add(op.result)

    corners = _lay_out(ops, list(names), shown)

    def locate(value: SSAValue) -> tuple[int, int]:
        column, row = corners[value]
        return 4 + column * (WIDTH + GAP), 4 + row * (HEIGHT + GAP)

    def draw_edge(source: SSAValue, target: SSAValue) -> Markup:
        (x, y), (u, v) = ((left + WIDTH // 2, up) for left, up in (locate(source), locate(target)))
        return tag(
            "path", d=f"M{x} {y + HEIGHT}V{v - GAP}C{x} {v} {u} {v - GAP} {u} {v}", class_="edge"
        )

    def draw_box(value: SSAValue, name: str, kernels: Sequence[int], place: str) -> Markup:
        (x, y), numbers = locate(value), ", ".join(str(n + 1) for n in kernels)
        label = f"{name} (kernel {numbers})" if kernels else name
        fill, type = pick_colour(kernels[0]) if kernels else "#fff", mx.shaped(value).brief
        marked = "wrong" if set(kernels) & set(wrong) else "box"
        return tag(
            "g",
            tag("title", f"{label}\n{type}\n{place}"),
            tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=5, fill=fill, class_=marked),
            tag("text", _shorten(name, LETTERS - 5), x=x + 7, y=y + 15),
            tag("text", _shorten(numbers, 6), x=x + WIDTH - 7, y=y + 15, text_anchor="end"),
            tag("text", _shorten(type, LETTERS), x=x + 7, y=y + 29, class_="faint"),
        )

    edges = [draw_edge(x, op.result) for op in ops for x in op.operands if x in shown]
    boxes = [draw_box(value, name, [], "an input") for value, name in names.items()]
    boxes += [
        draw_box(op.result, op.name.removeprefix("migraphx."), owners[op], location_of(op) or "")
        for op in ops
    ]
    right, bottom = (max((locate(value)[i] for value in corners), default=0) for i in (0, 1))
    return svg(
        right + WIDTH + 4,
        bottom + HEIGHT + 4,
        "The graph, coloured by kernel",
        edges,
        boxes,
        class_="graph",
    )


def _lay_out(
    ops: Sequence[mx.TensorOp], inputs: Sequence[SSAValue], shown: set[SSAValue]
) -> dict[SSAValue, tuple[int, int]]:
    """Give each value a column and a row. It stands just above its first user, so edges are short."""
    heights: dict[SSAValue, int] = {}
    for op in reversed(ops):
        below = heights.setdefault(op.result, 0)
        heights |= {x: max(heights.get(x, 0), below + 1) for x in op.operands if x in shown}
    top = max(heights.values(), default=0)
    rows = {x: top - heights.get(x, top) for x in (*(op.result for op in ops), *inputs)}

    corners: dict[SSAValue, tuple[int, int]] = {}
    taken_columns: dict[int, set[int]] = defaultdict(set)
    for value, row in sorted(rows.items(), key=lambda item: item[1]):
        users = (result for use in value.uses for result in use.operation.results)
        last_row = max((rows[user] for user in users if user in rows), default=row)
        # A value keeps its column until its last user, so no edge runs behind a box.
        spanned = range(row, max(last_row, row + 1))
        taken = set[int]().union(*(taken_columns[each] for each in spanned))
        sources = value.owner.operands if isinstance(value.owner, mx.TensorOp) else ()
        preferred = min((corners[x][0] for x in sources if x in corners), default=0)
        free = (column for column in range(len(corners) + 1) if column not in taken)
        column = min(free, key=lambda column: abs(column - preferred))
        corners[value] = column, row
        for each in spanned:
            taken_columns[each].add(column)
    return corners


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
