"""The stages through which a producer passes tiles to its consumers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mixr.algebra.index import Expr
from mixr.dialects.simt import WARP_GROUP
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Address, Value
from mixr.schedules.gpu.tma.warp_specialization import WARPS, Team


class Ring:
    """Stages that the producer fills and the consumers drain, in turn.

    Each has a `full` and an `empty` mbarrier. A loop that fills or takes must carry `turn`.
    Paired blocks fill each other's stages, so one is empty only when both have drained it.
    """

    def __init__(self, team: Team, stages: int, copied_bytes: int, through_registers: bool):
        self.team, self.stages = team, stages
        self.copied_bytes, self.through_registers = copied_bytes, through_registers
        fillers = bool(copied_bytes) + WARP_GROUP * through_registers
        readers = WARPS * (1 if team.alternate else team.consumers) * (1 + team.paired)
        self.barriers, self.turn = team.mbarriers(stages, fillers, readers), team.counter()
        team.whole_producer |= through_registers

    def full_barrier(self, stage: Expr) -> Address:
        return Address(self.barriers, stage)

    def _empty_barrier(self, stage: Expr) -> Address:
        return Address(self.barriers, stage + self.stages)

    def skip(self, count: int, times: Expr | None = None) -> None:
        """Pass over so many stages. The count wraps after two laps."""
        laps, b = 2 * self.stages, self.team.b
        moved = self.turn.value + (count % laps if times is None else b.index(times * count % laps))
        self.turn.value = (moved >= laps).select(moved - laps, moved)

    def _advance(self) -> tuple[Expr, Expr]:
        """This turn's stage and the parity of its lap."""
        b, turn = self.team.b, self.turn.value
        self.turn.value = turn.equals(2 * self.stages - 1).select(b.constant(i32, 0), turn + 1)
        lap = (turn >= self.stages).to(i32)
        return b.bind_variable(turn - lap * self.stages, self.stages), b.bind_variable(lap, 2)

    @contextmanager
    def filling(self) -> Iterator[Expr]:
        """Waits for a free stage. Copies into it count on the mbarrier of the same number."""
        b = self.team.b
        stage, parity = self._advance()
        b.mbarrier_wait(self._empty_barrier(stage), 1 - parity)
        if self.copied_bytes:
            b.mbarrier_arrive(
                self.full_barrier(stage), predicate=self.team.leader, expect_bytes=self.copied_bytes
            )
        yield stage
        if self.through_registers:
            b.proxy_fence()
            b.mbarrier_arrive(self.full_barrier(stage), predicate=b.constant(i1, 1))

    def take(self) -> Expr:
        stage, parity = self._advance()
        self.team.b.mbarrier_wait(self.full_barrier(stage), parity)
        return stage

    def take_all(self) -> None:
        """Waits for every stage of a ring that is filled only once."""
        with self.team.b.loop(self.stages) as stage:
            self.team.b.mbarrier_wait(self.full_barrier(stage), 0)

    def release(self, stage: Expr, conditions: Sequence[Value] = ()) -> None:
        """One arrival for each consumer warp, once the warp has finished reading the stage."""
        team, b = self.team, self.team.b
        arrives = b.index(team.lane) < 1 + team.paired
        for condition in conditions:
            arrives &= condition
        rank = team.lane % 2 if team.paired else None
        b.mbarrier_arrive(self._empty_barrier(stage), predicate=arrives, rank=rank)
