"""The meaning of the IR, in NumPy. It folds constants, packs weights and checks the passes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from doccc.errors import InputError
from doccc.ir.addressing import Guard, evaluate, extents, stride, unravel
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Stream, Subview, blocks_in
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Holds, IndexValue, Load, Update
from doccc.ir.fourier import Fourier, as_fourier
from doccc.ir.index import Atom, Index, upper
from doccc.ir.kinds import Rows, as_rows
from doccc.ir.nests import Nest
from doccc.ir.operations import MEANINGS, Op, compute, identity
from doccc.ir.primitives import compute_rows
from doccc.ir.program import Loop, LoopKind, Program, Stmt, Tile
from doccc.ir.scatters import store_in_order
from doccc.ir.signature import Port
from doccc.ir.transform import flag_test, map_loads
from doccc.ir.traversal import postorder
from doccc.ir.types import Array

_BLOCK_POINTS = 1 << 20
# NumPy adds most sums' terms one by one, so a long sum would drift, and with it a folded constant.
_LONGEST_FLOAT32_SUM = 1 << 10


def run(
    program: Program, inputs: Sequence[Array], dims: Mapping[str, int] | None = None, seed: int = 0
) -> list[Array]:
    """The program's outputs. Named dimensions are read off the inputs unless they are given.

    It writes to the inputs that the program writes. State that is left out has its first values.
    """
    signature = program.signature
    if len(inputs) == len(signature.arguments):
        inputs = [*inputs, *map(first_values, signature.state)]
    if signature.is_random:
        inputs = [*inputs, np.array(seed, np.uint64)]
    values: dict[Atom, Any] = {dim: (dims or {}).get(dim.name) for dim in signature.dims}
    memory = dict(program.constants)
    for port, array in zip(signature.inputs, inputs, strict=True):
        memory[port.storage] = array
        values.update((s, n) for s, n in zip(port.shape, array.shape, strict=True) if isinstance(s, Atom))
    machine = Machine(memory, values, program.subviews)
    follow(program.steps, program, machine)
    for port in (port for port in signature.outputs if port.replaces):
        machine.view(replace(port.buffer, name=port.replaces))[...] = machine.view(port.buffer)
    return [machine.view(port.buffer) for port in signature.results]


def first_values(state: Port) -> Array:
    zeros = np.zeros(tuple(map(upper, state.shape)), state.dtype.numpy)
    return zeros if state.initial is None else state.initial.copy()


def follow(steps: Iterable[Step], program: Program, machine: "Machine") -> None:
    for step in steps:
        match step:
            case Block(regions):
                for region in (program.regions[position] for position in regions):
                    machine.forget(buffer for buffer in region.outputs if buffer.name not in program.mutable)
                    machine.execute(region.body)
                    machine.forget(buffer for buffer in region.buffers if buffer.is_private)
            case Stream(counter, count, body):
                inside = [program.regions[n] for block in blocks_in(body) for n in block.regions]
                for chunk in range(*machine.sizes([count])):
                    machine.values[counter] = chunk
                    for region in inside:
                        machine.execute(region.body)
                        machine.forget(buffer for buffer in region.buffers if buffer.is_private)
            case Repeat(counter, count, body, condition, trips):
                done, (limit,) = 0, machine.sizes([count])
                while done < limit and (condition is None or machine.view(condition).item()):
                    machine.values[counter] = done
                    follow(body, program, machine)
                    done += 1
                if trips:
                    machine.values[trips] = done
            case Branch(condition, then, otherwise):
                follow(then if machine.view(condition).item() else otherwise, program, machine)
            case Define(dim, scalar):
                machine.values[dim] = min(max(machine.view(scalar).item(), dim.low), dim.high)


def fold(nest: Nest, constants: Mapping[str, Array]) -> Array:
    """What a nest that reads only constants writes. A mere change of view copies nothing."""
    machine = Machine({read.buffer.name: constants[read.buffer.name] for read in nest.reads}, {})
    if nest.indices != nest.axes or nest.guard or nest.primitive or nest.update:
        machine.execute([nest])
        return machine.view(nest.buffer)
    shape = machine.sizes(extents(nest.axes))
    if math.prod(shape) <= _BLOCK_POINTS:
        return nest.buffer.dtype.round(_Points(machine, nest).result())
    nest = map_loads(nest, lambda access: _as_stored(access, constants[access.buffer.name]))
    if (view := _Points(machine, nest).as_view()) is not None:
        return view
    # Each step of the value, and each index, takes an array as large as the block.
    result = np.empty(shape, nest.buffer.dtype.numpy)
    for block in _blocks(shape):
        result[block] = nest.buffer.dtype.round(_Points(machine, nest, block).result())
    return result


def _as_stored(access: Load, array: Array) -> Expr:
    """The load in the array's own shape, if giving that the buffer's shape would copy all of it."""
    if array.flags.c_contiguous or array.shape == access.buffer.shape:
        return access
    buffer = replace(access.buffer, shape=array.shape)
    return Load(buffer, unravel(access.address, array.shape), access.guard, access.fill)


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cuts the leading axes until no piece has more than _BLOCK_POINTS."""
    cut = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= _BLOCK_POINTS)
    step = _BLOCK_POINTS // math.prod(shape[cut + 1 :])
    for outer in np.ndindex(shape[:cut]):
        for start in range(0, shape[cut], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[cut])))


class Machine:
    """Storage by name, and the values of the dimensions and of the enclosing loops' axes."""

    def __init__(
        self, memory: dict[str, Array], values: dict[Atom, Any], subviews: Iterable[Subview] = ()
    ) -> None:
        self.memory = memory
        self.values = values
        self._subviews = {subview.buffer.name: subview for subview in subviews}

    def forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.memory.pop(buffer.name, None)

    def sizes(self, shape: Iterable[Index]) -> tuple[int, ...]:
        return tuple(int(evaluate(size, self.values)) for size in shape)

    def view(self, buffer: Buffer) -> Array:
        shape = self.sizes(buffer.shape)
        if subview := self._subviews.get(buffer.name):
            start, size = self.sizes([subview.offset, buffer.size])
            return self.view(subview.base).reshape(-1)[start : start + size].reshape(shape)
        # A base inside a loop may have another size in each iteration.
        if buffer.name not in self.memory or self.memory[buffer.name].size != math.prod(shape):
            # NaN, so that an element read before it is written shows.
            poison = np.nan if buffer.dtype.is_float else 1
            self.memory[buffer.name] = np.full(shape, poison, buffer.dtype.numpy)
        self.memory[buffer.name] = array = self.memory[buffer.name].reshape(shape)  # copies at most once
        return array

    def execute(self, body: Iterable[Stmt]) -> None:
        for statement in body:
            if isinstance(statement, Loop) and _shares_out_primitive(statement):
                self.execute(statement.body)
            elif isinstance(statement, Loop):
                for step in self._steps(statement):
                    self.values[statement.axis] = step
                    self.execute(statement.body)
            elif isinstance(statement, Nest) and statement.update:
                self._update(statement, statement.update)
            else:
                _Points(self, statement.nest if isinstance(statement, Tile) else statement).store()

    def _steps(self, loop: Loop) -> Iterable[int]:
        steps = range(*self.sizes([loop.axis.extent]))
        if loop.only_if is None:
            return steps
        test = flag_test(loop.only_if)
        if loop.kind is LoopKind.CONDITIONAL:
            return takewhile(lambda _: _Points(self, test).result(), steps)
        flag = _Points(self, test).result().item()
        if loop.kind is LoopKind.CHOSEN:
            return [flag] if flag in steps else []
        return steps if flag else ()

    def _update(self, nest: Nest, update: Update) -> None:
        if nest.destination and nest.destination.name != nest.buffer.name:
            self.view(nest.buffer)[...] = self.view(nest.destination)
        if isinstance(update.old, Gather):
            _Points(self, nest).scatter(update, update.old)
        else:
            _Points(self, replace(nest, value=update.new)).store()


def _shares_out_primitive(loop: Loop) -> bool:
    """Whether the loop's steps together carry out one nest, which says nothing of their shares."""
    return all(isinstance(statement, Tile) and statement.body.primitive for statement in loop.body)


class _Points:
    """All points of one nest at once, or those in a block of its first axes.

    Arrays have one dimension for each axis, and broadcast.
    """

    def __init__(self, machine: Machine, nest: Nest, block: tuple[slice, ...] = ()) -> None:
        self.machine = machine
        self.nest = nest
        whole = machine.sizes(extents(nest.all_axes[len(block) :]))
        self.ranges = (*block, *(slice(0, size) for size in whole))
        self.shape = tuple(part.stop - part.start for part in self.ranges)

    @cached_property
    def values(self) -> dict[Atom, Any]:
        grid = np.ogrid[self.ranges] if self.ranges else ()
        return self.machine.values | dict(zip(self.nest.all_axes, grid, strict=True))

    def as_view(self) -> Array | None:
        """What the nest stores, if that is only another view of what it loads."""
        nest, node = self.nest, self.nest.value
        if (
            nest.over
            or not isinstance(node, Load)
            or node.guard
            or node.buffer.dtype is not nest.buffer.dtype
        ):
            return None
        view = self._strided(self.machine.view(node.buffer), node.indices)
        return None if view is None else np.broadcast_to(view, self.shape)

    def store(self) -> None:
        nest, target = self.nest, self.machine.view(self.nest.buffer)
        result = self.result()
        outer: Any = (Ellipsis, *[0] * len(nest.over))
        guard = tuple(condition for condition in nest.guard if not self._is_reduced(condition))
        chosen = np.broadcast_to(self._holds(guard)[outer], result.shape)
        where = tuple(np.broadcast_to(self._index(i)[outer], result.shape)[chosen] for i in nest.indices)
        _check_bounds(nest.buffer, where, target.shape)
        result = result[chosen]
        if nest.accumulates and nest.combiner:
            result = compute(nest.combiner, [target[where].astype(result.dtype), result], nest.value.dtype)
        if result.size:
            target[where] = nest.buffer.dtype.round(result if where else result[0])

    def scatter(self, update: Update, target: Gather) -> None:
        if 0 in self.shape:
            return
        indices = self._gathered_indices(target, self._evaluate(target.position))
        chosen = np.broadcast_to(self._holds(self.nest.guard) & self._evaluate(update.mask), self.shape)
        *where, values = (
            np.broadcast_to(x, self.shape)[chosen] for x in (*indices, self._evaluate(update.new))
        )
        array = self.machine.view(self.nest.buffer)
        _check_bounds(self.nest.buffer, where, array.shape)
        store_in_order(array, where, values, update)

    def result(self) -> Array:
        """The value to store at each point of the nest's own axes."""
        nest, rank = self.nest, len(self.nest.axes)
        if 0 in self.shape:
            empty = identity(nest.combiner, nest.value.dtype) if nest.combiner else 0
            return np.full(self.shape[:rank], empty, nest.value.dtype.numpy)
        if rows := as_rows(nest):
            return self._along_rows(rows)
        if nest.combiner is None:
            return np.broadcast_to(self._evaluate(nest.value), self.shape)
        if transform := as_fourier(nest):
            return self._transform(transform)
        if nest.sums_products:
            return self._contract()
        neutral = np.asarray(identity(nest.combiner, nest.value.dtype), nest.value.dtype.numpy)
        values = np.where(self._holds(nest.guard), self._evaluate(nest.value), neutral)
        dtype = np.float64 if self._is_long_sum else neutral.dtype
        with np.errstate(all="ignore"):
            combined = MEANINGS[nest.combiner].reduce(
                np.broadcast_to(values, self.shape), tuple(range(rank, len(self.shape))), dtype
            )
        return nest.value.dtype.round(combined)

    @property
    def _is_long_sum(self) -> bool:
        is_float_sum = self.nest.combiner is Op.ADD and self.nest.value.dtype.is_float
        return is_float_sum and math.prod(self.shape[len(self.nest.axes) :]) > _LONGEST_FLOAT32_SUM

    def _along_rows(self, rows: Rows) -> Array:
        shape = self.machine.sizes([rows.outer, rows.length, rows.inner])
        operand = self.machine.view(rows.operand.buffer).reshape(shape).astype(rows.operand.dtype.numpy)
        result = compute_rows(rows.function, operand.swapaxes(1, 2), self.nest.buffer.dtype)
        return result.swapaxes(1, 2)[:, : self.shape[1]]

    def _contract(self) -> Array:
        """A sum of products, without making all the products at once."""
        nest, rank = self.nest, len(self.nest.axes)
        operands: list[Any] = []
        used: set[int] = set()
        for factor in nest.value.operands:
            array = self._evaluate(factor)
            if nest.multiply:
                array = nest.multiply.round(array).astype(array.dtype)
            if nest.guard:
                array = np.where(self._holds(nest.guard), array, array.dtype.type(0))
            labels = [d for d, size in enumerate(array.shape) if size != 1]
            if self._is_long_sum or nest.multiplies_bytes:  # float64 holds bytes' sums exactly
                array = array.astype(np.float64)
            operands += [array.squeeze(), labels]
            used.update(labels)
        with np.errstate(all="ignore"):
            sums = np.asarray(np.einsum(*operands, [d for d in range(rank) if d in used], optimize=True))
        if (repeats := np.prod([self.shape[d] for d in range(rank, len(self.shape)) if d not in used])) != 1:
            sums = sums * sums.dtype.type(repeats)
        sums = nest.value.dtype.round(sums.astype(np.int64) if nest.multiplies_bytes else sums)
        sums = np.reshape(sums, [self.shape[d] if d in used else 1 for d in range(rank)])
        return np.broadcast_to(sums, self.shape[:rank])

    def _transform(self, transform: Fourier) -> Array:
        """A Fourier transform, in float64. The samples are put in the order of their times first."""
        rank, length = len(self.nest.axes), transform.length
        real, imag, _ = np.broadcast_arrays(
            *map(self._evaluate, transform.sample), self._index(transform.time)
        )
        rows = real.shape[:rank]
        samples = np.zeros((*rows, length), np.complex128)
        order = self._index(transform.time).ravel()
        samples.real[..., order], samples.imag[..., order] = real.reshape(*rows, -1), imag.reshape(*rows, -1)
        with np.errstate(all="ignore"):
            spectrum = np.fft.fft(samples)
        part = spectrum.real if transform.part is Op.FOURIER_REAL else spectrum.imag
        frequencies = self._index(transform.frequency)
        chosen = np.take_along_axis(part, frequencies.reshape(*frequencies.shape[:rank], 1), -1)
        return np.broadcast_to(transform.dtype.round(chosen[..., 0]), self.shape[:rank])

    def _is_reduced(self, index: Index) -> bool:
        return any(stride(index, axis) != 0 for axis in self.nest.over)

    def _ranked(self, value: Any) -> Array:
        array = np.asarray(value)
        return array if array.ndim else array.reshape((1,) * len(self.shape))

    def _index(self, index: Index) -> Array:
        return self._ranked(evaluate(index, self.values))

    def _holds(self, guard: Guard) -> Array:
        result = self._ranked(True)
        for condition in guard:
            result = result & (self._index(condition) >= 0)
        return np.asarray(result)

    def _evaluate(self, root: Expr) -> Array:
        results: dict[Expr, Array] = {}
        for node in postorder(root):
            match node:
                case Const():
                    result = np.asarray(node.value, node.dtype.numpy)
                case IndexValue():
                    result = self._index(node.index).astype(np.int64)
                case Holds():
                    result = self._holds(node.guard)
                case Apply():
                    result = compute(node.op, [results[operand] for operand in node.operands], node.dtype)
                case Load():
                    result = self._load(node)
                case Gather():
                    result = self._gather(node, results[node.position])
            results[node] = self._ranked(result)
        return results[root]

    def _load(self, node: Load) -> Array:
        array = self.machine.view(node.buffer)
        guard = node.guard + self.nest.guard
        elements = None if guard else self._strided(array, node.indices)
        if elements is None:
            elements = self._take(node.buffer, [self._index(i) for i in node.indices], self._holds(guard))
        values = elements.astype(node.dtype.numpy, copy=False)
        if not node.guard:
            return values
        return np.where(self._holds(node.guard), values, np.asarray(node.fill.value, values.dtype))

    def _gather(self, node: Gather, position: Array) -> Array:
        indices = self._gathered_indices(node, position)
        return self._take(node.buffer, indices, self._holds(self.nest.guard)).astype(node.dtype.numpy)

    def _gathered_indices(self, node: Gather, position: Array) -> list[Array]:
        active = self._holds(self.nest.guard)
        limit, step = self.machine.sizes([node.limit, node.step])
        if (active & ((position < 0) | (position >= limit))).any():
            raise InputError(f"a gather index is outside its table of {limit}")
        indices = [self._index(index) for index in node.indices]
        indices[node.dimension] = indices[node.dimension] + position * step
        return indices

    def _take(self, buffer: Buffer, indices: list[Array], active: Array) -> Array:
        array = self.machine.view(buffer)
        if not active.all():
            indices = [np.where(active, index, 0) for index in indices]
        if not active.any():
            return np.zeros(active.shape, array.dtype)
        _check_bounds(buffer, indices, array.shape)
        return np.asarray(array[tuple(indices)])

    def _strided(self, array: Array, indices: tuple[Index, ...]) -> Array | None:
        """The load as a view, if it is affine and in bounds."""
        axes = self.nest.all_axes
        strides = [[stride(index, axis) for axis in axes] for index in indices]
        if not indices or any(step is None for row in strides for step in row):
            return None
        steps = np.array([self.machine.sizes(s for s in row if s is not None) for row in strides], np.int64)
        origin = self.machine.values | {a: part.start for a, part in zip(axes, self.ranges, strict=True)}
        first = np.array([evaluate(index, origin) for index in indices])
        reach = steps * (np.array(self.shape, np.int64) - 1)
        lowest, highest = first + reach.clip(max=0).sum(1), first + reach.clip(min=0).sum(1)
        if (lowest < 0).any() or (highest >= array.shape).any():
            return None
        shape = [size if steps[:, d].any() else 1 for d, size in enumerate(self.shape)]
        corner = array[tuple(slice(start, None) for start in first)]
        # Through plain integers, since `as_strided` does not know bfloat16.
        bits = as_strided(corner.view(f"u{array.itemsize}"), shape, array.strides @ steps, writeable=False)
        return bits.view(array.dtype)


def _check_bounds(buffer: Buffer, indices: Sequence[Array], shape: tuple[int, ...]) -> None:
    for index, size in zip(indices, shape, strict=True):
        if index.size and (index.min() < 0 or index.max() >= size):
            raise IndexError(f"an access to {buffer.name} is out of bounds")
