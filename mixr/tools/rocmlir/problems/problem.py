"""The generated problems share their sizes, their element types, and matrices as arguments."""

from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, DType, f32, i32
from mixr.frontend.graph_builder import GraphBuilder
from mixr.support.errors import Error, note
from mixr.tools.command import Flags, parse_positive
from mixr.transforms.harness import GIVEN_VALUES

SIZES = {  # Each has the value that -p gives it.
    "m": 1024, "n": 512, "k": 769, "gemmO": 64,
    "batchsize": 128, "in_channels": 8, "out_channels": 128,
    "in_h": 32, "in_w": 32, "in_d": None, "fil_h": 3, "fil_w": 3, "fil_d": None,
    "seq_len_q": 1024, "seq_len_k": 1024, "head_dim_qk": 32, "head_dim_v": 32,
}  # fmt: skip
ALIASES = {"fp8": "f8E4M3FN", "bf8": "f8E5M2", "fp16": "f16", "fp32": "f32", "int8": "i8"}
OLD_SIZES = {
    "seq_len_q": "seq_len", "seq_len_k": "seq_len", "head_dim_qk": "head_dim", "head_dim_v": "head_dim"
}  # fmt: skip
"""Older revisions of rocMLIR give two sizes by one flag."""


def add_flags(flags: Flags) -> None:
    flags.switch("p", "fill in the sizes that are not given", dest="populate")
    flags.value("t dtype", "element type, or two as in fp8_bf8 (default f32)", dest="type")
    flags.value("a_dtype fil_dtype ta tf", "that of A or the filter alone", dest="first_type")
    flags.value("b_dtype in_dtype tb ti", "that of B or the input alone", dest="second_type")
    flags.value("out_datatype out_dtype c_dtype to tc", "that of the result", dest="result_type")
    flags.value(
        "g groupsize", "batch, or convolution groups", dest="groups", type=parse_positive, default=1
    )
    flags.value(
        "force-f8-types",
        "what fp8 and bf8 mean (default: by the target)",
        choices=["arch", "nanoo", "fnuz", "ocp"],
        default="arch",
    )
    flags.value(
        "store-method",
        "atomic_add adds the result to a further argument",
        choices=["set", "atomic_add"],
        default="set",
    )
    for name in [*SIZES, *dict.fromkeys(OLD_SIZES.values())]:
        flags.value(name, "a size of the problem", type=parse_positive, metavar="N")
    for name in "ABCQKVO":
        flags.switch(f"trans{name}", f"{name} has its last two axes swapped in memory")


class GeneratedProblem:
    """A generated problem holds its flags, and its graph so far."""

    def __init__(self, given: Namespace):
        self.given, self.graph = given, GraphBuilder()
        self.attributes: dict[str, Any] = {}
        first, _, second = (given.type or "f32").partition("_")
        self.first = self.parse_type(given.first_type or first)
        self._listed = self.parse_type(first), self.parse_type(second or first)
        self.accumulator = self.first
        if self.first.bits <= 8:
            self.accumulator = f32 if self.first.is_float else i32
        self.result = self.parse_type(given.result_type) if given.result_type else None

    @cached_property
    def second(self) -> DType:
        """Return the type of B, or of a convolution's input. Some problems have neither."""
        return (
            self.parse_type(self.given.second_type) if self.given.second_type else self._listed[1]
        )

    def note_unused_type(self) -> None:
        if len(set(self._listed)) > 1 and "second" not in vars(self):
            note(f"the second type of -t {self.given.type} has no effect here")

    def parse_type(self, name: str) -> DType:
        dtype = DTYPES.get(ALIASES.get(name, name))
        if name in ("fp8", "bf8"):
            kind, is_gfx94 = self.given.force_f8_types, "gfx94" in (self.given.arch or "")
            if kind in ("nanoo", "fnuz") or (kind == "arch" and is_gfx94):
                dtype = DTYPES[f"{ALIASES[name].removesuffix('FN')}FNUZ"]
        if dtype is None or dtype.bits == 1:
            raise Error(f"unknown element type '{name}'; use one such as f32, f16, bf16, i8 or fp8")
        return dtype

    def require_size(self, name: str) -> int:
        filled = SIZES[name] if self.given.populate else None
        value = (
            getattr(self.given, name) or getattr(self.given, OLD_SIZES.get(name, name)) or filled
        )
        if value is None:
            hint = ", or -p to fill it in" if SIZES[name] else ""
            raise Error(f"this problem needs -{name}{hint}")
        return value

    def apply_trans(self, names: Sequence[str], x: SSAValue) -> SSAValue:
        """Swap the last two axes if the -trans flag of any of the matrix's names asks for it."""
        asked = [getattr(self.given, f"trans{name}") for name in names]
        return self.graph.transpose(x, 0, 2, 1) if any(asked) else x

    def add_matrix(self, name: str, dtype: DType, batch: int, rows: int, columns: int) -> SSAValue:
        sides = (columns, rows) if getattr(self.given, f"trans{name}") else (rows, columns)
        return self.apply_trans([name], self.graph.argument((batch, *sides), dtype))

    def add_listed_argument(self, values: np.ndarray[Any, Any], dtype: DType) -> SSAValue:
        """Add an argument that a harness fills with these values."""
        listed = [len(self.graph.block.args), *map(int, values.flat)]
        self.attributes.setdefault(GIVEN_VALUES, []).append(listed)
        return self.graph.argument(values.shape, dtype)

    def store_matrix(self, names: Sequence[str], x: SSAValue) -> SSAValue:
        """Return a result in its type and layout. With atomic_add, an argument has its old values."""
        x = self.apply_trans(names, self.convert_to_result(x))
        if self.given.store_method == "atomic_add":
            return self.graph.op("add", x, self.graph.argument(shaped(x).shape, shaped(x).dtype))
        return x

    def convert(self, x: SSAValue, dtype: DType | None) -> SSAValue:
        return x if dtype in (None, shaped(x).dtype) else self.graph.op("convert", x, dtype=dtype)

    def choose_last_type(self, dtype: DType) -> DType:
        """Return the type of the last product: a wider result is never rounded to this one first."""
        result = self.result or dtype
        return result if dtype.is_float and result.is_float and result.bits > dtype.bits else dtype

    def contract(
        self, kind: str, a: SSAValue, b: SSAValue, last: bool = True, **settings: Any
    ) -> SSAValue:
        """Add a dot or a convolution, which gives the result if it is the `last`.

        Operands of 8 bits or fewer give 32.
        """
        types = shaped(a).dtype, shaped(b).dtype
        if kind in ("dot", "convolution") and all(dtype.bits == 8 for dtype in types):
            kind = f"quant_{kind}"
        elif types[0] is not types[1]:
            a, b = (self.convert(x, self.accumulator) for x in (a, b))
        dtype = self.choose_last_type(self.accumulator) if last else self.accumulator
        return self.graph.op(kind, a, b, dtype=dtype, **settings)

    def convert_to_result(self, x: SSAValue) -> SSAValue:
        """Convert a value to the type that was asked of the result."""
        return self.convert(x, self.result)
