"""Time a session against onnxruntime's CPU provider, token by token: python benchmarks/decode.py MODEL.onnx

The model is one that examples/generate.py exports. The two take turns, both decode greedily from one
prompt, and their tokens must be equal.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

import mixr

PROMPT = np.array([[504, 3575, 282, 4649, 314, 260, 1165, 338]])


def generate(step: Callable[[Any], Any], count: int) -> tuple[list[int], float]:
    """Return the tokens, and the median seconds for one after the prompt."""
    ids, tokens, times = PROMPT, list[int](), list[float]()
    for _ in range(count):
        start = time.perf_counter()
        ids = step(ids)[:, -1:].argmax(axis=-1)
        times.append(time.perf_counter() - start)
        tokens.append(ids.item())
    return tokens, statistics.median(times[1:])


def start_peer(peer: onnxruntime.InferenceSession) -> Callable[[Any], Any]:
    """Return a step that feeds the caches back. They start empty."""
    caches = peer.get_inputs()[1:]
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in caches}

    def step(ids: Any) -> Any:
        logits, *present = peer.run(None, {"input_ids": ids, **past})
        past.update(zip(list(past), present))
        return logits

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--capacity", type=int, default=1024)
    parser.add_argument("--passes", type=int, default=3)
    given = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = given.threads
    peer = onnxruntime.InferenceSession(given.model, options, providers=["CPUExecutionProvider"])
    program = mixr.compile(given.model, given.target, threads=given.threads)
    session = program.session(capacity=given.capacity)
    for _ in range(given.passes):
        session.reset()
        tokens, own = generate(lambda ids: session.run({"input_ids": ids})["logits"], given.tokens)
        expected, theirs = generate(start_peer(peer), given.tokens)
        if tokens != expected:
            raise SystemExit(f"the tokens differ: {tokens} and onnxruntime's {expected}")
        print(f"mixr {own * 1e3:.2f} ms, onnxruntime {theirs * 1e3:.2f} ms: {theirs / own:.2f}x")


if __name__ == "__main__":
    main()
