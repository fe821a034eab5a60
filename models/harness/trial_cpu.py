"""A benchmark case on the CPU, beside OpenVINO and ONNX Runtime."""

import platform
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from doccc.cores import usable_cores
from models.harness.cases import Case
from models.harness.export import export
from models.harness.regions import Ceilings
from models.harness.trial import Engine, Settings, Trial, Unavailable

OPENVINO = "OpenVINO"
ONNX_RUNTIME = "ONNX Runtime"


class CpuTrial(Trial):
    round_seconds = 0.4
    pause_seconds = 0.4  # Each engine's threads spin for a while after a call, and would slow the next.

    def __init__(self, case: Case, settings: Settings) -> None:
        self.threads = settings.threads or usable_cores()
        self.device = f"{_processor()}, {self.threads} threads"
        super().__init__(case, settings)

    def load(self) -> None:
        exported = export(self.case.model, self.case.batch)
        self.weights = exported.weights
        self.source = (exported.path(self.settings.front_end),)
        self.inputs, self.reference = exported.samples[0].inputs, exported.samples[0].output
        self.spellings = {spelling: str(exported.onnx_file(spelling)) for spelling in exported.spellings}

    def make_peer(self, name: str, model: str) -> Engine:
        return {OPENVINO: self._openvino, ONNX_RUNTIME: self._onnx_runtime}[name](model)

    def seconds_per_call(self, engine: Engine, calls: int) -> float:
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            engine()
            times.append(time.perf_counter() - start)
        return median(times)

    def ceilings(self) -> Ceilings:
        """The better of a matrix product and a convolution: PyTorch's two libraries suit different chips."""
        import torch

        def best(engine: Engine) -> float:
            return min(self.seconds_per_call(engine, 1) for _ in range(10))

        torch.set_num_threads(self.threads)
        dtype = torch.bfloat16 if self.case.precision == "bf16" else torch.float32
        matrix = torch.randn(2048, 2048).to(dtype)
        images = torch.randn(8, 256, 58, 58).to(dtype, memory_format=torch.channels_last)
        filters = torch.randn(256, 256, 3, 3).to(dtype, memory_format=torch.channels_last)
        flops = max(
            2 * 2048**3 / best(lambda: matrix @ matrix),
            2 * 8 * 56 * 56 * filters.numel() / best(lambda: torch.conv2d(images, filters)),
        )
        source, copy = torch.ones(1 << 26), torch.ones(1 << 26)
        return Ceilings(flops, 2 * source.nbytes / best(lambda: copy.copy_(source)))

    def _openvino(self, onnx_file: str) -> Engine:
        if not find_spec("openvino"):
            raise Unavailable("not installed")
        # Importing OpenVINO sends telemetry, unless it finds that package missing.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino  # type: ignore[import-untyped]

        precision = openvino.Type.bf16 if self.case.precision_option == "bf16" else openvino.Type.f32
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
        if self.settings.threads:
            config["INFERENCE_NUM_THREADS"] = self.settings.threads
        compiled = openvino.Core().compile_model(onnx_file, "CPU", config)
        if compiled.get_property("INFERENCE_PRECISION_HINT") != precision:
            raise Unavailable(f"no {self.case.precision} on this CPU")
        request, inputs = compiled.create_infer_request(), list(self.inputs)
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    def _onnx_runtime(self, onnx_file: str) -> Engine:
        if not find_spec("onnxruntime"):
            raise Unavailable("not installed")
        if self.case.precision_option:
            raise Unavailable(f"no {self.case.precision}")
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.settings.threads or 0
        session = onnxruntime.InferenceSession(onnx_file, options, providers=["CPUExecutionProvider"])
        feed = {spec.name: array for spec, array in zip(session.get_inputs(), self.inputs, strict=True)}
        return lambda: session.run(None, feed)[0]


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
