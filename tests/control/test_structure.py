"""What the compiler makes of control flow, and what it refuses."""

import numpy as np
import pytest
import torch

from doccc.errors import CompileError, InputError
from doccc.ir.control import Block, Repeat, scalar_of, walk
from doccc.ir.interpreter import run
from doccc.ir.parser import parse as parse_ir
from doccc.ir.verifier import verify
from doccc.options import Options
from tests.frontend.support import assert_matches_onnx_runtime, imported, parse
from tests.frontend.torch_support import Function, assert_gives, normal
from tests.support.planning import canonical


def optimized(model, examples=None):
    return canonical(imported(model, examples), Options())


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_step_is_one_product_and_one_map(layer):
    program = optimized(layer(8, 16), [normal(5, 2, 8)])
    (loop,) = (step for step in program.control if isinstance(step, Repeat))
    (block,) = loop.body
    product, cell = (program.regions[position] for position in block.regions)
    assert (loop.count, loop.condition) == (5, None)
    assert [[axis.extent for axis in nest.over] for nest in product.nests if nest.over] == [[16]]
    assert not any(nest.over for nest in cell.nests)
    assert len(cell.outputs) == (2 if layer is torch.nn.LSTM else 1)  # the output is the state, stored once


def test_a_loop_that_only_counts_never_waits_for_a_condition():
    def count(x):
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.cos() + i), (0, x))[1]

    x = normal(3)
    program = imported(Function(count), [x])
    assert not any(map(scalar_of, walk(program.control)))
    assert_gives(program, [x], ((x.cos().cos() + 1).cos() + 2))


def test_a_counter_and_a_value_from_the_data_both_pick_rows_of_an_open_axis():
    def walk_rows(x, order):
        def body(i, total):
            torch._check(i >= 0)
            torch._check(i < x.shape[0])
            return i + 1, total / 2 + x[i]

        signed = torch.cond(x.shape[0] > 4, torch.neg, torch.abs, (x,))
        total = torch.while_loop(lambda i, _: i < x.shape[0], body, (0, torch.zeros(3)))[1]
        return total, x[order[-1].item()] + 1, signed[signed[:, 0] > 0].sum(0)

    rows = {0: torch.export.Dim("rows", min=2, max=9)}
    exported = torch.export.export(
        Function(walk_rows), (normal(6, 3), torch.arange(6)), dynamic_shapes={"inputs": (rows, rows)}
    )
    program = imported(exported)
    for count in (3, 8):
        inputs = normal(count, 3), -torch.arange(count)
        assert_gives(program, inputs, exported.module()(*inputs))


def test_slices_at_the_counter_stack_along_an_open_axis():
    model = parse("""(float[T, 3] x) => (ys) {
        length = Shape <end = 1> (x)
        count = Squeeze(length)
        ys = Loop <body = step (int64 i, bool going) => (more, y) {
            more = Identity(going)
            zero = Constant <value_ints = [0]> ()
            one = Constant <value_ints = [1]> ()
            start = Unsqueeze(i, zero)
            stop = Add(start, one)
            y = Slice(x, start, stop)
        }> (count, "")
    }""")
    program, x = imported(model, dims={"T": (0, 9)}), normal(4, 3).numpy()
    assert not any(map(scalar_of, walk(program.control)))
    np.testing.assert_equal(run(program, [x]), [x[:, None]])


def loop_model(body, outputs="y", results="new", limit="n"):
    return parse(f"""(float[3] x, int64 n, int64 at) => ({outputs}) {{
        yes = Constant <value = bool {{1}}> ()
        {outputs} = Loop <body = step (int64 i, bool going, old) => (more, {results}) {{
            more = Identity(going)
            {body}
        }}> ({limit}, yes, x)
    }}""")


def test_a_loop_that_nothing_needs_is_dropped():
    model = loop_model("new = Sin(old)")
    model.graph.output[0].name = "x"
    assert imported(model).control == ()


def test_a_gather_does_not_leave_a_loop_that_never_runs():
    model = loop_model("one = Gather(x, at) new = Add(old, one)")
    assert_matches_onnx_runtime(model, [np.ones(3, np.float32), np.array(0), np.array(7)])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            loop_model("new = Sin(old) z = Cos(old)", "y, ys", "new, z"),
            "--bound y=N.*'n'",
        ),
        (loop_model("new = Sin(old) z = Cos(old)", "y, ys", "new, z", '""'), "needs a trip count"),
        (loop_model("new = Concat <axis = 0> (old, x)"), r"from f32\[3\] to f32\[6\]"),
        (loop_model("new = SequenceConstruct(old)"), "a sequence cannot pass through a loop"),
        (
            parse("""(float[3] x, bool c) => (y) {
                y = If <then_branch = a () => (p) { p = Sin(x) },
                        else_branch = b () => (q) { q = ReduceSum <keepdims = 0> (x) }> (c) }"""),
            "not one type and rank",
        ),
        (
            parse("(float[3] x) => (y, at) { k = Constant <value_ints = [4]> () y, at = TopK(x, k) }"),
            "4 of 3",
        ),
    ],
)
def test_what_has_no_bound_or_no_one_shape_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        imported(model)


def test_found_sizes_that_must_agree_are_checked_as_the_model_runs():
    program = imported(Function(lambda x, y: x[x > 0] + y[y > 0]), [normal(4), normal(4)])
    x, y, none = torch.tensor([[1.0, -1, 2, 0], [0, 3, 0, 4], [0, 0, 0, 0]])
    assert_gives(program, [x, y], torch.tensor([4.0, 6]))
    for inputs in ([x, none], [none, y]):
        with pytest.raises(InputError, match="two sizes that the data decide differ"):
            run(program, [tensor.numpy() for tensor in inputs])


FIBONACCI = """
inner_dim('t', 0, 9)
x = input('x', i64[2])
y = output('y', i64[2])
pairs = memory(i64[2, 2])
first = subview(i64[2], pairs, 0)
old = subview(i64[2], pairs, dim('t') % 2 * 2)
new = subview(i64[2], pairs, (dim('t') + 1) % 2 * 2)
last = subview(i64[2], pairs, 0)
with region():
    for i in grid(2):
        first[i] = x[i]
with repeat(dim('t'), 10):
    with region():
        for i in grid(2):
            new[i] = old[1] + (old[0] if i - 1 >= 0 else 0)
with region():
    for i in grid(2):
        y[i] = last[i]
"""


def test_version_1_of_the_text_form_calls_a_subview_a_window():
    assert parse_ir(FIBONACCI.replace("subview(", "window(")) == parse_ir(FIBONACCI)


def test_a_loop_can_be_written_as_text():
    program = parse_ir(FIBONACCI)
    verify(program)
    assert program.control[0] == Block(range(1))
    assert run(program, [np.array([0, 1])])[0].tolist() == [55, 89]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("y[i] = last[i]", "y[i] = old[i]", "used where it is not set"),
        ("dim('t') % 2 * 2", "dim('t') * 2", "old goes outside pairs"),
        ("dim('t') % 2 * 2", "dim('t') % 2", "old is misaligned"),
        ("dim('t'), 10", "dim('t'), 11", "cannot count to 11"),
        ("dim('t'), 10", "dim('t'), 10, condition=pairs", "is not one i64"),
        ("first[i] = x[i]", "y[i] = x[i]", "reads old, which has no writer"),
    ],
)
def test_the_verifier_finds_faults_in_control(old, new, message):
    with pytest.raises(CompileError, match=message):
        verify(parse_ir(FIBONACCI.replace(old, new)))
