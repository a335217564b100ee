"""Command lines: the manual's with words changed, and ones made from each command's own flags.

They name only files in the fuzzer's own folder, and never a scheduler.
"""

import io
import re
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from commands import run
from programs import Graph

import mixr
from fuzz.common import WILD, damaged
from mixr.dtypes import DTYPES, f32
from mixr.tools.cli import options
from mixr.tools.rocmlir import driver, gen, opt, runner
from mixr.transforms.pipelines import PASSES

LINES = [
    "mixr-gen --operation gemm -t f16 -m 4 -n 8 -k 2 --arch gfx90a -pv -rand 1 -rand_type float",
    "mixr-gen --operation attention -p -t f16 --causal -g 2 -current_seq_len 3,4 -split_kv 2 -ph",
    "mixr-gen --operation conv -p -fil_layout kyxc -padding_h 1 -g 2 --emit-tuning-key --arch gfx942",
    "mixr-gen --operation conv_bwd_weight -p -conv_stride_h 2 -dilation_w 2 -ph -pr",
    "mixr-gen m.mlir -fut test --clone-harness --arch gfx942 -o out.mlir",
    "mixr-driver m.mlir -kernel-pipeline migraphx,highlevel -host-pipeline mhal -targets gfx942,cpu",
    "mixr-opt m.mlir -p fuse,schedule{target=cpu} --verify-diagnostics --split-input-file",
    "mixr-opt m.mlir --lower-precision=to=bf16 --inline-calls --print-op-generic",
    "mixr-runner harness.mlir -e main --arch cpu --shared-libs=a.so",
    "mixr run m.mlir --target cpu --inputs in.npz --outputs out.npz --seed 3",
    "mixr verify m.mlir --target cpu --inputs in.npy --expected in.npy --rms 1e-3,gfx1100=1 --json",
    "mixr compile m.mlir --target gfx942 -o out.mixr --perf-config v1:gfx942:map_reduce:run=1",
]
WORDS = [
    *" -=,x{²1122348", "", "--", "é\n\x1b", "\udcff", "a" * 5000, "%s", "1,", "1x", "1,2,3", "a=b=c",
    "nan", "inf", "1e999", "-1e-3", "9" * 5000, "0x10", "true", "arg0=2x2", "arg0", "test", "full", "nchw",
    "m.mlir", "in.npz", "in.npy", "absent.mlir", "absent/x.npz", "out.mlir", "out.onnx", "out.mixr",
    "cpu", "cuda", "hip", "auto", "sm_80", "gfx942:xnack-", "amdgcn-amd-amdhsa:gfx90a", "fp8_bf8",
    "v1:cpu:map_reduce:lanes=0", "v1:::", "v9:x", "fuse{", "fuse{a=1}", "schedule{target=1}",
    "lower-precision{to=1,2}", *map(str, WILD), *list(DTYPES)[::3], *PASSES,
]  # fmt: skip
LEFT_OUT = {"scheduler", "help", "version", "html"}


@cache
def commands():
    tools = {f"mixr-{tool.__name__.split('.')[-1]}": tool for tool in (opt, gen, driver, runner)}
    found = {name: tool._build_flags() for name, tool in tools.items()}
    return found | {f"mixr {action}": options.build_flags(action) for action in options.ACTIONS}


@cache
def _files():
    g, x = Graph(), np.ones((2, 3), np.float32)
    text = g.text(g.abs(g.argument(x.shape, f32)))
    np.save(one := io.BytesIO(), x)
    np.savez(several := io.BytesIO(), arg0=x)
    harness = run("mixr-gen - -ph -pv", text).out
    texts = {"m.mlir": text.encode(), "harness.mlir": harness.encode()}
    return texts | {"in.npy": one.getvalue(), "in.npz": several.getvalue()}


def _run(words, random):
    for name, data in _files().items():
        is_damaged = name.startswith("in") and random.random() < 0.5
        Path(name).write_bytes(damaged(data, random) if is_damaged else data)
    with suppress(SystemExit):  # From --help.
        outcome = run(shlex.join(words).replace("\0", ""), _files()["m.mlir"].decode())
        errors = re.findall(r"(?m)^.*error: .*$", outcome.err)
        assert outcome.status in (0, 1) and "Traceback" not in outcome.err, outcome
        assert not errors or outcome.status == 1, outcome
        if errors:
            assert outcome.err.endswith(f"{errors[-1]}\n"), outcome
            raise mixr.Error(errors[-1])


def mutation(random):
    words = random.choice(LINES).split()
    first = 1 + (words[0] == "mixr")
    for _ in range(random.choice([1, 1, 2, 3])):
        at = random.randrange(first, len(words) + 1)
        match random.randrange(6):
            case 0:
                del words[at : at + 1]
            case 1:
                words[at:at] = random.choice(LINES).split()[random.randrange(1, 6) :][:2]
            case 2:
                text = damaged("".join(words[at : at + 1]).encode(errors="replace"), random)
                words[at : at + 1] = [
                    text.decode(errors="surrogateescape").replace("/", "").replace("..", "")
                ]
            case _:
                values = [i for i, word in enumerate(words) if i >= first and word[:1] != "-"]
                at = random.choice(values or [at])
                words[at : at + 1] = [random.choice(WORDS)]
    _run(words, random)


def grammar(random):
    name = random.choice([*commands(), *["mixr-gen"] * 6])
    flags, words = commands()[name], name.split()
    if name == "mixr-gen" and random.random() < 0.8:
        words += ["-p", "--operation", random.choice(list(gen.problems.OPERATIONS))]
    elif name in ("mixr tune", "mixr perf"):  # These would time kernels, so they get no file.
        words.append("absent.mlir")
    else:
        words.append("harness.mlir" if name == "mixr-runner" else "m.mlir")
    known = sorted((flags.switches | flags.valued) - LEFT_OUT)
    for flag in random.choices(known, k=random.choice([1, 1, 2, 3, 6])):
        action = flags._option_string_actions[f"--{flag}"]
        likely = list(action.choices or ()) or ["1", "2", "3", *map(str, WILD[4:9])] * bool(
            action.type
        )
        value = random.choice(likely if likely and random.random() < 0.6 else WORDS)
        spelled = random.choice(["-", "--"]) + flag
        if flag in flags.switches:
            words.append(random.choice([spelled] * 6 + [f"{spelled}={value}"]))
        else:
            words += random.choice([[spelled, value], [f"{spelled}={value}"]])
    _run(words, random)
