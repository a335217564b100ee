"""Bounds that a user gives in place of the derived ones."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from mixr import targets
from mixr.reference.compare import Tolerance
from mixr.support.errors import Error

ToleranceSetting = float | Mapping[str, float] | None
"""One for every target, or one for each name, with `default` for the others."""
NAMES = "atol", "rtol", "rms"


@dataclass(frozen=True, kw_only=True)
class UserTolerances:
    atol: ToleranceSetting = None
    rtol: ToleranceSetting = None
    rms: ToleranceSetting = None

    def __post_init__(self) -> None:
        for name in NAMES:
            self._by_target(name)

    def _by_target(self, name: str) -> dict[str, float]:
        given, found = getattr(self, name), {}
        listed = (
            given if isinstance(given, Mapping) else {} if given is None else {"default": given}
        )
        for key, value in listed.items():
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise Error(
                    f"{name} must be a finite number that is not negative, but is {value!r}"
                )
            found[key if key == "default" else targets.named(str(key)).name] = float(value)
        return found

    def values_for(self, target: str) -> dict[str, float]:
        tables = {name: self._by_target(name) for name in NAMES}
        chosen = {name: table.get(target, table.get("default")) for name, table in tables.items()}
        return {name: value for name, value in chosen.items() if value is not None}

    def tolerance_for(self, target: str) -> Tolerance | None:
        """What is given is all that is checked. Of `atol` and `rtol`, an absent one is 0."""
        if not (given := self.values_for(target)):
            return None
        pair = dict.fromkeys(("atol", "rtol"), 0.0 if given.keys() - {"rms"} else math.inf)
        return Tolerance(**{"rms": math.inf, **pair, **given}, basis="given")

    def format_flags(self, target: str) -> str:
        return "".join(
            f" --{name} {shlex.quote(repr(x))}" for name, x in self.values_for(target).items()
        )
