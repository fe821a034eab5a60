"""Reading ONNX files and the tensors in them."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from doccc.errors import InputError
from doccc.frontend import limits
from doccc.frontend.model_files import ONNX_SUFFIXES, start_of
from doccc.frontend.sizes import require
from doccc.ir.index import ceil_div
from doccc.ir.types import Array, DType


def read_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    form = ONNX_SUFFIXES.get(path.suffix.lower(), "protobuf")
    try:
        contents = path.read_bytes() if form == "protobuf" else path.read_text(encoding="utf-8-sig")
        with warnings.catch_warnings(action="ignore"):  # that the format onnxtxt is experimental
            return onnx.load_model_from_string(contents, format=form)
    except onnx.parser.ParseError as error:
        (words,) = error.args
        cause = words.decode(errors="replace") if isinstance(words, bytes) else words
        raise InputError(f"{path} is not an ONNX model in the format {form}: {cause}") from error
    except (UnicodeError, text_format.ParseError, json_format.ParseError) as error:
        raise InputError(f"{path} is not an ONNX model in the format {form}, as UTF-8: {error}") from error
    except DecodeError as error:
        if "MaxDepth" in str(error):
            limits.check_nesting(limits.MOST_NESTING + 1)
        raise InputError(f"{path} is not an ONNX model, or is cut off") from error


def check_text(model: onnx.ModelProto) -> None:
    """Protocol Buffers hand over a string that is not UTF-8 as bytes. Nothing reads a `doc_string`."""
    waiting: list[Any] = [model.graph, *model.functions, *model.opset_import]
    while waiting:
        match waiting.pop():
            case bytes() as name:
                raise _not_text(name)
            case onnx.TensorProto() as tensor:  # listing its fields would copy its data
                waiting += [tensor.name, *tensor.external_data]
            case Message() as message:
                for field, value in message.ListFields():
                    if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
                        waiting += [value] if isinstance(value, str | bytes | Message) else value


def _not_text(name: bytes) -> InputError:
    return InputError(f"the model is damaged, or its names are not in UTF-8: it holds {name[:60]!r}")


def element_type(code: int) -> DType:
    known = code in onnx.helper.get_all_tensor_dtypes()
    dtype = DType.of(onnx.helper.tensor_dtype_to_np_dtype(code)) if known else None
    if dtype is None:
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise InputError(f"the element type {name} is not supported")
    return dtype


def element_code(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)


def array_of(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    dtype = element_type(tensor.data_type)
    try:
        if not _is_external(tensor):
            return onnx.numpy_helper.to_array(tensor)
        entries, count = {entry.key: entry.value for entry in tensor.external_data}, math.prod(tensor.dims)
        file, offset = _data_file(tensor, model_path), int(entries.get("offset", 0))
        size = ceil_div(count * dtype.bits, 8)
        length = int(entries.get("length", size))
        require(length == size, f"the tensor {tensor.name!r} has the wrong number of bytes")
        require(0 <= offset <= file.stat().st_size - length, f"{file} is cut off before {tensor.name!r} ends")
        if dtype.bits == 4:
            pairs = np.fromfile(file, np.uint8, length, offset=offset)
            return nibbles(pairs)[:count].view(dtype.numpy).reshape(tensor.dims)
        return np.fromfile(file, dtype.numpy, count, offset=offset).reshape(tensor.dims)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot read the tensor {tensor.name!r}: {error}") from error


def nibbles(pairs: Array) -> Array:
    """The halves of the bytes along the last axis, the low one first."""
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def dense_array(sparse: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = array_of(sparse.values, model_path), array_of(sparse.indices, model_path)
    limits.check_folded(math.prod(sparse.dims))
    try:
        array = np.zeros(sparse.dims, values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = (
            values
        )
    except (ValueError, IndexError) as error:
        raise InputError(f"cannot read the sparse tensor {sparse.values.name!r}: {error}") from error
    return array


def data_files(path: Path) -> dict[str, Path]:
    """The files of external data that the model at `path` names, by the locations that it gives."""
    model = read_model(path)
    tensors = [*_graph_tensors(model.graph), *(t for f in model.functions for t in _node_tensors(f.node))]
    return {_location(tensor): _data_file(tensor, path) for tensor in tensors if _is_external(tensor)}


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def _location(tensor: onnx.TensorProto) -> str:
    location: str | bytes = next((e.value for e in tensor.external_data if e.key == "location"), "")
    if isinstance(location, bytes):
        raise _not_text(location)
    return location


def _data_file(tensor: onnx.TensorProto, model_path: Path | None) -> Path:
    if model_path is None:
        raise InputError(f"the data of {tensor.name!r} are in another file: give the model's path instead")
    location = _location(tensor)
    require(location and "\0" not in location, f"the external data of {tensor.name!r} have no location")
    named = model_path.parent / location
    file = Path(os.path.realpath(named))  # `resolve` may raise at a loop of links
    # A download cache links the model and its data, side by side, into one other folder.
    inside = file.is_relative_to(model_path.parent.resolve()) or file.parent == model_path.resolve().parent
    require(inside, f"the external data at {location!r} lie outside the model's folder")
    is_there = os.access(file, os.F_OK) and file.is_file()  # `is_file` alone raises at too long a name
    require(is_there, f"the model keeps its weights in {named}, which is missing")
    start_of(named)
    return file


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from _graph_tensors(attribute.g)
