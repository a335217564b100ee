"""This is the GPU's half of open_shapes.py: one program at many sizes, beside two kinds of peer.

Every program is prepared in a process of its own, all at once, and they are then timed in turn. A
model's `export` job writes its ONNX file and the result that is right at each size, and its other
jobs wait for those. A steady time is that of a captured CUDA graph, as in breadth.py.
"""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx
import torch
from breadth import put_filters_channels_last, start_up
from breadth_models import MODELS as BREADTH_MODELS
from timing import captured, race
from torch import Tensor
from turns import Row, take_turns
from workloads import Example, Instance, Workload, timm_model, token_ids, transformers_model

import mixr

DEVICE = "cuda"
INPUT = "x"
STEADY_CALLS = 12
POLL_SECONDS = 0.1

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    workload: Workload
    """Its input has a shape that no problem times."""
    axes: dict[int, str]
    """These axes of the input are open."""


@dataclass(frozen=True)
class Problem:
    """A problem is one compile of a model, with some of its axes `fixed`, and the shapes to time."""

    model: str
    shapes: list[Shape]
    fixed: dict[int, int] = field(default_factory=dict)


MODELS = {
    "bert": Model(transformers_model("bert", token_ids(3, 40)), {0: "batch", 1: "length"}),
    "llama": Model(
        Workload(BREADTH_MODELS["llama-prefill-2048"].make_module, token_ids(1, 40)), {1: "length"}
    ),
    "resnet50": Model(timm_model("resnet50", 3), {0: "batch", 2: "height", 3: "width"}),
}
PROBLEMS = {
    "bert": Problem("bert", [(1, 8), (1, 128), (4, 77), (8, 128), (16, 333), (64, 128), (64, 512)]),
    "llama": Problem("llama", [(1, n) for n in (16, 100, 512, 1500, 4096)]),
    "resnet50": Problem("resnet50", [(n, 3, 224, 224) for n in (1, 5, 16, 64)], {2: 224, 3: 224}),
    "resnet50-sides": Problem(
        "resnet50", [(1, 3, 480, 640), (16, 3, 160, 160), (8, 3, 299, 299), (16, 3, 384, 384)]
    ),
}


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def list_shapes(problem: Problem, flags: argparse.Namespace) -> list[Shape]:
    """Return the shapes that `--sizes` leaves: the first, the last, and others evenly between."""
    last = len(problem.shapes) - 1
    steps = min(last, (flags.sizes or math.inf) - 1)
    return [problem.shapes[round(i * last / steps)] for i in range(steps + 1)]


def list_model_shapes(model: str, flags: argparse.Namespace) -> list[Shape]:
    problems = (PROBLEMS[name] for name in flags.names if PROBLEMS[name].model == model)
    return [shape for problem in problems for shape in list_shapes(problem, flags)]


def classify_shape(shape: Shape) -> str:
    """Say which lengths are 1 and which are equal. `torch.compile` compiles again when that changes."""
    return "".join("-" if n == 1 else str(shape.index(n)) for n in shape)


def draw_input(instance: Instance, shape: Shape) -> Tensor:
    if (usual := instance.inputs[0]).is_floating_point():
        return torch.randn(shape).to(usual)
    return token_ids(*shape)()[0].to(usual)


# ---- The files that pass between processes


def announce(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file so that no process that waits for it sees a part of it."""
    write(draft := path.with_suffix(".draft"))
    draft.rename(path)


def wait_for(path: Path, model: str, flags: argparse.Namespace) -> Path:
    while not path.exists():
        if (flags.scratch / f"{model}.failed").exists():
            raise mixr.Error("its model could not be exported")
        time.sleep(POLL_SECONDS)
    return path


def prepare_export(model: str, flags: argparse.Namespace) -> Callable[[], Row]:
    try:
        instance = Instance(MODELS[model].workload, DEVICE, torch.float16)
        instance.exported = flags.folder / f"{model}.onnx"
        if not instance.exported.exists():
            announce(instance.exported, partial(export, instance, MODELS[model].axes))
        shapes = list_model_shapes(model, flags)
        examples = [instance.make_example([draw_input(instance, shape)]) for shape in shapes]
        for name, example in zip(
            ["first", *map(format_shape, shapes)], [instance.make_example(), *examples]
        ):
            announce(flags.scratch / f"{model}-{name}.pt", partial(torch.save, example))
    except Exception:
        (flags.scratch / f"{model}.failed").touch()
        raise
    return dict


def export(instance: Instance, axes: dict[int, str], path: Path) -> None:
    """Export a copy on the CPU, since the choice of a CUDA kernel would put limits on the sizes."""
    module, inputs = copy.deepcopy(instance.module).cpu().eval(), (instance.inputs[0].cpu(),)
    open_axes = torch.export.ShapesCollection()
    open_axes[inputs[0]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    shapes = open_axes.dynamic_shapes(module, inputs)
    torch.onnx.export(
        module, inputs, path, input_names=[INPUT], dynamic_shapes=shapes, verbose=False
    )
    set_axes(path, axes, path)


def set_axes(source: Path, axes: dict[int, str] | dict[int, int], copy: Path) -> Path:
    """Name or fix axes of a model's input. The copy is beside the source, and shares its weights."""
    model = onnx.load(source, format="protobuf", load_external_data=False)
    for axis, length in axes.items():
        kind = "dim_param" if isinstance(length, str) else "dim_value"
        setattr(model.graph.input[0].type.tensor_type.shape.dim[axis], kind, length)
    copy.write_bytes(model.SerializeToString())
    return copy


# ---- The contenders


class Call:
    """A call has the tensors of one size, and the result that is right for them."""

    def __init__(self, model: str, size: str, flags: argparse.Namespace):
        path = wait_for(flags.scratch / f"{model}-{size}.pt", model, flags)
        self.example: Example = torch.load(path, weights_only=False)
        self.output = torch.full(
            self.example.expected.shape, math.nan, dtype=torch.float16, device=DEVICE
        )

    def launch(self, program: mixr.Program) -> None:
        program.launch(self.example.inputs, [self.output], torch.cuda.current_stream())

    def time_call(self, program: mixr.Program) -> float:
        """Return the seconds from the start of a launch until its result is there."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.launch(program)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def check_and_time(self, program: mixr.Program) -> Row:
        graph, _ = captured(lambda _: self.launch(program), 1)
        self.output.fill_(math.nan)
        graph.replay()
        return {"error": self.example.check(self.output), "us": time_graph(graph)}


def time_graph(graph: torch.cuda.CUDAGraph) -> float:
    """Return the median microseconds of a replay. A first round lets the card raise its clock."""
    return [race({"": graph}, 1)[""] for _ in range(2)][-1]


def prepare_open(name: str, flags: argparse.Namespace) -> Callable[[], Row]:
    problem, model = PROBLEMS[name], PROBLEMS[name].model
    path = wait_for(flags.folder / f"{model}.onnx", model, flags)
    if problem.fixed:
        path = set_axes(path, problem.fixed, path.with_name(f"{name}-fixed.onnx"))
    first = Call(model, "first", flags)
    lengths = list(zip(*problem.shapes, first.example.inputs[0].shape))
    axes = {axis: label for axis, label in MODELS[model].axes.items() if axis not in problem.fixed}
    dims = {label: (min(lengths[axis]), max(lengths[axis])) for axis, label in axes.items()}

    start = time.perf_counter()
    program = mixr.compile(path, flags.target, dims=dims if flags.ranges else None)
    first.time_call(program)
    seconds = time.perf_counter() - start
    calls = {x: Call(model, x, flags) for x in map(format_shape, list_shapes(problem, flags))}

    def measure(call: Call) -> Row:
        # The first three calls are those in which a program may bind the size and record its graph.
        times = [1e3 * call.time_call(program) for _ in range(3 + STEADY_CALLS)]
        steady = statistics.median(times[3:])
        extras = {"first_extra_ms": times[0] - steady, "next_extra_ms": max(times[1:3]) - steady}
        return call.check_and_time(program) | extras | {"call_us": 1e3 * steady}

    return lambda: {"compile_seconds": seconds, "sizes": {x: measure(calls[x]) for x in calls}}


def prepare_static(model: str, size: str, flags: argparse.Namespace) -> Callable[[], Row]:
    path = wait_for(flags.folder / f"{model}.onnx", model, flags)
    call, start = Call(model, size, flags), time.perf_counter()
    program = mixr.compile(path, flags.target, shapes={INPUT: tuple(call.example.inputs[0].shape)})
    call.time_call(program)
    seconds = time.perf_counter() - start
    return lambda: call.check_and_time(program) | {"compile_seconds": seconds}


def prepare_peer(model: str, kind: str, flags: argparse.Namespace) -> Callable[[], Row]:
    """Compile with `dynamic=True` for one kind of shape, so that the kinds compile side by side."""
    instance = Instance(MODELS[model].workload, DEVICE, torch.float16)
    put_filters_channels_last(instance.module)
    torch.backends.cudnn.benchmark = True
    torch.compile(torch.exp)(torch.ones(8, device=DEVICE))  # Its start-up is not counted.
    shapes = [x for x in list_model_shapes(model, flags) if classify_shape(x) == kind]
    inputs = {format_shape(x): draw_input(instance, x) for x in shapes}
    first = [x for x in instance.inputs if classify_shape(tuple(x.shape)) == kind]
    start, peer = time.perf_counter(), torch.compile(instance.module, dynamic=True)
    for x in *first, *inputs.values():
        peer(x)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    graphs = {size: captured(lambda _, x=x: peer(x), 1) for size, x in inputs.items()}
    torch.cuda.synchronize()

    def measure(_kept_alive: object = (peer, inputs)) -> Row:
        sizes = {size: {"us": time_graph(graph)} for size, (graph, _) in graphs.items()}
        return {"compile_seconds": seconds, "sizes": sizes}

    return measure


ROLES = {
    "export": prepare_export,
    "open": prepare_open,
    "static": prepare_static,
    "torch": prepare_peer,
}


def prepare(flags: argparse.Namespace, job: str, _: Path) -> Callable[[], Row]:
    torch.set_num_threads(1)
    role, *arguments = job.split(".")
    if role in ("open", "static"):
        start_up(flags.target)
    return ROLES[role](*arguments, flags)


def list_jobs(flags: argparse.Namespace) -> list[str]:
    """Return each job as its role and its arguments, between dots. The exports come first."""
    models = dict.fromkeys(PROBLEMS[name].model for name in flags.names)
    jobs = [f"export.{model}" for model in models] + [f"open.{name}" for name in flags.names]
    for model in models:
        jobs += (f"static.{model}.{format_shape(x)}" for x in list_model_shapes(model, flags))
    for model in () if flags.quick else models:
        kinds = dict.fromkeys(map(classify_shape, list_model_shapes(model, flags)))
        jobs += (f"torch.{model}.{kind}" for kind in kinds)
    return jobs


# ---- The report


def merge_peers(model: str, rows: dict[str, Row]) -> Row:
    """Return the times of all of a model's `torch` jobs, and the sum of their compiles."""
    parts = [row for job, row in rows.items() if job.startswith(f"torch.{model}.")]
    merged: Row = {"sizes": {k: v for row in parts for k, v in row.get("sizes", {}).items()}}
    if parts and not any("failed" in row for row in parts):
        merged["compile_seconds"] = sum(row["compile_seconds"] for row in parts)
    return merged


def format_problem(name: str, rows: dict[str, Row]) -> list[str]:
    """Return a problem's table. A ratio is a peer's time over that of the program with open axes."""
    model, own = PROBLEMS[name].model, rows[f"open.{name}"]
    if "failed" in own:
        return []
    compiled, lines = merge_peers(model, rows), []
    ratios: dict[str, list[float]] = {"static": [], "torch.compile": []}
    compiles = {"open": own, "torch.compile": compiled}
    static_seconds = []
    for size, row in own["sizes"].items():
        static, cells = rows[f"static.{model}.{size}"], [name, size, f"{row['us']:.0f}"]
        for label, peer in zip(ratios, (static, compiled.get("sizes", {}).get(size, {}))):
            if "us" in peer:
                ratios[label].append(peer["us"] / row["us"])
            cells += [f"{peer['us']:.0f}", f"{ratios[label][-1]:.2f}"] if "us" in peer else ["", ""]
        cells += f"{row['first_extra_ms']:.1f}", f"{row['next_extra_ms']:.1f}"
        lines.append(f"| {' | '.join(cells)} |")
        static_seconds += [static["compile_seconds"]] if "us" in static else []
    if static_seconds:
        compiles["static, median"] = {"compile_seconds": statistics.median(static_seconds)}
    lines.append("")
    for label, each in ratios.items():
        if each:
            mean = statistics.geometric_mean(each)
            lines.append(f"- Against {label}: geometric mean {mean:.2f}, lowest {min(each):.2f}")
    timed = (
        f"{k} {x['compile_seconds']:.1f}" for k, x in compiles.items() if "compile_seconds" in x
    )
    heading = (
        "| Model | Size | Open, us | Static, us | Ratio | torch.compile, us | Ratio "
        "| First call's extra, ms | Next two calls' extra, ms |"
    )
    return [
        heading,
        "|---|---|" + "--:|" * 7,
        *lines,
        f"- Seconds to compile: {'; '.join(timed)}",
        "",
    ]


def run(names: Sequence[str], flags: argparse.Namespace) -> dict[str, Row]:
    if not torch.cuda.is_available():
        raise SystemExit("this needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n", flush=True)
    flags.names, rows = names, {}
    jobs = list_jobs(flags)
    for job, row in take_turns(
        jobs, partial(prepare, flags), flags.jobs or len(jobs), flags.timeout
    ):
        rows[job] = row
        if "failed" in row:
            print(f"FAILED {job}: {row['failed']}\n", flush=True)
    for name in names:
        print(*format_problem(name, rows), sep="\n")
    return rows
