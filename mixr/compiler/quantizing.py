"""Find a model's recipe: calibrate it, and widen layers until its error is within a budget."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mixr import targets
from mixr.compiler.calibration import (
    collect_samples,
    measure_costs,
    measure_error,
    measure_scales,
)
from mixr.compiler.quantization_report import report_quantization
from mixr.runtime import arrays, gpu
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program
from mixr.support.errors import Error, note
from mixr.transforms.quantize.layers import Key
from mixr.transforms.quantize.recipe import FULL, Choice, QuantizationRecipe

LARGE_ERROR = 0.5
"""Without a budget, a greater relative error than this gets a note."""
Compile = Callable[[targets.Target, QuantizationRecipe | None], Program]
"""This compiles the model for a target, by a recipe or as it is."""
ReadCalls = Callable[[Program], Iterable[Any]]
"""This gives the calibration inputs, once the model's own are known."""


@dataclass(frozen=True)
class Quantized:
    recipe: QuantizationRecipe
    program: Program | None = None
    """This was compiled for the recipe's target, if that can run here."""


def find_recipe(
    precision: str,
    target: targets.Target,
    compile_with: Compile,
    read_calls: ReadCalls | None,
    max_error: float | None,
) -> Quantized:
    """Calibrate a model, and measure its error: on the target if that is here, and else on the CPU."""
    recipe = QuantizationRecipe(precision, target)
    if read_calls is None:
        return Quantized(recipe)
    original = compile_with(targets.host(), None)
    calls, exact = _run_original(original, read_calls(original))
    samples = collect_samples(original, calls)
    scales, shifted = measure_scales(recipe, samples) if recipe.narrows_inputs else ({}, {})
    recipe = replace(recipe, scales=scales)
    is_here = not gpu.needs_simulation(target)

    def measure(recipe: QuantizationRecipe) -> Quantized:
        program = compile_with(target if is_here else targets.host(), recipe)
        error = measure_error((program(*inputs) for inputs in calls), exact)
        return Quantized(replace(recipe, error=error), program if is_here else None)

    found = measure(recipe)
    if max_error is None or _is_within(found, max_error):
        return found
    if shifted:  # Zero points cost an epilogue a little, and far less than a wider layer does.
        recipe = replace(recipe, scales=scales | shifted)
        if _is_within(found := measure(recipe), max_error):
            return found
    return _widen_until_within(recipe, measure_costs(recipe, samples), measure, max_error)


def note_poor_result(program: Program, recipe: QuantizationRecipe) -> None:
    """Tell the user if calibration has shown that a program is useless, or that nothing is narrow."""
    if recipe.error is None:
        return
    if recipe.error > LARGE_ERROR:
        note(f"{recipe.summarize()}; give max_error to keep the costliest layers wider")
    elif (report := report_quantization(program, recipe.error)) and all(
        layer.width not in recipe.narrow_widths for layer in report.layers
    ):
        reasons = [layer.reason for layer in report.layers if layer.reason]
        cause = f"; the first stays wider, since {reasons[0]}" if reasons else ""
        note(f"no product was quantized to {recipe}{cause}")


def _is_within(found: Quantized, max_error: float) -> bool:
    return found.recipe.error is not None and found.recipe.error <= max_error


def _widen_until_within(
    recipe: QuantizationRecipe,
    costs: Mapping[Key, float],
    measure: Callable[[QuantizationRecipe], Quantized],
    max_error: float,
) -> Quantized:
    """Bisect a list of steps, each of which widens one layer. Each trial is a whole program."""
    order = sorted(costs, key=lambda key: -costs[key])

    def explain(key: Key) -> str:
        cost = f"in {recipe.name} it alone has an error of {costs[key]:.2g}"
        return f"{cost}, and the model may have {max_error:g}"

    for width in recipe.widths[1:]:

        def widen(count: int, recipe: QuantizationRecipe = recipe, width: str = width) -> Quantized:
            steps = {key: Choice(width, explain(key)) for key in order[:count]}
            rounds = count <= len(order)  # The last step leaves no product rounded.
            return measure(
                replace(recipe, widened={**recipe.widened, **steps}, rounds_others=rounds)
            )

        failing, passing = 0, len(order) + (width == FULL)
        if not _is_within(best := widen(passing), max_error):
            recipe = best.recipe
            continue
        while passing - failing > 1:
            if _is_within(trial := widen(middle := (failing + passing) // 2), max_error):
                passing, best = middle, trial
            else:
                failing = middle
        return best
    raise Error(
        f"max_error is {max_error:g}, but the error is {recipe.error:.2g} with no layer quantized"
    )


def _run_original(
    program: Program, given: Iterable[Any]
) -> tuple[list[list[Array]], list[list[Array]]]:
    """Return the inputs of each call in order, and its results."""
    calls, exact, names = list[list[Array]](), list[list[Array]](), program.input_names
    for number, inputs in enumerate(given):
        try:
            named = _name_inputs(inputs, names)
            # A loader may fill one buffer again and again.
            calls.append([arrays.as_host_array(named[x], f"input '{x}'").copy() for x in names])
            exact.append(program(*calls[-1]))
            for name, result in zip(program.output_names, exact[-1]):
                if (result != result).any():
                    raise Error(f"the model itself gives NaN in '{name}'")
        except Error as error:
            raise Error(f"in calibration input {number}: {error.message}", error.location) from None
    if not calls:
        raise Error("calibration has no inputs")
    return calls, exact


def _name_inputs(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(names):
            raise Error(f"give a dict by name, or a list of all {len(names)}: {', '.join(names)}")
        return dict(zip(names, listed))
    problems = [f"'{name}' is unknown" for name in inputs if name not in names]
    problems += [f"'{name}' is missing" for name in names if name not in inputs]
    if problems:
        raise Error(f"the inputs are {', '.join(names) or 'none'}, but {' and '.join(problems)}")
    return inputs


def read_calibration(calibration: Any) -> ReadCalls | None:
    """Check a caller's `calibration`. One dict stands for a list of it."""
    if calibration is None:
        return None
    if isinstance(calibration, Mapping):
        return lambda _: [calibration]
    is_array = hasattr(calibration, "shape")
    if is_array or isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        kind = type(calibration).__name__
        raise Error(f"calibration must be a list with the inputs of each call, not a {kind}")
    return lambda _: calibration
