"""ONNX models: small real ones with bytes or fields changed, and nodes made from ONNX's schemas."""

import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from control_graphs import GRAPHS, parse
from nets import Net, converted_bert
from onnx import AttributeProto, TensorProto, helper
from operator_cases import CASES

from fuzz.common import FLOATS, WILD, damaged, integer, lower, shape
from mixr.frontend.onnx import Model, import_with_value_callback
from mixr.frontend.onnx.nodes import IMPORTERS

WORDS = [
    "SAME_UPPER", "VALID", "nearest", "linear", "cubic", "edge", "reflect", "add", "max", "tanh", "CRD",
    "ij,jk->ik", "ii->", "...a,a",
]  # fmt: skip
TYPES = [np.float32] * 6 + [np.int64] * 3 + [np.float16, np.float64, np.uint8, np.int8, np.bool_]


@cache
def models():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = [converted_bert(8, 8), *(case.build()[0] for case in CASES.values())]
    found += map(parse, GRAPHS)
    for case in sorted(cases, key=lambda case: case.name):
        graph, arrays = case.model.graph, case.data_sets[0][0]
        if len(graph.node) > 30 or any(node.op_type not in IMPORTERS for node in graph.node[:1]):
            continue
        found.append(model := onnx.ModelProto.FromString(case.model.SerializeToString()))
        for value, array in list(zip(graph.input, arrays))[1:]:  # These often decide a shape.
            if isinstance(array, np.ndarray) and array.dtype != object and array.size <= 64:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return [data for model in found if len(data := model.SerializeToString()) < 50_000]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _change(model, random):
    fields = [
        pair for pair in _fields(model) if pair[1].name not in ("producer_name", "doc_string")
    ]
    numeric = [pair for pair in fields if pair[1].name in ("dim_value", "i", "ints", "raw_data")]
    message, field = random.choice(random.choice([fields, numeric or fields]))
    old = getattr(message, field.name)
    if random.random() < 0.15 or (field.message_type and not field.is_repeated):
        return message.ClearField(field.name)
    if field.message_type:
        moved = type(old[0])()
        moved.CopyFrom(old.pop(random.randrange(len(old))))
        return old.extend([moved] * random.randrange(3))
    if field.name == "raw_data" and len(old) % 8 == 0 and len(old) > 0:
        new = np.frombuffer(old, np.int64).copy()
        new[random.randrange(len(new))] = integer(random, 0.6)
        new = new.tobytes()
    elif field.type == field.TYPE_BYTES:
        new = random.choice([*WORDS, "\xff"]).encode("latin-1")
    elif field.type == field.TYPE_STRING:
        names = [name for node in model.graph.node for name in (*node.input, *node.output)]
        new = random.choice(sorted(IMPORTERS) if field.name == "op_type" else ["", "x", *names])
    else:
        is_float = field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)
        new = random.choice(FLOATS) if is_float else integer(random, 0.4)
    with suppress(ValueError, TypeError):  # It does not fit the field.
        if field.is_repeated:
            at = random.randrange(len(old))
            old[at : at + random.randrange(2)] = [new]
        else:
            setattr(message, field.name, new)


def mutation(random):
    data = random.choice(models())
    if random.random() < 0.25:
        return _use(damaged(data, random), random)
    model = onnx.ModelProto.FromString(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        _change(model, random)
    _use(model.SerializeToString(), random)


def _use(data, random):
    Path("m.onnx").write_bytes(data)
    model = Model("m.onnx")
    shapes = {
        each.name: [n if isinstance(n, int) else 2 for n in each.shape or ()]
        for each in model.inputs
    }
    shapes, dtypes = model.resolve(shapes), {each.name: each.dtype.numpy for each in model.inputs}
    function, weights = import_with_value_callback(
        model, shapes, lambda x: np.ones(shapes[x], dtypes[x])
    )
    lower(function, random, weights)


@cache
def _schemas(opset):
    every = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version)
    latest = {s.name: s for s in every if not s.domain and s.since_version <= opset}
    composite = (s for s in latest.values() if s.has_function or s.has_context_dependent_function)
    return [
        latest[name] for name in sorted({s.name for s in composite} | latest.keys() & IMPORTERS)
    ]


def _attribute(name, kind, rank, random):
    count = random.choice([rank, rank - 2, rank - 2, 2 * rank - 4, 1])
    match kind:
        case AttributeProto.INT:
            return random.choice([0, 1, 1, -1, 2, integer(random, 0.5)])
        case AttributeProto.INTS:
            return [random.choice([1, 1, 2, integer(random)]) for _ in range(max(count, 1))]
        case AttributeProto.FLOAT:
            return random.choice(FLOATS)
        case AttributeProto.FLOATS:
            return random.choices(FLOATS, k=max(count, 1))
        case AttributeProto.TENSOR:
            return helper.make_tensor(name, TensorProto.FLOAT, [1], [random.choice(FLOATS)])
        case AttributeProto.GRAPH:
            names = [f"{name}{i}" for i in range(random.randrange(4))]
            values = list(map(helper.make_empty_tensor_value_info, names or ["x"]))
            return helper.make_graph([], name, values[: len(names)], values[random.randrange(2) :])
    return random.choice(WORDS)


def grammar(random):
    net = Net(random.choice([7, 9, 11, 13, 18, 18, 21, 24]))
    lengths, dtype = shape(random), random.choice(TYPES)
    values = [net.input("x", lengths, dtype), net.input("y", shape(random), random.choice(TYPES))]

    def operand(position):
        match random.randrange(7) if position else random.choice([0] * 8 + [1, 2, 3]):
            case 0 | 4:
                return random.choice([values[0], values[-1], values[-1]])
            case 1:
                return net.ConstantOfShape(np.array(random.choice([lengths, WILD[5:7]]), np.int64))
            case 2:
                return np.full([n % 5 for n in lengths], random.choice([0, 1, 3])).astype(dtype)
            case 3:
                return np.array(random.choices(FLOATS, k=len(lengths)), np.float32)
        count = random.choice([None, 1, len(lengths), 2 * len(lengths)])
        numbers = np.array([integer(random, 0.2) for _ in range(count or 1)])
        return numbers[:count] if count is not None else numbers.reshape(())

    for _ in range(random.choice([1, 1, 1, 2, 3])):
        schema = random.choice(_schemas(net.opset))
        count = random.randint(schema.min_input, min(schema.max_input, schema.min_input + 3))
        count = max(0, count + random.choice([0] * 20 + [-1, 1]))
        settings = {
            name: _attribute(
                name, int(a.type) if random.random() < 0.95 else 1, len(lengths), random
            )
            for name, a in sorted(schema.attributes.items())
            if random.random() < (0.95 if a.required else 0.3)
        }
        outputs = random.choice([1, 1, min(schema.max_output, 3)])
        made = getattr(net, schema.name)(*map(operand, range(count)), outputs=outputs, **settings)
        values += [made] if outputs == 1 else made
    _use(net.model(values[-1]).SerializeToString(), random)
