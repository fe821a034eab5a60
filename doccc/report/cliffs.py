"""Tells, for either target, of a region that is known to be far from its floor.

Such remarks are `missed`, which users read first, so only a region with enough work to matter gets one. What
only a back end knows, such as a loop without vectors, is in its own `remarks.py`.
"""

from collections.abc import Iterator, Sequence

from doccc.codegen.backend import Account
from doccc.codegen.effort import MANY_POINTS, points_of
from doccc.ir.addressing import volume
from doccc.ir.index import upper
from doccc.ir.kinds import Contraction, Kind
from doccc.ir.program import Region, Remark
from doccc.schedule.plan import Variant

_SMALLEST_TILE = 8  # rows and columns. With fewer, a product is bound by memory under any recipe.
_IDLE_CORES, _IDLE_MULTIPROCESSORS = 2, 8  # how many times as many the chip has as a kernel uses

_WHY_FEW_STEPS = {
    Kind.SCATTER: "updates that may meet are made in order. Give it more independent rows, or wider ones",
    Kind.SCAN: "its running totals cannot be cut into parts. Give it more rows",
    Kind.RECURRENCE: "each step of the recurrence waits for the one before. Use a larger batch",
}
_FEW_RESULTS = "it has too few independent results. Use a larger batch"


def cliffs_of(region: Region, variant: Variant, accounts: Sequence[Account]) -> Iterator[Remark]:
    if region.kind is Kind.LOOPS:
        return  # The user's own loops have remarks at their lines.
    is_large = upper(volume(region.nests[0].all_axes)) >= MANY_POINTS
    has_tiles = any(remark.origin == "matrix" for account in accounts for remark in account.remarks)
    products = region.attention.scores if region.attention else region.contraction
    if products and not has_tiles:
        message = f"uses no matrix tiles: {_why_untiled(products, variant)}"
        yield Remark("missed" if is_large and _fills_tiles(products) else "analysis", "matrix", message, None)

    stores = region.nests[0].scatter
    if stores and stores.combiner and is_large and len(accounts) > 2:
        message = (
            f"takes {len(accounts)} kernels, so that updates which meet give equal bits on every call. "
            "A maximum, a minimum or a sum of integers takes one, in a type of 32 bits or more"
        )
        yield Remark("missed", "schedule", message, None)
    for account in accounts:
        yield from _idle_workers(region, variant, account)


def _fills_tiles(products: Contraction) -> bool:
    return min(upper(volume(products.rows)), upper(volume(products.columns))) >= _SMALLEST_TILE


def _why_untiled(products: Contraction, variant: Variant) -> str:
    if variant.source == "directive":
        return f"a directive gives it the recipe `{variant.schedule.recipe}`"
    if not _fills_tiles(products):
        return "they need several rows and columns"
    if products.has_gather:
        return "a factor is gathered as it is multiplied"
    return f"`{variant.schedule.recipe}` was chosen for these types and sizes"


def _idle_workers(region: Region, variant: Variant, account: Account) -> Iterator[Remark]:
    kernel = account.launch.kernel
    steps, layout = upper(kernel.loop.axis.extent), kernel.loop.layout
    steps *= layout.split if layout else 1
    workers, times = ("multiprocessors", _IDLE_MULTIPROCESSORS) if layout else ("cores", _IDLE_CORES)
    if 0 < steps * times <= account.workers and points_of(kernel) >= steps * MANY_POINTS:
        reason = _WHY_FEW_STEPS.get(region.kind, _FEW_RESULTS)
        reason = "its directive cuts it into no more steps" if variant.source == "directive" else reason
        message = f"keeps only {steps} of {account.workers} {workers} busy: {reason}"
        yield Remark("missed", "schedule", message, None)
