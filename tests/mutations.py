"""Plant faults in compiled kernels, by editing their IR."""

import re
from functools import cache

from commands import pipe
from programs import Graph

from mixr.dialects.migraphx import shaped


def biased_product(dtype, m=70, n=72, k=264):
    g = Graph()
    y = g.dot(g.argument((m, k), dtype), g.argument((k, n), dtype))
    return g.text(g.relu(g.add(y, g.broadcast(g.argument([n], dtype), (m, n)))))


def attention(dtype):
    g = Graph()
    q, k, v = (g.argument((2, 72, 32), dtype) for _ in "qkv")
    scores = g.dot(q, g.swap(k))
    scores = g.add(g.mul(scores, g.full(0.2, scores)), g.argument(shaped(scores).shape, dtype))
    return g.text(g.dot(g.softmax(scores, axis=2), v))


def convolution(dtype):
    g = Graph()
    x, w = g.argument((1, 24, 9, 11), dtype), g.argument((24, 24, 3, 3), dtype)
    y = g.convolution(x, w, padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    return g.text(g.add(y, g.broadcast(g.argument((24, 1, 1), dtype), shaped(y).shape)))


def norm(dtype):
    g = Graph()
    x = g.sub(g.argument((9, 1100), dtype), g.argument((9, 1100), dtype))
    centred = g.sub(x, g.reduce_mean(x, axes=[1]))
    y = g.div(centred, g.sqrt(g.reduce_mean(g.mul(centred, centred), axes=[1])))
    return g.text(g.add(y, g.broadcast(g.argument([1100], dtype), (9, 1100))))


def two_layers(dtype):
    g = Graph()
    x = g.argument((40, 288), dtype)
    for _ in range(2):
        x = g.dot(x, g.argument((288, 288), dtype))
        x = g.add(g.mul(x, g.full(0.06, x)), g.broadcast(g.argument([288], dtype), (40, 288)))
    return g.text(x)


def resize(dtype, coefficient=-0.75):
    g, settings = Graph(), {"scales": [1.0, 1.0, 2.0, 1.5], "cubic_coeff_a": coefficient}
    return g.text(g.resize(g.argument((1, 2, 14, 24), dtype), mode="cubic", **settings))


PROGRAMS = biased_product, attention, convolution, norm, two_layers, resize


@cache
def lowered(text, stage, target):
    return pipe(f"mixr-driver -kernel-pipeline {stage} -arch {target}", text)


def _edit(pick, text, pattern, change):
    """At one of the places where the pattern matches, or None if there is none."""
    if not (places := list(re.finditer(pattern, text))):
        return None
    place = pick.choice(places)
    return text[: place.start()] + change(place) + text[place.end() :]


def swapped_arguments(pick, program, dtype, target):
    def swap(launch):
        names, types = launch[1].split(", "), launch[3].split(", ")
        pairs = [(i, j) for j in range(len(names)) for i in range(j) if types[i] == types[j]]
        i, j = pick.choice(pairs or [(0, 0)])
        names[i], names[j] = names[j], names[i]
        return f"host.launch {', '.join(names)}{launch[2]}{launch[3]}"

    text = lowered(program(dtype), "full", target)
    return _edit(pick, text, r"host\.launch (.*?)( \{.*\} : )(.*)", swap)


def dropped_bias(pick, program, dtype, target):
    text = lowered(program(dtype), "highlevel", target)
    return _edit(
        pick, text, r"arith\.addf (%\w+), %\w+", lambda m: f"arith.maximumf {m[1]}, {m[1]}"
    )


def lost_tail(pick, program, dtype, target):
    """The last few positions of an axis: of a result, of a sum, or of the keys."""
    text = lowered(program(dtype), "highlevel", target)
    pattern = r"( (?!batch|kept|outputs|sources)\w+\((?:\w+: \d+, )*\w+: )(\d\d+)"
    return _edit(pick, text, pattern, lambda m: f"{m[1]}{int(m[2]) - pick.choice([1, 1, 2, 8])}")


def wrong_stride(pick, program, dtype, target):
    text = lowered(program(dtype), "highlevel", target)
    pattern = r"(kernel\.load %\w+\[)(\d\d+)\*"
    return _edit(pick, text, pattern, lambda m: f"{m[1]}{int(m[2]) - 1}*")


def f16_accumulation(pick, program, dtype, target):
    """Each multiply-add of the products rounds its sum."""

    def rounding(m):
        made, narrow = m[1].replace("%", "%wide"), m[3].replace("f32", "f16")
        return (
            f"{made} = math.fma {m[2]} : {m[3]}\n"
            f"{made}_ = arith.truncf {made} : {m[3]} to {narrow}\n"
            f"{m[1]} = arith.extf {made}_ : {narrow} to {m[3]}"
        )

    if program in (biased_product, convolution, two_layers) and dtype != "bf16":
        text = lowered(program(dtype), "full", target)
        return re.sub(r"(%\w+) = math\.fma (.*) : (\S*f32>?)", rounding, text)


def wrong_cubic_coefficient(pick, program, dtype, target):
    if program is resize:
        text = lowered(resize(dtype, pick.choice([-0.5, -0.6, -0.7, -1.0])), "full", target)
        return re.sub(r"cubic_coeff_a = [^ ,]+", "cubic_coeff_a = -0.75", text)


def missing_barrier(pick, program, dtype, target):
    text = lowered(program(dtype), "full", target)
    return _edit(pick, text, r"(?m)^ *simt\.(barrier|mbarrier_wait)\b.*\n", lambda _: "")


FAULTS = (
    swapped_arguments,
    dropped_bias,
    lost_tail,
    wrong_stride,
    f16_accumulation,
    wrong_cubic_coefficient,
    missing_barrier,
)
