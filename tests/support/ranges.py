"""A model with named dimensions, and which of its variants run at a size."""

from doccc.ir.buckets import lies_within
from tests.directives.support import named_model

RANGES = {"batch": (1, 32), "length": (1, 512)}


def wide(batch="batch", length="length"):
    return named_model(
        f"(float[{batch}, {length}, 64] x) => (y)",
        "a = MatMul(x, first) t = Tanh(a) y = MatMul(t, second)",
        first=(64, 2048),
        second=(2048, 512),
    )


def running(plan, **sizes):
    """Each region's variants whose ranges hold these sizes."""
    point = {dim: sizes[dim.name] for dim in plan.program.signature.dims}
    return [[variant for variant in own if lies_within(point, variant.sizes)] for own in plan.variants]
