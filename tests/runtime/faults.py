"""A model in which every kind of index and every integer division comes from an input of its own."""

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

import doccc
from tests.frontend.support import onnx_runtime, parse

ROWS, WIDTH, COUNT = 7, 1500, 37
DIMS = {"rows": (0, ROWS), "n": (1, 64)}
# Each input, and the node that tests it.
INDICES = {
    "row": "lines",
    "narrow": "columns",
    "element": "elements",
    "point": "points",
    "multiplied": "factor",
    "written": "patched",
    "added": "sums",
    "open": "open_rows",
}
DIVISORS = {"by8": "q8", "by32": "r32", "by64": "q64", "by_unsigned": "q_unsigned"}

MODEL = parse(f"""(
        float[{ROWS}, {WIDTH}] table, float[rows, {WIDTH}] open_table, float[{WIDTH}, 9] w,
        float[{ROWS}] short,
        int64[n] row, int32[n] narrow, int64[n] element, int64[n, 2] point, int64[n] multiplied,
        int64[1, 1] written, int64[n] added, int64[n] open,
        int8[n] by8, int32[n] by32, int64[n] by64, uint32[n] by_unsigned, int64[n] dividend
    ) => (lines, columns, elements, points, product, patched, sums, open_rows, q8, r32, total, q_unsigned) {{
    lines = Gather(table, row)
    columns = Gather <axis = 1> (w, narrow)
    elements = GatherElements(short, element)
    points = GatherND(table, point)
    factor = Gather(table, multiplied)
    product = MatMul(factor, w)
    one = Constant <value = float[1] {{1}}> ()
    patched = ScatterND(short, written, one)
    sums = ScatterElements <reduction = "add"> (short, added, elements)
    open_rows = Gather(open_table, open)
    d8 = Cast <to = 3> (dividend)
    q8 = Div(d8, by8)
    d32 = Cast <to = 6> (dividend)
    r32 = Mod(d32, by32)
    q64 = Div(dividend, by64)
    total = ReduceMin(q64)
    d_unsigned = Cast <to = 12> (dividend)
    q_unsigned = Div(d_unsigned, by_unsigned)
}}""")


def message_for(name):
    cause = "a gather or scatter index is out of range" if name in INDICES else "integer division by zero"
    return f"{cause} at node {(INDICES | DIVISORS)[name]!r}, on values from input {name!r}"


def compile_faults(output, **options):
    doccc.compile(MODEL, output=output, dims=DIMS, precision="fp32", **options).close()
    return output


def good_inputs():
    """Small integers, so that every sum is exact."""
    random, inputs = np.random.default_rng(0), {}
    for value in MODEL.graph.input:
        tensor = value.type.tensor_type
        shape = [size.dim_value or {"rows": ROWS, "n": COUNT}[size.dim_param] for size in tensor.shape.dim]
        low = 1 if value.name in DIVISORS else -ROWS
        inputs[value.name] = random.integers(low, ROWS, shape).astype(
            tensor_dtype_to_np_dtype(tensor.elem_type)
        )
    return inputs


def spoiled(name, value):
    """Good inputs, but for the last element of one."""
    inputs = good_inputs()
    inputs[name].flat[-1] = value
    return inputs


def check_faults(outputs, inputs):
    expected = onnx_runtime(MODEL, inputs.values())
    for actual, answer in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, answer, strict=True)
