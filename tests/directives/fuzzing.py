"""Random schedules that the recipes accept. For many more than the tests try:

python -m tests.directives.fuzzing TARGET ARCH PRECISION FIRST_SEED COUNT [--build-only]
"""

import random
import sys
from contextlib import nullcontext
from dataclasses import replace

import doccc
from doccc.backend_cpu import backend as cpu
from doccc.backend_cpu.chip import chips_for
from doccc.backend_cuda import recipes as cuda
from doccc.backend_cuda.chip import chip_named
from doccc.frontend import import_model
from doccc.options import ImportOptions, Options
from doccc.schedule.recipe import matches
from tests.backend_cpu.cases import EVERYTHING
from tests.support.cases import combined, errors_over
from tests.support.planning import canonical

TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.5e-2}
NUMBERS = (
    -1,
    0,
    1,
    1,
    2,
    2,
    3,
    4,
    4,
    5,
    6,
    7,
    8,
    12,
    13,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    160,
    256,
    1024,
    1 << 40,
)
LIMITS = (0, 0, 0, 24, 25, 40, 64, 100, 128, 255)


def regions_of(model, target, arch, precision):
    return canonical(import_model(model, None, ImportOptions()), Options(target, precision, (arch,))).regions


def problems_of(region, target, arch):
    """The problem of each recipe that takes the region."""
    chip, recipes = (
        (chip_named(arch), cuda.RECIPES) if target == "cuda" else (chips_for((arch,))[0], cpu.RECIPES)
    )
    return dict(matches(recipes, region, chip))


def random_record(region, target, arch, draw):
    """A walk from one of the recipe's own records, changing one parameter at a time where that is legal."""
    problems = problems_of(region, target, arch)
    recipes = list(problems)
    records = (
        record
        for recipe in [draw.choice(recipes), *recipes]
        for record in recipe.candidates(problems[recipe])
    )
    record = next(record for record in records if not record.why_illegal(problems[type(record)]))
    for _ in range(60):
        name, old = draw.choice([*record.parameters.items(), ("max_registers", 0)])
        if name == "max_registers":
            new = draw.choice(LIMITS) if target == "cuda" else 0
        elif isinstance(old, tuple):
            new = tuple(draw.choice((size, draw.choice(NUMBERS))) for size in old)
        else:
            new = draw.random() < 0.5 if isinstance(old, bool) else draw.choice(NUMBERS)
        changed = replace(record, **{name: new})
        record = record if changed.why_illegal(problems[type(record)]) else changed
    return record


def randomly_scheduled(cases, target, arch, precision, seed):
    """The library, its inputs and their answers."""
    model, inputs, answers = combined(cases)
    draw = random.Random(seed)
    records = [random_record(r, target, arch, draw) for r in regions_of(model, target, arch, precision)]
    entries = [
        {
            "match": "*",
            "part": part,
            "recipe": record.recipe,
            "parameters": record.parameters,
            "max_registers": {"cuda": record.max_registers},
        }
        for part, record in enumerate(records)
    ]
    library = doccc.compile(
        model, target=target, arch=arch, precision=precision, schedule={"region": entries}
    )
    return library, inputs, answers


def main(target, arch, precision, first, count, build_only=None):
    from tests.backend_cuda.host import cuda_device

    with cuda_device() if target == "cuda" and not build_only else nullcontext():
        for seed in range(int(first), int(first) + int(count)):
            cases = dict(random.Random(seed).sample(list(EVERYTHING.items()), 5))
            try:
                library, inputs, answers = randomly_scheduled(cases, target, arch, precision, seed)
                wrong = {} if build_only else errors_over(TOLERANCES[precision], library(*inputs), answers)
            except doccc.Error as error:
                wrong = str(error)
            print(seed, wrong or "right", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
