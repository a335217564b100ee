"""One way to tile an attention kernel, and what it needs of the chip."""

from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.common.kv_blocks import along_keys, score_matrices
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.online_softmax import may_be_lazy
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.hopper.epilogue import Epilogue
from mixr.schedules.gpu.hopper.split_k import partial_bytes, piece_width
from mixr.schedules.gpu.tma.warp_specialization import BARRIER_BYTES, ROWS, WARPS
from mixr.targets import Gpu


@dataclass(frozen=True)
class Tiling:
    spec: Attention
    first: Mma
    second: Mma
    query: Operand
    key: Operand
    value: Operand
    biases: tuple[Operand, ...]
    """Loads of the score that vary along both rows and keys, and that the copy engine brings."""
    stages: int = 2
    query_stages: int = 1
    slots: int = 1
    split: int = 1
    lazy: bool = False

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "block_m": self.query.width,
            "block_n": self.key.width,
            "block_dv": self.value.width,
            "block_d": self.key.step,
            "split_kv": self.split,
            "stages": self.stages,
            "lazy_rescale": int(self.lazy),
        }

    @property
    def may_be_lazy(self) -> bool:
        return may_be_lazy(self.spec) and self.key_blocks > 1

    @property
    def consumers(self) -> int:
        return self.query.width // ROWS

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tiles along the batch, the rows and the columns."""
        rows, columns = (ceil_div(num_points(o.across), o.width) for o in (self.query, self.value))
        return num_points(self.spec.batch), rows, columns

    @property
    def key_blocks(self) -> int:
        return ceil_div(num_points(self.spec.seq_kv), self.key.width)

    @property
    def depth_steps(self) -> int:
        return ceil_div(num_points(self.spec.head_dim), self.key.step)

    @property
    def rows(self) -> int:
        """Those of a tile that can be in the result."""
        return min(self.query.width, num_points(self.spec.seq_q))

    @property
    def piece(self) -> int:
        """The columns that one warp writes."""
        if self.split == 1:
            return self.value.width
        warps = WARPS * self.consumers * self.split
        return piece_width(self.rows, self.value.width, self.second.granule_for(self.value), warps)

    @property
    def partial_bytes(self) -> int:
        size = partial_bytes(self.spec.accumulator, self.rows, self.value.width, self.piece)
        return size if self.split > 1 else 0

    @property
    def shared_bytes(self) -> int:
        queries = self.query_stages if self.depth_steps == 1 else self.stages
        streamed = sum(operand.bytes for operand in (self.key, self.value, *self.biases))
        slot = Epilogue.bytes_a_slot(self.spec, self.second, self.piece, self.consumers)
        weights = self.second.scratch_bytes(self.query.width, self.key.width)
        tiles = queries * self.query.bytes + self.stages * streamed
        return max(tiles, self.partial_bytes) + self.slots * slot + weights + BARRIER_BYTES

    def fits(self, gpu: Gpu) -> bool:
        return self.shared_bytes <= gpu.shared_bytes_per_block

    @property
    def fits_registers(self) -> bool:
        """A thread holds its part of the result, of the scores, and of the weights before them."""
        words, keys = self.spec.accumulator.bytes // 4, self.key.width
        gathered = [load for load in score_matrices(self.spec) if load not in self.staged]
        held = self.value.width // 2 + keys // 2 + keys * self.second.inputs.bytes // 8 // words
        held += min(len(gathered), 2) * keys // 4
        held += keys // 8 * any(x.vars.isdisjoint(self.spec.seq_q) for x in along_keys(self.spec))
        if isinstance(self.second, Fma):
            held += self.value.width // 2
        computed = any(not o.box for o in (self.query, self.key, self.value))
        most = {1: 200, 2: 150 if computed else 196, 3: 0 if computed else 128}[self.consumers]
        return held * words <= most

    @property
    def staged(self) -> list[scalar.Scalar]:
        return [bias.value for bias in self.biases]
