"""Models with loops, branches, sorting and sizes that the data decide, and their frameworks' answers.

Each case holds many operators, since most of a small build's time is fixed cost.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch._higher_order_ops.map import map as map_over
from torch._higher_order_ops.scan import scan

from doccc.frontend.torch.call import array_of
from doccc.frontend.torch.exporting import exported
from doccc.options import ImportOptions
from tests.frontend.support import draw, onnx_runtime, parse
from tests.frontend.torch_support import Function, normal


@dataclass(frozen=True)
class Case:
    model: object
    runs: list  # of (inputs, expected outputs)
    dims: dict = field(default_factory=dict)


def onnx_case(text, feeds, **dims):
    """Each feed gives the sizes of named dimensions, and the values of inputs that are not to be drawn."""
    model, runs = parse(text), []
    for feed in feeds:
        drawn = zip(model.graph.input, draw(model, **{d: feed[d] for d in dims}), strict=True)
        inputs = [np.asarray(feed[v.name], x.dtype) if v.name in feed else x for v, x in drawn]
        runs.append((inputs, onnx_runtime(model, inputs)))
    return Case(model, runs, dims=dims)


def torch_case(module, *feeds):
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    with torch.no_grad():
        results = [torch.utils._pytree.tree_leaves(module.eval()(*feed)) for feed in feeds]
    runs = [([*map(array_of, feed)], [*map(array_of, ys)]) for feed, ys in zip(feeds, results, strict=True)]
    return Case(exported(module, feeds[0], ImportOptions()), runs)


COUNTED = """(float[T, B, 6] x, float[B, 6] a, float[B, 6] b, float[6, 6] w) => (first, second, ys, sums) {
    small = Tanh(w)
    first, second, ys = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = step (p, q, item) => (swapped, mixed, y) {
            swapped = Identity(q)
            square = MatMul(small, small)
            product = MatMul(p, square)
            sum = Add(product, item)
            mixed = Sin(sum)
            rows, y = Scan <num_scan_inputs = 1, body = row (before, part) => (after, kept) {
                after = Add(before, part)
                kept = Mul(after, part)
            }> (start, item)
        }> (a, b, x)
    start = ReduceMax <keepdims = 0> (w, zero)
    zero = Constant <value_ints = [0]> ()
    axis = Constant <value_int = 0> ()
    sums = CumSum <exclusive = 1, reverse = 1> (x, axis)
}"""

DECIDED = """(float[N, 3] x, int64 limit, float bound) => (total, picked, doubled, steps, where, rows) {
    yes = Constant <value = bool {1}> ()
    ten = Constant <value_int = 10> ()
    total = Loop <body = count (int64 i, bool going, old) => (more, new) {
        more = Identity(going)
        two = Constant <value_int = 2> ()
        zero = Constant <value_int = 0> ()
        odd = Mod(i, two)
        is_even = Equal(odd, zero)
        new = If <then_branch = even () => (up) { up = Add(old, x) },
                  else_branch = uneven () => (down) { down = Cos(old) }> (is_even)
    }> (limit, yes, x)
    peak = ReduceMax <keepdims = 0> (x)
    is_low = Less(peak, bound)
    picked = If <then_branch = low () => (twice) { twice = Concat <axis = 0> (x, total) },
                 else_branch = high () => (turned) { turned = Transpose(x) }> (is_low)
    doubled, steps = Loop <body = grow (int64 i, bool going, old) => (more, new, step) {
        new = Add(old, old)
        top = ReduceMax <keepdims = 0> (new)
        more = Less(top, bound)
        step = Cast <to = 1> (i)
    }> (ten, is_low, x)
    is_above = Greater(x, bound)
    where = NonZero(is_above)
    first = Constant <value_int = 0> ()
    column = Gather <axis = 1> (is_above, first)
    chosen = Compress <axis = 0> (x, column)
    square = Transpose(x)
    rows = MatMul(chosen, square)
}"""

RECURRENT = """(float[T, 3, 4] x, int32[3] lengths, float[2, 20, 4] lw, float[2, 20, 5] lr, float[2, 40] lb,
    float[2, 3, 5] h, float[2, 15] p, float[1, 15, 4] gw, float[1, 15, 5] gr, float[1, 30] gb,
    float[1, 5, 4] rw, float[1, 5, 5] rr) => (ly, lh, lc, gy, gh, ry) {
    ly, lh, lc = LSTM <hidden_size = 5, direction = "bidirectional", clip = 1.5>
        (x, lw, lr, lb, lengths, h, h, p)
    gy, gh = GRU <hidden_size = 5, direction = "reverse"> (x, gw, gr, gb)
    ry = RNN <hidden_size = 5, activations = ["HardSigmoid"],
        activation_alpha = [0.1], activation_beta = [0.4]> (x, rw, rr)
}"""

DETECTIONS = """(float[2, 150, 4] boxes, float[2, 3, 150] scores, int64[1] most, float[1] least)
    => (picks, values, places) {
    overlap = Constant <value_floats = [0.1]> ()
    picks = NonMaxSuppression(boxes, scores, most, overlap, least)
    k = Constant <value_ints = [7]> ()
    rows = Flatten <axis = 0> (scores)
    rounded = Round(rows)
    values, places = TopK(rounded, k)
}"""

LONG = """(float[N, 2] x, int64[N, 2] at, float[200, 2] base) => (values, places, written, added, sums) {
    count = Shape <end = 1> (x)
    rounded = Round(x)
    values, places = TopK <axis = 0, largest = 0> (rounded, count)
    written = ScatterElements(base, at, x)
    added = ScatterElements <reduction = "add"> (base, at, rounded)
    axis = Constant <value_int = 0> ()
    sums = CumSum(rounded, axis)
}"""


def higher_order(x, n):
    chosen = torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * n, (x,))
    _, grown = torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x))
    i, counted = torch.while_loop(lambda i, y: i < 5, lambda i, y: (i + 1, y.sin() * i), (torch.tensor(2), x))
    last, scanned = scan(lambda old, y: (old + y * n, old * y), x[:, 0].clone(), x, dim=1, reverse=True)
    return chosen, grown, i, counted, last, scanned, map_over(lambda y, m: y.softmax(0) * m, x, n)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True, proj_size=4)
        self.gru = torch.nn.GRU(8, 16)
        self.rnn = torch.nn.RNN(16, 3, nonlinearity="relu", bias=False)

    def forward(self, x):
        y, state = self.lstm(x)
        z, last = self.gru(y)
        return state, last, self.rnn(z)


def selections(x):
    whole, finite = (x * 2).round(), x.nan_to_num(0, 1, -1)
    replaced = finite.clone()
    replaced[x > 0] = finite[x > 0].cumsum(0)
    return (
        whole.sort(stable=True, dim=0, descending=True),
        whole.argsort(stable=True),
        finite.topk(2),
        x.median(1).values,
        finite.kthvalue(3, 0).values,
        x.nonzero(),
        x.masked_select(x[0] > 0),
        finite.round().unique(return_inverse=True, return_counts=True),
        replaced,
    )


def _with_specials(x):
    x[1, 2], x[3, 2], x[2, 0] = np.nan, np.inf, -np.inf
    return x


def _small(text, name):
    """Weights that keep a recurrence from amplifying rounding."""
    model = parse(text)
    return {v.name: x / 8 for v, x in zip(model.graph.input, draw(model, T=1), strict=True) if v.name in name}


def _recurrent():
    weights = _small(RECURRENT, ("lw", "lr", "gw", "gr", "rw", "rr", "p"))
    feeds = [{"T": 6, "lengths": [6, 0, 2]}, {"T": 1, "lengths": [1, 1, 1]}]
    return onnx_case(RECURRENT, [weights | feed for feed in feeds], T=(1, 9))


def _long():
    random = np.random.default_rng(0)
    feeds = [{"N": n, "at": random.integers(-200, 200, (n, 2))} for n in (300, 1, 33, 129)]
    return onnx_case(LONG, feeds, N=(1, 300))


_CASES = {
    "counted": lambda: onnx_case(
        COUNTED, [{"T": 4, "B": 3}, {"T": 1, "B": 1}, {"T": 3, "B": 2}], T=(1, 70), B=(1, 3)
    ),
    "decided": lambda: onnx_case(
        DECIDED,
        [
            {"N": 5, "limit": 5, "bound": 100},
            {"N": 30, "limit": 0, "bound": 0.5},
            {"N": 1, "limit": 2, "bound": 1e9},
        ],
        N=(1, 30),
    ),
    "recurrent": _recurrent,
    "detections": lambda: onnx_case(
        DETECTIONS,
        [{"most": [most], "least": [least]} for most, least in ((9, 0), (500, 4), (0, 0), (5, 99))],
    ),
    "long": _long,
    "higher_order": lambda: torch_case(
        higher_order, (normal(2, 3, 5).abs(), torch.tensor(3)), (-normal(2, 3, 5).abs(), torch.tensor(0))
    ),
    "layers": lambda: torch_case(Layers(), (normal(3, 7, 8),)),
    "selections": lambda: torch_case(selections, (_with_specials(normal(5, 4)),), (normal(5, 4) - 9,)),
}
NAMES = tuple(_CASES)


@cache
def case(name):
    return _CASES[name]()
