"""Types and ops: real modules with tokens changed, and modules made from the dialect's own tables."""

import math
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from commands import pipe
from programs import ROOT

import mixr
from fuzz.common import FLOATS, WILD, damaged, integer, lower, shape
from mixr.dialects import functions
from mixr.dialects.migraphx import MIGraphX, Shaped
from mixr.dialects.migraphx.resize import CHOICES
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.frontend.mlir import parser

TOKEN = r'"[^"\n]*"|[%@#!^][\w.]+|\d+|x|[A-Za-z_][\w.]*|->|\s+|.'
ODD = [
    *"{}()[]<>,:=-?*\"\0é", "->", "%0", "@f", "#a", "!t", "^bb0", "loc(", "unit", "true", "dense<>", "0x",
    "0x7FC00000", "dense<1> : tensor<99999999999x99999999xi8>", "i99999999999", "1e999", "9" * 5000,
    "[" * 300, "tuple<" * 300, "affine_map<(d0) -> (d0)>", "array<i64: 1>", "none", "index", "@a::@b",
    "vector<[4]xf32>", "memref<?xf32>", "tensor<*xf32>", "complex<f32>", "{-# #-}",
    *DTYPES, *map(str, WILD),
]  # fmt: skip
SIZES = [
    "n", "?", "m?", "n + m?", "2*n", "n - 2", "n*n", "n floordiv 2", "min(n, 4)", "8 - n", "n mod m?",
    "nonempty(0)", "n floordiv 0", "max(n)", "(" * 300 + "n", "n" + " mod 3 + n" * 40, "*".join("n" * 600),
    f"{2**63}*n", "-n",
]  # fmt: skip


@cache
def modules():
    paths = sorted([*ROOT.glob("examples/*.mlir"), *ROOT.glob("tests/filecheck/**/*.mlir")])
    parts = [part for path in paths for part in path.read_text().split("// -----")]
    texts = [text for part in parts if (text := re.sub("//.*\n", "", part).strip())]
    texts += [f for text in texts for f in re.findall(r"(?ms)^func\.func.*?^}", text) if f != text]
    lines = "mixr-gen --clone-harness -ph -pv", "mixr-opt --fuse", "mixr-opt --print-op-generic"
    for name in "resize", "reshape", "attention":
        texts += [pipe(f"{line} {ROOT}/examples/{name}.mlir") for line in lines]
    for target in "cpu", "sm_90a":
        texts += [pipe(f"mixr-driver -c --arch {target} {ROOT}/examples/reshape.mlir")] * 2
    return [re.findall(TOKEN, text) for text in texts if len(text) < 9000]


def _kind(token):
    return "0" if token[0].isdigit() else token[0] if not token[0].isalpha() else "." in token


def mutation(random):
    tokens = list(random.choice(modules()))
    if random.random() < 0.08:
        return _use(damaged("".join(tokens).encode(), random), random)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at = random.choice([i for i, token in enumerate(tokens) if token.strip()] or [0])
        old, donor = tokens[at], random.choice([tokens, random.choice(modules())])
        match random.randrange(9):
            case 0:
                tokens[at : at + random.choice([1, 1, 3, 20])] = [" "]
            case 1:
                tokens[at:at] = donor[random.randrange(len(donor)) :][: random.choice([1, 5, 60])]
            case 2:
                tokens[at] = random.choice(ODD)
            case 3 | 4:  # Everywhere, so that the types still agree.
                old = random.choice([token for token in tokens if token.isdigit()] or [old])
                new = str(integer(random, 0.4))
                tokens = [new if token == old else token for token in tokens]
            case 5:
                old, new = random.choice(["f16", "f32"]), random.choice(list(DTYPES))
                tokens = [new if token == old else token for token in tokens]
            case 6:
                lines = "".join(tokens).split("\n")
                moved = lines.pop(random.randrange(len(lines)))
                lines.insert(random.randrange(len(lines) + 1), f"{moved}\n" * random.randrange(3))
                tokens = re.findall(TOKEN, "\n".join(lines)) or [" "]
            case _:
                tokens[at] = random.choice([x for x in donor if _kind(x) == _kind(old)] or ODD)
    _use("".join(tokens).encode(), random)


def symbols(random):
    """One number of a module becomes a size, in its types and maybe in its attributes too."""
    text = "".join(random.choice(modules()))
    for _ in range(random.choice([1, 1, 2])):
        number = random.choice(re.findall(r"(?<=[<x])\d+(?=x)", text) or ["1"])
        size = random.choice(SIZES[:3] * 4 + SIZES)
        text = re.sub(rf"(?<=[<x ]){number}(?=[x>])", "?" if size == "?" else f"[{size}]", text)
        if random.random() < 0.7:
            spelling = random.choice([f"#migraphx.size<{size}>"] * 3 + [f"[{size}]"])
            text = re.sub(
                rf"(?<=[\[ ]){number}(?=[\],)}}])", "-1" if size == "?" else spelling, text
            )
    _use(text.encode(), random)


def _use(data, random):
    Path("m.mlir").write_bytes(data)
    module = mlir.read("m.mlir")
    printed = mlir.text_of(module, generic=random.random() < 0.3)
    if random.random() < 0.3:
        try:
            mlir.parse(printed)
        except mixr.Error as fault:
            raise AssertionError(f"what it printed does not parse: {fault}") from None
    for function in functions.entry_points(module)[:2]:
        functions.arch_of(function)
        lower(functions.find_compiled_function(function), random)


def _type(random, lengths=None, dtype=None):
    lengths = shape(random) if lengths is None else lengths
    dtype = dtype or random.choice(["f32", "f16", "i8", random.choice(list(DTYPES))])
    strides = [max(1, math.prod(lengths[i + 1 :])) for i in range(len(lengths))]
    if random.random() < 0.15:
        strides = [abs(integer(random)) * random.choice([1, stride]) for stride in strides]
    listed = ", " + "x".join(map(str, strides)) if strides else ""
    return f"!migraphx.shaped<{''.join(f'{n}x' for n in lengths)}{dtype}{listed}>"


def _setting(name, lengths, dtype, random):
    rank = len(lengths)
    counts = {"padding": 2 * rank - 4, "stride": rank - 2, "dilation": rank - 2}
    count = counts.get(name, 2 * rank if name in ("pads", "roi") else rank)
    if random.random() < 0.04:
        return random.choice(ODD)
    if name in CHOICES:
        return f'"{random.choice(CHOICES[name])}"'
    if name == "value":
        return f"dense<{random.choice(['1', '0', '1.5'])}> : tensor<1x{dtype}>"
    if name in ("scales", "roi"):
        numbers = random.choices(FLOATS[2:5] * 6 + FLOATS[:-2], k=count)
        return str([f"{x:.3e}" for x in numbers]).replace("'", "")
    if name in ("permutation", "axes"):
        return str(random.sample(range(rank), rank))
    if name in ("dims", "ends") and random.random() < 0.7:
        return str(random.sample(lengths, rank) if name == "dims" else lengths)
    if name in ("axis", "group", "antialias", "exclude_outside") or name.endswith(("_a", "value")):
        return str(random.choice([0, 1, 1, integer(random, 0.3)]))
    usual = int(name not in ("starts", "padding"))
    return str([random.choice([usual, usual, integer(random)]) for _ in range(count)])


def grammar(random):
    """An op's result type is the one that it infers, where it infers any."""
    lengths, dtype = shape(random), random.choice(["f32", "f16", random.choice(list(DTYPES))])
    if lengths and random.random() < 0.4:
        lengths = [random.choice(lengths)] * len(lengths)
    values = {f"%a{i}": _type(random, lengths, dtype) for i in range(2)}
    values |= {"%a2": _type(random), "%a3": _type(random, lengths, "i8")}
    head = f"func.func @f({', '.join(f'{name}: {type}' for name, type in values.items())})"
    ops, lines = sorted(MIGraphX.operations, key=lambda op: op.name), []
    with_settings = [op for op in ops if op.get_irdl_definition().properties]
    for i in range(random.choice([1, 1, 2, 3])):
        definition = (
            op := random.choice(random.choice([ops, with_settings]))
        ).get_irdl_definition()
        count = len(definition.operands) + random.choice([0] * 20 + [-1, 1])
        operands = random.choices(list(values), [5, 5, 1, 1, *[8] * i], k=max(count, 0))
        names = [x for x in definition.properties if x != "sizes" or random.random() < 0.2]
        settings = ", ".join(f"{x} = {_setting(x, lengths, dtype, random)}" for x in names)
        types = ", ".join(values[name] for name in operands)
        line = f'%{i} = "{op.name}"({", ".join(operands)}) <{{{settings}}}> : ({types}) -> '
        type = _type(random, random.choice([lengths, None]), random.choice([dtype, None]))
        with suppress(Exception):  # The whole module is read again below.
            text = "\n".join([f"{head} {{", *lines, line + type, "}"])
            inferred = parser.parse_module(text, "", 1).body.ops.first.body.ops.last.infer()
            type = str(inferred) if isinstance(inferred, Shaped) else type
        values[f"%{i}"] = type
        lines.append(line + type)
    text = "\n".join([f"{head} -> {type} {{", *lines, f"return %{i} : {type}", "}"])
    _use(text.encode(), random)
