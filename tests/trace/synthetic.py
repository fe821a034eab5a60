"""Builds traces in the form of PyTorch's profiler, for a made-up GPU that runs well behind its host."""

import json
from contextlib import contextmanager
from itertools import count

from doccc.trace.split import split

ANNOTATIONS = ("user_annotation",)
STACKS = ("python_function",)
LAG = 5000


class Recorder:
    def __init__(self):
        self.events = [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": "python"}}]
        self.now = 1_000_000
        self.device_free = 0
        self.thread = 1
        self.ids = count(1)

    @contextmanager
    def call(self, category, name, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": self.thread, "ts": self.now}
        self.now += 1
        yield
        self.events.append(event | {"dur": self.now + 1 - event["ts"], "args": args})
        self.now += 2

    def annotation(self, name):
        return self.call("user_annotation", name)

    def frame(self, name):
        return self.call("python_function", name)

    def module(self, name):
        return self.frame(f"nn.Module: {name}")

    def kernel(self, name, correlation, duration=10):
        start = max(self.now + LAG, self.device_free)
        self.device_free = start + duration
        place = {"pid": 0, "tid": 7, "ts": start}
        args = {"correlation": correlation}
        self.events.append({"ph": "X", "cat": "kernel", "name": name, "dur": duration, "args": args} | place)
        self.events.append({"ph": "f", "cat": "ac2g", "name": "ac2g", "id": correlation} | place)

    def launch(self, *kernels, api="cudaLaunchKernel", duration=10):
        correlation = next(self.ids)
        with self.call("cuda_runtime", api, correlation=correlation):
            for name in kernels:
                self.kernel(name, correlation, duration)

    def operator(self, name, *dims, duration=10, launches=True):
        with self.call("cpu_op", f"aten::{name}", **{"Input Dims": list(dims)}):
            if launches:
                self.launch(f"{name}_kernel", duration=duration)

    def layers(self, layers, batch, length):
        """Four kernels a layer, which take nearly all of a model's time."""
        hidden, heads = [batch, length, 64], [batch, 4, length, 16]
        for layer in range(layers):
            with self.frame("checkpoint.py(1): wrapper"), self.module(f"Block_{layer}"):
                self.operator("layer_norm", hidden)
                self.operator("view", [batch * length, 64], launches=False)
                self.operator("scaled_dot_product_attention", heads, heads, heads, duration=500)
                self.operator("linear", hidden, [64, 64], duration=500)
                self.operator("add", hidden, hidden)

    def language_model(self, batch, length, layers=3):
        """4 * layers + 2 kernels, and a mask if there are several tokens."""
        with self.module("Model_0"):
            self.operator("embedding", [1000, 64], [batch, length])
            if length > 1:
                self.operator("tril", [length, length])
            self.layers(layers, batch, length)
            self.operator("linear", [batch, length, 64], [1000, 64])

    def vision_model(self, batch, layers=3):
        """4 * layers + 2 kernels."""
        with self.module("Model_0"):
            self.operator("conv2d", [batch, 3, 32, 32], [64, 3, 8, 8])
            self.layers(layers, batch, 16)
            self.operator("linear", [batch, 64], [10, 64])

    def backward(self, kernels):
        with self.frame("_tensor.py(1): backward"):
            self.thread = 2
            for _ in range(kernels):
                with self.call("cpu_op", "autograd::engine::evaluate_function: MmBackward0"):
                    self.operator("mm", [64, 64], [64, 64], duration=500)
            self.thread = 1

    def save(self, path, without=()):
        events = [event for event in self.events if event.get("cat") not in without]
        path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events, "displayTimeUnit": "ms"}))
        return path

    def split(self, folder, without=()):
        return split(self.save(folder / "trace.json", without), folder / "out")


def generation(requests=((12, 4), (12, 4), (12, 4)), batch=2):
    """Requests of (prompt length, decode steps). A prefill has 16 kernels, and a decode 15."""
    trace = Recorder()
    for prompt, steps in requests:
        with trace.frame("serve.py(1): generate"):
            trace.operator("randint")
            for length in [prompt] + [1] * steps:
                with trace.annotation("step"):
                    trace.language_model(batch, length)
                    trace.operator("argmax", [batch, 1000])
    return trace


def column(summary, key):
    return [iteration[key] for iteration in summary["iterations"]]
