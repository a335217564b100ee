"""Judge results that mixr did not compute: those that a user gives, or that a user's kernel returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mixr.reference.compare import Verdict
from mixr.reference.rounding import TargetNumerics
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import plan_of
from mixr.support.errors import Error
from mixr.verification import argument_order
from mixr.verification.cross_check import make_full_precision_run
from mixr.verification.findings import ResultCheck, has_images
from mixr.verification.reference_run import ReferenceRun, foreign_numerics
from mixr.verification.under_test import ProgramUnderTest


def numerics_of_others(subject: ProgramUnderTest) -> TargetNumerics:
    return foreign_numerics("other compilers", subject.target)


def is_numeric(array: Array) -> bool:
    """Tell real numbers from text, objects and plain bytes. NumPy gives bf16 the kind of the last."""
    return np.can_cast(array.dtype, np.float64, "same_kind")


def restore_shape(array: Array, tensor: TensorSpec, label: str) -> Array:
    """Return a user's array in a tensor's shape. A flat one is its buffer, in the order of memory."""
    if array.shape == tensor.shape and is_numeric(array):
        return np.asarray(array)
    if array.shape == (tensor.size,) and is_numeric(array):
        return arrays.view(np.ascontiguousarray(array), tensor)
    wanted = arrays.describe(tensor.shape, tensor.dtype.numpy)
    if array.ndim == 1:
        wanted += f", or its flat buffer of {tensor.size} elements"
    raise Error(f"{label} must be {wanted}, but is {arrays.describe(array.shape, array.dtype)}")


def list_missing_results(names: Sequence[str], given: Mapping[str, Array]) -> list[str]:
    """Return a note on the results that a user did not give. With none given, nothing would be checked."""
    if names and not given:
        raise Error(f"your own results hold no array; give one or more of {', '.join(names)}")
    missing = ", ".join(name for name in names if name not in given)
    return [f"your own results lack {missing}, so only the others were checked"] if missing else []


class ForeignResults:
    """These are some of a program's results, by name, which `producer` made of a run's inputs."""

    def __init__(
        self,
        subject: ProgramUnderTest,
        run: ReferenceRun,
        given: Mapping[str, Array],
        producer: str,
        label: str,
    ):
        """`label` names a result in a message, with `{}` for its name."""
        self.subject, self.run, self.producer = subject, run, producer
        self.tensors = plan_of(subject.program).results
        run.prepare_for(numerics_of_others(subject), subject.target.name)
        self.results = list(run.full_references)
        self.compared = [i for i, tensor in enumerate(self.tensors) if tensor.name in given]
        for i in self.compared:
            tensor = self.tensors[i]
            array = restore_shape(given[tensor.name], tensor, label.replace("{}", tensor.name))
            with np.errstate(all="ignore"):
                is_rounded = tensor.dtype.is_float
                self.results[i] = array.astype(self.results[i].dtype) if is_rounded else array

    def _judge(self, reference: ReferenceRun) -> dict[str, Verdict]:
        numerics = numerics_of_others(self.subject)
        verdicts = reference.judge(self.results, numerics, self.subject.target.name)
        return {self.tensors[i].name: verdicts[i] for i in self.compared}

    def check(self) -> ResultCheck:
        subject, run = self.subject, self.run
        check = ResultCheck(self.producer, self._judge(run), has_images(run))
        if not check.is_within_bounds and subject.unrounded:
            # Results in full precision are right too.
            full = replace(check, verdicts=self._judge(make_full_precision_run(subject, run)))
            if full.is_within_bounds and not run.tolerances.values_for(subject.target.name):
                return full
        return check

    def find_matching_order(self) -> dict[str, Any] | None:
        """Return an order of the arguments that explains wrong results, as the JSON report has it."""
        run, names = self.run, self.subject.program.input_names
        order = argument_order.find_matching_order(
            run, names, self.results, self.compared, lambda other: [*self._judge(other).values()]
        )
        if not order:
            return None
        return {
            "given": [names[i] for i in order],
            "declared": names,
            "alphabetical": order in argument_order.list_alphabetical_orders(run, names),
        }
