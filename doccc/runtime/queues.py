"""Calls that follow each other on one device, where the arrays between them stay.

Arrays go by their addresses, and are not checked again. On a GPU this needs no framework: the memory, the
stream and the copies come straight from the driver.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.runtime import gpu
from doccc.runtime.arrays import HOST
from doccc.runtime.library import Function, ffi
from doccc.runtime.metadata import SignatureRecord
from doccc.runtime.session import Contexts
from doccc.runtime.state import State

_FROM_STATE = -1  # in place of a cache's length
_NON_BLOCKING, _WITHOUT_TIMING = 1, 2  # the driver's flags for a stream and for an event
_INTEGER_BYTES = ctypes.c_size_t(8)


class Queue:
    """On the CPU, where each call has finished when it returns."""

    def __init__(self, contexts: Contexts) -> None:
        self._contexts = contexts
        self._stream = 0
        self._arrays: list[NDArray[Any]] = []
        self._integer = ctypes.c_int64()

    def put(self, array: NDArray[Any]) -> int:
        """The address of a copy that lasts as long as the queue."""
        self._arrays.append(np.array(array, order="C"))
        return self._arrays[-1].ctypes.data

    def prepare(
        self, signature: SignatureRecord, inputs: Sequence[int], output: int, state: State | None = None
    ) -> Callable[..., None]:
        """A function that queues one call at the smallest sizes, with a seed if it is given one."""
        contexts, function = self._contexts, Function(self._contexts.library, signature)
        sizes = [_FROM_STATE if dim.name in signature.lengths else dim.min for dim in signature.dims]
        dims = ffi.new("int64_t[]", sizes)

        def call(seed: int | None = None) -> None:
            context = contexts.take()
            try:
                context.use_function(function)
                context.use_seed(seed)
                context.use_state(state._handle if state else ffi.NULL)
                with state._lock if state else nullcontext():
                    context.run(inputs, [output], dims, self._stream, contexts.device == HOST)
            finally:
                contexts.give_back(context)

        return call

    def fetch(self, address: int) -> None:
        """Queues the reading of one int64."""
        self._integer.value = ctypes.c_int64.from_address(address).value

    def fetched(self) -> int:
        """Waits for that integer, but not for the calls that were queued after it."""
        return self._integer.value


class GpuQueue(Queue):
    def __init__(self, contexts: Contexts, undo: ExitStack) -> None:
        super().__init__(contexts)
        self._undo = undo
        self._handle = self._create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        self._arrival = self._create("cuEventCreate", "cuEventDestroy_v2", _WITHOUT_TIMING)
        self._pinned = self._create("cuMemHostAlloc", "cuMemFreeHost", _INTEGER_BYTES, 0)
        self._stream = self._handle.value or 0
        self._integer = ctypes.c_int64.from_address(self._pinned.value or 0)

    def put(self, array: NDArray[Any]) -> int:
        source, size = ctypes.c_void_p(super().put(array)), ctypes.c_size_t(array.nbytes)
        memory = self._create("cuMemAlloc_v2", "cuMemFree_v2", size)
        self._ask_driver("cuMemcpyHtoDAsync_v2", memory, source, size, self._handle)
        return memory.value or 0

    def fetch(self, address: int) -> None:
        source = ctypes.c_void_p(address)
        self._ask_driver("cuMemcpyDtoHAsync_v2", self._pinned, source, _INTEGER_BYTES, self._handle)
        self._ask_driver("cuEventRecord", self._arrival, self._handle)

    def fetched(self) -> int:
        self._ask_driver("cuEventSynchronize", self._arrival)
        return super().fetched()

    def finish(self) -> None:
        self._ask_driver("cuStreamSynchronize", self._handle)
        self._contexts.synchronize()  # which reports a fault that the last calls met

    def _create(self, creator: str, destroyer: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._ask_driver(creator, ctypes.byref(handle), *arguments)
        self._undo.callback(self._ask_driver, destroyer, handle)
        return handle

    def _ask_driver(self, function: str, *arguments: object) -> None:
        with gpu.using(self._contexts.device):
            gpu.call(function, *arguments)


@contextmanager
def queue_of(contexts: Contexts) -> Iterator[Queue]:
    """Its arrays are freed at the end, once the calls that use them have finished."""
    if contexts.device == HOST:
        yield Queue(contexts)
        return
    with ExitStack() as undo:
        queue = GpuQueue(contexts, undo)
        try:
            yield queue
        finally:
            queue.finish()
