"""Quantizes a float model's weights, for `--weights`. It needs no data.

A product's weights, or an embedding table, become the ordinary expression that dequantizes codes in blocks,
as if the model had arrived so. This comes before the algebra, which would fold a normalization's gains into
the weights. Those differ so much between channels that blocks would fit badly, and they would untie a head.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from doccc.analysis.reachability import reached
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Gather, Load, Space, cast
from doccc.ir.folding import is_static
from doccc.ir.index import Axis, upper
from doccc.ir.interpreter import fold
from doccc.ir.kinds import Contraction, as_contraction, is_window, rereads
from doccc.ir.nests import Nest, Source
from doccc.ir.program import Program, Remark
from doccc.ir.stacks import Stack, as_stack
from doccc.ir.transform import Names, define
from doccc.ir.traversal import accesses, axes_in, rewrite
from doccc.ir.types import Array, DType
from doccc.passes.algebra.constants import with_weights
from doccc.passes.weights.balancing import channel_sizes
from doccc.passes.weights.blocks import BLOCK, SCALE, quantize_blocks

CODES = {"int8": DType.I8, "int4": DType.I4}

_FEWEST_WEIGHTS = 4096
_FEWEST_COLUMNS = 16  # half of what a kernel pads them to
_FEWEST_TABLE_ROWS = 1024  # Smaller tables hold positions or types, which every token meets.
_WEIGHT_TYPES = (DType.F32, DType.F16, DType.BF16)


@dataclass(frozen=True)
class _Blocks:
    codes: Buffer
    scales: Buffer


@dataclass(frozen=True)
class _Layer:
    """A product that gets codes of `dtype`, in blocks `along` an axis. A stack's matrices count as one."""

    nest: Nest
    contraction: Contraction
    weights: Load
    stack: Stack | None
    along: Axis
    dtype: DType

    @property
    def others(self) -> list[Axis]:
        used = axes_in(self.weights) - {self.along}
        return [axis for axis in self.contraction.nest.all_axes if axis in used]

    @property
    def can_be_balanced(self) -> bool:
        """Eight bits have no need of it. Rows that are a window or are computed would cost a copy."""
        left = self.contraction.left
        is_stored = isinstance(left, Load) and not is_window(left) and self.along in axes_in(left)
        return self.dtype is DType.I4 and is_stored

    def array(self, constants: Mapping[str, Array]) -> Array:
        axes = (*self.others, self.along)
        return fold(define("", axes, self.weights, dtype=self.weights.buffer.dtype), constants)


def quantize_weights(program: Program, option: str | None, directed: Mapping[Source, str]) -> Program:
    """`option` is the type for the nodes that are not `directed` to another, or to stay "float"."""
    quantizer = _Quantizer(program, option, directed)
    # Products come first, since a table that is tied to one takes its type.
    nests = quantizer.products(program.nests)
    nests = [quantizer.tables(nest) for nest in nests]
    if option and nests == list(program.nests):
        message = (
            f"quantized no weights to {option}: no large product or table has float ones that it can take"
        )
        quantizer.remarks.append(Remark("missed", "precision", message, None))
    return program.with_nests(nests, quantizer.constants, quantizer.remarks)


class _Quantizer:
    def __init__(self, program: Program, option: str | None, directed: Mapping[Source, str]) -> None:
        self.constants = dict(program.constants)
        self.remarks: list[Remark] = []
        self._option, self._directed = option, directed
        self._names, self._heads = Names(program), _heads(program)
        self._routers = _routers(program)
        self._stored: dict[tuple[bytes, DType], _Blocks] = {}

    def products(self, nests: Sequence[Nest]) -> list[Nest]:
        """The nests, with each product's weights quantized if they are to be."""
        layers = [layer for layer in map(self._layer, nests) if layer]
        siblings: defaultdict[Expr, list[_Layer]] = defaultdict(list)
        for layer in layers:
            if layer.can_be_balanced and layer.nest.buffer.name not in self._heads:
                siblings[layer.contraction.left].append(layer)
        balanced: dict[_Layer, Buffer] = {}
        for own in siblings.values():
            sizes = channel_sizes(layer.array(self.constants) for layer in own)
            if sizes is not None:
                balanced |= dict.fromkeys(own, self._added(sizes, DType.F32))
        quantized = {layer.nest: self._product(layer, balanced.get(layer)) for layer in layers}
        return [quantized.get(nest, nest) for nest in nests]

    def _layer(self, nest: Nest) -> _Layer | None:
        plain, stack = _with_stack_as_axis(nest)
        directed, found = self._directive(nest), with_weights(plain)
        wanted = directed or self._option
        if wanted not in CODES or not found or not _is_worth_quantizing(*found):
            return None
        if not directed and nest.buffer.name in self._routers:
            self._remark(nest, "analysis", "keeps its float weights: it routes rows to experts")
            return None
        contraction, weights = found
        along = max(contraction.depth, key=lambda axis: upper(axis.extent))  # a convolution's channels
        if len(contraction.depth) > 1 and along.extent % BLOCK != 0:
            self._kept(nest, f"its {along.extent} channels are no multiple of {BLOCK}")
            return None
        if wanted == "int4" and not directed and nest.buffer.name in self._heads:
            wanted = "int8"
            self._remark(nest, "analysis", "keeps int8 weights: no later layer evens out its errors")
        return _Layer(nest, contraction, weights, stack, along, CODES[wanted])

    def _product(self, layer: _Layer, sizes: Buffer | None) -> Nest:
        nest, left, along = layer.nest, layer.contraction.left, layer.along
        array = layer.array(self.constants)
        if sizes:
            array, left = array / self.constants[sizes.name], left * sizes[along]
        if not (blocks := self._blocks(array, _key(array), layer.dtype)):
            return self._kept(nest, "some of them are not finite")
        scale = blocks.scales[(*layer.others, along // BLOCK)]
        weights = cast(blocks.codes[(*layer.others, along)], DType.F32) * scale
        self._remark(nest, "passed", f"quantized its weights to int{layer.dtype.bits}, in blocks of {BLOCK}")
        value = left * (layer.stack.gathered(weights) if layer.stack else weights)
        return replace(nest, value=value, allows_int8=True)

    def tables(self, nest: Nest) -> Nest:
        directed = self._directive(nest)
        wanted = directed or self._option
        if wanted not in CODES or not any(map(_reads_embedding, nest.reads)):
            return nest

        def rule(node: Expr) -> Expr:
            if not (isinstance(node, Gather) and _reads_embedding(node)):
                return node
            array = self.constants[node.buffer.name].reshape([upper(size) for size in node.buffer.shape])
            key = _key(array)
            tied = (dtype for dtype in CODES.values() if (key, dtype) in self._stored and not directed)
            dtype = next(tied, CODES[wanted])
            if not (blocks := self._blocks(array, key, dtype)):
                self._kept(nest, "some of them are not finite")
                return node
            self._remark(nest, "passed", f"quantized its table to int{dtype.bits}, in blocks of {BLOCK}")
            codes = Gather(blocks.codes, node.indices, 0, 1, node.limit, node.position)
            scale = Gather(blocks.scales, (0, node.indices[1] // BLOCK), 0, 1, node.limit, node.position)
            return cast(codes, DType.F32) * scale

        return replace(nest, value=rewrite(nest.value, rule))

    def _directive(self, nest: Nest) -> str | None:
        return self._directed.get(nest.source) if nest.source else None

    def _blocks(self, array: Array, key: bytes, dtype: DType) -> _Blocks | None:
        """Equal weights share their buffers. None if any is not finite."""
        if (key, dtype) not in self._stored:
            if not np.isfinite(array).all():
                return None
            codes, scales = quantize_blocks(array, dtype)
            self._stored[key, dtype] = _Blocks(self._added(codes, dtype), self._added(scales, SCALE))
        return self._stored[key, dtype]

    def _added(self, array: Array, dtype: DType) -> Buffer:
        buffer = Buffer(self._names.fresh("c"), array.shape, dtype, Space.CONSTANT)
        self.constants[buffer.name] = array
        return buffer

    def _kept(self, nest: Nest, reason: str) -> Nest:
        self.remarks.append(Remark("missed", "precision", f"keeps its float weights: {reason}", nest.source))
        return nest

    def _remark(self, nest: Nest, kind: Literal["passed", "analysis"], message: str) -> None:
        self.remarks.append(Remark(kind, "precision", message, nest.source))


def _key(array: Array) -> bytes:
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.digest()


def _is_worth_quantizing(contraction: Contraction, weights: Load) -> bool:
    axes = sorted(axes_in(weights), key=str)
    if weights.buffer.dtype not in _WEIGHT_TYPES or weights.guard or rereads(weights):
        return False
    if not is_static(define("", axes, weights)) or not set(contraction.depth) <= set(axes):
        return False
    is_wide = upper(volume(contraction.columns)) >= _FEWEST_COLUMNS
    return is_wide and upper(volume(contraction.depth)) >= BLOCK and upper(volume(axes)) >= _FEWEST_WEIGHTS


def _reads_embedding(read: Load | Gather) -> bool:
    """Whether it fetches from whole rows of a large constant matrix."""
    table = read.buffer
    if not isinstance(read, Gather) or table.space is not Space.CONSTANT or table.dtype not in _WEIGHT_TYPES:
        return False
    if len(table.shape) != 2 or (read.dimension, read.step, read.indices[0]) != (0, 1, 0):
        return False
    return upper(table.shape[0]) >= _FEWEST_TABLE_ROWS and upper(table.shape[1]) >= BLOCK


def _with_stack_as_axis(nest: Nest) -> tuple[Nest, Stack | None]:
    found = as_contraction(nest)
    if not (found and (stack := as_stack(found.right))):
        return nest, None
    return replace(nest, axes=(stack.matrix, *nest.axes), value=found.left * stack.weights), stack


def _products(program: Program) -> set[str]:
    return {nest.buffer.name for nest in program.nests if with_weights(_with_stack_as_axis(nest)[0])}


def _routers(program: Program) -> set[str]:
    """The products that choose from a stack of weights. A small error in one would choose another expert."""
    products, deciding = _products(program), set[str]()
    for nest in reversed(program.nests):
        if stack := _with_stack_as_axis(nest)[1]:
            deciding.update(read.buffer.name for read in accesses(stack.position))
        elif nest.buffer.name in deciding and nest.buffer.name not in products:
            deciding.update(read.buffer.name for read in nest.reads)
    return products & deciding


def _heads(program: Program) -> set[str]:
    """The products with weights that have such products before them, and none after."""
    bases = {subview.buffer.name: subview.base.name for subview in program.subviews}

    def storage(name: str) -> str:
        return storage(bases[name]) if name in bases else name

    readers, sources = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for nest in program.nests:
        for read in nest.reads:
            readers[storage(read.buffer.name)].add(storage(nest.buffer.name))
            sources[storage(nest.buffer.name)].add(storage(read.buffer.name))
    products = _products(program)
    starts = set(map(storage, products))
    last = reached(starts, readers) - reached(starts, sources)
    return {name for name in products if storage(name) in last}
