"""Compile ResNet-18 with doccc, and classify a photograph of a cat."""

import argparse
import json
import time
from statistics import median

import numpy as np
from PIL import Image, ImageOps
from skimage import data

import doccc
from models.harness.accuracy import PRECISIONS, Array
from models.harness.export import BUILD
from models.zoo import networks

# How the checkpoint's training images were prepared.
SIDE, CROP = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photograph() -> Array:
    """scikit-image's `chelsea`, as a batch of one normalized image."""
    picture = Image.fromarray(data.chelsea())  # type: ignore[no-untyped-call]
    picture = ImageOps.fit(picture, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    pixels = (np.asarray(picture) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], dtype=np.float32)


def label(index: int) -> str:
    config = networks.hub_file("microsoft/resnet-50", "config.json", otherwise="the classes have no names")
    if config is None:
        return f"class {index}"
    return str(json.loads(config.read_text(encoding="utf-8"))["id2label"][str(index)])


def classify() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    target = parser.parse_args().target
    network, examples = networks.resnet18()
    image = photograph()
    BUILD.mkdir(exist_ok=True)
    library = BUILD / "demo.so"

    print(f"Compiling ResNet-18 (weights: {network.weights}) for {target}...", flush=True)
    start = time.perf_counter()
    with doccc.compile(network, examples, target=target, output=library) as model:
        print(f"Wrote {library} in {time.perf_counter() - start:.1f} s.")
        times = []
        for _ in range(50):
            start = time.perf_counter()
            logits = model(image)[0]
            times.append(time.perf_counter() - start)

    probability = 1 / np.exp(logits - logits.max()).sum()
    print(f"The photograph shows: {label(int(logits.argmax()))} ({probability:.0%}).")
    print(f"One call takes {median(times) * 1e3:.2f} ms, as the median of {len(times)}.")
    if network.weights == networks.SEEDED:
        print("The weights are seeded, not trained, so the label is meaningless.")


def main() -> None:
    try:
        classify()
    except doccc.Error as error:
        raise SystemExit(f"error: {error}") from None
