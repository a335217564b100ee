"""Write the files of this folder. It needs the Python of release e213fc6, whose modules it uses."""

import gzip
import io
import json
import os
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
from mixr.dialects import functions, host, kernel, simt
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f32, i32
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder
from mixr.records import Records, Trial, Winner
from mixr.runtime.plan import read_plan
from mixr.targets import processors
from mixr.tools import driver, gen, opt, runner
from mixr.transforms import pipelines
from mixr.tuning.pieces import Pieces
from xdsl.dialects.builtin import StringAttr

from mixr import targets

HERE = Path(__file__).parent


class Graph(GraphBuilder):
    def __getattr__(self, kind):
        return lambda *operands, **settings: self.op(kind, *operands, **settings)

    def argument(self, shape, dtype="f16"):
        return super().argument(shape, DTYPES[dtype])

    def channels_last(self, shape, dtype="f16"):
        return self.transpose(self.argument((shape[0], *shape[2:], shape[1]), dtype), 0, 3, 1, 2)

    def convolve(self, image, filter, stride=1):
        window = dict(padding=[1] * 4, stride=[stride] * 2, dilation=[1, 1], group=1)
        return self.convolution(image, filter, **window)


def gemm(g):
    y = g.dot(g.argument((264, 136)), g.argument((136, 256)))
    return [g.relu(g.add(y, g.argument((264, 256))))]


def deep_gemm(g):
    return [g.dot(g.transpose(g.argument((1088, 64)), 1, 0), g.argument((1088, 64)))]


def int8_gemm(g):
    a, b = g.argument((24, 64), "i8"), g.argument((64, 32), "i8")
    return [g.quant_dot(a, b, dtype=i32)]


def tf32_gemm(g):
    a, b = (g.convert(g.argument((40, 40), "f32"), precision="tf32") for _ in "ab")
    return [g.dot(a, b, precision="tf32")]


def tall_gemm(g):
    """It has more tiles than an H100 has multiprocessors."""
    return [g.dot(g.argument((17024, 16)), g.argument((16, 64)))]


def reduced_gemm(g):
    return [g.reduce_sum(g.abs(g.dot(g.argument((70, 24)), g.argument((24, 48)))), axes=[1])]


def convolution(g):
    y = g.convolve(g.channels_last((2, 32, 9, 10)), g.channels_last((32, 32, 3, 3)))
    return [g.transpose(y, 0, 2, 3, 1)]


def weights(g):
    """Its filter is a weight, as in a model."""
    return [g.convolve(g.argument((1, 16, 12, 12), "f32"), g.argument((16, 16, 3, 3), "f32"))]


def transposed_convolution(g):
    window = dict(padding=[1] * 4, stride=[2, 2], dilation=[1, 1], group=1)
    image, filter = g.argument((1, 8, 5, 5), "f32"), g.argument((8, 8, 3, 3), "f32")
    return [g.backwards_data_convolution(image, filter, shape=(1, 8, 9, 9), **window)]


def attention(g):
    q, k, v = (g.argument((1, n, 128)) for n in (130, 272, 272))
    scores = g.dot(q, g.transpose(k, 0, 2, 1))
    eighth = g.broadcast(g.literal(0.125, DTYPES["f16"]), shaped(scores).shape)
    return [g.dot(g.softmax(g.mul(scores, eighth), axis=2), v)]


def gemm_gemm(g):
    return [g.dot(g.relu(g.dot(g.argument((40, 16)), g.argument((16, 48)))), g.argument((48, 16)))]


def softmax(g):
    return [g.softmax(g.argument((2, 4104)), axis=1)]


def transpose(g):
    return [g.relu(g.transpose(g.argument((2, 40, 48)), 0, 2, 1))]


def indexing(g):
    """It has a gather, a pad, a concat, a table and a reshape that needs divisions."""
    rows = g.gather(g.argument((9, 6), "f32"), g.argument([5], "i32"), axis=0)
    padded = g.pad(rows, g.literal(2.5, f32), pads=[1, 0, 0, 2])
    table = g.literal(np.arange(48).reshape(6, 8) % 7 / 4, f32)
    mixed = g.reshape(g.transpose(g.mul(padded, table), 1, 0), 3, 16)
    return [g.concat(mixed, g.argument((2, 16), "f32"), axis=0)]


def nibbles(g):
    unpacked = g.unpack(g.argument((4, 8), "i8"), axis=1, shape=(4, 16))
    return [g.dequantizelinear(unpacked, g.argument((4, 16)), dtype=DTYPES["f16"])]


def reductions(g):
    x, n = g.argument((6, 20), "f32"), g.argument((6, 20), "i32")
    floats = [g.op(f"reduce_{kind}", x, axes=[1]) for kind in ("mean", "min", "max", "prod")]
    return [*floats, *(g.op(f"reduce_{kind}", n, axes=[0]) for kind in ("sum", "min", "max"))]


def elementwise(g):
    x, y = g.argument([24], "f32"), g.argument([24], "bf16")
    z = g.add(g.mul(g.tanh(x), g.erf(x)), g.div(g.sigmoid(x), g.exp(g.convert(y, dtype=f32))))
    z = g.add(z, g.sqrt(g.abs(g.sin(x))))
    return [z, g.convert(g.floor(x), dtype=DTYPES["i8"]), g.convert(x, dtype=DTYPES["f8E4M3FN"])]


def cubic_resize(g):
    return [g.resize(g.argument((1, 2, 36, 20), "f32"), mode="cubic", scales=[1.0, 1.0, 2.0, 1.7])]


def tall_resize(g):
    """It has enough lines for strips of several lengths."""
    return [g.resize(g.argument((4, 600, 16), "f32"), mode="linear", scales=[1.0, 2.0, 2.0])]


def cropped_resize(g):
    crop = dict(coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=3.0)
    x = g.argument((2, 9, 8), "f32")
    return [g.resize(x, sizes=[2, 7, 11], roi=[0.0, -0.2, 0.1, 1.0, 0.9, 1.3], **crop)]


BUILT = [
    *(gemm, deep_gemm, tall_gemm, int8_gemm, tf32_gemm, reduced_gemm, convolution, weights),
    *(transposed_convolution, attention, gemm_gemm, softmax, transpose, indexing, nibbles),
    *(reductions, elementwise, cubic_resize, tall_resize, cropped_resize),
]
CAUSAL = "-operation attention -t f16 -g 2 -seq_len_q 40 -seq_len_k 72 -head_dim_qk 16"
CAUSAL += " -head_dim_v 16 -causal -return_lse -with-attn-bias"
SMALL_GEMM = "-operation gemm -t f32 -m 4 -n 3 -k 5"
HARNESSES = {
    "random": f"{SMALL_GEMM} -pv -pr -rand 7 -rand_type float -comparator=allclose",
    "lengths": "-operation attention -t f32 -g 2 -seq_len_q 2 -seq_len_k 8 -head_dim_qk 4"
    " -head_dim_v 4 -current_seq_len 3,5 -pv -pr -relDiff_threshold 1e-4",
    "nibbles": f"{HERE}/graphs/nibbles.mlir -ph -pr -pv -rand 3",
}
GENERIC = {"indexing", "causal_attention", "cubic_resize", "reduced_gemm"}
SCHEDULED = [
    # The graph, the target, the knobs to pin, and how to print it.
    ("gemm", "sm_90a", "multicast=2,fetched=2", "custom"),
    ("deep_gemm", "sm_90a", "columns=64,split=2", "custom"),
    ("convolution", "sm_90a", "patch=0,by_tap=1", "generic"),
    ("attention", "sm_90a", "rows=128,lazy=1", "custom"),
    ("softmax", "sm_90a", "blocks=2", "generic"),
    ("reduced_gemm", "sm_80", "", "custom"),
    ("deep_gemm", "sm_80", "", "generic"),
    ("causal_attention", "gfx942", "", "custom"),
    ("int8_gemm", "gfx1100", "", "custom"),
    ("cubic_resize", "gfx1100", "", "unexpanded"),
    ("cubic_resize", "cpu", "", "custom"),
    ("indexing", "cpu", "", "generic"),
    ("elementwise", "cpu", "", "custom"),
    ("causal_attention", "cpu", "", "unexpanded"),
    ("weights", "avx2", "", "custom"),
    ("int8_gemm", "avx512vnni", "", "custom"),
]
PINNED = {
    "sm_90a": "gemm deep_gemm tall_gemm convolution attention softmax transpose elementwise cubic_resize",
    "sm_80": "gemm attention",
    "gfx942": "gemm_gemm cropped_resize",
    "avx2": "weights gemm attention softmax tall_resize",
}
TUNED = {
    "sm_90a": "gemm convolution causal_attention softmax cubic_resize",
    "gfx942": "int8_gemm tf32_gemm gemm_gemm indexing cropped_resize",
    "avx2": "weights reduced_gemm transposed_convolution causal_attention nibbles reductions"
    " elementwise transpose cubic_resize",
}


def run(tool, *arguments):
    with redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), write_through=True)):
        assert tool.main([str(each) for each in arguments]) == 0
    return out.buffer.getvalue().decode()


def write(name, text):
    (path := HERE / name).parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), mtime=0) if ".gz" in name else text.encode())


def read_graph(name, pin=""):
    (function,) = functions.entry_points(mlir.read(HERE / f"graphs/{name}.mlir"))
    if pin:
        function.attributes["perf_config"] = StringAttr(pin)
    return function


def describe_launches(name, target, pin=""):
    function = read_graph(name, pin)
    pipelines.run(pipelines.scheduled(target), function.parent_op())
    return [
        [launch.config, launch.blocks, launch.threads, launch.scratch_bytes]
        for launch in read_plan(function, ())[0].launches
    ]


def write_graphs():
    for build in BUILT:
        marks = {"mixr.inputs": ["image"]} if build is weights else {}
        g = Graph()
        module = g.module(build.__name__, build(g), **marks)
        write(f"graphs/{build.__name__}.mlir", mlir.text_of(module))
    write("graphs/causal_attention.mlir", run(gen, *CAUSAL.split()))


def write_lowered():
    for path in sorted(HERE.glob("graphs/*.mlir")):
        if not path.stem.startswith("tall"):
            write(f"kernel/{path.name}", run(opt, path, "--fuse"))
        if path.stem in GENERIC:
            text = run(opt, path, "-p", "keep-reference,fuse", "-mlir-print-op-generic")
            write(f"kernel/{path.stem}.generic.mlir", text)
    scratch = HERE / "scratch.mlir"
    clone = f"{HERE}/graphs/int8_gemm.mlir -fut int8_gemm -arch gfx942 --clone-harness"
    scratch.write_text(run(gen, *clone.split()))
    scratch.write_text(run(gen, scratch, *"-ph -pr -fut int8_gemm_wrapper -verifier clone".split()))
    write(
        "harness/clone.mlir.gz",
        run(driver, scratch, "-host-pipeline=mhal", "-kernel-pipeline=full"),
    )
    for name, flags in HARNESSES.items():
        scratch.write_text(run(gen, *flags.split()))
        stages = ["-c", "-arch", "sm_80"] if name == "random" else ["-kernel-pipeline=highlevel"]
        write(f"harness/{name}.mlir.gz", run(driver, scratch, *stages))
    # With no L2 cache, even a small operand that is read once gets the hint to evict it first.
    targets.GPUS["sm_90a"] = replace(targets.SM90, cache_bytes=1)
    for name, target, knobs, form in SCHEDULED:
        kind = Pieces(read_graph(name), targets.named(target)).each[0].space[0].kind
        function = read_graph(name, f"v1:{target}:{kind}:{knobs}" if knobs else "")
        scratch.write_text(mlir.text_of(function.parent_op()))
        passes = f"keep-reference,fuse,schedule{{target={target}}}"
        if form != "unexpanded":
            passes += ",expand-math,plan-memory"
        flags = ["-mlir-print-op-generic"] if form == "generic" else []
        write(f"scheduled/{name}.{target}.mlir.gz", run(opt, scratch, "-p", passes, *flags))
    targets.GPUS["sm_90a"] = targets.SM90
    scratch.unlink()


def write_outputs():
    for path in HERE.glob("harness/*.gz"):
        (scratch := HERE / "scratch.mlir").write_bytes(gzip.decompress(path.read_bytes()))
        write(f"harness/{path.name.split('.')[0]}.txt", run(runner, scratch, "--simulate"))
        scratch.unlink()


def find_changes(config, default):
    return {name for name, value in config.knobs.items() if value != default.knobs[name]}


def write_pins():
    """Each knob that can leave its default does so in some pin, for each target and kind."""
    pins, changed = [], set()
    for target, names in PINNED.items():
        for name in names.split():
            default, *others = Pieces(read_graph(name), targets.named(target)).each[0].space
            done = {knob for *key, knob in changed if key == [target, default.kind]}
            while True:
                config = max(others, key=lambda each: len(find_changes(each, default) - done))
                if not (new := find_changes(config, default) - done):
                    break
                done |= new
                launches = describe_launches(name, target, str(config))
                pins.append({"graph": name, "target": target, "launches": launches})
            changed |= {(target, default.kind, knob) for knob in done}
            print(target, name, "never changes", set(default.knobs) - done)
    return pins


def write_winners():
    (path := HERE / "tuning.sqlite").unlink(missing_ok=True)
    records, winners = Records(path), []
    for target, names in TUNED.items():
        for name in names.split():
            for piece in Pieces(read_graph(name), targets.named(target)).each:
                default, config = piece.space[0], piece.space[min(2, len(piece.space) - 1)]
                assert config != default, (name, target)
                for found in Trial(str(default), 2e-5), Trial(str(config), 1e-5):
                    records.add(target, piece.identity.key, "a device", found)
                records.add(target, piece.identity.key, "a device", Winner(str(config), 1e-5, 2e-5))
            os.environ["MIXR_TUNING"] = str(path)
            launches = describe_launches(name, target)
            os.environ["MIXR_TUNING"] = ""
            winners.append({"graph": name, "target": target, "launches": launches})
    return winners


def list_absent():
    """Print each op, property and optional operand of the three dialects that no file has."""
    found = set()
    for path in HERE.glob("*/*.mlir*"):
        data = path.read_bytes()
        module = mlir.parse((gzip.decompress(data) if path.suffix == ".gz" else data).decode())
        for op in module.walk():
            operands = op.get_irdl_definition().operands
            given = [name for name, _ in operands if getattr(op, name, None)]
            found |= {(op.name, name) for name in ("", *op.properties, *given)}
    for dialect in kernel.Kernel, simt.Simt, host.Host:
        for op in dialect.operations:
            definition = op.get_irdl_definition()
            for name in "", *definition.properties, *dict(definition.operands):
                if (op.name, name) not in found:
                    print("absent:", op.name, name)


if __name__ == "__main__":
    os.environ["MIXR_TUNING"] = ""
    processors._host = lambda: replace(targets.CPUS["avx2"], name="cpu")
    write_graphs()
    write_lowered()
    write_outputs()
    for name, cases in ("pins", write_pins()), ("winners", write_winners()):
        write(f"{name}.json", "[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
    list_absent()
