"""Read from a symbolic plan which variants each kernel op has, and when each of them runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from mixr.algebra import sizes
from mixr.runtime.plan import Launch, Plan
from mixr.schedules.common.space import parse_perf_configs
from mixr.verification.size_space import format_condition, holds, is_remote

BLOCK_KNOBS = (
    "block_",
    "tile_",
    "mr",
    "nr",
    "vector_width",
    "threads_per_row",
    "staged_rows",
    "winograd",
)
"""The knobs whose names begin so are lengths that a kernel takes at once."""
STEP_KNOBS = (
    ("vector_width", "vectors_per_thread", "threads"),
    ("vector_width", "unroll", "threads_per_row"),
)
"""So is the product of each of these."""


@dataclass(frozen=True)
class KernelVariant:
    """A variant is one schedule of a kernel op. It has several launches if its reduction is split."""

    launches: tuple[Launch, ...]

    @property
    def when(self) -> tuple[int, ...]:
        return self.launches[0].when

    def runs_at(self, values: sizes.Values) -> bool:
        return holds(self.when, values)

    @property
    def block_sizes(self) -> list[int]:
        """These are the lengths of its tiles, of its vectors and of its steps, by its perf_config."""
        found: set[int] = set()
        for config in parse_perf_configs(self.launches[0].config):
            knobs = config.upgrade().knobs
            found.update(n for name, n in knobs.items() if name.startswith(BLOCK_KNOBS))
            for width, repeats, threads in STEP_KNOBS:
                found.add(
                    knobs.get(width, 0) * max(knobs.get(repeats, 1), 1) * knobs.get(threads, 0)
                )
        return sorted(n for n in found if n > 1)

    def as_dict(self) -> dict[str, Any]:
        requires = dict.fromkeys(size for launch in self.launches for size in launch.requires)
        return {
            "name": self.launches[0].kernel,
            "perf_config": self.launches[0].config,
            "launches": len(self.launches),
            "when": list(map(format_condition, self.when)),
            "requires": [format_condition(size) for size in requires if not is_remote(size)],
        }


def list_variants(plan: Plan) -> list[list[KernelVariant]]:
    """Return the variants of each kernel op. They stand together, and no two run at the same sizes."""
    kernels: list[list[KernelVariant]] = []
    for numbers in plan.launch_groups:
        variant = KernelVariant(tuple(plan.launches[n] for n in numbers))
        if not kernels or not all(_exclude(variant.when, other.when) for other in kernels[-1]):
            kernels.append([])
        kernels[-1].append(variant)
    return kernels


def _exclude(first: Sequence[int], second: Sequence[int]) -> bool:
    return any(sizes.is_below(a + b, 0) for a, b in product(first, second))
