"""Resize on a GPU: a thread for each strip of a few columns."""

import math

from mixr.algebra.forms import Resample
from mixr.algebra.index import Bound, delinearize, volume
from mixr.schedules.builder import Builder, Element, ceil_div
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.resample import Walk, compute_strip
from mixr.targets import Gpu

THREADS = 128


def resample(form: Resample, gpu: Gpu) -> Scheduled:
    b, walk = Builder(), Walk.of(form)
    # Where the source is the larger side, it is the loads that must be dense across a warp.
    most = 1 if walk.shrinks else min(8, 16 // form.stores[0].value.type.bytes)
    run = math.gcd(volume(walk.inner[-1:]), most)
    while run > 1 and run * walk.loads > 32:
        run //= 2
    vector, chunks = Element("z", run), volume(walk.inner) // run
    strip = walk.strip_length(chunks, wanted=4096 * gpu.multiprocessors, longest=32)
    shape = [volume(walk.outer), ceil_div(walk.length, strip), chunks]
    count = math.prod(shape)
    blocks = ceil_div(count, THREADS)
    flat = b.block_id(blocks) * THREADS + b.thread(THREADS)
    with b.when(b.holds((Bound(flat, count),))):
        outer, part, chunk = delinearize(b.variable(b.index(flat), count), shape)
        point = Point().along(walk.outer, outer).along(walk.inner, chunk * run + vector.expr)
        compute_strip(Evaluator(b), walk, point, part * strip, strip)
    return Scheduled(b, blocks, THREADS)
