"""Quantized ONNX files, as published or as ONNX Runtime's quantizers make them, and samples for them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from models.harness.accuracy import Array
from models.harness.export import BUILD, export

FOLDER = BUILD / "quantized"
MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = 128
FORMS = ("QDQ", "QOperator")

Feed = dict[str, Array]

# Those of scikit-image's photographs that come with the package. No picture is in both lists.
CALIBRATION_PHOTOGRAPHS = ("astronaut", "coffee", "hubble_deep_field", "camera", "brick", "coins")
OTHER_PHOTOGRAPHS = ("chelsea", "rocket", "immunohistochemistry", "retina", "clock", "grass")

CALIBRATION_SENTENCES = (
    "The committee will meet on Thursday to vote on the new budget.",
    "My grandmother kept bees, and sold their honey at the market every autumn.",
    "Why does the kettle take longer to boil in the mountains?",
    "Prices rose by 3.2% in March, the fastest pace in two years.",
    "He missed the last train and walked home along the canal in the rain.",
    "Stir in the flour, a spoonful at a time, until the sauce thickens.",
    "The patient reported a dry cough, a mild fever and no appetite.",
    "Thanks!",
    "To reset your password, open the settings and choose the account tab.",
    "Glaciers carve wide valleys, whereas rivers cut narrow ones, as any map of Norway shows.",
    "The striker scored twice in the second half, but her team still lost the final.",
    "Nobody had opened the letter, which lay on the piano for eleven years.",
)
OTHER_SENTENCES = (
    "A compiler that knows every shape ahead of time can fuse what a framework runs apart.",
    "The river was high that spring, and the ferry stayed tied up for a week.",
    "Where can I rent a bicycle near the station?",
    "The court found that the contract, signed in 1998, was no longer binding on either party.",
    "Octopuses have three hearts and can taste with their arms.",
    "Good night.",
    "Please send me the invoice again; the first one had the wrong address.",
    "The orchestra tuned up while the audience was still looking for its seats.",
)


def photographs(names: Iterable[str], input_name: str) -> list[Feed]:
    """Each picture whole, and its middle, at 224x224 and normalized as for ImageNet."""
    from skimage import color, data, transform

    feeds = []
    for name in names:
        picture = getattr(data, name)()
        picture = color.gray2rgb(picture) if picture.ndim == 2 else picture
        height, width, _ = picture.shape
        for view in (picture, picture[height // 4 : -height // 4, width // 4 : -width // 4]):
            pixels = (transform.resize(view, (224, 224)) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
            feeds.append({input_name: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return feeds


def sentences(texts: Iterable[str], length: int | None = None) -> list[Feed]:
    """MiniLM's inputs for each text, which is cut to `length` tokens if that is given."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    options = {"truncation": True, "max_length": length, "return_token_type_ids": True}
    return [dict(tokenizer(text, return_tensors="np", **options)) for text in texts]


def published_minilm(file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return _made(f"minilm-{file}", lambda path: path.symlink_to(hf_hub_download(MINILM, f"onnx/{file}.onnx")))


def resnet50() -> Path:
    """microsoft/resnet-50 in float32."""

    def make(path: Path) -> None:
        import torch

        from models.zoo import pretrained

        source = pretrained.resnet50(seeded=False)
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of each optional package it lacks.
        options = {"input_names": ["image"], "external_data": False, "verbose": False}
        torch.onnx.export(source.module, source.samples[0], path, **options)

    return _made("resnet50", make)


def mobilenet() -> Path:
    """MobileNetV2 in float32, with seeded weights."""
    return export("mobilenet").path("onnx")


def input_name(model: Path) -> str:
    import onnx

    return onnx.load(model, load_external_data=False).graph.input[0].name


def quantized_statically(
    source: Path, samples: Callable[[], Sequence[Feed]], form: str, **options: Any
) -> Path:
    """`form` is QDQ or QOperator. Weights have a scale for each channel.

    The activations' type is the one that ONNX Runtime recommends for that form, and runs fastest.
    """

    def make(path: Path) -> None:
        from onnxruntime import quantization

        class Samples(quantization.CalibrationDataReader):
            feeds = iter(samples())

            def get_next(self) -> Any:
                return next(self.feeds, None)

        quantization.quantize_static(
            _with_opset(source, 13),  # the first with a scale for each channel
            path,
            Samples(),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8,
            **options,
        )

    return _made(f"{source.stem}-{form.lower()}", make)


def quantized_dynamically(source: Path) -> Path:
    """Only the products, with a scale for each column of their weights."""
    from onnxruntime.quantization import quantize_dynamic

    options = {"per_channel": True, "op_types_to_quantize": ["MatMul"]}
    return _made(f"{source.stem}-dynamic", lambda path: quantize_dynamic(source, path, **options))


def in_blocks(source: Path) -> Path:
    """MatMulNBits, with four bits in blocks of 32, and activations that may be rounded to int8."""

    def make(path: Path) -> None:
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.disable(logging.INFO)  # It names every node.
        quantizer = MatMulNBitsQuantizer(
            onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return _made(f"{source.stem}-nbits", make)


def quantized_classifier(source: Path, form: str) -> Path:
    return quantized_statically(
        source, lambda: photographs(CALIBRATION_PHOTOGRAPHS, input_name(source)), form
    )


def _with_opset(source: Path, least: int) -> Any:
    import onnx

    model = onnx.load(source)
    version = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if version >= least else onnx.version_converter.convert_version(model, least)


def _made(name: str, make: Callable[[Path], object]) -> Path:
    """The file `name` in build/quantized, which is made if it is not there. `make clean` removes it."""
    path = FOLDER / f"{name}.onnx"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            unfinished = path.with_suffix(".unfinished.onnx")
            unfinished.unlink(missing_ok=True)
            make(unfinished)
            unfinished.replace(path)
    return path
