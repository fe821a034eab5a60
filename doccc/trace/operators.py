"""What the name and the input shapes of an operator or a kernel say about a model."""

import re
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

_ATTENTION = r"attention|attn|fmha|flash|transformer_encoder_layer"


class Role(Enum):
    """A part that every model of some kind has, as a pattern over operator and kernel names."""

    EMBEDDING = r"^(?!.*(rotary|rope|backward)).*(embedding|indexselect)"
    PRODUCT = r"linear(?<!bilinear)|matmul|::(add|b|badd|baddb)?mm$|gemm|gemv|nvjet|^cijk|lstm|::gru"
    ATTENTION = _ATTENTION
    MIXER = rf"conv(?!ert)|{_ATTENTION}"
    NORM = r"(layer|batch|group|rms|instance)_?norm"
    SOFTMAX = r"softmax"
    SAMPLING = r"argmax|multinomial|sampling"
    BACKWARD = r"^autograd::engine"
    PREFILL = r"prefill|context_attention"
    DECODE = r"decode(?!r|_jpeg|_png|_image)|decoding|paged_attention"

    def matches(self, name: str) -> bool:
        return re.search(self.value, name.lower()) is not None


class Shape(NamedTuple):
    """The facts kept of an operator's inputs. Zero means that they do not tell."""

    leading: int = 0
    length: int = 0  # The tokens of each sequence that the operator handles.
    weight: tuple[int, ...] = ()  # The outputs' width comes first, and then the inputs'.


_MEMORY = re.compile(
    r"Compiled|mem(cpy|set)|(^|::)_*(foreach_|unsafe_|new_)?"
    r"(alias|as_strided|cat|chunk|clone|contiguous|copy|detach|empty|expand|fill|flatten|full|item|lift_fresh"
    r"|local_scalar|narrow|ones|permute|pin_memory|record_stream|reshape|resize|resolve|select|set|slice"
    r"|split|squeeze|stack|t|to|transpose|unbind|unflatten|unsqueeze|view|zeros?)(_|$)"
)

# The positions of the activation and of the weight among the inputs.
_OPERANDS = {
    "aten::addmm": (1, 2),
    "aten::embedding": (1, 0),
    "aten::linear": (0, 1),
    "aten::conv1d": (0, 1),
    "aten::conv2d": (0, 1),
    "aten::conv3d": (0, 1),
}


@lru_cache(maxsize=4096)
def _moves_memory(name: str) -> bool:
    return _MEMORY.search(name) is not None


def shape_of(name: str, inputs: Any) -> Shape:
    """Reads an operator's "Input Dims": one list for each input, empty for a scalar."""
    if not isinstance(inputs, list) or _moves_memory(name):
        return Shape()
    tensors = [_sizes(dims) for dims in inputs]
    weight: tuple[int, ...] = ()
    if name in _OPERANDS and len(tensors) > max(_OPERANDS[name]):
        activation, weight = (tensors[position] for position in _OPERANDS[name])
        weight = weight[::-1] if name == "aten::addmm" else weight
    else:
        activation = next(filter(None, tensors), ())
    if not activation:
        return Shape(weight=weight)
    return Shape(activation[0], _sequence_length(name, activation), weight)


def _sizes(dims: Any) -> tuple[int, ...]:
    try:
        return tuple(map(int, dims)) if isinstance(dims, list) else ()
    except (TypeError, ValueError):  # The input is a list of tensors.
        return ()


def _sequence_length(name: str, activation: tuple[int, ...]) -> int:
    if name == "aten::embedding" and len(activation) == 2:
        return activation[1]
    if name == "aten::scaled_dot_product_attention" and len(activation) >= 3:
        return activation[-2]
    if name == "aten::softmax" and len(activation) == 4:
        return activation[-2]
    return 0
