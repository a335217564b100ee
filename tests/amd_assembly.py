"""Read the listing of an AMD kernel: its resources, its main loop, and how long its loads may take."""

import re
from dataclasses import dataclass

LOADS = "buffer_load", "global_load"


def read_resource(assembly, name):
    return int(re.search(rf"\.{name}: +(\d+)", assembly)[1])


def count_waves_per_simd(assembly, chip):
    """Return the occupancy that a kernel's registers and LDS allow. A multiprocessor has four SIMDs."""
    waves = read_resource(assembly, "max_flat_workgroup_size") // chip.warp_size
    registers = -(-read_resource(assembly, "vgpr_count") // 8) * 8
    by_registers = min(8, chip.registers_per_block // (4 * chip.warp_size * registers))
    by_lds = chip.shared_bytes_per_block // read_resource(assembly, "group_segment_fixed_size")
    return min(4 * by_registers // waves, by_lds) * waves / 4


def measure_work(instruction):
    """Return an instruction's matrix work, in units of 16x16x16."""
    shape = re.match(r"v_(?:mfma|wmma)_\w*?_(\d+)x(\d+)x(\d+)", instruction)
    return int(shape[1]) * int(shape[2]) * int(shape[3]) / 16**3 if shape else 0


@dataclass
class Loop:
    """This has all the instructions of a loop, including those of branches that are seldom taken."""

    instructions: list[str]

    @property
    def work(self):
        return sum(map(measure_work, self.instructions))

    @property
    def instructions_per_work(self):
        return len(self.instructions) / self.work

    def count(self, *prefixes):
        return sum(each.startswith(prefixes) for each in self.instructions)

    def measure_load_distances(self):
        """Return for each load the matrix work before the wait for it, as a share of the loop's.

        Loads finish in order, so `vmcnt(n)` waits for each one that n others have followed.
        """
        laps, distances = self.instructions * 5, []
        for start in (i for i, each in enumerate(self.instructions) if each.startswith(LOADS)):
            work = later_loads = 0
            for each in laps[start + 1 :]:
                wait = re.match(r"s_waitcnt.*vmcnt\((\d+)\)|s_wait_loadcnt\w* (\w+)", each)
                if wait and later_loads >= (int(wait[1]) if wait[1] else _read_gfx12_count(each)):
                    break
                work += measure_work(each)
                later_loads += each.startswith(LOADS)
            distances.append(work / self.work)
        return distances


def _read_gfx12_count(wait):
    return int(wait.split()[1], 0) >> (8 if "dscnt" in wait else 0)


def find_main_loop(assembly):
    """Return the loop with the most matrix work, or the shortest of those that have as much."""
    labels, instructions, ends = {}, [], {}
    for line in assembly.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\t[a-z]", line):
            instructions.append(line.strip())
            if (target := line.split()[-1]) in labels:
                ends[labels[target]] = len(instructions)
    loops = (Loop(instructions[start:end]) for start, end in ends.items())
    return max(loops, key=lambda loop: (loop.work, -len(loop.instructions)))
