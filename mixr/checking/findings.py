"""What a verification found, as text and as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mixr.checking import kernels, patterns
from mixr.checking.subject import Subject
from mixr.checking.trial import Trial
from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import place_of
from mixr.reference.compare import Verdict
from mixr.reference.rounding import EXACTLY


def op_entry(op: mx.TensorOp | None) -> dict[str, Any]:
    return {"op": op.name if op else "a copy", "place": place_of(op)}


def op_text(entry: Mapping[str, Any]) -> str:
    return entry["op"] + (f" at {entry['place']}" if entry["place"] else "")


def _symptoms(entry: Mapping[str, Any]) -> str:
    return "; ".join(filter(None, [entry["pattern"], entry["values"]]))


@dataclass(frozen=True)
class Check:
    """Of one party's results against the reference."""

    party: str
    verdicts: dict[str, Verdict]
    is_image: bool = False

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts.values())

    def entries(self) -> list[dict[str, Any]]:
        entries = []
        for name, verdict in self.verdicts.items():
            d, bound = verdict.difference, verdict.tolerance
            entry = {
                "name": name,
                "passed": verdict.passed,
                "rms": verdict.rms,
                "largest": d.absolute,
            }
            entry |= {
                "bounds": {key: getattr(bound, key) for key in ("rms", "atol", "rtol", "basis")}
            }
            if not verdict.passed:
                at = verdict.worst
                entry["worst"] = {
                    "index": list(at),
                    "actual": float(d.actual[at]),
                    "reference": float(d.expected[at]),
                }
                entry |= {"off": int(verdict.off.sum()), "share_off": float(verdict.off.mean())}
                entry |= {
                    "pattern": patterns.where(verdict, self.is_image),
                    "values": patterns.how(verdict),
                }
            entries.append(entry)
        return entries

    def lines(self) -> Iterator[str]:
        for entry, verdict in zip(self.entries(), self.verdicts.values()):
            label = entry["name"] + f", from {self.party}" * bool(self.party)
            yield f"{'PASS' if verdict.passed else 'FAIL'} {label}: {verdict}"
            basis = verdict.tolerance.basis
            plain = {"given": "the bounds are those given", EXACTLY: EXACTLY}
            yield "  " + plain.get(basis, f"the bounds follow from {basis}")
            if not verdict.passed:
                share = f"{entry['off']} of {verdict.off.size} elements ({100 * entry['share_off']:.3g}%)"
                yield f"  {share} are off: {_symptoms(entry)}"


@dataclass
class Findings:
    subject: Subject
    trial: Trial
    own: Check
    expected: Check | None = None
    order: dict[str, Any] | None = None
    opinions: list[Check] = field(default_factory=list)
    wrong: kernels.Part | None = None
    overflow: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    is_spoilt: bool = False
    """Whether a lower precision overflows, in the reference too."""

    @property
    def passed(self) -> bool:
        checks = self.own, *filter(None, [self.expected]), *self.opinions
        return all(check.passed for check in checks) and not self.is_spoilt and not self.wrong

    def as_dict(self) -> dict[str, Any]:
        def other(check: Check) -> dict[str, Any]:
            return {"name": check.party, "passed": check.passed, "outputs": check.entries()}

        return {
            "passed": self.passed,
            "outputs": self.own.entries(),
            "first_wrong_kernel": self._kernel(),
            "first_overflow": self.overflow,
            "expected": self.expected and other(self.expected) | {"matching_order": self.order},
            "against": list(map(other, self.opinions)),
            "notes": self.notes,
        }

    def _kernel(self) -> dict[str, Any] | None:
        if not (part := self.wrong):
            return None
        number, launches = part.groups[-1].number, self.subject.program._plan.launches
        verdicts = {f"its result {i}": verdict for i, verdict in enumerate(part.verdicts)}
        ops = [op for group in part.groups for op in group.ops]
        return {
            "number": number + 1,
            "name": launches[number].kernel,
            "with": [group.number + 1 for group in part.groups[:-1]],
            "perf_config": launches[number].config,
            **op_entry(part.groups[0].main),
            "places": list(dict.fromkeys(filter(None, map(place_of, ops)))),
            "outputs": Check("", verdicts, has_images(part.trial)).entries(),
        }

    def lines(self) -> Iterator[str]:
        yield from () if self.is_spoilt and self.own.passed else self.own.lines()
        if (kernel := self._kernel()) and self.wrong:
            count = len(self.subject.program.kernels)
            began = "".join(f", with kernel {n}" for n in kernel["with"])
            which = f"{kernel['number']} of {count}, {kernel['name']}{began}"
            yield f"{'FAIL ' * self.own.passed}the first wrong kernel is {which}: {op_text(kernel)}"
            for entry, verdict in zip(kernel["outputs"], self.wrong.verdicts) if count > 1 else ():
                if not verdict.passed:
                    yield f"  on reference inputs: {verdict}"
                    yield f"  {100 * entry['share_off']:.3g}% are off: {_symptoms(entry)}"
        if overflow := self.overflow:
            harm = "" if overflow["rounded"] else "; mixr keeps it in f32, but others may not"
            size = f"it reaches {overflow['largest']:.6g}, and fp16 ends at 65504{harm}"
            yield f"{'FAIL ' * self.is_spoilt}the first fp16 overflow is in {op_text(overflow)}: {size}"
            if origin := overflow["made_by"]:
                yield f"  that value is made by {op_text(origin)}"
        if self.expected:
            yield from self.expected.lines()
        if order := self.order:
            how = "in alphabetical order" if order["alphabetical"] else "in another order"
            yield f"your results would match with the arguments {how}: {', '.join(order['given'])}"
            yield f"  the function takes them by position: {', '.join(order['declared'])}"
        for check in self.opinions:
            yield from check.lines()
        yield from (f"note: {note}" for note in self.notes)


def has_images(trial: Trial) -> bool:
    return any(isinstance(op, mx.AnyConvolutionOp | mx.ResizeOp) for op in trial.function.body.ops)
