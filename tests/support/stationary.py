"""Small layers that directives give to `warpgroup_stationary`, which defaults choose only for many rows."""

import doccc
from tests.directives.support import directed
from tests.support.cases import Case, combined, convolution, linear

STATIONARY = "warpgroup_stationary"
HOPPER = {"target": "cuda", "arch": "sm_90a"}
PADDED = "pads=[1, 1, 1, 1]"
SLIDES, PLAIN = {"slides": True}, {"slides": False, "residual_stages": 0}


def stem(image, filters, window, attributes):
    weights = {"w": (filters, image[1], *window), "b": (filters,)}
    return Case(f"c = Conv<{attributes}>(x, w, b) y = Relu(c)", {"x": image}, weights)


def layers(batch):
    """Each with the parameters that it is given."""
    residual = "r = Add(c, t) y = Relu(r)"
    return {
        "several tiles of columns": (linear(batch * 150, 200, 136), {**PLAIN, "columns": 64}),
        "a residual": (linear(batch * 150, 72, 72, residual), {"residual_stages": 2, "groups": 2}),
        "normalized rows": (
            linear(batch * 90, 40, 40, "r = Add(c, t) y = LayerNormalization(r, scale)", scale=(40,)),
            {"residual_stages": 1},
        ),
        "strided windows": (convolution((batch, 16, 19, 21), 40, (3, 3), "strides=[2, 2]"), PLAIN),
        "sliding, with a residual": (
            convolution((batch, 64, 11, 13), 64, (3, 3), PADDED, residual),
            {**SLIDES, "groups": 2, "slabs": 2},
        ),
        "sliding, dilated, in several chunks": (
            convolution(
                (batch, 96, 15, 17), 24, (2, 4), "strides=[2, 1], dilations=[1, 3], pads=[0, 5, 1, 0]"
            ),
            SLIDES,
        ),
        "sliding, in joined groups": (
            convolution((batch, 64, 9, 8), 64, (3, 3), f"group=8, {PADDED}"),
            SLIDES,
        ),
        "a stem": (stem((batch, 3, 29, 31), 64, (7, 7), "strides=[2, 2], pads=[3, 3, 3, 3]"), SLIDES),
        "a grey stem": (stem((batch, 1, 17, 14), 20, (5, 4), "pads=[2, 0, 1, 3]"), SLIDES),
        "a stem with uneven strides": (stem((batch, 5, 40, 38), 32, (5, 8), "strides=[2, 3]"), PLAIN),
    }


def steered(batch, **options):
    """A library of all the layers in fp16, its inputs, and their answers."""
    cases = layers(batch)
    model, inputs, answers = combined({name: case for name, (case, _) in cases.items()})
    entries = [
        {"match": f"case{number}_c", "recipe": STATIONARY, "parameters": parameters}
        for number, (_, parameters) in enumerate(cases.values())
    ]
    schedule = directed(*entries)
    return doccc.compile(model, precision="fp16", schedule=schedule, **HOPPER, **options), inputs, answers
