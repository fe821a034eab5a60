"""The shapes of an ONNX model's inputs."""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import onnx

from doccc.errors import InputError
from doccc.frontend import ports
from doccc.frontend.onnx.decoders import can_generate
from doccc.frontend.sizes import Shape, require
from doccc.ir.index import Index, is_nonnegative
from doccc.options import ImportOptions

_ARITHMETIC: dict[type[ast.AST], Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def input_shapes(inputs: Mapping[str, onnx.ValueInfoProto], options: ImportOptions) -> list[Shape]:
    """A size with no name is called `INPUT_AXIS`. One such as `past + 1` follows from its parts."""
    declared = {name: _declared(name, value, options) for name, value in inputs.items()}
    symbols = [size for sizes in declared.values() for size in sizes if isinstance(size, str)]
    options = ports.known_options(
        options, symbols + [part for symbol in symbols for part in _parts(symbol)], list(inputs)
    )
    names = [name for symbol in symbols for name in ([symbol] if symbol in options.dims else _parts(symbol))]
    ranged = {name: ports.dimension(name, *given[:2]) for name in names if (given := options.range_of(name))}
    known = _fixed_by_shapes(declared, options.shapes, ranged) | ranged
    shapes = [options.shapes.get(name, sizes) for name, sizes in declared.items()]
    unknown = (size for sizes in shapes for size in sizes if isinstance(size, str) and size not in known)
    if missing := [part for symbol in unknown for part in _parts(symbol) if part not in known]:
        advice = ". To generate text with this decoder, give only --context N" * can_generate(inputs)
        raise InputError(f"{ports.open_dimensions(list(dict.fromkeys(missing)))}{advice}")
    return [tuple(_size(size, known) for size in sizes) for sizes in shapes]


def _fixed_by_shapes(
    declared: Mapping[str, Sequence[int | str]],
    shapes: Mapping[str, Sequence[int]],
    ranged: Mapping[str, Index],
) -> dict[str, Index]:
    """Some exporters give all open sizes one name. Such a name gets several sizes, and so says nothing."""
    sizes: dict[str, set[int]] = defaultdict(set)
    for name, shape in shapes.items():
        complaint = f"the input {name!r} has the shape {declared[name]}, so it cannot be {list(shape)}"
        require(len(shape) == len(declared[name]), complaint)
        for own, given in zip(declared[name], shape, strict=True):
            require(given >= 0 and (isinstance(own, str) or own == given), complaint)
            if isinstance(own, str):
                require(ranged.get(own, given) == given, f"{own!r} is given two different sizes")
                sizes[own].add(given)
    return {name: given.pop() for name, given in sizes.items() if len(given) == 1}


def _declared(name: str, value: onnx.ValueInfoProto, options: ImportOptions) -> Sequence[int | str]:
    require(value.type.HasField("tensor_type"), f"the input {name!r} is not a tensor")
    if not value.type.tensor_type.HasField("shape"):
        require(name in options.shapes, f"the input {name!r} has no shape. Add one, as in --shape {name}=1x3")
        return list(options.shapes[name])
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param.strip("?") or f"{name}_{axis}"
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
    ]


def _formula(symbol: str) -> ast.expr:
    """The symbol as sums and products of names, or else as one name."""
    try:
        tree = ast.parse(symbol, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Name(symbol)
    plain = (ast.BinOp, ast.Name, ast.Load, *_ARITHMETIC)
    fits = (
        isinstance(n, plain) or (isinstance(n, ast.Constant) and type(n.value) is int) for n in ast.walk(tree)
    )
    is_formula = isinstance(tree, ast.BinOp) and (" " in symbol or "-" not in symbol) and all(fits)
    return tree if is_formula else ast.Name(symbol)


def _parts(symbol: str) -> list[str]:
    return [node.id for node in ast.walk(_formula(symbol)) if isinstance(node, ast.Name)]


def _size(size: int | str, known: Mapping[str, Index]) -> Index:
    def value(node: ast.expr) -> Index:
        match node:
            case ast.BinOp(left=left, op=op, right=right):
                return _ARITHMETIC[type(op)](value(left), value(right))
            case ast.Name(id=name):
                return known[name]
        return int(ast.literal_eval(node))

    result = size if isinstance(size, int) else known[size] if size in known else value(_formula(size))
    if not is_nonnegative(result):
        raise InputError(f"the size {size!r} can be negative in the ranges given")
    return result
