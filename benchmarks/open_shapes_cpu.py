"""This is the CPU's half of open_shapes.py: requests of mixed shapes, in mixr and in onnxruntime.

In the first pass over a problem's requests, each has a shape that the program has not seen. Later
passes take turns, and each request's steady time is its median in those. Exporting distilgpt2 needs
torch and transformers, unless `--folder` has the file from export_models.py.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from cpu import BOUND, PAUSE
from cpu_problems import graph, normal
from models import minilm, relative_error
from turns import Row

import mixr

Inputs = dict[str, Any]
Request = Callable[[Sequence[Any]], Inputs]
"""A request makes its inputs from the results of the request before it."""

ALLOWANCE = 0.02
"""A first call may take twice the steady time, and these seconds more."""
REQUESTS, PROMPT_TOKENS, NEW_TOKENS, MEMORY_SHAPES = 30, 16, 64, 1000
UNET_WIDTHS = 16, 32, 64, 128


@dataclass(frozen=True)
class Problem:
    find_model: Callable[[Path], Path]
    """This takes the folder in which models are kept."""
    list_requests: Callable[[], list[Request]]
    """The first only warms up."""
    dims: dict[str, tuple[int, int]]


def request_sentences(batch: int, length: int) -> Request:
    """The sentences are padded to the longest, as a tokenizer leaves them."""
    random = np.random.default_rng([batch, length])
    lengths = np.append(random.integers(1, length + 1, batch - 1), length)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = random.integers(1000, 20000, mask.shape) * mask
    return lambda _: {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def list_embeddings() -> list[Request]:
    random, shapes = np.random.default_rng(0), {(2, 9): None}
    while len(shapes) <= REQUESTS:
        shapes[int(2 ** random.uniform(0, 4.1)), int(2 ** random.uniform(2, 8))] = None
    return list(itertools.starmap(request_sentences, shapes))


def list_decoding_steps() -> list[Request]:
    """Each contender feeds back its own cache. The tokens are fixed, so that their results compare."""
    tokens = np.random.default_rng(0).integers(0, 50000, (1, PROMPT_TOKENS + NEW_TOKENS))
    empty = [np.zeros((1, 12, 0, 64), np.float32)] * 12

    def request(seen: int, total: int) -> Request:
        given = {"input_ids": tokens[:, seen:total], "attention_mask": np.ones((1, total), "i8")}
        return lambda results: (
            given | {f"past_{i}": x for i, x in enumerate(results[1:] if seen else empty)}
        )

    steps = (request(seen, seen + 1) for seen in range(PROMPT_TOKENS, tokens.size))
    return [request(0, 3), request(0, PROMPT_TOKENS), *steps]


def export_decoder(folder: Path) -> Path:
    if not (path := folder / "distilgpt2-open.onnx").exists():
        script = Path(__file__).with_name("export_models.py")
        subprocess.run([sys.executable, script, folder, path.stem, "--random"], check=True)
    return path


def write_unet(folder: Path) -> Path:
    """Write a UNet with two convolutions a level, max pooling, and bilinear upsampling."""
    lines, weights = [], {"scales": [1, 1, 2, 2]}

    def convolve_twice(x: str, channels: int, width: int) -> str:
        for inputs in channels, width:
            y = f"c{len(lines)}"
            weights[f"{y}w"] = normal(width, inputs, 3, 3, scale=(2 / 9 / inputs) ** 0.5)
            weights[f"{y}b"] = normal(width, scale=0.1)
            lines.extend([f"{y} = Conv<pads = [1, 1, 1, 1]>({x}, {y}w, {y}b)", f"{y}r = Relu({y})"])
            x = f"{y}r"
        return x

    def descend(x: str, channels: int, width: int, *deeper: int) -> str:
        skip = convolve_twice(x, channels, width)
        if not deeper:
            return skip
        lines.append(f"{skip}p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>({skip})")
        below = descend(f"{skip}p", width, *deeper)
        lines.append(f'{below}u = Resize<mode = "linear">({below}, , scales)')
        lines.append(f"{below}j = Concat<axis = 1>({below}u, {skip})")
        return convolve_twice(f"{below}j", deeper[0] + width, width)

    lines.append(f"y = Conv({descend('image', 3, *UNET_WIDTHS)}, head)")
    weights["head"] = normal(2, UNET_WIDTHS[0], 1, 1)
    model, _ = graph("\n".join(lines), {"image": normal(1, 3, 8, 8)}, **weights)
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param, axes[2].dim_param, axes[3].dim_param = "batch", "height", "width"
    onnx.save(model, path := folder / "unet.onnx")
    return path


def list_images() -> list[Request]:
    random, sides = np.random.default_rng(0), {(56, 72): None}
    while len(sides) <= REQUESTS // 2:
        sides[tuple((8 * random.integers(8, 41, 2)).tolist())] = None
    images = (normal(1, 3, *each) for each in sides)
    return [lambda _, image=image: {"image": image} for image in images]


MINILM = Problem(
    lambda _: minilm("model"), list_embeddings, {"batch_size": (1, 32), "sequence_length": (1, 256)}
)
PROBLEMS = {
    "minilm": MINILM,
    "distilgpt2": Problem(
        export_decoder, list_decoding_steps, {"batch": (1, 4), "length": (1, 128), "past": (0, 512)}
    ),
    "unet": Problem(
        write_unet, list_images, {"batch": (1, 4), "height": (32, 512), "width": (32, 512)}
    ),
    "memory": MINILM,
}


def serve(
    call: Callable[[Inputs], Sequence[Any]], requests: Sequence[Request], threads: int
) -> tuple[list[float], list[Any]]:
    """Return the seconds and the first result of each request but the one that warms up."""
    if threads > 1:
        time.sleep(PAUSE)
    seconds, firsts, results = [], [], []
    for request in requests:
        inputs, start = request(results), time.perf_counter()
        results = call(inputs)
        seconds.append(time.perf_counter() - start)
        firsts.append(results[0].copy())
    return seconds[1:], firsts[1:]


def start_program(problem: Problem, flags: argparse.Namespace) -> tuple[Callable[..., Any], float]:
    """Return the function that calls a new program, and the seconds until its first result."""
    path, first = problem.find_model(flags.folder), problem.list_requests()[0](())
    start = time.perf_counter()
    program = mixr.compile(path, "cpu", dims=problem.dims if flags.ranges else None)
    program.run(first)
    return lambda inputs: list(program.run(inputs).values()), time.perf_counter() - start


def race(problem: Problem, flags: argparse.Namespace) -> Row:
    requests, options = problem.list_requests(), onnxruntime.SessionOptions()
    requests = requests[: 1 + (flags.sizes or len(requests))]
    options.intra_op_num_threads, options.log_severity_level = flags.threads, 3
    session = onnxruntime.InferenceSession(
        problem.find_model(flags.folder), options, providers=["CPUExecutionProvider"]
    )
    ours, compile_seconds = start_program(problem, flags)
    calls = ours, lambda inputs: session.run(None, inputs)
    (first, results), (peer_first, expected) = (serve(x, requests, flags.threads) for x in calls)
    if not (error := relative_error(results, expected)) < BOUND:
        return {"failed": f"the results differ by {error:.1e}"}
    turns = [[serve(x, requests, flags.threads)[0] for x in calls] for _ in range(flags.turns)]
    steady, peer = (list(map(statistics.median, zip(*passes))) for passes in zip(*turns))
    return {
        "compile_seconds": compile_seconds,
        "error": error,
        "shapes": [result.shape for result in results],
        "first_seconds": first,
        "steady_seconds": steady,
        "peer_first_seconds": peer_first,
        "peer_steady_seconds": peer,
    }


def format_race(row: Row) -> str:
    first, steady = row["first_seconds"], row["steady_seconds"]
    peer_first, peer = row["peer_first_seconds"], row["peer_steady_seconds"]
    slowest, usual = max(zip(first, steady), key=lambda x: x[0] / (2 * x[1] + ALLOWANCE))
    late = sum(a > 2 * b + ALLOWANCE for a, b in zip(first, steady))
    cells = [
        f"{len(first)} | {row['compile_seconds']:.1f}",
        f"{1e3 * sum(steady):.0f} | {1e3 * sum(peer):.0f} | {sum(peer) / sum(steady):.2f}",
        f"{min(b / a for a, b in zip(steady, peer)):.2f} | {sum(peer_first) / sum(first):.2f}",
        f"{1e3 * slowest:.1f} ({1e3 * usual:.1f}) | {late}",
    ]
    return " | ".join(cells)


def read_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def watch_memory(problem: Problem, flags: argparse.Namespace) -> Row:
    """Run the shapes with the fewest tokens in a random order, after the two that need most memory."""
    shapes = sorted(itertools.product(range(1, 33), range(1, 257)), key=np.prod)
    shapes = shapes[: flags.sizes or MEMORY_SHAPES]
    call, _ = start_program(problem, flags)
    for shape in shapes[-1], max(shapes, key=lambda shape: shape[0] * shape[1] ** 2):
        call(request_sentences(*shape)(()))
    megabytes = [read_resident_megabytes()]
    for shape in np.random.default_rng(0).permutation(shapes).tolist():
        call(request_sentences(*shape)(()))
        megabytes.append(read_resident_megabytes())
    return {"resident_megabytes": megabytes}


def format_memory(row: Row) -> str:
    megabytes = row["resident_megabytes"]
    counts = dict.fromkeys(round(share * (len(megabytes) - 1)) for share in (0, 0.1, 0.5, 1))
    listed = ", ".join(f"{megabytes[n]:.0f} MB after {n}" for n in counts)
    return f"MiniLM's process over new shapes: {listed}"


def run(names: Sequence[str], flags: argparse.Namespace) -> dict[str, Row]:
    os.environ["MIXR_THREADS"] = str(flags.threads)
    print(f"onnxruntime {onnxruntime.__version__}, {flags.threads} threads\n")
    rows: dict[str, Row] = {}
    if (
        "memory" in names
    ):  # It goes first, since memory that other models freed would hide a growth.
        rows["memory"] = watch_memory(PROBLEMS["memory"], flags)
        print(format_memory(rows["memory"]), end="\n\n", flush=True)
    if raced := [name for name in names if name != "memory"]:
        print(
            "| Model | Shapes | Compile, s | mixr, ms | onnxruntime, ms | Ratio | Lowest ratio "
            "| Ratio on new shapes | Worst first call (steady), ms | Late first calls |"
        )
        print("|---|" + "--:|" * 9)
    for name in raced:
        rows[name] = row = race(PROBLEMS[name], flags)
        cells = f"FAILED: {row['failed']}" if "failed" in row else format_race(row)
        print(f"| {name} | {cells} |", flush=True)
    return rows
