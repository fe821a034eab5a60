"""Take new samples for the tile model on a Hopper GPU: tune some networks, and keep what was timed."""

import argparse
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import msgspec

from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles
from doccc.tuner.messages import Record
from models.harness.cases import Case
from models.harness.pool import pool_for
from models.tiles import samples
from models.tiles.samples import Sample
from models.zoo import networks

FITTED = ("resnet50:fp16:3", "segformer:fp16:2")
HELD_OUT = ("convnext:fp16:5", "swin:fp16:3")
_SPARE_SECONDS = 300  # for a build, besides its tuning
_MEASUREMENTS = """SELECT text, device, baseline, schedule, ratio
    FROM measurements JOIN regions ON region = id WHERE ratio IS NOT NULL"""


@dataclass(frozen=True)
class Tuning:
    case: Case
    folder: Path
    seconds: float
    jobs: int

    @property
    def store(self) -> Path:
        return self.case_folder / "tuning.sqlite"

    @property
    def case_folder(self) -> Path:
        return self.folder / str(self.case).replace(":", "-")

    def run(self) -> None:
        os.environ["DOCCC_CACHE_DIR"] = str(self.case_folder)
        source = networks.MODELS[self.case.model](self.case.batch)
        self.case.compile(*source, library=self.case.file("tuned.so"), jobs=self.jobs, tune=self.seconds)


def samples_in(store: Path, network: str) -> Iterator[Sample]:
    ratios: defaultdict[tuple[str, str, str], defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    with closing(sqlite3.connect(store)) as database:
        for text, device, baseline, schedule, ratio in database.execute(_MEASUREMENTS):
            ratios[text, device, baseline][schedule].append(ratio)
    for (text, device, baseline), own in ratios.items():
        timed = [(baseline, 1.0), *((schedule, round(median(each), 4)) for schedule, each in own.items())]
        records = [(msgspec.json.decode(schedule, type=Record), ratio) for schedule, ratio in timed]
        tiles = [(dict(r.parameters), ratio) for r, ratio in records if r.recipe == WarpgroupTiles.recipe]
        if records[0][0].recipe == WarpgroupTiles.recipe and len(tiles) > 1:
            yield Sample(network, device, network in HELD_OUT, text, tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="for which the networks take turns")
    seconds, names = parser.parse_args().seconds, (*FITTED, *HELD_OUT)
    with TemporaryDirectory() as folder, pool_for(len(names), None) as pool:
        tunings = [Tuning(Case.parse("cuda", name), Path(folder), seconds, pool.share) for name in names]
        for done in [pool.submit(pool.run, each, seconds + _SPARE_SECONDS) for each in tunings]:
            done.result()
        samples.write([sample for each in tunings for sample in samples_in(each.store, str(each.case))])
