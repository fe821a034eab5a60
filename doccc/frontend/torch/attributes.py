"""Reads all that a module holds in its attributes, and puts it back after the module's code has run."""

import contextlib
import copy
import inspect
import itertools
import logging
import pickle
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

_LIBRARY_PACKAGES = {"abc", "builtins", "torch", "typing"}
# A recurrent layer keeps aliases of its parameters in these, and renews them whenever it is traced.
_DERIVED = {"_flat_weights", "_flat_weight_refs"}
# These cannot be wound back, so the module's code is given copies of them.
_GENERATORS = (itertools.count, random.Random, np.random.Generator, np.random.RandomState)
_COMPARED_BY_VALUE = (int, float, str, bytes, np.generic, torch.device)
_TABLES = ("._modules", "._parameters", "._buffers")  # What these hold is reached as an attribute.


def attributes_of(module: Any) -> dict[str, Any]:
    """Each value that has no parts, by a path such as `self.layers.0.history[1]`."""
    return {path: value for path, value, parts in _walk(module) if parts is None}


@contextlib.contextmanager
def restored(module: Any) -> Iterator[None]:
    """Afterwards each object that the module reaches holds the very things that it held before."""
    before = [(holder, parts) for _, holder, parts in _walk(module) if parts is not None]
    try:
        for holder, parts in before:
            copies = {
                key: copy.deepcopy(part) for key, part in parts.items() if isinstance(part, _GENERATORS)
            }
            if copies and not isinstance(holder, tuple):
                _put_back(holder, parts | copies, parts)
        with _values_restored(module):
            yield
    finally:
        for holder, parts in before:
            now = _parts(holder) or {}
            is_unchanged = list(now) == list(parts) and all(is_same(now[key], parts[key]) for key in parts)
            if not (is_unchanged or isinstance(holder, _GENERATORS)):
                _put_back(holder, parts, now)


@contextlib.contextmanager
def _values_restored(module: Any) -> Iterator[None]:
    """The tracer stands in for parameters and buffers, but a write to any other tensor may really happen."""
    registered = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    tensors = [x for x in attributes_of(module).values() if torch.is_tensor(x) and id(x) not in registered]
    saved = [(x, x.data, x.detach().clone()) for x in tensors if has_storage(x) and _has_values(x)]
    try:
        yield
    finally:
        for tensor, memory, values in saved:
            if storage_of(tensor) != storage_of(memory):
                tensor.data = memory
            if not memory.isclose(values, 0, 0, equal_nan=True).all():
                memory.copy_(values)


def _has_values(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_quantized)


def has_storage(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.layout == torch.strided)


def storage_of(tensor: Any) -> StorageWeakRef:
    """What an assignment to the tensor's `data` changes."""
    return StorageWeakRef(tensor.untyped_storage())


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _COMPARED_BY_VALUE) and bool(a == b))


def _walk(module: Any) -> Iterator[tuple[str, Any, dict[Any, Any] | None]]:
    """Each object with its path and its parts. One that is met again is given without its parts."""
    waiting, seen = deque([("self", module)]), {}
    while waiting:
        path, value = waiting.popleft()
        parts = None if id(value) in seen else _parts(value)
        yield path, value, parts
        if parts is None:
            continue
        seen[id(value)] = value
        waiting += ((_path_to(path, value, key), part) for key, part in parts.items() if key not in _DERIVED)
        if not isinstance(value, type):
            classes = (kind for kind in type(value).__mro__ if not _is_from_library(kind))
            waiting += ((f"{path}.__class__", kind) for kind in classes if id(kind) not in seen)


def _path_to(path: str, holder: Any, key: Any) -> str:
    if key is ...:  # all of an array or a generator
        return path
    if path.endswith(_TABLES):
        return f"{path.rpartition('.')[0]}.{key}"
    is_container = isinstance(holder, dict | list | tuple | deque | set)
    return f"{path}[{key!r}]" if is_container else f"{path}.{key}"


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARY_PACKAGES


def _parts(value: Any) -> dict[Any, Any] | None:
    """A copy of what a container or an object holds. None for a tensor, a number, a function or the like."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set):
        return dict.fromkeys(value, True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {...: value.tobytes()}
    if isinstance(value, _GENERATORS):
        return {...: repr(value) if isinstance(value, itertools.count) else pickle.dumps(value)}
    if isinstance(value, type):
        members = {} if _is_from_library(value) else vars(value)
        return {
            name: x for name, x in members.items() if not (name.startswith("__") or hasattr(x, "__get__"))
        }
    is_opaque = _is_from_library(type(value)) or isinstance(value, torch.Tensor | logging.Logger)
    if is_opaque and not isinstance(value, torch.nn.Module):
        return None
    return _slots(value) | vars(value) if hasattr(value, "__dict__") else _slots(value) or None


def _slots(value: Any) -> dict[str, Any]:
    members = (member for kind in type(value).__mro__ for member in vars(kind).items())
    names = (name for name, x in members if inspect.ismemberdescriptor(x) and not name.startswith("__"))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _put_back(holder: Any, parts: dict[Any, Any], now: dict[Any, Any]) -> None:
    if isinstance(holder, dict | set):
        holder.clear()
        holder.update(parts)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(parts.values())
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(parts[...], holder.dtype).reshape(holder.shape)
    else:
        base: Any = type if isinstance(holder, type) else object  # past a module's own __setattr__
        for name in now.keys() - parts.keys():
            base.__delattr__(holder, name)
        for name, part in parts.items():
            if name not in now or now[name] is not part:
                base.__setattr__(holder, name, part)
