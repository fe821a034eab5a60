"""Prints one parallel loop as the function that runs one of its steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.groups import Group, groups_of
from doccc.backend_cpu.emit.microkernels import print_tile
from doccc.backend_cpu.emit.nests import GroupPrinter
from doccc.backend_cpu.emit.reuse import keys_of, shared_start
from doccc.backend_cpu.emit.scalars import scalar
from doccc.backend_cpu.emit.scope import Scope
from doccc.codegen.c_text import C_TYPES
from doccc.codegen.faults import Test
from doccc.codegen.launches import Kernel
from doccc.codegen.primitives import microkernel_call
from doccc.ir.expr import Buffer, Load
from doccc.ir.index import Axis, Dim, Index, ceil_div, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile

_ALIGNMENT = 64
_ACCUMULATORS = 4
_LARGEST_VARIABLE = 64  # bytes of a local that is no part of the scratch, so that it can be in registers


@dataclass(frozen=True)
class KernelSource:
    symbol: str
    text: str
    scratch_bytes: int
    tests: tuple[Test, ...]


@dataclass(frozen=True)
class _Pointer:
    name: str
    c_type: str
    value: str


@dataclass(frozen=True)
class _Serial:
    axis: Axis
    body: list["_Step"]
    only_if: Load | None
    kind: LoopKind


_Step = Group | Tile | _Serial


def print_kernel(kernel: Kernel, dims: Mapping[Dim, int], chip: Chip) -> KernelSource:
    step, runs_loops = kernel.loop.axis, kernel.schedule.runs_loops
    shared = () if runs_loops else shared_start(kernel.loop)
    accumulators = _ACCUMULATORS if runs_loops else 1  # Other recipes split their own sums.
    start, rest = (_grouped(part, chip, accumulators) for part in (shared, kernel.loop.body[len(shared) :]))
    in_memory = {buffer.name for buffer in kernel.parameters} | set(_read_from_memory([*start, *rest]))
    symbol = f"{kernel.name}_{chip.level}"
    body = Scope(dims)
    if start:
        with body.block(f"if ({_differs(body, step, keys_of(shared, step))})") as inner:
            _print(inner, start, in_memory, chip)
    _print(body, rest, in_memory, chip)

    private = [buffer for buffer in kernel.region.buffers if buffer.is_private and buffer.name in in_memory]
    variables = [buffer for buffer in private if runs_loops and buffer.most_bytes <= _LARGEST_VARIABLE]
    pointers, scratch_bytes = _pointers(kernel, [buffer for buffer in private if buffer not in variables])
    parameters = f"void* const* arguments, const int64_t* dims, int64_t {step.name}, int64_t previous"
    file = Scope(dims)
    if runs_loops:
        call = _print_unaliased(file, f"{symbol}_loops", step, pointers, variables, body)
    with file.block(f"void {symbol}({parameters}, char* scratch, int* fault)") as function:
        for pointer in pointers:
            function.line(f"const auto {pointer.name} = {pointer.value};")
        function.lines += [call] if runs_loops else body.lines
    return KernelSource(symbol, "\n".join(file.lines) + "\n", scratch_bytes, body.fault_words.tests)


def _pointers(kernel: Kernel, in_scratch: Sequence[Buffer]) -> tuple[list[_Pointer], int]:
    """The kernel's buffers, and the bytes of scratch that they take."""
    pointers, scratch_bytes = [], 0
    for position, buffer in enumerate(kernel.parameters):
        c_type = f"{'' if buffer in kernel.region.outputs else 'const '}{C_TYPES[buffer.dtype]}*"
        pointers.append(_Pointer(buffer.name, c_type, f"static_cast<{c_type}>(arguments[{position}])"))
    for buffer in in_scratch:
        c_type = f"{C_TYPES[buffer.dtype]}*"
        pointers.append(
            _Pointer(buffer.name, c_type, f"reinterpret_cast<{c_type}>(scratch + {scratch_bytes})")
        )
        scratch_bytes += ceil_div(buffer.most_bytes, _ALIGNMENT) * _ALIGNMENT
    return pointers, scratch_bytes


def _print_unaliased(
    file: Scope, name: str, step: Axis, pointers: Sequence[_Pointer], variables: Sequence[Buffer], body: Scope
) -> str:
    """Prints the body as a function of its own, and gives the call.

    Scalar loops keep their values in registers only if the C++ compiler knows that no buffers overlap, and it
    takes that from parameters alone.
    """
    types = {pointer.name: pointer.c_type for pointer in pointers} | {
        "dims": "const int64_t*",
        "fault": "int*",
    }
    parameters = "".join(f"{c_type} __restrict {own}, " for own, c_type in types.items())
    with file.block(f"static void {name}({parameters}int64_t {step.name})") as function:
        for buffer in variables:
            function.line(f"{C_TYPES[buffer.dtype]} {buffer.name}[{upper(buffer.size)}] = {{}};")
        function.lines += body.lines
    return f"{name}({', '.join((*types, step.name))});"


def _differs(scope: Scope, step: Axis, keys: Sequence[Index]) -> str:
    """Whether the thread has run no step of this launch yet, or its last had other keys."""
    earlier = {step: Axis("previous", step.extent)}
    tests = (f"{scope.index(key)} != {scope.index(substitute(key, earlier))}" for key in keys)
    return " || ".join(["previous < 0", *tests])


def _grouped(body: Sequence[Stmt], chip: Chip, accumulators: int) -> list[_Step]:
    steps: list[_Step] = []
    for _, run in groupby(body, type):
        statements = list(run)
        steps += groups_of((nest for nest in statements if isinstance(nest, Nest)), chip, accumulators)
        steps += [tile for tile in statements if isinstance(tile, Tile)]
        loops = (loop for loop in statements if isinstance(loop, Loop))
        steps += [
            _Serial(loop.axis, _grouped(loop.body, chip, accumulators), loop.only_if, loop.kind)
            for loop in loops
        ]
    return steps


def _read_from_memory(steps: Sequence[_Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, _Serial):
            if step.only_if:
                yield step.only_if.buffer.name
            yield from _read_from_memory(step.body)
        elif isinstance(step, Tile):
            yield from (access.buffer.name for access in (step.nest, *step.nest.reads))
            yield from (buffer.name for buffer in step.scratch)
        else:
            at_hand: set[str] = set()
            for nest in step.nests:
                yield from {read.buffer.name for read in nest.reads} - at_hand
                yield from [nest.buffer.name] * nest.accumulates
                at_hand.add(nest.buffer.name)


def _nests_of(steps: Sequence[_Step]) -> Iterator[Nest]:
    return (nest for step in steps if isinstance(step, Group) for nest in step.nests)


def _print(
    scope: Scope,
    steps: Sequence[_Step],
    in_memory: set[str],
    chip: Chip,
    before: Sequence[Nest] = (),
    afterwards: Sequence[Nest] = (),
) -> None:
    for position, step in enumerate(steps):
        earlier = [*before, *_nests_of(steps[:position])]
        later = [*_nests_of(steps[position + 1 :]), *afterwards]
        if isinstance(step, _Serial) and step.only_if and step.kind is LoopKind.CHOSEN:
            with scope.block("") as test:
                test.line(f"const int64_t {step.axis} = {scalar(test, step.only_if)};")
                with test.block(f"if ({step.axis} >= 0)", [step.axis]) as taken:
                    _print(taken, step.body, in_memory, chip)
        elif isinstance(step, _Serial) and step.only_if and step.kind is LoopKind.CONDITIONAL:
            with scope.loop(step.axis, step.axis.extent) as body:
                body.line(f"if ({scalar(body, step.only_if)} == 0) break;")
                _print(body, step.body, in_memory, chip)
                if count := len(body.fault_words.tests):
                    faulted = f"doccc::has_faulted(fault, {count})"
                    body.line(f"if (doccc::is_time_to_poll({step.axis}) && {faulted}) break;")
        elif isinstance(step, _Serial) and step.only_if:
            with scope.block("") as test, test.block(f"if ({scalar(test, step.only_if)} != 0)") as taken:
                _print(taken, [replace(step, only_if=None)], in_memory, chip)
        elif isinstance(step, _Serial):
            with scope.loop(step.axis, step.axis.extent) as body:
                _print(body, step.body, in_memory, chip, earlier, later)
        elif isinstance(step, Tile) and step.nest.primitive:
            scope.line(microkernel_call(step, scope.index, [buffer.name for buffer in step.scratch]))
        elif isinstance(step, Tile):
            print_tile(scope, step, earlier, later, chip)
        else:
            GroupPrinter(step, in_memory, chip).print(scope)
