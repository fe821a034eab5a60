"""Time quantized models. Every error is against the float model.

On the CPU, doccc runs quantized files beside OpenVINO and ONNX Runtime, and its size is set against the
file's. On the GPU it quantizes float models itself, and runs beside its own fp16. The exit status is 1 if
doccc failed a case or missed its tolerance.
"""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from doccc.runtime.model import load
from models.harness import benchmark, tables
from models.harness.accuracy import relative_error
from models.harness.cases import Case
from models.harness.export import MODEL_NAMES
from models.harness.regions import Ceilings
from models.harness.trial import Engine
from models.harness.trial_cpu import ONNX_RUNTIME, OPENVINO, CpuTrial
from models.harness.trial_cuda import CudaTrial
from models.zoo import quantized
from models.zoo.quantized import Feed

OWN_FP16 = "doccc in fp16"
GPU_CASES = ("resnet50:int8:128", "bert:int8:32", "bert:fp8:32")
GPU_TOLERANCES = {"int8": 0.1, "fp8": 0.2}
# A code that rounds the other way changes many later ones, so two right runs of one file differ as much as
# each does from the float model. doccc's error may be this many times that of ONNX Runtime's plain run.
SPREAD = 1.5


def _text() -> Feed:
    text = " ".join(quantized.OTHER_SENTENCES + quantized.CALIBRATION_SENTENCES)
    return quantized.sentences([text], quantized.TOKENS)[0]


def _photograph(source: Path) -> Feed:
    return quantized.photographs(quantized.OTHER_PHOTOGRAPHS[:1], quantized.input_name(source))[0]


@dataclass(frozen=True)
class File:
    """How to get a float model, its quantized form, and inputs for both."""

    precision: str
    source: Callable[[], Path]
    quantize: Callable[[Path], Path]
    feed: Callable[[Path], Feed] = _photograph


_minilm = partial(quantized.published_minilm, "model")
FILES = {
    "minilm-int8": File(
        "int8", _minilm, lambda _: quantized.published_minilm("model_quantized"), lambda _: _text()
    ),
    "minilm-nbits": File("int4", _minilm, quantized.in_blocks, lambda _: _text()),
    "resnet50-qdq": File("int8", quantized.resnet50, partial(quantized.quantized_classifier, form="QDQ")),
    "resnet50-qoperator": File(
        "int8", quantized.resnet50, partial(quantized.quantized_classifier, form="QOperator")
    ),
    "mobilenet-qdq": File("int8", quantized.mobilenet, partial(quantized.quantized_classifier, form="QDQ")),
}


@dataclass(frozen=True)
class FileCase(Case):
    """Its precision is the file's, and no option."""

    @property
    def precision_option(self) -> None:
        return None

    @property
    def path(self) -> Path:
        return FILES[self.model].quantize(FILES[self.model].source())


class FileOnCpu(CpuTrial):
    case: FileCase

    def load(self) -> None:
        source, path = FILES[self.case.model].source(), self.case.path
        feed = FILES[self.case.model].feed(source)
        session = _plain_session(path)
        self.feed = {port.name: feed[port.name] for port in session.get_inputs()}
        self.weights, self.source, self.spellings = path.name, (path,), {"file": str(path)}
        self.inputs, self.reference = tuple(self.feed.values()), _plain_session(source).run(None, feed)[0]
        self.plain_output = session.run(None, self.feed)[0]

    def options(self) -> dict[str, Any]:
        return {"shapes": {name: array.shape for name, array in self.feed.items()}}

    def tolerance(self) -> float:
        return SPREAD * relative_error(self.plain_output, self.reference)


class QuantizedOnGpu(CudaTrial):
    def options(self) -> dict[str, Any]:
        return {"calibrate": [self.network.draw_inputs(self.case.batch, seed=1)]}

    def tolerance(self) -> float:
        return GPU_TOLERANCES[self.case.precision]

    def load(self) -> None:
        super().load()
        self.spellings = {"zoo": self.network}

    def ceilings(self) -> Ceilings:
        """Tensor cores multiply bytes at twice the rate of halves."""
        import torch

        self.dtype = torch.float16
        halves = super().ceilings()
        return replace(halves, flops_per_second=2 * halves.flops_per_second)

    def make_peer(self, name: str, model: Any) -> Engine:
        library, settings = self.case.file("fp16.so"), self.settings
        half = replace(self.case, precision="fp16")
        peer = half.compile(*self.source, library=library, jobs=settings.build_threads, archs=settings.archs)
        return partial(peer, *self.inputs)


def _plain_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def loaded_bytes(library: Path) -> int:
    """What loading and calling it adds to a new process's resident memory, besides its workspace."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    with load(library) as model:
        model(*(np.ones(tuple(map(int, port.shape)), port.dtype) for port in model.inputs))
        return resident() - before - int(model.report["workspace_bytes"])


def print_sizes(cases: Sequence[FileCase]) -> None:
    print(f"\n{tables.header(['Model', 'File, MB', 'Library over the file', 'Loaded memory over the file'])}")
    for case in cases:
        library, size = case.file("bench.so"), case.path.stat().st_size
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loaded = process.submit(loaded_bytes, library).result()
        ratios = (f"{own / size:.2f}" for own in (library.stat().st_size, loaded))
        print(tables.row([case.model, f"{size / 1e6:.1f}", *ratios]), flush=True)


def _gpu_case(text: str) -> Case:
    model, _, rest = text.partition(":")
    precision, _, batch = rest.partition(":")
    is_batch = batch.isdecimal() and int(batch) > 0
    if model not in MODEL_NAMES or precision not in GPU_TOLERANCES or not is_batch:
        raise ValueError(f"{text}: a case for cuda is MODEL:int8|fp8:BATCH, of {', '.join(MODEL_NAMES)}")
    return Case("cuda", model, precision, int(batch))


def _file_case(name: str) -> FileCase:
    if name not in FILES:
        raise ValueError(f"{name}: the cases for cpu are {', '.join(FILES)}")
    return FileCase("cpu", name, FILES[name].precision)


def main() -> int:
    parser = benchmark.parser(__doc__, "FILE|MODEL:PRECISION:BATCH")
    arguments = parser.parse_intermixed_args()
    on_gpu = arguments.target == "cuda"
    try:
        networks = list(map(_gpu_case, arguments.cases or GPU_CASES)) if on_gpu else []
        files = [] if on_gpu else list(map(_file_case, arguments.cases or FILES))
    except ValueError as error:
        parser.error(str(error))
    if on_gpu:
        records = benchmark.run("quantized", networks, QuantizedOnGpu, (OWN_FP16,), arguments)
    else:
        records = benchmark.run("quantized", files, FileOnCpu, (OPENVINO, ONNX_RUNTIME), arguments)
        print_sizes([case for case, record in zip(files, records, strict=True) if not record["failure"]])
    return benchmark.exit_status(records)
