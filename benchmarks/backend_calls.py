"""Measure what a call through `torch.compile(backend="mixr")` costs on the host, and generate text with it.

    python benchmarks/backend_calls.py overhead   # on a GPU if there is one
    python benchmarks/backend_calls.py generate   # downloads SmolLM2-135M

The overhead is a call's time on the host, less that of a back end that returns a stored result at once.
So it leaves out Dynamo's guards. The card is kept busy meanwhile, so that no call waits for it.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from mixr.runtime.gpu.device import Replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CALLS, ROUNDS = 20, 30
PROMPT, NEW_TOKENS = "The three laws of motion say that", 40


def return_stored_result(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    result = graph(*inputs)
    return lambda *_: result


def time_calls(functions: dict[str, Callable[..., Any]], x: torch.Tensor) -> dict[str, float]:
    """Return each function's median microseconds on the host. They are timed in turns."""
    samples = {name: list[float]() for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            function(x)
            start = time.perf_counter()
            for _ in range(CALLS):
                function(x)
            samples[name].append(1e6 * (time.perf_counter() - start) / CALLS)
            if DEVICE == "cuda":
                torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


class CachingLayers(nn.Module):
    """Like a decoder's step, each layer writes one row of two caches and then reads them."""

    def __init__(self, depth: int):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 16, bias=False) for _ in range(depth)])
        self.position = nn.Buffer(torch.tensor([3]))
        self.caches = [torch.zeros(4, 8, 16, device=DEVICE) for _ in range(2 * depth)]
        for cache in self.caches:
            torch._dynamo.mark_static_address(cache)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer, keys, values in zip(self.layers, self.caches[::2], self.caches[1::2]):
            row = layer(x).tanh()[:, None]
            keys.index_copy_(1, self.position, row)
            values.index_copy_(1, self.position, -row)
            x = (keys - values).sum(1)
        return x


def make_layers(depth: int) -> nn.Module:
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(16, 16), nn.Tanh())))


MODULES: dict[str, Callable[[], nn.Module]] = {
    **{f"{n} linear": partial(make_layers, n) for n in (1, 8, 64)},
    "16, with 32 caches": partial(CachingLayers, 16),
}


def time_graph_launches(function: Callable[..., Any], x: torch.Tensor) -> float:
    """Return the median microseconds that the driver takes to launch the graph of one call."""
    launch, samples = Replay.launch, list[float]()

    def launch_timed(replay: Replay, stream: int) -> None:
        start = time.perf_counter()
        launch(replay, stream)
        samples.append(1e6 * (time.perf_counter() - start))

    with mock.patch.object(Replay, "launch", launch_timed):
        time_calls({"": function}, x)
    return statistics.median(samples or [0])


def measure_overhead(has_inductor: bool) -> int:
    print(
        "| Layers | Guards, us | mixr, us | Frozen, us | Of which the driver, us | Inductor, us |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, make in MODULES.items():
        torch._dynamo.reset()
        module, x = make().to(DEVICE), torch.randn(4, 16, device=DEVICE)
        functions = {
            "guards": torch.compile(module, backend=return_stored_result),
            "mixr": torch.compile(module, backend="mixr", options={"strict": True}),
            "frozen": torch.compile(module, backend="mixr", options={"freeze": True}),
        } | ({"inductor": torch.compile(module)} if has_inductor else {})
        for function in functions.values():
            torch.testing.assert_close(function(x), module(x))
        guards, *others = time_calls(functions, x).values()
        figures = [us - guards for us in others]
        figures.insert(2, time_graph_launches(functions["mixr"], x))
        print(f"| {name} | {guards:.1f} | {' | '.join(f'{us:.1f}' for us in figures)} |")
    return 0


def compare_tokens(name: str) -> int:
    """Generate with a static cache, in eager and through mixr, and return 1 if the tokens differ."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "cache_implementation": "static"}

    def generate(label: str) -> list[int]:
        start = time.perf_counter()
        tokens = model.generate(**prompt, **settings, disable_compile=True)[0].tolist()
        print(f"{label}, {time.perf_counter() - start:.1f} s: {tokenizer.decode(tokens)!r}")
        return tokens

    expected = generate("eager")
    model.forward = torch.compile(
        model.forward, backend="mixr", fullgraph=True, options={"strict": True}
    )
    return int(any(generate(label) != expected for label in ("mixr, with compiles", "mixr")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["overhead", "generate"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--quick", action="store_true", help="leave out Inductor")
    flags = parser.parse_args()
    with torch.no_grad():
        if flags.what == "overhead":
            return measure_overhead(not flags.quick)
        return compare_tokens(flags.model)


if __name__ == "__main__":
    sys.exit(main())
