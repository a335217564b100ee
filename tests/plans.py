"""The tests read a program's plan from its fused IR, which takes neither a GPU nor LLVM."""

from mixr import targets
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention, Contract
from mixr.algebra.read_backs import find_read_backs
from mixr.dialects import functions, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.frontend.onnx.importer import import_model
from mixr.frontend.onnx.model import Model
from mixr.schedules.common.masks import find_visible_blocks
from mixr.schedules.gpu.hopper import attention_space, gemm_space
from mixr.schedules.gpu.hopper.epilogue import find_tma_stores
from mixr.transforms import pipelines

HOPPER = targets.GPUS["sm_90a"]


def fuse(module):
    """Fuse a module of one function, and return the spec of each kernel."""
    pipelines.run(pipelines.build_fusion_passes(), module)
    (function,) = functions.entry_points(module)
    return [kernel_spec.read(op) for op in function.body.ops if isinstance(op, kernel.KernelOp)]


def spell_kinds(specs):
    """Return a letter for each kernel: Contract, Attention, Resample or MapReduce."""
    return "".join(type(spec).__name__[0] for spec in specs)


def uses_only_tma(spec):
    """Tell whether Hopper's default schedule of a product loads and stores everything by TMA.

    Stores that read back the result are staged instead.
    """
    if isinstance(spec, Contract):
        t = next(gemm_space.rank_tilings(spec, HOPPER))[0]
        operands, mma = (t.lhs, t.rhs), t.mma
    else:
        assert isinstance(spec, Attention)
        t = next(attention_space.rank_tilings(spec, HOPPER))[0]
        operands, mma = (t.query, t.key, t.value), t.pv_mma
    stores = find_tma_stores(t.spec, mma, 64)
    staged = len(t.staged_stores) if find_read_backs(spec) else 0
    return all(x.tma_view for x in operands) and len(stores) + staged == len(spec.stores)


def import_and_fuse(proto):
    """Return the specs of an ONNX model's kernels, and the bytes of its weights."""
    model = Model(proto)
    function, weights = import_model(model, model.resolve({}), {})
    return fuse(functions.top_module(function)), sum(x.nbytes for x in weights)


def measure_visited_share(spec, block=128):
    """Return the share of an attention's blocks of keys that it does not skip."""
    visible = find_visible_blocks(spec, block, block)
    return visible.ranges[:, -1].mean() * block / num_points(spec.seq_kv) if visible else 1.0
