"""Each region's time beside its floor: the least time that its arithmetic or its memory traffic allows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from models.harness import tables


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class RegionTime:
    id: object
    kind: str
    nodes: list[str]
    recipe: str
    parameters: object
    seconds: float
    floor: float
    bound_by: str

    @property
    def gap(self) -> float:
        return self.seconds - self.floor


def region_times(
    regions: Sequence[Mapping[str, Any]], seconds: Sequence[float], ceilings: Ceilings
) -> list[RegionTime]:
    """Pair the report's regions with their measured times, in program order."""
    times = []
    for region, measured in zip(regions, seconds, strict=True):
        variant = region["variants"][0]
        arithmetic = region["flops"] / ceilings.flops_per_second
        traffic = region["bytes"] / ceilings.bytes_per_second
        times.append(
            RegionTime(
                id=region["id"],
                kind=region["kind"],
                nodes=list(region["nodes"]),
                recipe=variant["recipe"],
                parameters=variant["parameters"],
                seconds=float(measured),
                floor=max(arithmetic, traffic),
                bound_by="flops" if arithmetic > traffic else "bytes",
            )
        )
    return times


def summary(times: Sequence[RegionTime], ceilings: Ceilings) -> str:
    return (
        f"{len(times)} regions take {sum(t.seconds for t in times) * 1e6:.1f} µs, over a floor of "
        f"{sum(t.floor for t in times) * 1e6:.1f} µs at {ceilings.flops_per_second / 1e9:.0f} GFLOP/s "
        f"and {ceilings.bytes_per_second / 1e9:.0f} GB/s."
    )


def table(times: Sequence[RegionTime]) -> str:
    titles = ["Region", "Kind", "µs", "Floor", "Gap", "Bound by", "Recipe", "Parameters", "Nodes"]
    return "\n".join([tables.header(titles), *map(_row, times)])


def _row(time: RegionTime) -> str:
    microseconds = [f"{seconds * 1e6:.1f}" for seconds in (time.seconds, time.floor, time.gap)]
    parameters = json.dumps(time.parameters, separators=(" ", "=")).replace('"', "").strip("{}")
    nodes = time.nodes if len(time.nodes) <= 2 else [time.nodes[0], f"{len(time.nodes) - 1} more"]
    cells = [time.id, time.kind, *microseconds, time.bound_by, time.recipe, parameters, ", ".join(nodes)]
    return tables.row(cells)
