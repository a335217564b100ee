"""The coefficients of the schedules' cost models are data, in the JSON files beside this one.

A model is a dataclass next to the formula that uses it. A chip's coefficients are in the file of its
name, such as `sm_90a.json`. A model that this file lacks comes from `generic.json`, whose figures are
estimates that serve any chip. `benchmarks/fit_costs.py` fits a model to timings, and writes the file:

    {"version": 1, "models": {"hopper_gemm": {"source": "...", "coefficients": {"min_step": 168.0}}}}
"""

import json
import math
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from mixr.support.errors import Error

VERSION = 1
FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class CostModel:
    """Each field of a subclass is a positive coefficient. `NAME` is its key in the data files."""

    NAME: ClassVar[str]


Model = TypeVar("Model", bound=CostModel)


@cache
def load_costs(model: type[Model], chip: str) -> Model:
    """Return a model with the coefficients of a chip."""
    for path in FOLDER / f"{chip}.json", FOLDER / "generic.json":
        if model.NAME in (entries := _read_models(path)):
            return _parse_entry(model, entries[model.NAME], path)
    raise Error(f"there are no coefficients of the cost model {model.NAME} for {chip} in {FOLDER}")


def save_costs(costs: CostModel, chip: str, source: str) -> Path:
    """Write one model to a chip's file, which keeps its others. `source` says how it was found."""
    path = FOLDER / f"{chip}.json"
    models = _read_models(path) | {costs.NAME: {"source": source, "coefficients": asdict(costs)}}
    path.write_text(json.dumps({"version": VERSION, "models": models}, indent=2) + "\n")
    load_costs.cache_clear()
    return path


def _read_models(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        data = json.loads(path.read_text())
        version, models = data["version"], dict(data["models"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(f"this is no file of cost models: {error!r}", str(path)) from None
    if version != VERSION:
        raise Error(f"this file has version {version}, and this mixr reads {VERSION}", str(path))
    return models


def _parse_entry(model: type[Model], entry: Any, path: Path) -> Model:
    coefficients = entry.get("coefficients") if isinstance(entry, dict) else None
    if not isinstance(coefficients, dict):
        raise Error(f"{model.NAME} has no table of coefficients", str(path))
    names = [field.name for field in fields(model)]
    for name in *names, *coefficients:
        if name not in names:
            raise Error(f"{model.NAME} has no coefficient '{name}'", str(path))
        value = coefficients.get(name)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise Error(f"{model.NAME} needs a positive number for '{name}'", str(path))
    return model(**coefficients)
