"""These small models have branches, loops or sizes from data. Each comes with calls that differ in those."""

import numpy as np
import onnx

F, I = np.float32, np.int64  # noqa: E741
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4},
    int64[1] last = {-1}, int64[1] endless = {9223372036854775807}, int64 i0 = {0}, int64 i1 = {1},
    int64 forever = {9223372036854775807}, bool go = {1}, float f0 = {0}, float half = {0.5},
    float most = {20}, float[1] least = {0.6}, float[1] overlap = {0.3}, int64[1] keep = {5},
    float[4, 4] w = {0.5, -0.2, 0.1, 0.3, 0.2, 0.4, -0.6, 0.1, -0.3, 0.2, 0.5, 0.2, 0.1, 0.1, 0.3, -0.7}>"""
GRAPHS = {}


def graph(name, signature, nodes, *calls, opset=19):
    GRAPHS[name] = signature, nodes, calls, opset


def parse(name):
    signature, nodes, _, opset = GRAPHS[name]
    head = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{head} g {signature} {CONSTANTS} {{ {nodes} }}")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def list_calls(name):
    names = [each.name for each in parse(name).graph.input]
    return [dict(zip(names, map(np.asarray, call))) for call in GRAPHS[name][2]]


def rows(*shape, shift=0):
    return np.random.default_rng(shape).standard_normal(shape, F) + F(shift)


SIGNS = (
    (rows(7, 4),),
    (rows(3, 4, shift=9),),
    (rows(5, 4, shift=-9),),
    (rows(300, 4),),
    (rows(1, 4),),
)
ROWS = "(float[n, 4] x) => (float[] y)"

# ---- Sizes from data

graph("non-zero", "(float[n, 4] x) => (int64[] y)", "r = Relu(x) \n y = NonZero(r)", *SIGNS)
graph(
    "selected-rows",
    "(float[n, 4] x) => (float[] y, float[] z, float[] first, float[] rest)",
    """column = Gather <axis = 1> (x, i0)
    kept = Greater(column, f0)
    some = Compress <axis = 0> (x, kept)
    product = MatMul(some, w)
    y = Softmax(product)
    first = Slice(some, zero, two)
    rest = Slice(some, one, endless)
    z = Concat <axis = 0> (rest, x)""",
    *SIGNS,
)
graph(
    "masked-assignment",
    ROWS,
    """mask = Greater(x, f0)
    found = NonZero(mask)
    at = Transpose(found)
    taken = GatherND(x, at)
    same = Greater(x, f0)
    again = NonZero(same)
    to = Transpose(again)
    roots = Sqrt(taken)
    y = ScatterND(x, to, roots)""",
    *SIGNS,
)
graph(
    "expanded-by-durations",
    "(float[n, 4] x) => (float[] y, float[] filled)",
    """size = Abs(x)
    whole = Ceil(size)
    durations = ReduceSum <keepdims = 0> (whole, one)
    ends = CumSum(durations, i0)
    total = ReduceMax <keepdims = 0> (ends)
    count = Cast <to = 7> (total)
    frames = Range(i0, count, i1)
    times = Cast <to = 1> (frames)
    column = Unsqueeze(times, one)
    before = Less(column, ends)
    path = Cast <to = 1> (before)
    y = MatMul(path, x)
    length = Unsqueeze(count, zero)
    shape = Concat <axis = 0> (length, one, four)
    flexible = Equal(shape, last)
    fixed = Where(flexible, one, shape)
    filled = Expand(w, fixed)""",
    *SIGNS,
)
graph(
    "slice-by-data",
    "(float[n, 4] x, int64[1] a, int64[1] b) => (float[] y, float[] z)",
    "y = Slice(x, a, b) \n z = Slice(x, b, a, zero, last)",
    *(
        (rows(7, 4), I([a]), I([b]))
        for a, b in [(1, 4), (-3, 99), (5, 2), (-99, -1), (0, 0), (7, 8)]
    ),
)
graph(
    "shape-from-data",
    "(float[n, 4] x, float[2] sides) => (float[] y, float[] z)",
    """shape = Cast <to = 7> (sides)
    y = Reshape(x, shape)
    width = Gather(shape, one)
    flexible = Concat <axis = 0> (last, width)
    z = Reshape(x, flexible)""",
    *((rows(n, 4), F(sides)) for n, sides in [(6, (3, 8)), (6, (24, 1)), (1, (2, 2))]),
)
graph(
    "counts-as-inputs",
    "(int64 n, int64[2] shape) => (int64[] y, float[] z)",
    "y = Range(i1, n, i1) \n z = ConstantOfShape <value = float[1] {3}> (shape)",
    *((I(n), I([abs(n), 3])) for n in (5, 1, -2, 0, 700)),
)
for order in 0, 1:
    graph(
        f"unique-{order}",
        "(int64[n] x) => (int64[] y, int64[] first, int64[] kinds, int64[] counts)",
        f"y, first, kinds, counts = Unique <sorted = {order}> (x)",
        *((np.random.default_rng(n).integers(-k, k, n),) for n, k in [(9, 3), (1, 5), (3000, 400)]),
    )
    graph(
        f"unique-rows-{order}",
        "(float[n, 6] x) => (float[] y, int64[] first, int64[] kinds, int64[] counts)",
        f"y, first, kinds, counts = Unique <axis = 0, sorted = {order}> (x)",
        *((F(rows(n, 6) > 0),) for n in (9, 200)),
    )


def boxes(batch, classes, count, shift=0.0):
    random = np.random.default_rng(count)
    corners = random.uniform(0, 9, (batch, count, 2))
    both = np.concatenate([corners, corners + random.uniform(-3, 3, corners.shape)], axis=2)
    return F(both), F(random.random((batch, classes, count)) + shift)


DETECTIONS = boxes(1, 3, 40), boxes(2, 1, 300), boxes(1, 2, 9, shift=-1), boxes(1, 1, 1, shift=1)
for form, most in (0, "keep"), (1, "endless"):
    graph(
        f"detector-{form}",
        "(float[b, n, 4] boxes, float[b, c, n] scores) => (int64[] y, float[] found)",
        f"""y = NonMaxSuppression <center_point_box = {form}> (boxes, scores, {most}, overlap, least)
        numbers = Gather <axis = 1> (y, two)
        found = Gather <axis = 1> (boxes, numbers)""",
        *DETECTIONS,
    )

graph(
    "slices-of-a-count",
    "(float[n, 4] x) => (float[] steps, float[] rest, float[] fewer, float[] tail, float[] sums, int64 m)",
    """column = Gather <axis = 1> (x, i0)
    kept = Greater(column, f0)
    v = Compress(column, kept)
    later = Slice(v, one, endless)
    earlier = Slice(v, zero, last)
    steps = Sub(later, earlier)
    count = Shape(v)
    rest = Slice(column, count, endless)
    less = Sub(count, two)
    fewer = Slice(v, zero, less)
    back = Neg(count)
    tail = Slice(column, back, endless)
    others = Not(kept)
    u = Compress(column, others)
    beyond = Slice(u, count, endless)
    sums = CumSum(beyond, i0)
    m = Div(less, two)""",
    *SIGNS,
    (rows(9, 4, shift=-1),),
)

# ---- Branches

graph(
    "branch-of-other-shapes",
    ROWS,
    """total = ReduceSum <keepdims = 0> (x)
    c = Greater(total, f0)
    y = If (c) <then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { q = Concat <axis = 1> (x, x) }>""",
    *SIGNS,
)
graph(
    "branch-on-a-flag",
    "(float[n, 4] x, bool c) => (float[] y)",
    """y = If (c) <then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { q = Identity(w) }>""",
    *((rows(n, 4), np.bool_(c)) for n in (2, 9) for c in (0, 1)),
)
graph(
    "branch-on-a-count",
    ROWS,
    """column = Gather <axis = 1> (x, i0)
    kept = Greater(column, f0)
    some = Compress <axis = 0> (x, kept)
    count = Size(some)
    none = Equal(count, i0)
    y = If (none) <then_branch = a () => (float[] p) { p = Gather(w, i1) },
        else_branch = b () => (float[] q) { q = Gather(some, i0) }>""",
    *SIGNS,
)

# ---- Loops

graph(
    "counted-loop",
    "(float[n, 4] x, int64 trips) => (float[] y, float[] all)",
    """y, all = Loop <body = b (int64 i, bool c, float[n, 4] s) => (bool d, float[] t, float[n, 4] row) {
        d = Identity(c)
        product = MatMul(s, w)
        step = Cast <to = 1> (i)
        sum = Add(product, step)
        t = Sin(sum)
        row = Identity(s)
    }> (trips, go, x)""",
    *((rows(n, 4), I(trips)) for n, trips in [(3, 6), (3, 1), (1, 0), (2, -4), (5, 1100)]),
)
graph(
    "while-loop",
    "(float[n, 4] x) => (float[] y, float[] tops)",
    """y, tops = Loop <body = b (int64 i, bool c, float[n, 4] s) => (bool d, float[] t, float top) {
        t = Add(s, s)
        size = Abs(t)
        top = ReduceMax <keepdims = 0> (size)
        d = Less(top, most)
    }> (forever, go, x)""",
    *SIGNS,
    (rows(2, 4) / 2**40,),
)
graph(
    "growing-state",
    "(float[n, 4] x, int64 trips) => (float[] y)",
    """y = Loop <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c)
        mean = ReduceMean(s, zero)
        next = MatMul(mean, w)
        t = Concat <axis = 0> (s, next)
    }> (trips, go, x)""",
    *((rows(n, 4), I(trips)) for n, trips in [(3, 6), (1, 0), (2, 40)]),
)
graph(
    "loop-over-rows",
    ROWS,
    """length = Shape <end = 1> (x)
    trips = Squeeze(length)
    y = Loop <body = b (int64 i, bool c, float[4, 4] s) => (bool d, float[] t) {
        d = Identity(c)
        start = Unsqueeze(i, zero)
        end = Add(start, one)
        row = Slice(x, start, end)
        positive = Greater(row, f0)
        found = NonZero(positive)
        count = Size(found)
        times = Cast <to = 1> (count)
        scaled = Mul(row, times)
        t = Add(s, scaled)
    }> (trips, go, w)""",
    *SIGNS[:3],
)
graph(
    "appended-list",
    "(float[n, 4] x) => (float[] y, float[] z, float[] end)",
    """length = Shape <end = 1> (x)
    trips = Squeeze(length)
    none = SequenceEmpty()
    all, end = Loop <body = b (int64 i, bool c, seq(float) q, float[4, 4] s) =>
        (bool d, seq(float) r, float[4, 4] t) {
        d = Identity(c)
        row = Gather(x, i)
        t = Add(s, row)
        r = SequenceInsert(q, t)
    }> (trips, go, none, w)
    y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
    z = ConcatFromSequence <axis = -1> (all)""",
    *SIGNS,
)
graph(
    "short-circuit",
    ROWS,
    """length = Size(x)
    short = Less(length, keep)
    c = If (short) <then_branch = a () => (bool p) { top = ReduceMax <keepdims = 0> (x)
        p = Less(top, most) },
        else_branch = b () => (bool q) { q = Not(go) }>
    y = Where(c, x, half)""",
    *SIGNS,
)
graph(
    "nested-loops",
    "(float[n, 4] x, int64 trips) => (float[] y)",
    """y = Loop <body = b (int64 i, bool c, float[n, 4] s) => (bool d, float[] t) {
        d = Identity(c)
        t = Loop <body = e (int64 j, bool f, float[n, 4] u) => (bool h, float[] v) {
            h = Identity(f)
            total = ReduceSum <keepdims = 0> (u)
            large = Greater(total, f0)
            v = If (large) <then_branch = k () => (float[] p) { p = MatMul(u, w) },
                else_branch = l () => (float[] q) { q = Add(u, half) }>
        }> (i, go, s)
    }> (trips, go, x)""",
    *((rows(n, 4), I(trips)) for n, trips in [(3, 6), (1, 1), (2, 0)]),
)
graph(
    "scan",
    "(float[3] first, float[3, n] x, int64[n] k) => (float[] y, float[] all, int64[] same)",
    """y, all, same = Scan <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
        body = b (float[3] s, float[3] column, int64 m) => (float[3] t, float[3] u, int64 v) {
        sum = Add(s, column)
        t = Tanh(sum)
        u = Neg(t)
        v = Identity(m)
    }> (first, x, k)""",
    *((rows(3), rows(3, n), np.arange(n)) for n in (9, 1, 2100)),
)
graph(
    "reductions-of-nothing",
    "(float[n, 4] x, bool[n] kept) => (float[] sum, float[] square, float[] centred, int64 best)",
    """rows = Compress <axis = 0> (x, kept)
    sum = ReduceSum(rows, zero)
    columns = Transpose(rows)
    square = MatMul(columns, rows)
    mean = ReduceMean(rows, zero)
    centred = Sub(rows, mean)
    flat = Reshape(rows, last)
    count = Size(flat)
    some = Greater(count, i0)
    best = If (some) <then_branch = a () => (int64 p) { p = ArgMax <keepdims = 0> (flat) },
        else_branch = b () => (int64 q) { q = Neg(i1) }>""",
    *((rows(n, 4), np.arange(n) % 3 < most) for n, most in [(70, 2), (80, 0)]),
)
graph(
    "partition",
    "(float[n] x) => (float[] y, float[] fitted)",
    """high = Greater(x, f0)
    low = Not(high)
    first = Compress(x, high)
    second = Compress(x, low)
    both = Concat <axis = 0> (first, second)
    y = Add(both, x)
    count = Shape(first)
    missing = Sub(two, count)
    pads = Concat <axis = 0> (zero, missing)
    fitted = Pad(first, pads)""",
    *((x,) for x in (rows(9), abs(rows(3)), -abs(rows(2)))),
)
graph(
    "state-that-broadcasts",
    "(float[n] x, int64 trips) => (float[] y, float[] all)",
    """y, all = Loop <body = b (int64 i, bool c, float[] s) => (bool d, float[] t, float[] u) {
        d = Identity(c)
        step = Cast <to = 1> (i)
        scaled = Mul(x, step)
        t = Add(s, scaled)
        u = Neg(t)
    }> (trips, go, least)""",
    *((rows(n), I(trips)) for n, trips in [(4, 7), (3, 1), (2, 0)]),
)
graph(
    "repeat-interleave",
    "(float[n, 4] x, int64[n] counts) => (float[] y)",
    """length = Shape(counts)
    ones = ConstantOfShape <value = int64[1] {1}> (length)
    items = SplitToSequence(x, ones)
    repeats = SplitToSequence(counts, ones)
    none = SequenceEmpty()
    all = Loop <body = b (int64 i, bool c, seq(float[]) q) => (bool d, seq(float[]) r) {
        d = Identity(c)
        row = SequenceAt(items, i)
        count = SequenceAt(repeats, i)
        shape = Concat <axis = 0> (count, four)
        copies = Expand(row, shape)
        r = SequenceInsert(q, copies)
    }> (length, go, none)
    y = ConcatFromSequence <axis = 0> (all)""",
    *((rows(len(counts), 4), I(counts)) for counts in ([2, 0, 1, 3], [1])),
)
graph(
    "pasted-masks",
    "(int64[n] found) => (float[] y)",
    """nine = Add(keep, four)
    widths = Slice(found, zero, nine)
    trips = Size(widths)
    shape = Concat <axis = 0> (zero, four)
    none = ConstantOfShape(shape)
    y = Loop <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c)
        width = Gather(widths, i)
        inside = Reshape(width, one)
        outside = Sub(keep, inside)
        left = ConstantOfShape <value = float[1] {1}> (inside)
        right = ConstantOfShape <value = float[1] {2}> (outside)
        joined = Concat <axis = 0> (left, right)
        cut = Slice(joined, zero, four)
        row = Unsqueeze(cut, zero)
        t = Concat <axis = 0> (s, row)
    }> (trips, go, none)""",
    *((I(widths),) for widths in ([1, 0, 5, 3, 2, 4], [2])),
)
