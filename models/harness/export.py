"""Export models to build/, as ONNX and as .pt2, with the outputs that eager PyTorch gives."""

import argparse
import hashlib
import logging
import os
import pickle
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from models.harness.accuracy import Sample, draw_samples

PACKAGE = Path(__file__).resolve().parents[1]
BUILD = PACKAGE / "build"

# The keys of networks.MODELS, repeated so that reading a command line does not import torch.
HEADLINES = ("resnet18", "segformer", "resnet50", "bert", "vit")
OTHERS = ("mobilenet", "efficientnet", "regnet", "convnext", "unet", "swin", "mobilevit", "llama")
MODEL_NAMES = (*HEADLINES, *OTHERS)


@dataclass(frozen=True)
class Export:
    """One exported model. `stem` with the suffix .onnx or .pt2 names its files."""

    stem: Path
    weights: str
    samples: tuple[Sample, Sample]
    spellings: tuple[str, ...]

    def path(self, front_end: str) -> Path:
        return self.stem.with_suffix({"onnx": ".onnx", "torch": ".pt2"}[front_end])

    def onnx_file(self, spelling: str) -> Path:
        if spelling == self.spellings[0]:
            return self.path("onnx")
        return self.stem.with_name(f"{self.stem.name}-{spelling}.onnx")


def export(name: str, batch: int = 1) -> Export:
    """Export a model, unless build/ has an export of today's definition. Safe from several processes."""
    BUILD.mkdir(exist_ok=True)
    stem = BUILD / (name if batch == 1 else f"{name}-b{batch}")
    record = stem.with_suffix(".reference")
    fingerprint = _fingerprint()
    with FileLock(stem.with_suffix(".lock")):
        if record.exists() and all(stem.with_suffix(suffix).exists() for suffix in (".onnx", ".pt2")):
            recorded, *fields = pickle.loads(record.read_bytes())
            if recorded == fingerprint:
                return Export(stem, *fields)
        record.unlink(missing_ok=True)
        exported = _export(name, batch, stem)
        record.write_bytes(
            pickle.dumps((fingerprint, exported.weights, exported.samples, exported.spellings))
        )
        return exported


def _export(name: str, batch: int, stem: Path) -> Export:
    import torch

    from models.zoo import networks
    from models.zoo.spellings import spellings_of

    network, inputs = networks.MODELS[name](batch)
    spellings = spellings_of(name, network)
    exported = Export(stem, network.weights, draw_samples(network, batch), tuple(spellings))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of every optional package it lacks.
    with tempfile.TemporaryDirectory(dir=BUILD) as temporary:  # So that no reader sees half a file.
        folder = Path(temporary)
        torch.export.save(torch.export.export(network, inputs), folder / exported.path("torch").name)
        for spelling, module in spellings.items():
            torch.onnx.export(module, inputs, folder / exported.onnx_file(spelling).name, verbose=False)
        for file in list(folder.iterdir()):
            file.replace(BUILD / file.name)
    return exported


def _fingerprint() -> str:
    """A digest of everything that decides what an export holds."""
    sources = ("zoo/networks.py", "zoo/spellings.py", "harness/accuracy.py", "harness/export.py")
    parts = [(PACKAGE / name).read_text(encoding="utf-8") for name in sources]
    parts += [version(package) for package in ("torch", "transformers", "onnxscript")]
    parts.append(os.environ.get("SEGFORMER_CHECKPOINT", ""))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODEL_NAMES)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.models:
        exported = export(name, arguments.batch)
        print(f"{exported.path('onnx')} {exported.path('torch')} (weights: {exported.weights})", flush=True)
