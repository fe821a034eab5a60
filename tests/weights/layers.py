"""Layers with quantized weights, as IR text for `handwritten.joined`."""

from doccc.ir.interpreter import run
from tests.support.handwritten import any_inputs
from tests.support.programs import assert_close

_CODEBOOK = "(f32({code}) * f32({code}) - f32(70))"


def _weights(codes, columns, depth, block, zeros, scales):
    """The declarations, and the weight at [j, k]. `zeros` is a type, a number, or None for a codebook."""
    blocks, code = -(-depth // block), "q[j, k]"
    lines = [f"q = constant({codes}[{columns}, {depth}])", f"s = constant({scales}[{columns}, {blocks}])"]
    if zeros is None:
        level = _CODEBOOK.format(code=code)
    elif isinstance(zeros, str):
        lines.append(f"z = constant({zeros}[{columns}, {blocks}])")
        level = f"(f32({code}) - f32(z[j, k // {block}]))"
    else:
        level = f"(f32({code}) - f32({zeros}))"
    return "\n".join(lines), f"{level} * s[j, k // {block}]"


def product(codes, rows, depth, columns, block=32, zeros=0, scales="f32", x="f32", int8=False):
    """With a bias. `rows` may be a range."""
    declarations, weight = _weights(codes, columns, depth, block, zeros, scales)
    dim = f'dim("rows_to_{rows[-1]}", {rows[0]}, {rows[-1]})' if isinstance(rows, range) else ""
    rows = f'dim("rows_to_{rows[-1]}")' if dim else rows
    return f"""{dim}
        {declarations}
        x = input("x", {x}[{rows}, {depth}])
        bias = constant(f32[{columns}])
        accumulator = memory(f32[{rows}, {columns}])
        y = output("y", f32[{rows}, {columns}])
        for i, j, k in grid({rows}, {columns}, {depth}):
            accumulator[i, j] = sum(x[i, k] * ({weight}), over=[k]{", allows_int8=True" * int8})
        for i, j in grid({rows}, {columns}):
            y[i, j] = accumulator[i, j] + bias[j]
    """


def embedding(codes, rows, width, zeros=0, has_head=False):
    """A table, whose weights also make logits of the rows that it gave if it `has_head`."""
    declarations, weight = _weights(codes, rows, width, 32, zeros, "f16")
    position = f"i64(minimum(ids[i], u8({rows - 1})))"
    head = f"""
        logits = output("logits", f32[7, {rows}])
        for i, j, k in grid(7, {rows}, {width}):
            logits[i, j] = sum(y[i, k] * w[j, k], over=[k])"""
    return f"""{declarations}
        ids = input("ids", u8[7])
        w = memory(f32[{rows}, {width}])
        y = output("y", f32[7, {width}])
        for j, k in grid({rows}, {width}):
            w[j, k] = {weight}
        for i, k in grid(7, {width}):
            y[i, k] = gather(w[0, k], {position}, dimension=0, step=1, limit={rows}){head * has_head}
    """


def convolution(codes, size, channels, filters):
    """A padded 3x3 one, with a scale for each filter."""
    inside = " and ".join(f"{at} >= 1 and {at} < {size + 1}" for at in ("h + r", "v + t"))
    pixel = f"(x[h + r - 1, v + t - 1, c] if {inside} else 0.0)"
    return f"""
        x = input("x", f32[{size}, {size}, {channels}])
        q = constant({codes}[{filters}, {channels}, 3, 3])
        s = constant(f32[{filters}])
        y = output("y", f32[{size}, {size}, {filters}])
        for h, v, f, c, r, t in grid({size}, {size}, {filters}, {channels}, 3, 3):
            y[h, v, f] = sum({pixel} * (f32(q[f, c, r, t]) * s[f]), over=[c, r, t])
    """


FLOAT_ROWS = {
    "one row of int4": product("i4", 1, 128, 70, scales="f16"),
    "zero points, and a last block that is short": product("u4", 11, 80, 33, zeros="u4"),
    "8-bit floats": product("e4m3", 2, 64, 32),
    "a codebook": product("u4", 3, 128, 40, block=64, zeros=None),
    "a scale for each channel of int8": product("i8", 9, 37, 20, block=37),
}
INT8_ROWS = {
    "int4 by int8": product("u4", 11, 256, 70, block=128, zeros=8, int8=True),
    "int8 by int8": product("i8", 1, 96, 33, scales="f16", int8=True),
    "float zero points by int8": product("u8", 5, 48, 40, block=16, zeros="f32", int8=True),
}
OTHERS = {
    "one row by uneven runs of panels": product("u4", 1, 64, 1190, zeros="u4", int8=True),
    "open rows": product("u4", range(1, 41), 64, 96, zeros="u4", int8=True),
    "rows of halves": product("i8", 4, 64, 32, scales="bf16", x="bf16"),
    "a table": embedding("u4", 200, 96, zeros="u4"),
    "a table that is tied to a head": embedding("u4", 200, 64, zeros="u4", has_head=True),
    "a convolution": convolution("i8", 5, 8, 20),
}

HALVES = {
    "one row": product("i4", 1, 1024, 70, scales="f16", x="f16"),
    "one row of int8": product("i8", 1, 352, 32, scales="f16", x="f16"),
    "a panel in two slices": product("i4", 1, 4096, 40, scales="f16", x="f16"),
    "a panel in four": product("u8", 1, 8192, 21, block=16, zeros="u8", scales="f16", x="f16"),
    "one row, in slices of an uneven depth": product("u4", 1, 4200, 45, block=64, zeros="u4", x="f16"),
    "one row by a scale for each channel": product("u8", 1, 96, 9, block=96, zeros="u8", x="f16"),
    "one row by a codebook": product("u4", 1, 288, 32, zeros=None, x="f16"),
    "one row by two panels in a block": product("i4", 1, 32, 4250, scales="f16", x="f16"),
    "zero points": product("u4", 19, 256, 64, block=128, zeros="u4", scales="f16", x="f16"),
    "a deep sum of many warps": product("i4", 33, 1024, 32, scales="f16", x="f16"),
    "a codebook": product("u4", 3, 64, 32, zeros=None, x="f16"),
    "many rows": product("u4", 130, 128, 40, zeros="u4", scales="f16", x="f16"),
}


def signed_inputs(program, size=lambda dim: dim.high):
    return [x - x.dtype.type(1) if x.dtype.kind not in "iu" else x for x in any_inputs(program, size)]


def assert_right(program, outputs, inputs, float_tolerance=1e-5):
    """Only the layers with int8 rows get the tolerance that those need."""
    rounded = {nest.buffer.name.split("_")[-1] for nest in program.nests if nest.allows_int8}
    results = zip(program.signature.outputs, outputs, run(program, inputs), strict=True)
    for port, actual, expected in results:
        is_rounded = port.buffer.name.split("_")[-1] in rounded
        assert_close(actual, expected, 1e-2 if is_rounded else float_tolerance)
