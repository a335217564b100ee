"""Time `flex_attention` under torch.compile, with mixr's back end and with Inductor, on an NVIDIA GPU.

    python benchmarks/flex.py               # every row
    python benchmarks/flex.py 'document-*'  # rows by name

Each problem is in bf16 and causal, with a BlockMask that is made once. Both results are checked against
plain PyTorch in f32 before they are timed. Nothing is tuned, and every compiler's cache is empty.
"""

import argparse
import fnmatch
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import report
import torch
from timing import captured, compile_module, race, sets_for
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from turns import Row, take_turns

from mixr.targets import count_cores

KINDS = "causal", "window", "alibi", "softcap", "document"
SIZES = {
    "4k-d128": (4, 16, 16, 4096, 128),
    "4k-d64": (4, 16, 16, 4096, 64),
    "8k-gqa": (1, 32, 8, 8192, 128),
}
"""Each has its batch, heads, heads of keys, length and head size."""
PROBLEMS = {f"{kind}-{name}": (kind, *sizes) for kind in KINDS for name, sizes in SIZES.items()}
WINDOW, SOFT_CAP, MEAN_DOCUMENT = 1024, 50, 700
TOLERANCE = 2**-6
"""A result may be off by this share of its row's largest element, which is four roundings of bf16."""

Mod = Callable[..., Tensor]


def make_mods(
    kind: str, batch: int, heads: int, length: int, device: str
) -> tuple[Mod | None, Mod]:
    """Return a problem's score_mod and mask_mod."""
    documents = (torch.rand(batch, length) < 1 / MEAN_DOCUMENT).cumsum(1).int().to(device)
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads).to(device)
    score_mods: dict[str, Mod] = {
        "alibi": lambda score, b, h, q, k: score + (k - q) * slopes[h],
        "softcap": lambda score, b, h, q, k: SOFT_CAP * torch.tanh(score / SOFT_CAP),
    }
    mask_mods: dict[str, Mod] = {
        "window": lambda b, h, q, k: (q >= k) & (q - k <= WINDOW),
        "document": lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k]),
    }
    return score_mods.get(kind), mask_mods.get(kind, lambda b, h, q, k: q >= k)


def measure_error(
    result: Tensor, operands: list[Tensor], score_mod: Mod | None, mask_mod: Mod
) -> float:
    """Return the largest error of any element, as a share of the largest in its row."""
    query, key, value = operands
    batch, heads, length, depth = query.shape
    keys, errors = torch.arange(length, device=query.device), list[Tensor]()
    for b, h in ((b, h) for b in range(batch) for h in range(heads)):
        shared, at = h * key.shape[1] // heads, (b, h, keys[:, None], keys)
        scores = query[b, h].float() @ key[b, shared].float().T / math.sqrt(depth)
        scores = score_mod(scores, *at) if score_mod else scores
        expected = scores.where(mask_mod(*at), -math.inf).softmax(1) @ value[b, shared].float()
        errors.append(((result[b, h] - expected).abs() / expected.abs().amax(1, True)).max())
    return torch.stack(errors).max().item()


def prepare(name: str, folder: Path, device: str = "cuda") -> Callable[[], Row]:
    """Compile and check both contenders. A compile lasts until its first result, less Dynamo's share."""
    from mixr.pytorch.backend import compile_graph_module

    torch.set_num_threads(1)
    torch.manual_seed(0)
    kind, batch, heads, kv_heads, length, depth = PROBLEMS[name]
    score_mod, mask_mod = make_mods(kind, batch, heads, length, device)
    mask_batch = batch if kind == "document" else None
    block_mask = create_block_mask(mask_mod, mask_batch, None, length, length, device)
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
    sets = max(2, sets_for(4 * batch * (heads + kv_heads) * length * depth))
    inputs = [
        [draw(batch, n, length, depth) for n in (heads, kv_heads, kv_heads)] for _ in range(sets)
    ]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return flex_attention(
            query, key, value, score_mod, block_mask, enable_gqa=heads != kv_heads
        )

    backends: dict[str, dict[str, Any]] = {
        "torch_compile": {},
        "compile": {"backend": compile_graph_module, "options": {"strict": True}},
    }
    row, contenders = Row(), {}
    for label, settings in backends.items():
        compiled, _, row[f"{label}_seconds"] = compile_module(attend, inputs[0], **settings)
        graph, results = captured(lambda number, run=compiled: run(*inputs[number]), sets)
        results[0].fill_(math.nan)
        graph.replay()
        if not (error := measure_error(results[0], inputs[0], score_mod, mask_mod)) <= TOLERANCE:
            raise ValueError(f"{'mixr' if settings else 'Inductor'} is off by {error:.3g} of a row")
        contenders[label] = graph, results, compiled

    def measure() -> Row:
        times = race({label: graph for label, (graph, *_) in contenders.items()}, len(inputs))
        own, theirs = times["compile"], times["torch_compile"]
        return row | {"mixr_us": own, "peer": "Inductor", "peer_us": theirs, "ratio": theirs / own}

    return measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="names such as 'window-*'")
    add("--jobs", type=int, default=count_cores(), help="problems that are prepared at once")
    add("--timeout", type=float, default=200, help="seconds for each problem (default 200)")
    flags = parser.parse_args()
    names = [name for name in PROBLEMS if any(fnmatch.fnmatch(name, x) for x in flags.patterns)]
    if not names:
        parser.error(f"the problems are {', '.join(PROBLEMS)}")
    if flags.jobs < 1:
        parser.error("--jobs must be positive")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", report.HEADING, sep="\n\n"
    )
    ratios = []
    for name, row in take_turns(names, prepare, flags.jobs, flags.timeout):
        if "failed" in row:
            print(f"| {name} | FAILED: {row['failed']} |", flush=True)
        else:
            print(report.line(name, row), flush=True)
            ratios.append(row["ratio"])
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"\n{len(ratios)} problems: geometric mean {mean:.2f}, and the lowest is {min(ratios):.2f}"
        )
    return int(len(ratios) < len(names))


if __name__ == "__main__":
    sys.exit(main())
