"""This module declares the flags of `mixr`, and those that `mixr-translate` shares with it."""

import os
from argparse import Namespace, RawDescriptionHelpFormatter

from mixr import targets
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_bounds, parse_input_dim, parse_positive
from mixr.transforms.graph.precision import PRECISIONS, QUANTIZED, check_budget, check_request

ALL_PRECISIONS = [*PRECISIONS, *QUANTIZED]
ACTIONS = {
    "run": "Run a function, and print or save its results.",
    "verify": "Check each function against the float64 reference, and find what is wrong.",
    "explain": "Show each kernel's ops, tiles and limits, and the IR after each pass.",
    "perf": "Time each kernel of a function.",
    "tune": "Search each kernel's schedules, and keep the winners for later compiles.",
    "compile": "Save a program that later runs without compiling.",
}
BATCH_ACTIONS = "verify", "tune"
"""These actions take many files and targets, and give a verdict."""
ARRAY_FILES = "this .npz, .npy, raw .bin or folder"


def parse(arguments: list[str]) -> Namespace:
    listed = "".join(f"\n  {name:9}{text}" for name, text in ACTIONS.items())
    top = Flags(
        "mixr",
        "Compile an MLIR file or an ONNX model, and use it.",
        epilog=f"actions:{listed}\n\nmixr-opt runs passes, and mixr-translate prints LLVM IR or assembly.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    top.add_argument("action", choices=list(ACTIONS), help="each has its own --help")
    action = top.parse(arguments[:1]).action
    given = build_flags(action).parse(arguments[1:])
    if given.seed < 0:
        raise Error(f"--seed must not be negative, but is {given.seed}")
    check_compile_flags(given, creates_tuning_file=action == "tune")
    if "-" in (given.output, given.outputs, given.save_inputs, given.save_reference):
        raise Error("a saved program or an array goes in a file, and not to standard output")
    if given.csv == "-" and given.json:
        raise Error("--json and --csv - cannot both go to standard output")
    if given.csv and not os.path.isdir(os.path.dirname(given.csv) or "."):
        raise Error("there is no folder for this table", given.csv)
    given.targets = (given.target or "auto").split(",")
    return given


def check_compile_flags(given: Namespace, creates_tuning_file: bool = False) -> None:
    """Refuse flags that disagree, and fold --fp16 and its kin into `given.precision`."""
    asked = {name for name in ALL_PRECISIONS if getattr(given, name) or name == given.precision}
    if len(asked) > 1:
        raise Error(f"give one precision, not {' and '.join(sorted(asked))}")
    given.precision = next(iter(asked), None)
    check_request(given.precision, given.keep)
    check_budget(given.precision, bool(given.calibration), given.max_error)
    if given.tuning and not creates_tuning_file and not os.path.isfile(given.tuning):
        raise Error("there is no such tuning file", given.tuning)


def build_flags(action: str) -> Flags:
    flags = Flags(f"mixr {action}", ACTIONS[action])
    flags.set_defaults(action=action, share=(0, 1), cores=None, text=None, expected=[])
    flags.set_defaults(**dict.fromkeys(["html", "scheduler", "outputs", "output", "reduce"]))
    flags.set_defaults(csv=None, sweep=False)
    files = "an .mlir, .onnx, .pt2 or .mixr file, a log or config file (or FILE:LINE), or -"
    if action in BATCH_ACTIONS:
        flags.add_argument("files", nargs="+", metavar="file", help=f"{files}; or folders of files")
        flags.value("scheduler", "run the jobs on this Dask cluster", metavar="ADDRESS")
    else:
        flags.add_argument(
            "files", nargs="+" if action == "perf" else 1, metavar="file", help=files
        )
    add_compile_flags(flags, takes_many_targets=action in BATCH_ACTIONS)
    flags.value("seed", "the seed of the random inputs (default 0)", type=int, default=0)
    if action == "tune":
        _add_tune_flags(flags)
    else:
        flags.switch("simulate", "use the simulator even where the GPU is present")
    flags.switch("json", "print only JSON")
    if action in ("verify", "tune", "perf"):
        flags.value("csv", "also write a table, or with - print only that", metavar="PATH")
        flags.switch("sweep", "try each type and layout that a config's line leaves open")
    if action in ("verify", "explain", "perf"):
        flags.value("html", "also write a page with the graph, stages and plots", metavar="PATH")
    if action == "verify":
        _add_verify_flags(flags)
    if action == "explain":
        flags.switch("ir", "print all of the IR after each pass, not just its start")
    if action in ("run", "verify"):
        flags.value("save-inputs", f"save the inputs in {ARRAY_FILES}", metavar="PATH")
    if action == "run":
        flags.value("outputs", f"save the results in {ARRAY_FILES}", metavar="PATH")
    if action == "compile":
        flags.value("o output", "the file to write (default: the name with .mixr)", dest="output")
    if action == "perf":
        flags.value(
            "repeats", "timings to take the median of (default 20)", type=parse_positive, default=20
        )
    return flags


def add_compile_flags(flags: Flags, takes_many_targets: bool = False) -> None:
    """Add the flags that decide what code is generated."""
    chips = f"auto (the default), cpu, cuda, hip, or {', '.join([*targets.GPUS, *targets.CPUS])}"
    if takes_many_targets:
        chips += "; or several between commas"
    flags.set_defaults(save_inputs=None, save_reference=None, problem=None)
    flags.value("target arch", chips, dest="target")
    flags.value("function fut", "the function, where the file has several", dest="function")
    flags.plugins()
    flags.repeatable(
        "p passes pass-pipeline",
        "run these passes first, as in 'my-pass,cse'; the reference stays as it was",
        dest="passes",
    )
    flags.repeatable(
        "inputs",
        "an .npz, .npy or raw .bin files in order, or a test_data_set folder; the rest are random",
    )
    for value in 0, 1:
        flags.repeatable(f"fill{value}", f"set this input to all {value}", metavar="NAME")
    flags.repeatable("input-dim", "fix a shape, as in x=1x3x224x224", type=parse_input_dim)
    flags.dims()
    flags.value("precision", "the type of f32 dots and convolutions", choices=ALL_PRECISIONS)
    for name in ALL_PRECISIONS:
        flags.switch(name, f"the same as --precision {name}")
    flags.repeatable("keep", "a node that --precision leaves in f32", metavar="NODE")
    flags.repeatable(
        "calibration",
        "the inputs of one call to quantize by, as --inputs takes them",
        metavar="PATH",
    )
    flags.value(
        "max-error", "layers stay wider until the relative RMS error is within this", type=float
    )
    flags.value("perf-config perf_config", "pin a schedule", dest="perf_config", metavar="TEXT")
    flags.value(
        "tuning", "the tuning file (default: $MIXR_TUNING, else in the cache)", metavar="FILE"
    )


def _add_tune_flags(flags: Flags) -> None:
    flags.value(
        "candidates", "the most to try for a kernel (default 48)", type=parse_positive, default=48
    )
    flags.value(
        "timeout", "seconds to compile or to run one (default 60)", type=parse_positive, default=60
    )
    flags.value("jobs", "compilers at once (default: the cores, up to 8)", type=parse_positive)
    flags.switch("again", "search even for kernels that have a winner")


def _add_verify_flags(flags: Flags) -> None:
    for name, meaning in [
        ("atol", "an element may be off by this, plus its part of --rtol"),
        ("rtol", "an element may be off by this share of its reference, plus --atol"),
        ("rms", "the error's RMS may be this share of the reference's"),
    ]:
        help = f"{meaning}; for one chip, as in 1e-3,gfx1100=4e-3 (default: derived)"
        flags.repeatable(name, help, type=parse_bounds, metavar="BOUND")
    flags.repeatable(
        "expected", "your own results to check too, as --inputs takes them", metavar="PATH"
    )
    flags.value("save-reference", f"save the reference's results in {ARRAY_FILES}", metavar="PATH")
    flags.repeatable("against", "cross-check against onnxruntime, or a target", metavar="WHO")
    flags.value(
        "reduce", "cut a failure to this small module, with an .npz beside it", metavar="OUT.mlir"
    )
    flags.value("jobs", "files at once on a machine (default: its cores)", type=parse_positive)
    flags.value("timeout", "seconds for each file (default: no limit)", type=parse_positive)
    flags.set_defaults(reduced=False)
