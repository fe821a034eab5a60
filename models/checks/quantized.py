"""Quantize ResNet-50 and MiniLM with doccc and with ONNX Runtime, and compare their errors on other samples.

The exit status is 1 if doccc's error is ever the larger.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import doccc
from models.harness import tables
from models.harness.accuracy import Array, movement_of
from models.zoo import quantized
from models.zoo.quantized import Feed

Row = tuple[str, float, float]
"""How the scales are found, and the errors of doccc and of ONNX Runtime."""


class Judge:
    """Gives the mean relative error against the float model, over samples that were not calibrated on."""

    def __init__(self, source: Path, feeds: Sequence[Feed], **options: Any) -> None:
        self._source, self._feeds, self._options = source, feeds, options
        self._wanted = list(map(_in_onnx_runtime(source), feeds))

    def of_doccc(self, samples: Sequence[Feed] | None) -> float:
        with doccc.compile(self._source, precision="int8", calibrate=samples, **self._options) as model:
            return self._error(lambda feed: next(iter(model.run(feed).values())))

    def of_file(self, path: Path) -> float:
        return self._error(_in_onnx_runtime(path))

    def _error(self, run: Callable[[Feed], Array]) -> float:
        pairs = zip(self._feeds, self._wanted, strict=True)
        return float(np.mean([movement_of(run(feed), wanted) for feed, wanted in pairs]))


def _in_onnx_runtime(path: Path) -> Callable[[Feed], Array]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Its sums saturate on plain AVX2.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def resnet50(target: str) -> Iterator[Row]:
    source = quantized.resnet50()
    name = quantized.input_name(source)
    judge = Judge(source, quantized.photographs(quantized.OTHER_PHOTOGRAPHS, name), target=target)
    theirs = min(judge.of_file(quantized.quantized_classifier(source, form)) for form in quantized.FORMS)
    yield "calibrated", judge.of_doccc(quantized.photographs(quantized.CALIBRATION_PHOTOGRAPHS, name)), theirs


def minilm(target: str) -> Iterator[Row]:
    source, samples = (
        quantized.published_minilm("model"),
        quantized.sentences(quantized.CALIBRATION_SENTENCES),
    )
    dims = {"batch_size": 1, "sequence_length": (1, quantized.TOKENS)}
    judge = Judge(source, quantized.sentences(quantized.OTHER_SENTENCES), target=target, dims=dims)
    yield "at run time", judge.of_doccc(None), judge.of_file(quantized.quantized_dynamically(source))
    static = quantized.quantized_statically(source, lambda: samples, "QDQ", op_types_to_quantize=["MatMul"])
    yield "calibrated", judge.of_doccc(samples), judge.of_file(static)


MODELS = {"resnet50": resnet50, "minilm": minilm}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    print(tables.header(["Model", "Scales", "doccc's error", "ONNX Runtime's error"]), flush=True)
    is_worse = False
    for name in arguments.models:
        for scales, ours, theirs in MODELS[name](arguments.target):
            print(tables.row([name, scales, f"{ours:.4f}", f"{theirs:.4f}"]), flush=True)
            is_worse |= not ours <= theirs
    return int(is_worse)
