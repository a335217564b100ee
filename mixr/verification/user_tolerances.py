"""A user may give tolerances (`atol`, `rtol` and `rms`) in place of the derived error bounds."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from mixr import targets
from mixr.reference.compare import Tolerance
from mixr.support.errors import Error

ToleranceSetting = float | Mapping[str, float] | None
"""A setting is one number for every target, or one by target name with a `default`."""
NAMES = "atol", "rtol", "rms"


@dataclass(frozen=True, kw_only=True)
class UserTolerances:
    """These are the tolerances that a user gave. They are validated at once."""

    atol: ToleranceSetting = None
    rtol: ToleranceSetting = None
    rms: ToleranceSetting = None

    def __post_init__(self) -> None:
        for name in NAMES:
            self._values_by_target(name)

    def _values_by_target(self, name: str) -> dict[str, float]:
        given, found = getattr(self, name), {}
        if given is None:
            return {}
        listed = given if isinstance(given, Mapping) else {"default": given}
        for key, value in listed.items():
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise Error(
                    f"{name} must be a finite number that is not negative, but is {value!r}"
                )
            found[key if key == "default" else targets.get_target(str(key)).name] = float(value)
        return found

    def values_for(self, target: str) -> dict[str, float]:
        """Return the tolerances that are set for a target, by name."""
        tables = {name: self._values_by_target(name) for name in NAMES}
        chosen = {name: table.get(target, table.get("default")) for name, table in tables.items()}
        return {name: value for name, value in chosen.items() if value is not None}

    def tolerance_for(self, target: str) -> Tolerance | None:
        """Return a tolerance that checks only what is given, or None if nothing is.

        If just one of `atol` and `rtol` is given, the other is 0.
        """
        if not (given := self.values_for(target)):
            return None
        default = 0.0 if "atol" in given or "rtol" in given else math.inf
        values = {"rms": math.inf, "atol": default, "rtol": default} | given
        return Tolerance(**values, basis="given")

    def format_flags(self, target: str) -> str:
        """Return the command-line flags that repeat a target's tolerances, each after a space."""
        return "".join(
            f" --{name} {shlex.quote(repr(x))}" for name, x in self.values_for(target).items()
        )
