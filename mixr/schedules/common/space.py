"""A kernel's search space is a list of candidate schedules, and a `perf_config` names one of them.

    v1:sm_90a:contract:block_m=128,block_n=256

The fields are the version, the target, the kind of kernel, and some of its knobs. Candidates come
in the order of their estimated speed, and a `perf_config` picks the first that has its values.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.support.errors import Error
from mixr.targets import CPUS
from mixr.targets.costs import CostModel

VERSION = 1
KINDS = "contract", "attention", "map_reduce", "resample", "topk", "scan", "scatter"
PARTS = "parts"
"""This knob splits a kernel's reduction through a workspace. The others are then the first launch's."""
UNFUSED = "unfused"
"""This knob stores an attention's scores, so that each of its products is a GEMM of its own."""
PACKING = "packing"
"""This knob says which operands are read from copies."""
PLANAR = "planar"
"""Only a CPU's schedules on staged planes have this knob, and only a config that sets it picks them."""

Knobs = Mapping[str, int]

FORMER_KNOB_NAMES: dict[tuple[str, str], dict[str, str]] = {
    ("gpu", "contract"): {
        "rows": "block_m",
        "columns": "block_n",
        "depth": "block_k",
        "patch": "patch_taps",
        "alternate": "ping_pong",
        "across": "raster_n",
        "band": "raster_group",
        "split": "split_k",
        "slots": "epilogue_stages",
        "fetched": "residual_stages",
    },
    ("gpu", "attention"): {
        "rows": "block_m",
        "keys": "block_n",
        "depth": "block_d",
        "columns": "block_dv",
        "split": "split_kv",
        "lazy": "lazy_rescale",
        "held": "q_in_registers",
    },
    ("gpu", "map_reduce"): {
        "run": "vector_width",
        "repeat": "vectors_per_thread",
        "lanes": "threads_per_row",
        "blocks": "cluster_size",
        "early": "pdl",
    },
    ("gpu", "resample"): {"run": "vector_width", "rows": "tile_height", "early": "pdl"},
    ("cpu", "contract"): {
        "rows": "block_m",
        "columns": "block_n",
        "depth": "block_k",
        "tall": "mr",
        "wide": "nr",
        "across": "vectorize_m",
    },
    ("cpu", "attention"): {"rows": "block_m", "keys": "block_n"},
    ("cpu", "map_reduce"): {"lanes": "vector_width"},
    ("cpu", "resample"): {"lanes": "vector_width", "strip": "tile_height"},
}
"""Pins and tuning files may use these former names, each of which maps to the current one."""


@dataclass(frozen=True)
class CycleEstimate:
    """A cost model ranked a candidate by (`tier`, `cycles`).

    `compute` also takes other coefficients of the same model, which is how they are fitted.
    """

    costs: CostModel
    compute: Callable[[Any], float]
    tier: int = 0
    further: tuple["CycleEstimate", ...] = ()
    """These are the estimates of the candidate's other launches, by models of their own."""
    blocks: int = 0
    """Its grid typically has so many blocks. Only the multistage loops tell."""

    @property
    def cycles(self) -> float:
        return self.compute(self.costs) + sum(each.cycles for each in self.further)


@dataclass(frozen=True)
class Candidate:
    """A candidate is one schedule of a kernel. `build` makes its loop nest."""

    knobs: Knobs
    build: Callable[[], ScheduledKernel]
    estimate: CycleEstimate | None = None


def enumerate_candidates(
    build: Callable[..., ScheduledKernel], **knobs: Iterable[int]
) -> Iterator[Candidate]:
    """Yield a candidate for each combination of the knobs' values, which `build` takes by name.

    Each knob lists its default first. Combinations that change fewer defaults come earlier.
    """
    options = [list(dict.fromkeys(map(int, values))) for values in knobs.values()]

    def count_changes(values: tuple[int, ...]) -> int:
        return sum(value != listed[0] for value, listed in zip(values, options))

    for values in sorted(itertools.product(*options), key=count_changes):
        chosen = dict(zip(knobs, values))
        yield Candidate(chosen, partial(build, **chosen))


@dataclass(frozen=True)
class PerfConfig:
    """This is one parsed `perf_config`. Its knobs are spelled as they were written."""

    target: str
    kind: str
    knobs: Knobs

    def __str__(self) -> str:
        listed = ",".join(f"{name}={value}" for name, value in self.knobs.items())
        return f"v{VERSION}:{self.target}:{self.kind}:{listed}"

    @property
    def current_names(self) -> dict[str, str]:
        """This maps each former knob name of this target and kind to the current one."""
        device = "cpu" if self.target == "cpu" or self.target in CPUS else "gpu"
        names = FORMER_KNOB_NAMES.get((device, self.kind), {})
        if self.kind == "contract":  # With little reuse, it is scheduled as a map_reduce.
            return names | FORMER_KNOB_NAMES[device, "map_reduce"]
        return names

    def upgrade(self) -> "PerfConfig":
        """Return the same config with the current names of its knobs."""
        names = self.current_names
        return replace(self, knobs={names.get(name, name): n for name, n in self.knobs.items()})

    def pick(self, candidates: Iterable[Candidate]) -> Candidate:
        """Return the first candidate that has this config's values, or raise an error.

        A knob that only others of the kernel's schedules have counts as 0. A config that names all
        of a schedule but its packing, as those of earlier versions do, means the one without copies.

        If the config has only former names, so has the result. A script that compares a reported
        `perf_config` with its own pin, or with a stored winner, thus finds the names that it knows.
        """
        wanted = dict(self.upgrade().knobs)
        planar = wanted.pop(PLANAR, 0)
        seen: list[Knobs] = []
        found, unknown = None, set(wanted)
        packed: Candidate | None = None
        for candidate in candidates:
            if candidate.knobs.get(PLANAR, 0) != planar:
                continue
            unknown -= candidate.knobs.keys()
            if not found and has_values(candidate.knobs, wanted):
                unnamed = {name for name, n in candidate.knobs.items() if n and name not in wanted}
                if unnamed == {PACKING}:
                    packed = packed or candidate
                else:
                    found = candidate
            if found and not unknown:
                return replace(found, knobs=self._spell_alike(found.knobs))
            seen.append(candidate.knobs)
        if packed and not unknown:
            return replace(packed, knobs=self._spell_alike(packed.knobs))
        if not seen:
            raise Error(
                f"perf_config asks for {PLANAR}={planar}, but this kernel has no such schedule"
            )
        others = {name: value for name, value in self.knobs.items() if name != PLANAR}
        raise replace(self, knobs=others)._explain_mismatch(seen)

    def _spell_alike(self, knobs: Knobs) -> Knobs:
        former = {new: old for old, new in self.current_names.items()}
        uses_former = any(name in self.knobs for name in former.values())
        uses_current = any(name in self.knobs for name in former)
        if uses_former and not uses_current:
            if self.kind == "contract" and "warps" in knobs and "depth" not in self.knobs:
                # The multistage loop had no such knob, and a config without it picks the same again.
                knobs = {name: value for name, value in knobs.items() if name != "block_k"}
            return {former.get(name, name): value for name, value in knobs.items()}
        return knobs

    def _explain_mismatch(self, space: list[Knobs]) -> Error:
        """Return an error that lists the possible values of the first knob that cannot be met."""
        met: list[str] = []
        known = dict.fromkeys(name for knobs in space for name in knobs)
        for written, value in self.knobs.items():
            name = self.current_names.get(written, written)
            if name not in known:
                listed = ", ".join(known)
                return Error(f"perf_config names '{written}', but this kernel's knobs are {listed}")
            having = [knobs for knobs in space if name in knobs]
            possible = sorted({knobs.get(name, 0) for knobs in (value and having) or space})
            if value not in possible:
                condition = f"with {','.join(met)} " if met else ""
                return Error(
                    f"perf_config asks for {written}={value}, but {condition}"
                    f"this kernel can have {', '.join(map(str, possible))}"
                )
            space = [knobs for knobs in space if knobs.get(name, 0) == value]
            met.append(f"{written}={value}")
        raise AssertionError("some candidate has every value")


def has_values(knobs: Knobs, wanted: Knobs) -> bool:
    """Tell whether a schedule's knobs have some values. One that it lacks counts as 0."""
    return all(knobs.get(name, 0) == value for name, value in wanted.items())


def parse_perf_configs(text: str, strict: bool = False) -> list[PerfConfig]:
    """Parse the entries of a `perf_config`, which spaces or semicolons separate.

    Unless `strict`, an entry that names no knob is skipped: rocMLIR's are lists of AMD tile sizes.
    """
    entries = re.findall(r"[^\s;]+", text)
    return [_parse_entry(entry) for entry in entries if strict or "=" in entry]


def _parse_entry(entry: str) -> PerfConfig:
    knob = r"[a-z_]+=[0-9]{1,9}"
    match = re.fullmatch(rf"v([0-9]{{1,9}}):(\w+):(\w+):({knob}(?:,{knob})*)", entry)
    if not match:
        example = PerfConfig("sm_90a", "contract", {"block_m": 128, "block_n": 256})
        raise Error(f"perf_config '{entry[:80]}' is not of the form '{example}'")
    version, target, kind, listed = match.groups()
    if int(version) > VERSION:
        raise Error(f"perf_config has version {version}, and this mixr reads up to {VERSION}")
    if kind not in KINDS:
        raise Error(f"perf_config is for '{kind}', but the kernels are {', '.join(KINDS)}")
    pairs = (pair.split("=") for pair in listed.split(","))
    config = PerfConfig(target, kind, {name: int(value) for name, value in pairs})
    for former, current in config.current_names.items():
        if former in config.knobs and current in config.knobs:
            raise Error(f"perf_config has both '{current}' and its former name '{former}'")
    return config
