"""The proxy benchmark: a program that stands in for a model while its schedules are timed.

It has the model's regions in the model's order, each reading what it reads in the model, but its weights are
made up. A region that is timed there finds its weights as cold, and its inputs as warm, as it will in use.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Dim, upper
from doccc.ir.parser import parse
from doccc.ir.program import Program, Region
from doccc.ir.signature import Port, Signature
from doccc.ir.transform import replace_buffers_in
from doccc.ir.types import Array, DType
from doccc.tuner.messages import Request
from doccc.tuner.noise import noise
from doccc.tuner.request import with_dim_names
from doccc.tuner.workload import Workload, points_of, read_region

# A region's repeats are left out once there are many, or once their weights overflow any cache. More of them
# would only make each trial slower.
_REPEATED_BYTES = 128 << 20
_MOST_REPEATS = 16


@dataclass(frozen=True)
class Instance:
    """One run of a workload in the benchmark. It is plain data, which can be sent to another process.

    `buffers` and `dims` give each of the region's buffers and dimensions a number. Instances that use the
    same number share that buffer or dimension. A constant has no number.
    """

    text: str
    buffers: tuple[int | None, ...]
    dims: tuple[int, ...]


def instances_of(request: Request, workloads: Sequence[Workload]) -> list[Instance]:
    """`workloads` are those of the request's regions."""
    instances: list[Instance] = []
    counts: dict[str, int] = {}
    dims: dict[object, int] = {}
    repeated_bytes = 0
    for use in request.program:
        workload = workloads[use.region]
        count = counts[workload.hash] = counts.get(workload.hash, 0) + 1
        if workload.refusal:
            continue
        if count > 1:
            if count > _MOST_REPEATS or repeated_bytes > _REPEATED_BYTES:
                continue
            repeated_bytes += sum(b.most_bytes for b in workload.region.inputs if b.space is Space.CONSTANT)
        buffers = tuple(None if origin is None else use.buffers[origin] for origin in workload.origins)
        own_dims = []
        for number, dim in zip(use.dims, workload.signature.all_dims, strict=True):
            # A request may give one number to dimensions whose ranges differ, and those must stay apart.
            identity = (number, dim.low, dim.high, dim in workload.signature.inner_dims)
            own_dims.append(dims.setdefault(identity, len(dims)))
        instances.append(Instance(workload.text, buffers, tuple(own_dims)))
    return instances


def memory_bytes(instances: Sequence[Instance]) -> int:
    """What all of the instances' buffers take, if none shares its memory."""
    return sum(b.most_bytes for instance in instances for b in read_region(instance.text).regions[0].buffers)


def instance_of_output(name: str) -> int:
    """The position of the instance that writes a buffer, which `joined_program` puts in its name."""
    return int(name.removeprefix("s").partition("_")[0])


def benchmark_points(instances: Sequence[Instance]) -> list[dict[Dim, int]]:
    """The sizes at which the benchmark is run."""
    signatures = [instance_program(instance.text, instance.dims).signature for instance in instances]
    dims = dict.fromkeys(dim for signature in signatures for dim in signature.all_dims)
    inner = {dim for signature in signatures for dim in signature.inner_dims}
    outer = tuple(dim for dim in dims if dim not in inner)
    return points_of(Signature(outer, (), (), tuple(dim for dim in dims if dim in inner)))


@lru_cache(maxsize=4096)
def instance_program(text: str, dims: tuple[int, ...]) -> Program:
    """An instance's region, over the proxy benchmark's dimensions."""
    return parse(with_dim_names(text, {f"d{position}": f"d{n}" for position, n in enumerate(dims)}))


def joined_program(instances: Sequence[Instance]) -> Program:
    """Each region reads what the earlier ones wrote. Whatever none of them wrote is an input."""
    known: dict[object, Buffer] = {}
    inputs: list[Buffer] = []
    unread: dict[str, Buffer] = {}
    regions, constants = [], {}
    for position, instance in enumerate(instances):
        (region,) = instance_program(instance.text, instance.dims).regions
        names: dict[str, Buffer] = {}
        for number, buffer in zip(instance.buffers, region.parameters, strict=True):
            own = replace(buffer, name=f"s{position}_{buffer.name}")
            key = (number, buffer.size, buffer.dtype)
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
    dims = tuple(benchmark_points(instances)[0])
    return Program(_signature(dims, inputs, unread.values()), tuple(regions), constants)


def apart(joined: Program, scheduled: Program, checked: Collection[int]) -> Program:
    """The kernels of `scheduled`, with each region reading inputs of the program and not earlier results.

    A wrong result then shows in its own region alone. The program's outputs are those of the regions in
    `checked`, and its inputs do not depend on the schedules.
    """
    inputs: dict[object, Buffer] = {}
    regions = []
    for region, kernels in zip(joined.regions, scheduled.regions, strict=True):
        names = {}
        for order, buffer in enumerate(b for b in region.inputs if b.space is Space.GLOBAL):
            fresh = replace(buffer, name=f"given{len(inputs)}")
            names[buffer.name] = inputs.setdefault((order, buffer.size, buffer.dtype), fresh)
        regions.append(Region(replace_buffers_in(kernels.body, names)))
    outputs = (buffer for position in sorted(checked) for buffer in joined.regions[position].outputs)
    signature = _signature(joined.signature.dims, inputs.values(), outputs)
    return replace(scheduled, signature=signature, regions=tuple(regions))


def _signature(dims: tuple[Dim, ...], inputs: Iterable[Buffer], outputs: Iterable[Buffer]) -> Signature:
    """A library learns its sizes from its inputs' shapes, so each dimension gets an input for just that."""

    def ports(buffers: Iterable[Buffer]) -> tuple[Port, ...]:
        return tuple(
            Port(b.name, b.shape, DType.F32 if b.dtype is DType.TF32 else b.dtype, b.name) for b in buffers
        )

    size_inputs = [Buffer(f"size_{dim.name}", (dim,), DType.U8) for dim in dims]
    return Signature(dims, ports([*size_inputs, *inputs]), ports(outputs))


def _weights(region: Region, buffer: Buffer, name: str) -> Array:
    """Random weights, scaled so that a contraction's result is about as large as its other factor."""
    reading = (nest for nest in region.nests if any(read.buffer.name == buffer.name for read in nest.reads))
    depth = max(upper(volume(nest.over)) for nest in reading)
    return noise(name, upper(buffer.size), buffer.dtype.numpy, 1 / math.sqrt(max(depth, 1)))
