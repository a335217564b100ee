"""Loop nests that were edited by hand run as they are written."""

import threading

import numpy as np
import pytest
from commands import pipe, refusal, run
from programs import ROOT, Graph

import mixr

LOWER = "mixr-opt - -p keep-reference,lower-to-loops"
A, B, C = "memref<6x8xf32>", "memref<8x4xf32>", "memref<6x4xf32>"


@pytest.fixture(scope="module")
def dot():
    g = Graph()
    return pipe(LOWER, g.text(g.dot(g.argument((6, 8), "f32"), g.argument((8, 4), "f32"))))


def with_body(dot, body, before=""):
    """Return the module of a 6x8 by 8x4 product, with another body for its nest."""
    constants = [f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 4, 6, 8)]
    marks = "attributes {original_func = @test_reference, mixr.results = 1}"
    reference = dot[dot.index("func.func private @test_reference") : dot.rindex("}")]
    lines = [before, f"func.func @test(%a: {A}, %b: {B}, %c: {C}) {marks} {{", *constants]
    return "\n".join([*lines, "%zero = arith.constant 0.0 : f32", body, "return", "}", reference])


PRODUCT = f"""%x = memref.load %a[%m, %k] : {A}
    %y = memref.load %b[%k, %n] : {B}
    %product = arith.mulf %x, %y : f32"""
ADD_TO_C = f"""{PRODUCT}
    %old = memref.load %c[%m, %n] : {C}
    %new = arith.addf %old, %product : f32
    memref.store %new, %c[%m, %n] : {C}"""
CLEAR_C = f"""scf.parallel (%m, %n) = (%c0, %c0) to (%c6, %c4) step (%c1, %c1) {{
    memref.store %zero, %c[%m, %n] : {C}
}}"""
INTERCHANGED = f"""{CLEAR_C}
scf.for %k = %c0 to %c8 step %c1 {{ scf.for %m = %c0 to %c6 step %c1 {{
  scf.for %n = %c0 to %c4 step %c1 {{ {ADD_TO_C} }}
}} }}"""
ROWS = "memref<?x8xf32, strided<[8, 1], offset: ?>>"
TILED = f"""{CLEAR_C}
scf.for %top = %c0 to %c6 step %c4 {{
  %left = arith.subi %c6, %top : index
  %height = arith.minsi %left, %c4 : index
  %rows = memref.subview %a[%top, 0] [%height, 8] [1, 1] : {A} to {ROWS}
  %tile = memref.alloc(%height) : memref<?x8xf32>
  memref.copy %rows, %tile : {ROWS} to memref<?x8xf32>
  %count = memref.dim %tile, %c0 : memref<?x8xf32>
  scf.parallel (%i, %n) = (%c0, %c0) to (%count, %c4) step (%c1, %c1) {{
    %m = arith.addi %top, %i : index
    scf.for %k = %c0 to %c8 step %c1 {{
      {ADD_TO_C.replace(f"%a[%m, %k] : {A}", "%tile[%i, %k] : memref<?x8xf32>")}
    }}
  }}
  memref.dealloc %tile : memref<?x8xf32>
}}"""
REDUCED = f"""scf.parallel (%m, %n) = (%c0, %c0) to (%c6, %c4) step (%c1, %c1) {{
  %sum = scf.parallel (%k) = (%c0) to (%c8) step (%c1) init (%zero) -> f32 {{
    {PRODUCT}
    scf.reduce(%product : f32) {{
    ^bb0(%p: f32, %q: f32):
      %r = arith.addf %p, %q : f32
      scf.reduce.return %r : f32
    }}
  }}
  memref.store %sum, %c[%m, %n] : {C}
}}"""
FLAT = f"""%flat = memref.collapse_shape %c [[0, 1]] : {C} into memref<24xf32>
%cell = memref.alloca() : memref<f32>
%order = memref.get_global @order : memref<8xi32>
%c24 = arith.constant 24 : index
%end = scf.while (%i = %c0) : (index) -> index {{
  %more = arith.cmpi slt, %i, %c24 : index
  scf.condition(%more) %i : index
}} do {{
^bb0(%i: index):
  %m = arith.floordivsi %i, %c4 : index
  %n = arith.remsi %i, %c4 : index
  scf.for %step = %c0 to %c8 step %c1 {{
    %k32 = memref.load %order[%step] : memref<8xi32>
    %k = arith.index_castui %k32 : i32 to index
    {PRODUCT}
    %is_first = arith.cmpi eq, %step, %c0 : index
    %sum = scf.if %is_first -> f32 {{ scf.yield %product : f32 }} else {{
      %old = memref.load %cell[] : memref<f32>
      %new = func.call @fma(%x, %y, %old) : (f32, f32, f32) -> f32
      scf.yield %new : f32
    }}
    memref.store %sum, %cell[] : memref<f32>
  }}
  %total = memref.load %cell[] : memref<f32>
  memref.store %total, %flat[%i] : memref<24xf32>
  %next = arith.addi %i, %c1 : index
  scf.yield %next : index
}}"""
SYMBOLS = """memref.global "private" constant @order : memref<8xi32> = dense<[7, 0, 6, 1, 5, 2, 4, 3]>
func.func private @fma(%x: f32, %y: f32, %z: f32) -> f32 {
  %r = math.fma %x, %y, %z : f32
  return %r : f32
}"""
ATOMIC = f"""{CLEAR_C}
scf.parallel (%m, %n) = (%c0, %c0) to (%c6, %c4) step (%c1, %c1) {{
  %last = scf.for %k = %c0 to %c8 step %c1 iter_args(%earlier = %zero) -> f32 {{
    {PRODUCT}
    %old = memref.atomic_rmw addf %product, %c[%m, %n] : (f32, {C}) -> f32
    scf.yield %old : f32
  }}
}}"""
RIGHT = {
    "atomic": ATOMIC,
    "interchanged": INTERCHANGED,
    "tiled": TILED,
    "reduced": REDUCED,
    "flat": FLAT,
}


@pytest.mark.parametrize("body", RIGHT.values(), ids=RIGHT)
def test_a_right_edit_passes_and_prints_back(body, dot):
    printed = pipe("mixr-opt -", with_body(dot, body, SYMBOLS))
    assert pipe("mixr-opt -", printed) == printed
    assert "PASS" in pipe("mixr verify -", printed)


WRONG = {
    "a short loop": INTERCHANGED.replace("%k = %c0 to %c8", "%k = %c1 to %c8"),
    "another op": INTERCHANGED.replace("arith.addf", "arith.subf"),
    "a result that is not cleared": INTERCHANGED.replace(CLEAR_C, ""),
    "memory that is not filled": TILED.replace("memref.copy", "// memref.copy"),
    "nothing at all": "",
}


@pytest.mark.parametrize("body", WRONG.values(), ids=WRONG)
def test_a_wrong_edit_fails(body, dot):
    outcome = run("mixr verify -", with_body(dot, body))
    assert outcome.status == 1 and "FAIL" in outcome.out, outcome


def test_a_parallel_loop_whose_iterations_need_their_order_fails(dot):
    body = FLAT.replace(
        "scf.for %step = %c0 to %c8 step %c1", "scf.parallel (%step) = (%c0) to (%c8) step (%c1)"
    )
    assert "FAIL" in run("mixr verify -", with_body(dot, body, SYMBOLS)).out


STRIDED = "memref<2x8xf32, strided<[8, 1], offset: 40>>"
FAULTS = {
    "subscript 1 of %a is 8, and that axis has length 8": f"%x = memref.load %a[%c0, %c8] : {A}",
    "subscript 0 of %c is -1": f"%i = arith.subi %c0, %c1 : index memref.store %zero, %c[%i, %c0] : {C}",
    "writes to %b, which is an input": f"memref.store %zero, %b[%c0, %c0] : {B}",
    "from 5, it runs past axis 0 of %a": f"%v = memref.subview %a[5, 0] [2, 8] [1, 1] : {A} to {STRIDED}",
    "its offset is 8, and not 40": f"%v = memref.subview %a[1, 0] [2, 8] [1, 1] : {A} to {STRIDED}",
    "outside a buffer of 48 elements": "%v = memref.reinterpret_cast %a to offset: [0], sizes: [49], "
    f"strides: [1] : {A} to memref<49xf32>",
    "its size 0 is 6, and not 7": f"%v = memref.cast %a : {A} to memref<7x8xf32>",
    "an index for each dimension": f"%x = memref.load %a[%c0] : {A}",
    "must give a wider float": "%x = arith.extf %zero : f32 to f16",
    "divides by zero": "%i = arith.divui %c1, %c0 : index",
    "needs a step above 0": "scf.for %i = %c0 to %c1 step %c0 {}",
    "cannot have memory": "%t = memref.alloc() : memref<1000000000000000xf32>",
    "uses %t after its memref.dealloc": "%t = memref.alloc() : memref<f32> memref.dealloc %t : memref<f32> "
    "%x = memref.load %t[] : memref<f32>",
    "must free the result of a memref.alloc": f"memref.dealloc %c : {C}",
    "@again calls itself": "func.call @again() : () -> () return }"
    " func.func private @again() { func.call @again() : () -> ()",
    "mixr cannot run vector.broadcast": "%v = vector.broadcast %zero : f32 to vector<4xf32>",
    "cannot hold a value of type i128": "%wide = arith.constant 1 : i128",
    "unknown op 'affine.apply'": "%i = affine.apply affine_map<(i) -> (i)>(%c0)",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_an_error_at_its_line(message, dot):
    text = with_body(dot, FAULTS[message])
    line = text.split("\n").index(FAULTS[message]) + 1
    error = refusal("mixr verify -", text)
    assert message in error and f"<stdin>:{line}:" in error


def test_a_nest_must_take_the_tensors_of_its_reference(dot):
    text = with_body(dot, "").replace(f"%b: {B}", "%b: memref<4x8xf32>")
    assert "do not hold the tensors of its reference" in refusal("mixr verify -", text)


def compile_elementwise(type, lines, arity, result=None):
    """Compile a nest that applies some lines to %x0, %x1, ... and stores their %y."""
    given, made = f"memref<8x{type}>", f"memref<8x{result or type}>"
    arguments = "".join(f"%a{i}: {given}, " for i in range(arity))
    loads = "\n".join(f"%x{i} = memref.load %a{i}[%i] : {given}" for i in range(arity))
    constants = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 8))
    loop = f"scf.for %i = %c0 to %c8 step %c1 {{\n{loads}\n{lines}\nmemref.store %y, %out[%i] : {made}\n}}"
    header = f"func.func @f({arguments}%out: {made}) attributes {{mixr.results = 1}}"
    return mixr.compile(f"{header} {{\n{constants}\n{loop}\nreturn\n}}")


FLOATS = (
    np.array([0.1, 0.25, 0.5, 0.75, 0.9, -0.5, -0.3, 0.6]),
    np.array([2, 3, -1, 1, 4, 2, 3, -2.0]),
)
FLOAT_OPS = {
    **{
        f"math.{name}": getattr(np, name)
        for name in ["exp", "exp2", "expm1", "log1p", "cbrt", "tan", "sinh", "trunc"]
    },
    **{
        f"math.a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "tanh", "tan2"]
    },
    **{
        "math.powf": np.power,
        "math.copysign": np.copysign,
        "arith.remf": np.fmod,
        "arith.maxnumf": np.fmax,
    },
}
INTEGERS = np.array([7, -7, 7, -7, 6, 0, 1, -1]), np.array([2, 2, -2, -2, 3, 5, -3, -3])
INTEGER_OPS = {
    "arith.floordivsi": lambda a, b: a // b,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.ceildivui": lambda a, b: -(-(a % 2**32) // (b % 2**32)),
    "arith.remsi": np.fmod,
    "math.ipowi": lambda a, b: np.trunc(np.float_power(a, b)),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("op", FLOAT_OPS)
@pytest.mark.parametrize("type", ["f16", "f64"])
def test_a_float_op_has_its_meaning(op, type):
    meaning, dtype = FLOAT_OPS[op], np.dtype(f"float{type[1:]}")
    operands = [x.astype(dtype) for x in FLOATS[: meaning.nin]]
    listed = ", ".join(f"%x{i}" for i in range(meaning.nin))
    (result,) = compile_elementwise(type, f"%y = {op} {listed} : {type}", meaning.nin)(*operands)
    np.testing.assert_allclose(result, meaning(*operands), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("op", INTEGER_OPS)
def test_an_integer_op_has_its_meaning(op):
    program = compile_elementwise("i32", f"%y = {op} %x0, %x1 : i32", 2)
    (result,) = program(*(x.astype(np.int32) for x in INTEGERS))
    assert result.tolist() == INTEGER_OPS[op](*INTEGERS).astype(np.int32).tolist()


def test_a_saved_nest_still_reports_its_errors(tmp_path):
    compile_elementwise("i32", "%y = arith.divsi %x0, %x1 : i32", 2).save(
        path := tmp_path / "f.mixr"
    )
    program, ones = mixr.load(path), np.ones(8, np.int32)
    with pytest.raises(mixr.Error, match="divides by zero"):
        program(ones, 0 * ones)
    assert program(6 * ones, 2 * ones)[0].tolist() == [3] * 8


def test_an_interrupt_ends_an_endless_loop(dot, monkeypatch):
    endless = (
        "scf.while () : () -> () { %t = arith.constant true scf.condition(%t) } do { scf.yield }"
    )
    program, threads = mixr.compile(with_body(dot, endless)), []

    def interrupt(thread):
        threads.append(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "join", interrupt)
        program(np.ones((6, 8), np.float32), np.ones((8, 4), np.float32))
    threads[0].join(60)
    assert not threads[0].is_alive()


def test_a_gpu_is_refused(dot):
    for flags in "--target sm_90a", "--target gfx942 --simulate":
        assert "run only on this machine's CPU" in refusal(f"mixr run - {flags}", dot)


def test_a_nest_without_a_reference_runs_but_is_not_verified():
    nest = pipe(f"mixr-opt {ROOT}/examples/reshape.mlir -p lower-to-loops")
    assert "[2, 2, 2," in pipe("mixr run - --fill1 heads --fill1 bias", nest)
    assert "shape (100, 64)" in pipe("mixr run -", nest)
    assert "run the pass keep-reference" in refusal("mixr verify -", nest)
