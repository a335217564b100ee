"""How a compile's time and memory grow with the module: `python benchmarks/scaling.py`.

Each module is compiled in a process of its own, with no cache. Time is that of the processor, with
the compile workers'. Memory is the growth of the process's peak.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable

from xdsl.ir import SSAValue

import mixr
from mixr.backends import machine_code
from mixr.dtypes import f16
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder

SIZES = 1000, 10000


def chain(g: GraphBuilder, ops: int) -> list[SSAValue]:
    """Elementwise ops, each on the last."""
    x = y = g.argument((64, 64), f16)
    for i in range(ops // 2):
        y = g.op("tanh" if i % 3 else "abs", g.op("add" if i % 7 else "mul", y, x))
    return [y]


def layers(g: GraphBuilder, ops: int) -> list[SSAValue]:
    """Equal layers of attention, a product and a norm, each with its own weights."""
    x = g.argument((2, 64, 64), f16)
    while len(g.block.ops) < ops:
        weights = g.op("softmax", g.op("dot", x, g.transpose(x, 0, 2, 1)), axis=2)
        y = g.op("dot", g.op("dot", weights, x), g.argument((64, 64), f16))
        y = g.op("add", g.op("relu", y), x)
        x = g.op("sub", y, g.broadcast(g.op("reduce_mean", y, axes=[2]), (2, 64, 64)))
    return [x]


def distinct(g: GraphBuilder, ops: int) -> list[SSAValue]:
    """Branches that each need a kernel and a result of their own."""
    results = []
    for i in range(ops // 10):
        y = x = g.argument((4, 16 + i), f16)
        for kind in ("add", "mul", "sub") * 3:
            y = g.op(kind, y, x)
        results.append(g.op("reduce_sum", y, axes=[1]))
    return results


def recurrence(g: GraphBuilder, ops: int) -> list[SSAValue]:
    """Unrolled steps of an LSTM, whose cell passes from each step to the next."""
    steps, outputs = ops // 16, []
    inputs, weights = g.argument((steps * 4, 256), f16), g.argument((64, 256), f16)
    h = c = g.argument((4, 64), f16)
    for step in range(steps):
        x = g.op("slice", inputs, axes=[0], starts=[4 * step], ends=[4 * step + 4])
        gates = g.op("add", g.op("dot", h, weights), x)
        write, keep, show, new = (
            g.op(kind, g.op("slice", gates, axes=[1], starts=[64 * i], ends=[64 * i + 64]))
            for i, kind in enumerate(("sigmoid", "sigmoid", "sigmoid", "tanh"))
        )
        c = g.op("add", g.op("mul", keep, c), g.op("mul", write, new))
        outputs.append(h := g.op("mul", show, g.op("tanh", c)))
    return [g.op("concat", *outputs, axis=0)]


MODULES: dict[str, Callable[[GraphBuilder, int], list[SSAValue]]] = {
    each.__name__: each for each in (chain, layers, distinct, recurrence)
}


def text_of(name: str, ops: int) -> str:
    return mlir.text_of((g := GraphBuilder()).module(name, MODULES[name](g, ops)))


def _used() -> tuple[float, float]:
    machine_code.stop_workers()
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(own[:2] + workers[:2]), own.ru_maxrss / 1024


def _compile(target: str) -> None:
    text = sys.stdin.read()
    mixr.compile(text_of("layers", 10), target)
    before, kernels = _used(), len(mixr.compile(text, target).kernels)
    print(json.dumps([kernels, *(now - then for now, then in zip(_used(), before))]))


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--target", default="sm_90a")
    flags.add_argument("--modules", nargs="+", choices=MODULES, default=list(MODULES))
    flags.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = flags.parse_args()
    if given.child:
        return _compile(given.target)
    few, many = (f"{n:,}" for n in SIZES)
    print(f"| Module | Kernels | Seconds, {few} ops | {many} | Ratio | MiB, {few} ops | {many} |")
    print("|---|" + "--:|" * 6)
    for name in given.modules:
        command = [sys.executable, __file__, "--child", "--target", given.target]
        texts, environment = (text_of(name, n) for n in SIZES), os.environ | {"MIXR_CACHE": ""}
        small, large = (
            json.loads(subprocess.check_output(command, input=text, text=True, env=environment))
            for text in texts
        )
        times = f"{small[1]:.1f} | {large[1]:.1f} | {large[1] / small[1]:.1f}"
        print(f"| {name} | {small[0]}, {large[0]} | {times} | {small[2]:.0f} | {large[2]:.0f} |")


if __name__ == "__main__":
    main()
