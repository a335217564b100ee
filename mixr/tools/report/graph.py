"""A function's ops from top to bottom, each in the colour of the kernel that computes it."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import location_of
from mixr.tools.report.markup import Markup, colour, svg, tag
from mixr.transforms.fuse.report import Account

WIDTH, HEIGHT, GAP = 168, 36, 16
LETTERS = 25


def graph(account: Account, inputs: Sequence[str], wrong: Sequence[int]) -> Markup:
    """Weights and literals are left out. `wrong` has the numbers of kernels to mark."""
    owners: dict[mx.TensorOp, list[int]] = defaultdict(list)
    for group in account.groups:
        for op in group.ops:
            owners[op].append(group.number)
    names: dict[SSAValue, str] = dict(zip(account.function.args, inputs))
    ops, shown = list[mx.TensorOp](), set(names)
    for op in account.function.body.ops:
        if (
            op in owners
            and isinstance(op, mx.TensorOp)
            and (not shown.isdisjoint(op.operands) or not names)
        ):
            ops.append(op)
            shown.add(op.result)

    # Each value stands just above its first user, which keeps edges short.
    levels: dict[SSAValue, int] = {}
    for op in reversed(ops):
        below = levels.setdefault(op.result, 0)
        levels |= {x: max(levels.get(x, 0), below + 1) for x in op.operands if x in shown}
    top, rows = max(levels.values(), default=0), defaultdict[int, list[SSAValue]](list)
    for value in [*(op.result for op in ops), *names]:
        rows[top - levels.get(value, top)].append(value)
    corners: dict[SSAValue, tuple[int, int]] = {}
    passing: dict[int, set[int]] = defaultdict(set)
    for row in sorted(rows):
        for value in rows[row]:
            sources = value.owner.operands if isinstance(value.owner, mx.TensorOp) else ()
            last = max(
                (
                    top - levels.get(u.operation.results[0], top)
                    for u in value.uses
                    if u.operation in owners
                ),
                default=row,
            )
            # A value keeps its column free until its last user, so no edge runs behind a box.
            free = (
                c
                for c in range(len(corners) + 1)
                if all(c not in passing[r] for r in range(row, max(last, row + 1)))
            )
            near = [corners[x][0] for x in sources if x in corners]
            column = min(free, key=lambda c: abs(c - min(near, default=0)))
            corners[value] = column, row
            for r in range(row, max(last, row + 1)):
                passing[r].add(column)

    def at(value: SSAValue) -> tuple[int, int]:
        column, row = corners[value]
        return 4 + column * (WIDTH + GAP), 4 + row * (HEIGHT + GAP)

    def edge(source: SSAValue, target: SSAValue) -> Markup:
        (x, y), (u, v) = ((left + WIDTH // 2, up) for left, up in (at(source), at(target)))
        return tag(
            "path", d=f"M{x} {y + HEIGHT}V{v - GAP}C{x} {v} {u} {v - GAP} {u} {v}", class_="edge"
        )

    def box(value: SSAValue, name: str, kernels: Sequence[int], place: str) -> Markup:
        (x, y), numbers = at(value), ", ".join(str(n + 1) for n in kernels)
        label = f"{name} (kernel {numbers})" if kernels else name
        fill, type = colour(kernels[0]) if kernels else "#fff", mx.shaped(value).brief
        marked = "wrong" if set(kernels) & set(wrong) else "box"
        return tag(
            "g",
            tag("title", f"{label}\n{type}\n{place}"),
            tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=5, fill=fill, class_=marked),
            tag("text", _short(name, LETTERS - 5), x=x + 7, y=y + 15),
            tag("text", _short(numbers, 6), x=x + WIDTH - 7, y=y + 15, text_anchor="end"),
            tag("text", _short(type, LETTERS), x=x + 7, y=y + 29, class_="faint"),
        )

    edges = [edge(x, op.result) for op in ops for x in op.operands if x in shown]
    boxes = [box(value, name, [], "an input") for value, name in names.items()]
    boxes += [
        box(op.result, op.name.removeprefix("migraphx."), owners[op], location_of(op) or "")
        for op in ops
    ]
    right, bottom = (max((at(value)[i] for value in corners), default=0) for i in (0, 1))
    return svg(
        right + WIDTH + 4,
        bottom + HEIGHT + 4,
        "The graph, coloured by kernel",
        edges,
        boxes,
        class_="graph",
    )


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
