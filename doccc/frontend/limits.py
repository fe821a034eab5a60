"""The largest models that are imported. Each limit is checked before the work that it bounds."""

import math
from collections.abc import Sequence

from doccc.errors import InputError
from doccc.frontend.sizes import text
from doccc.ir.folding import MOST_FOLDED_ELEMENTS
from doccc.ir.index import Index, upper

MOST_NODES = 200_000
MOST_NESTING = 24  # Protocol Buffers stop reading at about 30 subgraphs
MOST_RANK = 32  # NumPy has 64 dimensions, and a nest may range over two tensors'
MOST_TENSOR_BYTES = 1 << 52


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise InputError(f"written out in full, the model has more than the limit of {MOST_NODES:,} nodes")


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise InputError(f"loops, branches and functions are nested deeper than the limit of {MOST_NESTING}")


def check_rank(rank: int) -> None:
    if rank > MOST_RANK:
        raise InputError(f"a tensor has rank {rank}, and the limit is {MOST_RANK}")


def check_tensor(shape: Sequence[Index], element_bytes: int) -> None:
    check_rank(len(shape))
    if math.prod(map(upper, shape)) * element_bytes > MOST_TENSOR_BYTES:
        limit = _power(MOST_TENSOR_BYTES)
        raise InputError(f"a tensor of shape {text(shape)} can take more than the limit of {limit} bytes")


def check_folded(elements: int) -> None:
    if elements > MOST_FOLDED_ELEMENTS:
        raise too_much_folding()


def too_much_folding() -> InputError:
    limit = _power(MOST_FOLDED_ELEMENTS)
    return InputError(f"it computes a constant at build time from more than the limit of {limit} elements")


def _power(number: int) -> str:
    return f"2^{number.bit_length() - 1}"
