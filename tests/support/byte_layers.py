"""Layers over bytes, as IR text for `handwritten.joined`.

An epilogue's scales are powers of two, so its result does not depend on which roundings are fused.
"""


def _code(dtype, steps, zero=3, low=0, high=127):
    """As `doccc.ir.codes.Rounding` spells it."""
    level = f"rint({steps}) + f32({zero})"
    return f"{dtype}(minimum(where(less(f32({low}), {level}), {level}, f32({low})), f32({high})))"


def roundings(*codes):
    """Each code is a type, a zero point and two bounds. The steps have ties, infinities and NaNs."""
    steps = "f32(x[i]) * f32(5) / f32(bit_and(d[i], u8(2)))"
    outputs = "\n".join(f'y{n} = output("y{n}", {code[0]}[2000])' for n, code in enumerate(codes))
    stores = "\n".join(
        f"for i in grid(2000):\ny{n}[i] = {_code(dtype, steps, *rest)}"
        for n, (dtype, *rest) in enumerate(codes)
    )
    return f"""
        x = input("x", i8[2000])
        d = input("d", u8[2000])
        {outputs}
        {stores}
    """


def product(left, right, rows, depth, columns, right_is="constant", stored="k, j"):
    """A size may be a range. The right factor is a constant or an input, in the order `stored`."""
    sizes = {"i": rows, "k": depth, "j": columns}
    ranges = {axis: size for axis, size in sizes.items() if isinstance(size, range)}
    names = {axis: f"{axis}_to_{size[-1]}" for axis, size in ranges.items()}
    dims = "\n".join(f'dim("{names[axis]}", {size[0]}, {size[-1]})' for axis, size in ranges.items())
    sizes |= {axis: f'dim("{name}")' for axis, name in names.items()}
    shape = ", ".join(str(sizes[axis]) for axis in stored.split(", "))
    source = f"constant({right}[{shape}])" if right_is == "constant" else f'input("w", {right}[{shape}])'
    total = "f32" if left == "e4m3" else "i32"
    return f"""{dims}
        x = input("x", {left}[{sizes["i"]}, {sizes["k"]}])
        w = {source}
        y = output("y", {total}[{sizes["i"]}, {sizes["j"]}])
        for i, j, k in grid({sizes["i"]}, {sizes["j"]}, {sizes["k"]}):
            y[i, j] = sum({total}(x[i, k]) * {total}(w[{stored}]), over=[k])
    """


def requantized_product(rows, depth, columns):
    """With a residual, and no result but bytes."""
    steps = f"f32(accumulator[i, j]) * f32({2.0 ** -(8 + depth.bit_length())}) + f32(side[i, j])"
    return f"""
        x = input("x", i8[{rows}, {depth}])
        side = input("side", u8[{rows}, {columns}])
        w = constant(i8[{depth}, {columns}])
        accumulator = memory(i32[{rows}, {columns}])
        y = output("y", u8[{rows}, {columns}])
        for i, j, k in grid({rows}, {columns}, {depth}):
            accumulator[i, j] = sum(i32(x[i, k]) * i32(w[k, j]), over=[k])
        for i, j in grid({rows}, {columns}):
            y[i, j] = {_code("u8", steps, 0, 0, 255)}
    """


def _window(size, taps, stride, dilation, channel, zero=7):
    """The number of outputs, and the load of a padded tap from `x`, whose channels are last."""
    pad = taps // 2 * dilation
    row, column = (f"{o} * {stride} + {t} * {dilation} - {pad}" for o, t in (("h", "r"), ("v", "s")))
    inside = " and ".join(f"{at} >= 0 and {at} < {size}" for at in (row, column))
    return (size - 1) // stride + 1, f"x[{row}, {column}, {channel}] if {inside} else {zero}"


def convolution(left, right, size, channels, filters, taps, stride=1, dilation=1, groups=1, zero=7):
    """With a bias, a residual and requantization. The channels and the filters are those of one group."""
    out, pixel = _window(size, taps, stride, dilation, f"g * {channels} + c", zero)
    scale = 2.0 ** -(6 + (channels * taps * taps).bit_length())
    total = "accumulator[h, v, g, f] + i32(bias[g, f]) + i32(side[h, v, g, f]) * i32(99)"
    return f"""
        x = input("x", {left}[{size}, {size}, {groups * channels}])
        side = input("side", {left}[{out}, {out}, {groups}, {filters}])
        w = constant({right}[{groups}, {filters}, {channels}, {taps}, {taps}])
        bias = constant(i16[{groups}, {filters}])
        accumulator = memory(i32[{out}, {out}, {groups}, {filters}])
        y = output("y", {left}[{out}, {out}, {groups}, {filters}])
        exact = output("exact", i32[{groups}, {filters}, {out}, {out}])
        for h, v, g, f, c, r, s in grid({out}, {out}, {groups}, {filters}, {channels}, {taps}, {taps}):
            accumulator[h, v, g, f] = sum(i32({pixel}) * i32(w[g, f, c, r, s]), over=[c, r, s])
        for h, v, g, f in grid({out}, {out}, {groups}, {filters}):
            y[h, v, g, f] = {_code(left, f"f32({total}) * f32({scale})")}
        for g, f, h, v in grid({groups}, {filters}, {out}, {out}):
            exact[g, f, h, v] = accumulator[h, v, g, f]
    """


def pool(dtype, size, channels, taps, stride):
    """The maximum of each window, and its requantized sum."""
    out, pixel = _window(size, taps, stride, 1, "c")
    return f"""
        x = input("x", {dtype}[{size}, {size}, {channels}])
        accumulator = memory(i32[{out}, {out}, {channels}])
        top = output("top", {dtype}[{out}, {out}, {channels}])
        mean = output("mean", {dtype}[{out}, {out}, {channels}])
        for h, v, c, r, s in grid({out}, {out}, {channels}, {taps}, {taps}):
            top[h, v, c] = largest({pixel}, over=[r, s])
        for h, v, c, r, s in grid({out}, {out}, {channels}, {taps}, {taps}):
            accumulator[h, v, c] = sum(i32({pixel}), over=[r, s])
        for h, v, c in grid({out}, {out}, {channels}):
            mean[h, v, c] = {_code(dtype, "f32(accumulator[h, v, c]) * f32(0.0625)")}
    """


LAYERS = {
    "u8 by i8": product("u8", "i8", 13, 64, 70),
    "i8 by u8, of an odd depth": product("i8", "u8", 7, 37, 33),
    "i8 by i8, given at run time": product("i8", "i8", 9, 22, 35, "input"),
    "u8 by u8, given transposed": product("u8", "u8", 11, 41, 19, "input", "j, k"),
    "a strided stem": convolution("i8", "i8", 13, 3, 20, 7, stride=2),
    "dilated groups": convolution("u8", "u8", 6, 10, 18, 3, dilation=2, groups=2),
    "a depthwise layer": convolution("i8", "i8", 11, 1, 1, 3, groups=37),
    "pools": pool("i8", 9, 70, 3, 2),
    "roundings": roundings(
        ("u8", 0, 0, 255),
        ("u8", 0, 0, 200),
        ("u8", 131, 9, 255),
        ("i8", 0, -128, 127),
        ("i8", 0, 0, 127),
        ("i8", -5, -127, 100),
        ("u16", 40001, 0, 65535),
    ),
}

MORE_LAYERS = {
    "a depth of several chunks": product("u8", "i8", 5, 20_000, 40),
    "one row": product("i8", "i8", 1, 130, 100),
    "one channel": convolution("u8", "i8", 9, 1, 8, 5),
    "a strided pointwise layer": convolution("u8", "i8", 7, 32, 48, 1, stride=2),
    "a padded layer": convolution("u8", "i8", 7, 16, 64, 3),
    "a strided depthwise layer": convolution("u8", "u8", 9, 1, 1, 5, stride=2, groups=24),
}

OPEN_LAYERS = {
    "open rows": product("i8", "i8", range(1, 41), 48, 50),
    "all sizes open": product("u8", "u8", range(1, 20), range(1, 39), range(1, 70), "input"),
}

FED_BY_TMA = {
    "u8 by i8, split by a cluster": product("u8", "i8", 40, 4096, 64),
    "i8 by u8, with a tail": product("i8", "u8", 70, 176, 100),
    "i8 by i8, given transposed": product("i8", "i8", 33, 96, 72, "input", "j, k"),
    "open rows": product("u8", "u8", range(1, 150), 64, 40),
    "windows": convolution("u8", "i8", 9, 48, 40, 3, stride=2, zero=0),
    "stores of 16 bytes": requantized_product(70, 64, 128),
    "those, split by a cluster": requantized_product(9, 4096, 64),
    "joined groups": convolution("u8", "i8", 6, 8, 8, 3, groups=8, zero=0),
}
