"""These are the parts of well-known models whose fusion is not obvious, at any size.

Each function takes a `Graph` and returns its results. Images are NCHW, and arguments channels-last.
"""

from mixr.dialects.migraphx import shaped


def cut(g, x, axis, *lengths):
    starts = [sum(lengths[:i]) for i in range(len(lengths))]
    return [g.slice(x, axes=[axis], starts=[s], ends=[s + n]) for s, n in zip(starts, lengths)]


def scaled(g, x, scale):
    return g.mul(x, g.full(scale, x))


def linear(g, x, width):
    depth = shaped(x).shape[-1]
    return scaled(g, g.dot(x, g.argument((depth, width))), depth**-0.5)


def image(g, batch, channels, size):
    return g.transpose(g.argument((batch, size, size, channels)), 0, 3, 1, 2)


def conv(g, x, filters, taps=1):
    channels = shaped(x).shape[1]
    w = g.transpose(g.argument((filters, taps, taps, channels)), 0, 3, 1, 2)
    geometry = dict(stride=[1, 1], dilation=[1, 1], padding=[taps // 2] * 4, group=1)
    return scaled(g, g.convolution(x, w, **geometry), (channels * taps**2) ** -0.5)


def affine(g, x):
    scale, bias = (g.argument((1, shaped(x).shape[1], 1, 1)) for _ in "sb")
    return g.add(g.mul(x, scale), bias)


def attend(g, q, k, v):
    """Repeat the heads of K and V and scale both Q and K, as PyTorch's exporter does."""
    batch, heads, length, size = shape = shaped(q).shape
    shared = shaped(k).shape[1]

    def repeat(x):
        spaced = g.reshape(x, batch, shared, 1, length, size)
        return g.reshape(
            g.broadcast(spaced, (batch, shared, heads // shared, length, size)), *shape
        )

    scores = g.dot(scaled(g, q, size**-0.25), scaled(g, g.swap(repeat(k)), size**-0.25))
    return g.dot(g.softmax(scores, axis=3), repeat(v))


def split_heads(g, x, size, *heads):
    spaced = g.reshape(x, *shaped(x).shape[:2], -1, size)
    return cut(g, g.transpose(spaced, 0, 2, 1, 3), 1, *heads)


def rotary_attention(g, length, heads, size, norms=False):
    x, angles = g.argument((2, length, heads * size)), g.argument((length, size))
    shared = heads // 4
    q, k, v = split_heads(g, linear(g, x, (heads + 2 * shared) * size), size, heads, shared, shared)
    cos, sin = g.cos(angles), g.sin(angles)

    def turn(x):
        if norms:
            x = g.mul(x, g.rsqrt(g.reduce_mean(g.mul(x, x), axes=[3])))
        low, high = cut(g, x, 3, size // 2, size // 2)
        return g.add(g.mul(x, cos), g.mul(g.concat(g.neg(high), low, axis=3), sin))

    return [attend(g, turn(q), turn(k), v)]


def split_attention(g, batch, length, heads, size):
    """Q, K and V are slices of one product, as in ViT and GPT-2."""
    qkv = linear(g, g.argument((batch, length, heads * size)), 3 * heads * size)
    return [attend(g, *split_heads(g, qkv, size, heads, heads, heads))]


def gated_unit(g, rows, width):
    value, gate = cut(g, linear(g, g.argument((rows, width)), 4 * width), 1, 2 * width, 2 * width)
    return [linear(g, g.mul(value, g.mul(gate, g.sigmoid(gate))), width)]


def dense_block(g, batch, size, growth, layers):
    """Each layer of a DenseNet joins all earlier features, and normalizes them in its own way."""
    features = [conv(g, image(g, batch, growth, size), 2 * growth)]
    for _ in range(layers):
        x = g.relu(affine(g, g.concat(*features, axis=1) if features[1:] else features[0]))
        features.append(conv(g, g.relu(conv(g, x, 4 * growth)), growth, 3))
    return [conv(g, g.relu(affine(g, g.concat(*features, axis=1))), 4 * growth)]


def residual_dense_block(g, batch, size, growth):
    """Each convolution reads the concat that its own result extends, as in ESRGAN."""
    x = conv(g, image(g, batch, growth, size), growth)
    for _ in range(3):
        x = g.concat(x, g.relu(conv(g, x, growth, 3)), axis=1)
    return [conv(g, x, growth, 3)]


def inception(g, batch, size, width):
    x = image(g, batch, width, size)
    inner = conv(g, x, width)
    split = g.concat(conv(g, inner, width, 3), g.relu(conv(g, inner, width)), axis=1)
    return [conv(g, g.concat(g.relu(conv(g, x, 2 * width)), split, axis=1), width)]


def skip_connection(g, batch, size, width):
    skip = conv(g, image(g, batch, width, size), width, 3)
    low = g.resize(conv(g, skip, width, 3), sizes=[batch, width, size // 2, size // 2])
    up = g.resize(conv(g, low, width), sizes=[batch, width, size, size], mode="linear")
    x = affine(g, g.concat(up, skip, axis=1))
    return [conv(g, g.mul(x, g.sigmoid(x)), width, 3)]


def shifted_windows(g, batch, windows, width):
    """A Swin transformer normalizes, rolls the image, and cuts it into windows of 7 by 7."""
    size = 7 * windows
    x = g.argument((batch, size, size, width))
    x = g.sub(x, g.reduce_mean(x, axes=[3]))
    for axis in 1, 2:
        x = g.concat(*cut(g, x, axis, 3, size - 3)[::-1], axis=axis)
    x = g.transpose(g.reshape(x, batch, windows, 7, windows, 7, width), 0, 1, 3, 2, 4, 5)
    return [linear(g, g.reshape(x, -1, 49, width), 3 * width)]


def lstm(g, steps, batch, width):
    inputs, weights = g.argument((steps * batch, 4 * width)), g.argument((width, 4 * width))
    h = c = g.argument((batch, width))
    outputs = []
    for x in cut(g, inputs, 0, *[batch] * steps):
        gates = g.add(scaled(g, g.dot(h, weights), width**-0.5), x)
        i, f, o, new = cut(g, gates, 1, *[width] * 4)
        c = g.add(g.mul(g.sigmoid(f), c), g.mul(g.sigmoid(i), g.tanh(new)))
        outputs.append(h := g.mul(g.sigmoid(o), g.tanh(c)))
    return [g.concat(*outputs, axis=0)]


def gated_scan(g, steps, batch, width):
    """This recurrence has no product between its steps."""
    inputs, h = g.argument((steps * batch, width)), g.argument((batch, width))
    outputs = []
    for x in cut(g, inputs, 0, *[batch] * steps):
        a = g.add(h, x)
        outputs.append(h := g.add(g.mul(g.sigmoid(a), h), g.tanh(a)))
    return [g.concat(*outputs, axis=0)]


def single_head(g, batch, length, width):
    """With one head, no transpose stands between an attention and its projections."""
    x = g.argument((batch, length, width))
    q, k, v = (linear(g, x, width) for _ in "qkv")
    return [linear(g, g.dot(g.softmax(g.dot(q, g.swap(k)), axis=2), v), width)]


def rms_norm(g, x):
    return g.mul(x, g.rsqrt(g.add(m := g.reduce_mean(g.mul(x, x), axes=[1]), g.full(0.01, m))))


def sandwich_norms(g, rows, width, layers):
    """Gemma 2 normalizes each branch's input and its result, so no product adds the residual."""
    x = g.argument((rows, width))
    for _ in range(layers):
        x = g.add(x, rms_norm(g, linear(g, rms_norm(g, x), width)))
    return [x]


def response_norm(g, batch, size, width):
    """ConvNeXt V2 divides each channel's norm by the mean of all of them."""
    x = g.argument((batch, size * size, width))
    norms = g.sqrt(g.reduce_mean(g.mul(x, x), axes=[1]))
    return [g.mul(x, g.div(norms, g.reduce_mean(norms, axes=[2])))]


def embeddings(g, batch, tables, width):
    ids = cut(g, g.argument((batch, tables), "i32"), 1, *[1] * tables)
    stacked = g.concat(*(g.gather(g.argument((50, width)), x, axis=0) for x in ids), axis=1)
    return [g.dot(stacked, g.swap(stacked))]
