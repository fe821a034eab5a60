"""A stand-in for a model: its regions, in its order and joined as in it, over made-up weights.

A region that is timed there finds its weights as cold, and its inputs as warm, as it does in the model.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Dim, upper
from doccc.ir.parser import parse
from doccc.ir.program import Port, Program, Region, Signature
from doccc.ir.transform import replace_buffers_in
from doccc.ir.types import Array, DType
from doccc.tuner.messages import Request
from doccc.tuner.noise import noise
from doccc.tuner.request import with_dim_names
from doccc.tuner.subject import Subject, points_of, read_region

# Repeats of a region are left out once their weights are more than any cache holds, or they are many.
_REPEATED_BYTES = 128 << 20
_MOST_REPEATS = 16


@dataclass(frozen=True)
class Scene:
    """One run of a region. It is plain data, which can be sent to another process.

    `buffers` and `dims` number its own across the rehearsal. A constant has no number.
    """

    text: str
    buffers: tuple[int | None, ...]
    dims: tuple[int, ...]


def scenes_of(request: Request, subjects: Sequence[Subject]) -> list[Scene]:
    """`subjects` are those of the request's regions."""
    scenes: list[Scene] = []
    counts: dict[str, int] = {}
    dims: dict[object, int] = {}
    repeated = 0
    for use in request.program:
        subject = subjects[use.region]
        count = counts[subject.hash] = counts.get(subject.hash, 0) + 1
        if subject.refusal or count > _MOST_REPEATS or (count > 1 and repeated > _REPEATED_BYTES):
            continue
        if count > 1:
            repeated += sum(b.most_bytes for b in subject.region.inputs if b.space is Space.CONSTANT)
        buffers = tuple(None if origin is None else use.buffers[origin] for origin in subject.origins)
        # A request may give one number to dimensions that differ, and those must stay apart.
        pairs = zip(use.dims, subject.signature.all_dims, strict=True)
        ranges = ((n, dim.low, dim.high, dim in subject.signature.inner_dims) for n, dim in pairs)
        scenes.append(
            Scene(subject.text, buffers, tuple(dims.setdefault(each, len(dims)) for each in ranges))
        )
    return scenes


def memory_bytes(scenes: Sequence[Scene]) -> int:
    """What all of the scenes' buffers take, if none shares its memory."""
    return sum(b.most_bytes for scene in scenes for b in read_region(scene.text).regions[0].buffers)


def scene_of_output(name: str) -> int:
    return int(name.removeprefix("s").partition("_")[0])


def rehearsed_points(scenes: Sequence[Scene]) -> list[dict[Dim, int]]:
    signatures = [staged(scene.text, scene.dims).signature for scene in scenes]
    dims = dict.fromkeys(dim for signature in signatures for dim in signature.all_dims)
    inner = {dim for signature in signatures for dim in signature.inner_dims}
    outer = tuple(dim for dim in dims if dim not in inner)
    return points_of(Signature(outer, (), (), tuple(dim for dim in dims if dim in inner)))


@lru_cache(maxsize=4096)
def staged(text: str, dims: tuple[int, ...]) -> Program:
    """A scene's region, over the rehearsal's dimensions."""
    return parse(with_dim_names(text, {f"d{position}": f"d{n}" for position, n in enumerate(dims)}))


def joined_program(scenes: Sequence[Scene]) -> Program:
    """Each region reads what the earlier ones wrote. Whatever none of them wrote is an input."""
    known: dict[object, Buffer] = {}
    inputs: list[Buffer] = []
    unread: dict[str, Buffer] = {}
    regions, constants = [], {}
    for position, scene in enumerate(scenes):
        (region,) = staged(scene.text, scene.dims).regions
        names: dict[str, Buffer] = {}
        for number, buffer in zip(scene.buffers, region.parameters, strict=True):
            own, key = replace(buffer, name=f"s{position}_{buffer.name}"), (number, buffer.size, buffer.dtype)
            if buffer.space is Space.CONSTANT:
                constants[own.name] = _weights(region, buffer, own.name)
            elif buffer in region.outputs:
                known[key] = unread[own.name] = own
            elif key in known and known[key] not in names.values():
                own = known[key]
                unread.pop(own.name, None)
            else:
                known[key] = own
                inputs.append(own)
            names[buffer.name] = own
        regions.append(Region(replace_buffers_in(region.body, names)))
    dims = tuple(rehearsed_points(scenes)[0])
    return Program(_signature(dims, inputs, unread.values()), tuple(regions), constants)


def apart(joined: Program, scheduled: Program, shown: Collection[int]) -> Program:
    """The kernels of `scheduled`, each on inputs of the program, so that a wrong result does not spread.

    Its outputs are those of the regions `shown`. Its inputs do not depend on the schedules.
    """
    inputs: dict[object, Buffer] = {}
    regions = []
    for region, kernels in zip(joined.regions, scheduled.regions, strict=True):
        names = {}
        for order, buffer in enumerate(b for b in region.inputs if b.space is Space.GLOBAL):
            fresh = replace(buffer, name=f"given{len(inputs)}")
            names[buffer.name] = inputs.setdefault((order, buffer.size, buffer.dtype), fresh)
        regions.append(Region(replace_buffers_in(kernels.body, names)))
    outputs = (buffer for position in sorted(shown) for buffer in joined.regions[position].outputs)
    signature = _signature(joined.signature.dims, inputs.values(), outputs)
    return replace(scheduled, signature=signature, regions=tuple(regions))


def _signature(dims: tuple[Dim, ...], inputs: Iterable[Buffer], outputs: Iterable[Buffer]) -> Signature:
    """Each dimension also has an input of its own, which only tells its size."""

    def ports(buffers: Iterable[Buffer]) -> tuple[Port, ...]:
        return tuple(
            Port(b.name, b.shape, DType.F32 if b.dtype is DType.TF32 else b.dtype, b.name) for b in buffers
        )

    rulers = [Buffer(f"size_{dim.name}", (dim,), DType.U8) for dim in dims]
    return Signature(dims, ports([*rulers, *inputs]), ports(outputs))


def _weights(region: Region, buffer: Buffer, name: str) -> Array:
    """Scaled so that a sum of their products is about as large as its other factor."""
    reading = (nest for nest in region.nests if any(read.buffer.name == buffer.name for read in nest.reads))
    depth = max(upper(volume(nest.over)) for nest in reading)
    return noise(name, upper(buffer.size), buffer.dtype.numpy, 1 / math.sqrt(max(depth, 1)))
