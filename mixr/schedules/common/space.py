"""The schedules that a kernel can have, and the `perf_config` text that names one.

    v1:sm_90a:contract:rows=128,columns=256

That is the version, the target, the kind of kernel, and some of its knobs. It picks the first
candidate that has those values, and candidates come in the order of their estimated speed.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from mixr.schedules.common.evaluate import Scheduled
from mixr.support.errors import Error

VERSION = 1
KINDS = "contract", "attention", "map_reduce", "resample"

Knobs = Mapping[str, int]


@dataclass(frozen=True)
class Candidate:
    knobs: Knobs
    build: Callable[[], Scheduled]


def varied(build: Callable[..., Scheduled], **knobs: Iterable[int]) -> Iterator[Candidate]:
    """Every combination. Each knob lists its default first, and those that change fewest lead."""
    options = [list(dict.fromkeys(map(int, values))) for values in knobs.values()]

    def changes(values: tuple[int, ...]) -> int:
        return sum(value != listed[0] for value, listed in zip(values, options))

    for values in sorted(itertools.product(*options), key=changes):
        chosen = dict(zip(knobs, values))
        yield Candidate(chosen, partial(build, **chosen))


@dataclass(frozen=True)
class Config:
    target: str
    kind: str
    knobs: Knobs

    def __str__(self) -> str:
        listed = ",".join(f"{name}={value}" for name, value in self.knobs.items())
        return f"v{VERSION}:{self.target}:{self.kind}:{listed}"

    def pick(self, candidates: Iterable[Candidate]) -> Candidate:
        """Raises an error that lists what the first knob at fault could be."""
        seen: list[Candidate] = []
        for candidate in candidates:
            if self.knobs.items() <= candidate.knobs.items():
                return candidate
            seen.append(candidate)
        before: list[str] = []
        for name, value in self.knobs.items():
            if name not in seen[0].knobs:
                known = ", ".join(seen[0].knobs)
                raise Error(f"perf_config names '{name}', but this kernel's knobs are {known}")
            values = sorted({candidate.knobs[name] for candidate in seen})
            if value not in values:
                raise Error(
                    f"perf_config asks for {name}={value}, but "
                    + f"with {','.join(before)} " * bool(before)
                    + f"this kernel can have {', '.join(map(str, values))}"
                )
            seen = [candidate for candidate in seen if candidate.knobs[name] == value]
            before.append(f"{name}={value}")
        raise AssertionError("a candidate has every knob")


def configs(text: str, strict: bool = False) -> list[Config]:
    """Those in a `perf_config`. Spaces or semicolons stand between several.

    Unless `strict`, one that names no knob is passed over: rocMLIR's are lists of AMD tile sizes.
    """
    found = []
    for entry in re.findall(r"[^\s;]+", text):
        if "=" not in entry and not strict:
            continue
        knob = r"[a-z_]+=[0-9]{1,9}"
        if not (match := re.fullmatch(rf"v([0-9]{{1,9}}):(\w+):(\w+):({knob}(?:,{knob})*)", entry)):
            example = Config("sm_90a", "contract", {"rows": 128, "columns": 256})
            raise Error(f"perf_config '{entry[:80]}' is not of the form '{example}'")
        version, target, kind, listed = match.groups()
        if int(version) > VERSION:
            raise Error(f"perf_config has version {version}, and this mixr reads up to {VERSION}")
        if kind not in KINDS:
            raise Error(f"perf_config is for '{kind}', but the kernels are {', '.join(KINDS)}")
        pairs = (pair.split("=") for pair in listed.split(","))
        found.append(Config(target, kind, {name: int(value) for name, value in pairs}))
    return found
