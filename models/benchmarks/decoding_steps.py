"""Time what the host spends to queue one step of a decoder on a GPU, while its caches grow."""

import argparse
import time

import numpy as np
import onnx

import doccc
from doccc.runtime import gpu
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from models.harness import tables

HEADS, SIZE = 8, 64
LAYER = """
    q{n} = MatMul(x{n}, w{n})  v{n} = Tanh(q{n})
    "new.k{n}" = Concat<axis=1>("old.k{n}", x{n})  "new.v{n}" = Concat<axis=1>("old.v{n}", v{n})
    t{n} = Transpose<perm=[0, 2, 1]>("new.k{n}")  s{n} = MatMul(q{n}, t{n})  p{n} = Softmax(s{n})
    x{next} = MatMul(p{n}, "new.v{n}")"""
STEPS_IN_FLIGHT = 8  # With many more, the driver would make the host wait.


def decoder(layers: int) -> onnx.ModelProto:
    def caches(prefix: str, length: str) -> str:
        names = (f"{prefix}.{kind}{n}" for n in range(layers) for kind in "kv")
        return ", ".join(f'float16[{HEADS}, {length}, {SIZE}] "{name}"' for name in names)

    token = f"float16[{HEADS}, 1, {SIZE}]"
    ports = f"({token} x0, {caches('old', 'past')}) => ({token} x{layers}, {caches('new', 'total')})"
    nodes = "".join(LAYER.format(n=n, next=n + 1) for n in range(layers))
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> decoder {ports} {{ {nodes} }}')
    for n, weights in enumerate(np.random.default_rng(0).standard_normal((layers, SIZE, SIZE)) / SIZE):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float16), f"w{n}"))
    return model


def conversation(context: Context, addresses: list[int], steps: int) -> list[str]:
    """Microseconds: the host's median and mean for a step, its longest, and a step with the GPU's work."""
    dims, seconds = ffi.new("int64_t[]", [-1]), []
    inputs, outputs = addresses[:1], addresses[1:]
    beginning = time.perf_counter()
    for step in range(1, steps + 1):
        start = time.perf_counter()
        context.run(inputs, outputs, dims, 0, False)
        seconds.append(time.perf_counter() - start)
        if step % STEPS_IN_FLIGHT == 0 or step == steps:
            context.synchronize()
    whole = (time.perf_counter() - beginning) / steps
    return [f"{1e6 * figure:.1f}" for figure in (np.median(seconds), np.mean(seconds), max(seconds), whole)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4096)
    arguments = parser.parse_args()

    ranges = {"past": (0, arguments.steps)}
    model = doccc.compile(decoder(arguments.layers), target="cuda", dims=ranges, state={"new.*": "old.*"})
    context, state = Context(Library(read_metadata(model.path)), 0, 0), model.new_state()
    context.use_state(state._handle)
    token = np.ones((HEADS, 1, SIZE), np.float16)
    print(tables.header(["Conversation", "Host's median, us", "Mean", "Longest", "With the GPU's work"]))
    with gpu.copies_on(0, [(token.ctypes.data, token.nbytes)] * 2) as addresses:
        for title in ("first", "second"):
            state.reset()
            print(tables.row([title, *conversation(context, addresses, arguments.steps)]))
