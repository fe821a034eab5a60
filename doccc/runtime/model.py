"""`load` and `Model`: a compiled library as a Python function."""

import copy
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from doccc.errors import InputError
from doccc.runtime.arrays import numpy_dtype
from doccc.runtime.decoder import Decoder
from doccc.runtime.generation import Generation, Sampling
from doccc.runtime.image import Stamp
from doccc.runtime.instance import Instance
from doccc.runtime.language import language_of
from doccc.runtime.library import Context, ffi
from doccc.runtime.metadata import MAIN, Metadata, TensorRecord, read_metadata
from doccc.runtime.prompts import PromptReader
from doccc.runtime.scratch import Scratch
from doccc.runtime.session import Session
from doccc.runtime.state import State

_INT32_LIMIT = 1 << 31

# Models that were pickled as their paths, by which this process can load those pickles even after a rebuild.
_pickled: weakref.WeakSet[Instance] = weakref.WeakSet()


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a model. An open size is a string."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]


def load(path: str | os.PathLike[str], *, threads: int | None = None, device: object = None) -> "Model":
    """Load a compiled library. This runs its code, so it must be one that you trust.

    `threads` is for a CPU library. `device` is for a CUDA one: 1, "cuda:1", or a torch or CuPy device.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the library must be given by its path, not as {type(path).__name__}")
    model = Model(Path(path), threads=threads, device=device)
    model._bind(())
    return model


class Model:
    """A compiled model, from `doccc.load` or `doccc.compile`. Several threads may call it at once.

    It stands for one of the library's `functions`, which is the first unless it came from there.
    """

    def __init__(
        self, path: Path, *, threads: int | None = None, device: object = None, scratch: Scratch | None = None
    ) -> None:
        metadata = read_metadata(path)
        threads, device = _check_threads(threads), _check_device(device, metadata.signature.target)
        self._stand_for(metadata, Instance(metadata, threads, device, scratch))

    def _stand_for(self, metadata: Metadata, instance: Instance) -> None:
        self._metadata, self._instance = metadata, instance
        signature = metadata.signature
        self.path = metadata.path
        self.target = signature.target
        self.inputs = tuple(map(_tensor, signature.inputs))
        self.outputs = tuple(map(_tensor, signature.outputs))
        self.dims = {dim.name: (dim.min, dim.max) for dim in signature.dims}
        self.is_random = signature.is_random

    @classmethod
    def _of(cls, metadata: Metadata, instance: Instance) -> Self:
        model = object.__new__(cls)
        model._stand_for(metadata, instance)
        return model

    @cached_property
    def functions(self) -> Mapping[str, "Model"]:
        """The library's functions by name. They share this model's state, and are closed with it."""
        each = self._metadata.of_each_function()
        return MappingProxyType({own.signature.function: self._of(own, self._instance) for own in each})

    @cached_property
    def report(self) -> dict[str, Any]:
        """What `doccc explain --json` prints."""
        return self._metadata.report()

    def __call__(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        stream: object = None,
        state: State | None = None,
        seed: int | None = None,
        **named: Any,
    ) -> Any:
        """Run the model on inputs in its own order, or by name. Returns its one output, or a tuple."""
        if named:
            inputs = _with_keywords(self.inputs, inputs, named)
        if out is not None and not isinstance(out, tuple | list):
            out = (out,)
        handle = None if stream is None else self._stream_handle(stream)
        session = self._bind(inputs)
        if state is not None or self._metadata.signature.uses_state:
            state = self._checked(state)
        if seed is not None:
            seed = self._checked_seed(seed)
        outputs = session.call(inputs, out, handle, state=state, seed=seed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
        state: State | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Run the model on inputs by name, and return its outputs by name."""
        targets = None if out is None else _in_order("output", self.outputs, out)
        arrays = _in_order("input", self.inputs, inputs)
        result = self(*arrays, out=targets, stream=stream, state=state, seed=seed)
        outputs = (result,) if len(self.outputs) == 1 else result
        return {tensor.name: array for tensor, array in zip(self.outputs, outputs, strict=True)}

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        state: State | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Generation:
        """Iterate over a language model's new ids if the prompt is ids, or else over pieces of their text.

        It is greedy unless it is told how to sample. It starts from a new state unless it is given one, in
        which it then leaves the prompt and each token that it has handed out.
        """
        reader, sampling = self._prompts, Sampling(temperature, top_k, top_p, seed)
        state = self.new_state() if state is None else self._checked(state)
        read = reader.read(prompt, state, chat, language, task)
        return Generation(reader.decoder, reader.language, read, state, sampling, max_new_tokens)

    @cached_property
    def _prompts(self) -> PromptReader:
        return PromptReader(language_of(self._metadata), Decoder(self._instance))

    @property
    def state(self) -> State:
        """The model's own state, which a call uses unless it is given another."""
        return self._instance.own_state()

    def new_state(self) -> State:
        """A state with the values that the model was compiled with. Each stream of calls needs its own."""
        return self._instance.new_state()

    def reset_state(self) -> None:
        """Start the model's own state again, if it has one."""
        if state := self._instance.state:
            state.reset()

    def synchronize(self) -> None:
        """Wait for the GPU to finish the calls that have returned, and raise any fault that they met."""
        if contexts := self._instance.contexts:
            contexts.synchronize()

    def close(self) -> None:
        """Free the library and its memory, as soon as the calls under way have returned."""
        self._instance.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """It shares the loaded library, but no workspace and no state, so either may be closed first."""
        return self._of(self._metadata, copy.copy(self._instance))

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[object, ...]]:
        """A path stands for the library only while it holds that library, and will outlive this process."""
        instance = self._instance
        image = instance.require_open()
        options = instance.threads, instance.device, self._metadata.signature.function
        if instance.scratch or not image.is_at(self.path):
            return _load_contents, (image.contents(), *options)
        _pickled.add(instance)
        return _load_unchanged, (self.path, image.stamp, image.digest, *options)

    def __repr__(self) -> str:
        signature = self._metadata.signature
        function = f" {signature.function!r} of" * (len(signature.functions) > 1)
        closed = ", closed" * (self._instance.image is None)
        return f"<doccc.Model{function} {str(self.path)!r} for {self.target}{closed}>"

    def _prepare(self, examples: Sequence[Any]) -> Callable[[list[int], int | None], Sequence[Any]]:
        """See `Session.prepare`."""
        return self._bind(examples).prepare(examples)

    def _time_regions(self, *inputs: Any, repeats: int = 20) -> list[float]:
        """The seconds that each region takes in one call, in the order of the report."""
        seconds: list[float] = []

        def time(
            context: Context, sources: list[int], targets: list[int], dims: Any, stream: int, host: bool
        ) -> None:
            seconds.extend(context.time_regions(sources, targets, dims, stream, host, repeats))

        self._bind(inputs).call(inputs, None, None, time)
        return seconds[: len(self.report["regions"])]

    def _peek(self, inputs: Sequence[Any], region: int, slots: Sequence[int], into: Any) -> Sequence[Any]:
        """Run up to the end of a region, and return the outputs as they then are.

        The NumPy array `into` is filled from the arena, where it lies in one slot for each architecture.
        """
        places = ffi.new("size_t[]", list(slots))
        request = ffi.new("peek *", (region, places, into.nbytes, into.ctypes.data))
        return self._bind(inputs).call(inputs, None, None, partial(Context.peek, request=request))

    def _checked(self, state: object) -> State:
        if state is None:
            return self.state
        if not (isinstance(state, State) and self._metadata.signature.state):
            raise self._wrong_keyword("state", "a state from this model's new_state()")
        return state

    def _checked_seed(self, seed: object) -> int:
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 1 << 64):
            raise self._wrong_keyword("seed", "an integer from 0 to 2**64 - 1")
        return int(seed)

    def _wrong_keyword(self, keyword: str, wanted: str) -> InputError:
        remedy = f" An input called {keyword!r} goes by its position, or through run()"
        is_input = any(tensor.name == keyword for tensor in self.inputs)
        return InputError(f"{keyword}= takes {wanted}.{remedy * is_input}")

    def _bind(self, inputs: Sequence[Any]) -> Session:
        signature, instance = self._metadata.signature, self._instance
        return instance.sessions.get(signature.function) or instance.session(signature, inputs)

    def _stream_handle(self, stream: object) -> int:
        if self.target == "cpu":
            raise InputError("stream= is for CUDA libraries, and this one runs on the CPU")
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, int) or not 0 <= handle < 1 << 64:
            raise InputError(f"stream= takes a torch or CuPy stream, or its handle, not {stream!r}")
        return handle


def _load_contents(contents: bytes, threads: int | None, device: int | None, function: str = MAIN) -> Model:
    scratch = Scratch()
    path = scratch.folder / "model.so"
    path.write_bytes(contents)
    return Model(path, threads=threads, device=device, scratch=scratch).functions[function]


def _load_unchanged(
    path: Path, stamp: Stamp, digest: str, threads: int | None, device: int | None, function: str = MAIN
) -> Model:
    """The stamp spares reading a file that is the same one. The digest also accepts a copy of it."""
    for original in list(_pickled):
        twin = copy.copy(original)
        if twin.image and (twin.metadata.path, twin.image.digest) == (path, digest):
            twin.threads, twin.device, twin.state = threads, device, None
            return Model._of(twin.metadata.of_function(function), twin)
    model = Model(path, threads=threads, device=device)
    image = model._instance.require_open()
    if image.stamp != stamp and image.digest != digest:
        raise InputError(
            f"{path} has been rebuilt since its model was pickled: put the earlier library back, "
            "or open the new one with doccc.load"
        )
    return model.functions[function]


def _tensor(record: TensorRecord) -> Tensor:
    return Tensor(record.name, record.shape, numpy_dtype(record.dtype))


def _check_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, int | np.integer) or not 0 < threads < _INT32_LIMIT:
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def _check_device(device: object, target: str) -> int | None:
    text = str(getattr(device, "id", device))
    if device is None or text == target:
        return None
    ordinal = re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", text)
    if target != "cuda" or ordinal is None:
        raise InputError(f"a library for {target} cannot run on device {device!r}")
    return int(ordinal[1])


def _with_keywords(
    tensors: Sequence[Tensor], first: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    for tensor in tensors[: len(first)]:
        if tensor.name in named:
            raise InputError(f"input {tensor.name!r} is given both by its position and by its name")
    given = {tensor.name: array for tensor, array in zip(tensors, first, strict=False)}
    return (*_in_order("input", tensors, given | dict(named)), *first[len(tensors) :])


def _in_order(role: str, tensors: Sequence[Tensor], arrays: Mapping[str, Any]) -> list[Any]:
    if not isinstance(arrays, Mapping):
        raise InputError(f"run() takes {role}s as a dict by name, not as {type(arrays).__name__}")
    names = [tensor.name for tensor in tensors]
    if unknown := [name for name in arrays if name not in names]:
        raise InputError(f"the model has no {role} {unknown[0]!r}; it has {', '.join(map(repr, names))}")
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{role} {missing[0]!r} is missing")
    return [arrays[name] for name in names]
