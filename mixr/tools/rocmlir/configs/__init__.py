"""A config file of rocMLIR's has a problem on each line: a tuning key, or a line for MIOpenDriver."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from xdsl.dialects.builtin import ModuleOp, StringAttr

from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.support.errors import Error
from mixr.tools.command import Flags
from mixr.tools.rocmlir import problems
from mixr.tools.rocmlir.configs import keys, miopen
from mixr.tools.rocmlir.configs.lines import is_config_file, list_problems
from mixr.tools.rocmlir.configs.settings import Settings, list_combinations

__all__ = ["Config", "generate", "is_config_file", "read_configs"]


@dataclass
class Config:
    """A config is one distinct problem of a file, or a line that states none."""

    lines: list[int]
    text: str
    """This is the line's problem, after whatever a sweep chose for it."""
    flags: list[str] = field(default_factory=list)
    """These say the same to the generator."""
    is_open: bool = False
    """The line leaves a type, a direction or a layout to its default."""
    error: Error | None = None


def read_configs(text: str, name: str, sweeps: bool) -> list[Config]:
    """Return the distinct problems in order. With `sweeps`, what a line leaves open takes each value."""
    found: dict[object, Config] = {}
    read_problem = functools.cache(_read_problem)  # A log repeats a few problems many times.
    for number, problem in list_problems(text):
        try:
            for config in read_problem(problem, sweeps):
                lines = found.setdefault(frozenset(config.flags), config).lines
                lines += [number] if number not in lines[-1:] else []
        except Error as error:
            found[number] = Config([number], problem[:200], error=error.at(f"{name}:{number}"))
    return list(found.values())


def generate(flags: Sequence[str], arch: str) -> ModuleOp:
    """Build the module of a config for a target, which decides what `fp8` means."""
    given = _build_flags().parse(flags)
    given.arch = arch
    with _build_flags().note_unread(given) as watched:
        module = problems.generate(watched)
        if watched.perf_config:
            (function,) = functions.entry_points(module)
            function.attributes[functions.PERF_CONFIG] = StringAttr(given.perf_config)
    mlir.check(module)
    return module


class _LineFlags(Flags):
    def error(self, message: str) -> NoReturn:
        raise Error(message)


@functools.cache
def _build_flags() -> Flags:
    flags = _LineFlags("a config", "These flags state a problem, and read or write no file.")
    problems.add_flags(flags)
    flags.value("perf_config", "pin a schedule")
    flags.ignored(
        switches="pv pv-f64 pv_with_gpu pv_with_mlir pv_with_cpp ph",
        values="arch num_cu num_chiplets kernel-repeats verifier rand rand_type rand_min rand_max"
        " RMS_threshold absDiff_threshold relDiff_threshold",
    )
    return flags


def _read_problem(problem: str, sweeps: bool) -> list[Config]:
    words, configs = problem.split(), list[Config]()
    form = miopen if miopen.is_driver_line(words) else keys
    stated = form.read_settings(words, _build_flags())
    choices = form.list_choices(stated)
    for chosen in list_combinations(choices) if sweeps else [{}]:
        for added, settings in form.translate(stated | chosen):
            text = form.format_line(words, chosen | added)
            configs.append(Config([], text, _spell_flags(settings), bool(choices) and not sweeps))
    return configs


def _spell_flags(settings: Settings) -> list[str]:
    flags = [f"--{name}={value}" for name, value in settings.items()]
    _build_flags().parse(flags)
    return flags
