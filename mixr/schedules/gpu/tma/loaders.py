"""Bring tiles of operands into shared memory: by the copy engine, or through registers."""

from collections.abc import Sequence
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Load
from mixr.dialects.simt import SWIZZLE_BYTES, WARP_GROUP
from mixr.schedules.builder import RegisterAxis, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.operands import Operand, Staged
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, Box, Tile, panel_width
from mixr.schedules.gpu.tma.im2col import Window
from mixr.schedules.gpu.tma.pipeline import Ring
from mixr.schedules.gpu.tma.warp_specialization import Team


class Feed:
    """A ring whose stages each hold a tile of some operands.

    The last `absent` lines of the first operand's tiles are never copied: `clear_absent` sets them.
    """

    def __init__(self, team: Team, operands: Sequence[Operand], stages: int, absent: int = 0):
        self.team, self.operands, self.stages, self.absent = team, operands, stages, absent
        self.memory = [
            team.b.allocate_scratch(o.value.type, stages * o.size, TILE_ALIGNMENT) for o in operands
        ]
        self.maps = [
            o.box.tensor_map(team, o.copied_lines - absent * (i == 0)) if o.box else None
            for i, o in enumerate(operands)
        ]

    @cached_property
    def ring(self) -> Ring:
        """Made on first use, so that its barriers can come after all the aligned tiles."""
        copied = sum(operand.bytes for operand in self.operands if operand.box)
        copied -= self.absent * SWIZZLE_BYTES
        return Ring(self.team, self.stages, copied, any(not o.box for o in self.operands))

    def tiles(self, stage: Expr) -> list[Staged]:
        pairs = zip(self.operands, self.memory)
        return [Staged(o, Tile(memory, stage * o.size, o.sides[0])) for o, memory in pairs]

    def clear_absent(self) -> None:
        """In the consumers' code, before their first product."""
        team = self.team
        with team.b.loop(self.stages) as stage:
            tile = self.tiles(stage)[0].tile
            start = tile.unswizzled(tile.lines - self.absent, ZERO)
            team.clear(tile.memory, start, self.absent * panel_width(tile.dtype))
        team.b.proxy_fence()
        team.consumers_barrier()

    def fill(self, point: Point, across: Sequence[Expr], depth: Expr) -> None:
        """The next stage, with each operand's tile from these positions on. Overhang is zero."""
        with self.ring.filling() as stage:
            for staged, tensor_map, start in zip(self.tiles(stage), self.maps, across):
                if (box := staged.operand.box) is None:
                    move = self._gather if staged.operand.gathered else self._through_registers
                    move(staged, point, start, depth)
                    continue
                assert tensor_map is not None
                operand, team = staged.operand, self.team
                taps = box.taps if isinstance(box, Window) else None
                first = team.rank * operand.copied_lines * operand.multicast
                line, along = staged.position(start, depth)
                for panel in range(0, operand.sides[1], panel_width(staged.tile.dtype)):
                    team.b.tma_load(
                        tensor_map,
                        box.coordinates(point, line + first, along + panel),
                        into=staged.tile.at(first, ZERO + panel),
                        barrier=self.ring.full_barrier(stage),
                        predicate=team.leader,
                        im2col_offsets=taps,
                        multicast=operand.multicast,
                        evict_first=self._passes_through(operand),
                    )

    def _passes_through(self, operand: Operand) -> bool:
        """Whether it is read once, and would only push all else out of the cache."""
        size = num_points(operand.value.vars) * operand.value.type.bytes
        return operand.once and isinstance(operand.box, Box) and size > self.team.gpu.cache_bytes

    def _gather(self, staged: Staged, point: Point, across: Expr, depth: Expr) -> None:
        """Each thread computes a line, with as many loads in flight as its registers hold."""
        team, b, operand, tile = self.team, self.team.b, staged.operand, staged.tile
        run, loads = 16 // tile.dtype.bytes, scalar.find_loads([operand.value])
        words = sum(ceil_div(load.type.bytes, 4) for load in loads)
        at_once = max(1, (team.producer_registers - 40) // words // run) * run
        with b.loop(ceil_div(operand.width, WARP_GROUP)) as part:
            line = part * WARP_GROUP + team.thread % WARP_GROUP
            with b.if_then(b.test_predicate(simplify_predicate([RangeCheck(line, operand.width)]))):
                for first in range(0, operand.step, at_once):
                    chunk = RegisterAxis("y", min(at_once, operand.step - first) // run)
                    along = chunk.expr * run + RegisterAxis("z", run).expr + first
                    here = point.along(operand.across, across + line).along(operand.depth, along)
                    in_depth = simplify_predicate([RangeCheck(along, num_points(operand.depth))])
                    value = team.evaluator.padded(operand.value, here, in_depth)
                    team.evaluator.memory.store(value, tile.memory, tile.offset(b, line, along))

    def _through_registers(self, staged: Staged, point: Point, across: Expr, depth: Expr) -> None:
        """Each thread computes 16-byte chunks of the tile, a few at a time."""
        team, b, operand, tile = self.team, self.team.b, staged.operand, staged.tile
        lines, length = operand.sides
        run, thread = RegisterAxis("z", 16 // tile.dtype.bytes), team.thread % WARP_GROUP
        if operand.runs_across and not operand.transposed:  # Neighbours take neighbouring lines.
            first_line, chunk = thread % 16, thread // 16
        else:
            first_line, chunk = thread // 8, thread % 8
        passes = ceil_div(lines, 16)
        # Loads in flight hide latency, but each takes registers, and a lone element takes a whole one.
        cost = len(scalar.find_loads([operand.value])) * (
            1 if operand.moves_in_runs else run.extent // 2
        )
        most = 16 if isinstance(operand.value, Load) else 8
        at_once = RegisterAxis(
            "y", max(n for n in range(1, 9) if n == 1 or (passes % n == 0 and n * cost <= most))
        )
        width = panel_width(tile.dtype)
        with b.loop(ceil_div(length, width)) as panel, b.loop(passes // at_once.extent) as part:
            line = (part * at_once.extent + at_once.expr) * 16 + first_line
            along = panel * width + chunk * run.extent + run.expr
            i, k = staged.position(line, along)
            here = point.along(operand.across, across + i).along(operand.depth, depth + k)
            in_depth = simplify_predicate([RangeCheck(depth + k, num_points(operand.depth))])
            value = team.evaluator.padded(operand.value, here, in_depth)
            in_tile = simplify_predicate([RangeCheck(line, lines)])
            team.evaluator.memory.store(value, tile.memory, tile.offset(b, line, along), in_tile)
