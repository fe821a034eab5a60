"""The functions that take a call's leaves to a library's ports, and its outputs to a result."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from doccc.dispatch.script import Script, in_tuple
from doccc.frontend.numpy.inputs import ArrayPort, NumberPort
from doccc.frontend.numpy.results import Argument, Choice, Output
from doccc.frontend.numpy.surroundings import rebuilt
from doccc.frontend.numpy.values import dtype_of
from doccc.runtime.library import ffi

Addressing = Callable[[Script, str], str]
"""Gives the expression for the address of an array's data."""

_FIRST_FIELDS = ffi.cast("uintptr_t *", object.__basicsize__)  # of all objects, by their addresses in words
BYTES_OFFSET = bytes.__basicsize__ - 1  # from the `id` of a bytes object to its contents


def on_host(script: Script, array: str) -> str:
    """What `PyArray_DATA` reads: the first field of an array. `array.ctypes.data` is far slower."""
    return f"{script.constant(_FIRST_FIELDS)}[id({array}) >> 3]"


def on_gpu(script: Script, array: str) -> str:
    return f"{array}.data.ptr"


def host_address(array: Any) -> int:
    address: int = _FIRST_FIELDS[id(array) >> 3]
    return address


class Numbers:
    """A call's numbers lie in one C struct. `packed(leaves)` gives its bytes, and `offsets` is by leaf."""

    def __init__(self, ports: Sequence[ArrayPort | NumberPort], leaves: Sequence[Any]) -> None:
        self.offsets: dict[int, int] = {}
        layout, fields = "", []
        for leaf in (port.leaf for port in ports if isinstance(port, NumberPort)):
            dtype = dtype_of(leaves[leaf])
            code, parts = (
                (dtype.char.lower(), [".real", ".imag"]) if dtype.kind == "c" else (dtype.char, [""])
            )
            self.offsets[leaf] = struct.calcsize(f"{layout}0{code}")
            layout += code * len(parts)
            fields += [f"leaves[{leaf}]{part}" for part in parts]
        script = Script("leaves")
        self.packed = script.returning(f"{script.constant(struct.Struct(layout).pack)}{in_tuple(fields)}")


def addresser(
    ports: Sequence[ArrayPort | NumberPort], numbers: Numbers, output_count: int, address: Addressing
) -> Callable[[Sequence[Any], int, Sequence[Any]], tuple[Sequence[int], Sequence[int]]]:
    """The addresses of all inputs and outputs, from the leaves, the numbers' address and the outputs."""
    script = Script("leaves", "numbers", "outputs")

    def input_address(port: ArrayPort | NumberPort) -> str:
        if isinstance(port, NumberPort):
            return f"numbers + {numbers.offsets[port.leaf]}"
        start = address(script, f"leaves[{port.leaves[0]}]")
        return f"{start} + {port.offset}" if port.offset else start

    outputs = (address(script, f"outputs[{position}]") for position in range(output_count))
    return script.returning(f"{in_tuple(map(input_address, ports))}, {in_tuple(outputs)}")


def assembler(result: Any) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """The function's result, from the leaves and the outputs."""
    script = Script("leaves", "outputs")
    return script.returning(_expression(script, result))


def _expression(script: Script, result: Any) -> str:
    if isinstance(result, tuple | list | dict):
        parts = result.values() if isinstance(result, dict) else result
        items = in_tuple(_expression(script, part) for part in parts)
        return items if type(result) is tuple else f"{script.constant(partial(rebuilt, result))}({items})"
    match result:
        case Output(position, is_python=True):
            return f"outputs[{position}].item()"
        case Output(position, is_number=True):
            return f"outputs[{position}][()]"
        case Output(position):
            return f"outputs[{position}]"
        case Argument(leaf, None):
            return f"leaves[{leaf}]"
        case Argument(leaf, view):
            return f"{script.constant(view_of)}(leaves[{leaf}], *{script.constant(view)})"
        case Choice(which, options):
            each = script.constant([assembler(option) for option in options])
            return f"{each}[outputs[{which.position}].item()](leaves, outputs)"
    return script.constant(result)


def view_of(array: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not isinstance(array, np.ndarray):
        return type(array)(shape, dtype, array.data + offset, strides)
    place = (host_address(array) + offset, not array.flags.writeable)
    interface = {"version": 3, "data": place, "typestr": dtype.str, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
