"""Chooses a contraction's tiles from a model of the multipliers, the caches and the threads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.microkernel import Microkernel, RegisterBlock
from doccc.ir.addressing import ravel, stride, volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.traversal import accesses, axes_in, postorder
from doccc.schedule.summation import LONG_CHAIN

# Bytes a cycle for one core.
CACHED = 32  # from its own second-level cache
SHARED = 20  # prefetched from the shared cache
DEMANDED = 12  # from there on demand
MEMORY = 7  # prefetched from memory
REMOTE = 6  # on demand from the cache of the core that wrote them
STEP_CYCLES = 150
SHARED_CACHE_BYTES = 4 << 20  # for each core

_OTHER_MACHINES = ((2, 0.1), (16, 0.1))  # the cores that a library may also meet, and how much each counts
_DEEPEST_LAYER = 3 * 3 * 512
_MOST_CORES = 32  # tiles for more would be too small for the calls that take only some of them


@dataclass(frozen=True)
class Tiling:
    """A tile has `rows` rows and `panels` panels, each as wide as the register block.

    The depth goes `depth` steps at a time, or fewer where `chunk_depth` says that so many would drift.
    With `rows_outer`, consecutive tiles share rows, not columns.
    """

    block_rows: int
    block_vectors: int
    rows: int
    panels: int
    depth: int
    rows_outer: bool


@dataclass(frozen=True)
class GemmSizes:
    """Sizes at their largest. The epilogue makes `passes` over a tile, with `row_cycles` of scalar work."""

    microkernel: Microkernel
    batch: int
    rows: int
    columns: int
    depth: int
    left_bytes: int
    holds_rows: bool
    stores_across: bool
    passes: int
    row_cycles: int

    @staticmethod
    def of(region: Region, contraction: Contraction, chip: Chip) -> "GemmSizes":
        microkernel = Microkernel.of(contraction.nest, chip)
        groups = (contraction.batch, contraction.rows, contraction.columns, contraction.depth)
        batch, rows, columns, depth = (upper(volume(axes)) for axes in groups)
        sources = [upper(read.buffer.size) // batch for read in accesses(contraction.left)]
        nodes = postorder(*(nest.value for nest in region.nests[1:]))
        scalars = sum(bool(axes) and axes.isdisjoint(contraction.columns) for axes in map(axes_in, nodes))
        return GemmSizes(
            microkernel,
            batch,
            rows,
            columns,
            depth,
            left_bytes=min([rows * depth, *sources]) * microkernel.left.size,
            holds_rows=bool(region.row_axes),
            stores_across=any(_is_across(nest, contraction) for nest in region.nests),
            passes=sum(bool(nest.over) for nest in region.nests),
            row_cycles=30 + 3 * scalars,
        )

    @property
    def blocks(self) -> list[RegisterBlock]:
        """The register blocks that multiply it fastest."""
        sizes = (self.rows, self.columns, self.depth)
        return sorted(self.microkernel.blocks, key=lambda block: self.microkernel.cycles(block, *sizes))[:4]


def _is_across(nest: Nest, contraction: Contraction) -> bool:
    """Whether the nest stores to memory that is contiguous along the rows rather than the columns."""
    address = ravel(nest.indices, nest.buffer.shape)
    return not nest.buffer.is_private and any(stride(address, axis) == 1 for axis in contraction.rows)


def balanced(steps: int, chip: Chip, cycles_on: Callable[[int], float]) -> float:
    """The cycles of work in equal steps, plus the threads' idle time, on the chip's cores and on others.

    Among many cores some are slow, as when a neighbour shares one, and the last step ends that much later.
    """
    total = 0.0
    for cores, share in _machines(min(chip.cores, _MOST_CORES)).items():
        rounds = ceil_div(steps, cores) + max(0.5 - 1 / cores, 0)
        total += share * cycles_on(cores) / steps * rounds * cores
    return total


@cache
def _machines(cores: int) -> dict[int, float]:
    others = {count: share for count, share in _OTHER_MACHINES if count != cores}
    return {cores: 1 - sum(others.values()), **others}


def _readers(cores: int, outer: int, inner: int) -> tuple[float, float]:
    """How many threads read each outer tile of a grid, and each inner one. They take runs of its steps."""
    return min(max(cores / outer, 1), inner), min(cores, outer)


def tile_heights(rows: int, block_rows: int, most: int) -> list[int]:
    """Whole blocks that cut the rows into nearly equal parts."""
    blocks = ceil_div(rows, block_rows)
    wanted = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
    counts = {ceil_div(blocks, size) for size in wanted} | set(wanted)
    heights = {min(ceil_div(blocks, count) * block_rows, rows) for count in counts}
    return sorted(height for height in heights if height <= max(most, block_rows))


def best_tiling(gemm: GemmSizes) -> tuple[float, Tiling]:
    return min(((cycles_of(gemm, tiling), tiling) for tiling in _tilings(gemm)), key=lambda pair: pair[0])


def ranked_tilings(gemm: GemmSizes) -> list[Tiling]:
    return sorted(_tilings(gemm), key=lambda tiling: cycles_of(gemm, tiling))


def chunk_depth(wanted: int, depth: int, microkernel: Microkernel) -> int:
    """The steps in a chunk of `depth`. A chunk is one chain of additions, so a long one would drift.

    Each chunk also loads and stores the sums, so the depths of ordinary layers get longer chunks than others.
    """
    # Bytes sum exactly, and factors in bfloat16 err far more than any chunk does.
    if microkernel.pack or depth <= LONG_CHAIN:
        return wanted
    return min(wanted, LONG_CHAIN // 2 if depth <= _DEEPEST_LAYER else LONG_CHAIN // 4)


def _tilings(gemm: GemmSizes) -> Iterator[Tiling]:
    microkernel, chip = gemm.microkernel, gemm.microkernel.chip
    for block in gemm.blocks:
        width = block.vectors * microkernel.lanes
        count = ceil_div(gemm.columns, width)
        # A chunk of a panel and the next, which is being prefetched, leave most of the cache to the rows.
        fitting = chip.l2 // 4 // (block.vectors * chip.vector_bytes)
        depth = fitting if gemm.depth <= fitting * microkernel.step else fitting // 2
        depth = chunk_depth(depth, gemm.depth, microkernel)
        for panels in [count] if gemm.holds_rows else range(1, min(count, 1024 // width) + 1):
            for rows in tile_heights(
                gemm.rows, block.rows, chip.l2 // 4 // (panels * block.vectors * chip.vector_bytes)
            ):
                for rows_outer in (True, False):
                    yield Tiling(block.rows, block.vectors, rows, panels, depth, rows_outer)


def stall_cycles(size: float, reads: float, uses: int, multiplying: float) -> float:
    """The cycles lost to a prefetched operand, which is fetched for `reads` of its `uses`.

    Only the multiplications of the use that fetches it can hide that.
    """
    first, again = size / MEMORY, size / SHARED
    stalls = max(first - multiplying / uses, 0) + (reads - 1) * max(again - multiplying / uses, 0)
    return stalls + (first + (reads - 1) * again) / 4


def cycles_of(gemm: GemmSizes, tiling: Tiling) -> float:
    microkernel, chip = gemm.microkernel, gemm.microkernel.chip
    block = RegisterBlock(tiling.block_rows, tiling.block_vectors)
    width = tiling.panels * block.vectors * microkernel.lanes
    row_tiles, strips = ceil_div(gemm.rows, tiling.rows), ceil_div(gemm.columns, width)
    chunks = ceil_div(gemm.depth, tiling.depth * microkernel.step)
    multiplying = microkernel.cycles(block, gemm.rows, gemm.columns, gemm.depth)

    left, right = gemm.left_bytes, gemm.depth * width * strips * microkernel.right.size
    left_tile, right_tile, room = left / row_tiles, right / strips, 0.6 * chip.l2
    passing = min(2 * right_tile / tiling.panels / chunks, room / 3)
    left_reads = 1 if (left_tile if tiling.rows_outer else left) + passing <= room else strips
    if left_tile / chunks > room:
        left_reads = strips * tiling.panels
    right_reads = 1 if (right if tiling.rows_outer else right_tile) + left_tile <= room else row_tiles
    cycles = multiplying + left * left_reads / DEMANDED

    accumulator_bytes = tiling.rows * width * microkernel.instruction.accumulator.size
    if accumulator_bytes * min(gemm.passes, 3) > chip.l1:
        cycles += accumulator_bytes * row_tiles * strips * (gemm.passes + chunks / 2) / CACHED
    if right_tile <= chip.l1 / 2 and right_tile + left_tile + 2 * accumulator_bytes > chip.l1:
        # A shallow product could keep its operands, its sums and its results in the first-level cache.
        cycles += 2 * accumulator_bytes * row_tiles * strips / CACHED
    cycles += strips * (gemm.rows * gemm.row_cycles + row_tiles * STEP_CYCLES * gemm.passes)
    if gemm.stores_across:
        cycles += gemm.columns * row_tiles * (40 + 8 * ceil_div(tiling.rows, microkernel.lanes))

    def cycles_on(cores: int) -> float:
        sharing = ceil_div(cores, gemm.batch)
        if tiling.rows_outer:
            of_left, of_right = _readers(sharing, row_tiles, strips)
        else:
            of_right, of_left = _readers(sharing, strips, row_tiles)
        fetching = stall_cycles(right, max(right_reads, of_right), row_tiles, multiplying)
        return gemm.batch * (cycles + fetching + (of_left - 1) * left / REMOTE)

    return balanced(gemm.batch * row_tiles * strips, chip, cycles_on)
