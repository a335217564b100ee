"""Every built-in op has a meaning and a lowering of its own, and the two share no code."""

import sys
from pathlib import Path

import numpy as np
import pytest
from programs import ROOT, Graph
from xdsl.parser import Parser

from mixr.dialects import functions, interfaces
from mixr.dialects import migraphx as mx
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.frontend.mlir.context import make_context
from mixr.reference.evaluate import apply
from mixr.support.errors import Error
from mixr.transforms import pipelines

DIALECT = ROOT / "mixr/dialects/migraphx"


@pytest.fixture(scope="module")
def text():
    """A module with every op, and each elementwise one for floats and for integers."""
    g, results = Graph(), []
    for dtype in "f64", "si8":
        x, mask = g.argument((2, 2, 4), dtype), g.argument((2, 2, 4), "si8")
        for kind, op in mx.OPS.items():
            if issubclass(op, mx.ElementwiseOp | mx.ReduceOp):
                operands = [x] * len(op.get_irdl_definition().operands)
                operands[0] = mask if kind == "where" else x
                try:
                    results.append(g.op(kind, *operands, dtype=DTYPES[dtype], axes=[1]))
                except Error:
                    assert (dtype == "f64") == kind.startswith(("bitwise", "shift"))
    x, window = (
        g.argument((2, 2, 4)),
        {"padding": [1, 1], "stride": [2], "dilation": [1], "group": 1},
    )
    flip = Parser(make_context(), "affine_map<(i) -> (1 - i, i, i mod 2)>")
    results += [
        g.dot(x, g.swap(x)),
        g.quant_dot(mask, g.swap(mask), dtype=DTYPES["si32"]),
        g.convolution(x, x, **window),
        g.quant_convolution(mask, mask, dtype=DTYPES["si32"], **window),
        g.backwards_data_convolution(x, x, **window),
        g.softmax(x, axis=1),
        g.iota(shape=(2, 3), dtype=DTYPES["si32"], axis=1),
        g.dim(shape=(1,), dtype=DTYPES["si32"], size=3),
        g.unpack(mask, axis=2),
        g.gather(x, mask, axis=1),
        *(g.op(kind, x, axis=2, k=3) for kind in ("topk", "topk_indices")),
        *(g.op(f"prefix_scan_{kind}", x, axis=1) for kind in ("sum", "prod")),
        *(g.op(kind, x, mask, x, axis=1) for kind in mx.OPS if kind.startswith("scatter")),
        g.concat(x, g.full(2, x), axis=0),
        g.pad(x, g.literal(1, DTYPES["f16"]), pads=[1] * 6),
        g.reshape(g.slice(x, axes=[2], starts=[1], ends=[3]), 8),
        g.op("broadcast", x, axis=0, shape=(2, 2, 4, 3)),
        g.reindex(x, map=flip.parse_attribute(), shape=[2]),
        *(g.resize(x, scales=[1, 1, 1.5], mode=mode) for mode in ("nearest", "linear", "cubic")),
    ]
    return g.text(*results)


def record_calls(action):
    """Return the code of each function of mixr that an action calls, but inside a property."""
    called, inside = set(), []
    getters = {
        member.fget.__code__
        for op in mx.OPS.values()
        for owner in (*op.__mro__, mx.Shaped, type(DTYPES["f32"]))
        for member in vars(owner).values()
        if isinstance(member, property)
    }

    def watch(frame, event, _):
        if event == "call" and not inside:
            if frame.f_code in getters:
                inside.append(frame)
            elif Path(frame.f_code.co_filename).is_relative_to(ROOT / "mixr"):
                called.add(frame.f_code)
        elif event == "return" and inside and inside[0] is frame:
            inside.clear()

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return called


@pytest.mark.slow
def test_the_meaning_and_the_lowering_share_only_the_reading_of_attributes(text):
    module = mlir.parse(text)
    ops = [op for op in functions.select(module).body.ops if isinstance(op, mx.TensorOp)]
    assert {op.kind for op in ops} == set(mx.OPS)

    def evaluate_each():
        for op in ops:
            apply(op, [np.ones(x.shape, float if x.dtype.is_float else np.int8) for x in op.inputs])

    meaning = record_calls(evaluate_each)
    lowering = record_calls(lambda: pipelines.find_pass("fuse")().apply(make_context(), module))
    assert len(meaning) > len(mx.OPS) and len(lowering) > len(mx.OPS)
    shared = {
        code.co_qualname for code in meaning & lowering if "/support/" not in code.co_filename
    }
    assert shared <= {"ResizeOp.choice", "get_attr", "attr_value", "DType.numpy"}
    assert not [code for code in meaning if "/algebra/" in code.co_filename]
    assert not [code for code in lowering if Path(code.co_filename) == DIALECT / "values.py"]


@pytest.mark.parametrize("op", mx.OPS.values(), ids=mx.OPS)
def test_an_op_has_a_meaning_an_error_rule_and_one_lowering(op):
    kinds = interfaces.ScalarLowering, interfaces.IndexMapping, interfaces.ElementLowering
    kinds = *kinds, interfaces.OwnKernel
    assert op.evaluate is not interfaces.Evaluable.evaluate
    assert sum(issubclass(op, kind) for kind in kinds) == 1
    is_source = op in (mx.LiteralOp, mx.IotaOp, mx.DimOp)
    assert is_source or op.propagate_error is not interfaces.Evaluable.propagate_error
