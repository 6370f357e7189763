"""Chooses the tile of a pipelined product."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from modelkiln.kernels.kernel import Grid
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import staged_line

# What one of Hopper's processors has for its blocks, and what each block costs beyond its stages.
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1280
_MOST_STAGES = 12
# Rows, columns and warps. A lane of the first ones has up to 64 sums, so that two blocks fit a processor.
_SMALL = ((64, 32, 4), (64, 64, 4), (64, 96, 4), (64, 128, 4), (128, 32, 4), (128, 64, 4))
_LARGE = ((64, 192, 4), (128, 96, 4), (128, 128, 4), (128, 160, 4), (128, 128, 8), (128, 160, 8))


class Problem(NamedTuple):
    pixels: int
    channels: int
    # The bytes of one operand that each sum reads.
    depth: int


class Tile(NamedTuple):
    """Its fields are macros of `pipelined.py`."""

    rows: int
    columns: int
    # The warps that multiply one tile, and how many of them stand side by side.
    warps: int = 4
    warps_across: int = 1
    # On Hopper, the groups of such warps in a block, and the blocks that share the sums of one tile.
    teams: int = 0
    split: int = 1
    # How many blocks must fit a processor at once.
    resident: int = 1
    stages: int = 0

    def count(self, problem: Problem) -> int:
        return -(-problem.pixels // self.rows) * -(-problem.channels // self.columns)

    @property
    def sums(self) -> int:
        """Of each lane."""
        return self.rows * self.columns // (32 * self.warps)

    @property
    def spares_registers(self) -> bool:
        """Whether the copying warps must hand registers to the others."""
        return self.teams * self.warps == 8

    def grid(self, machine: Machine, problem: Problem) -> Grid:
        blocks = self.count(problem) * self.split
        if not self.teams:
            return Grid(blocks, 32 * self.warps, self.resident)
        if self.split == 1:
            blocks = min(blocks, machine.processors * self.resident)
        return Grid(blocks, 128 + 32 * self.warps * self.teams, self.resident, self.split)


# Each fills the 48 KiB that a kernel can declare. The first with a block for every place on the GPU is used.
_ON_AMPERE = (
    Tile(128, 128, warps_across=2, resident=2, stages=3),
    Tile(128, 64, warps_across=2, resident=3, stages=4),
    Tile(64, 64, warps_across=2, resident=3, stages=6),
)


def choose(machine: Machine, problem: Problem, other_bytes: int) -> Tile:
    """`other_bytes` is the shared memory that the epilogue needs."""
    if machine.has_warpgroups:
        return min(_candidates(machine, problem, other_bytes), key=lambda tile: _microseconds(machine, problem, tile))
    fitting = (tile for tile in _ON_AMPERE if -problem.channels % tile.columns < 64)
    tile = next((t for t in fitting if t.count(problem) >= t.resident * machine.processors), _ON_AMPERE[-1])
    return tile._replace(stages=tile.stages - (other_bytes > 0))


def pays(machine: Machine, problem: Problem) -> bool:
    """Whether a pipelined product beats one that reads straight from memory, whose tiles are far smaller."""
    if machine.has_warpgroups:
        is_small = Tile(*_SMALL[0]).count(problem) <= 16 and math.prod(problem) <= 40_000_000
        return problem.pixels > 32 and not is_small
    return problem.pixels > 32 and 2 * _ON_AMPERE[-1].count(problem) >= machine.processors


def _candidates(machine: Machine, problem: Problem, other_bytes: int) -> Iterator[Tile]:
    """Hopper's tiles that suit a problem."""
    steps, processors = -(-problem.depth // staged_line(machine)), machine.processors
    for rows, columns, warps in (*_SMALL, *_LARGE):
        if columns >= problem.channels + 32 or rows >= problem.pixels + 64:
            continue
        tile = Tile(rows, columns, warps, teams=1)
        count, forms = tile.count(problem), list[Tile]()
        if (rows, columns, warps) in _SMALL:
            forms.append(tile._replace(resident=2))
            splits = (split for split in (2, 3, 4, 6, 8) if 2 * split <= steps and count * split <= 2 * processors)
            forms += [tile._replace(resident=2, split=split) for split in splits]
        elif tile.sums <= 96 and count <= 2 * processors:
            forms.append(tile)
            forms += [tile._replace(split=2)] * (tile.sums <= 64 and 2 * count <= processors and steps >= 4)
        if warps == 4 and count > processors:
            forms.append(tile._replace(teams=2))
        for form in forms:
            parts = -(-form.sums // (8 * form.split)) * form.split * warps * 1024 if form.split > 1 else 0
            room = (_SHARED_BYTES // form.resident - _RESERVED_BYTES - parts - other_bytes) // ((rows + columns) * 128)
            has_one_tile = form.grid(machine, problem).blocks == count * form.split
            yield form._replace(
                stages=min(room, _MOST_STAGES, max(-(-steps // form.split), 2) if has_one_tile else room)
            )


def _microseconds(machine: Machine, problem: Problem, tile: Tile) -> float:
    """An estimate that only has to rank tiles.

    Its numbers are fitted to the times of all candidates for 74 float16 products of common models, on an H200. There,
    its choice is on average 3% slower than the best one.
    """
    area, steps = tile.rows * tile.columns, -(-problem.depth // (staged_line(machine) * tile.split))
    # Large clusters leave some processors unused.
    turns = -(-tile.count(problem) * tile.split // (machine.processors * (10 if tile.split > 2 else 11) // 11))
    step = max(1.9e-5 * area, 2e-3 * tile.rows + 1.1e-3 * tile.columns)
    waiting = 0.074 * steps * -(-turns // tile.resident) / min(tile.stages, 8)
    finishing = 1.2e-4 * area / (tile.warps * tile.split) + (tile.split > 1) * (0.57 + 2.3e-4 * area)
    # A block that fills its processor cannot start while the kernel before it runs.
    starting = 1.5 * (tile.resident == 1 and turns == 1)
    return turns * (steps * step + 1.8e-5 * area) + waiting + finishing + starting
