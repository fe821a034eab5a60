"""Compile published models with their own weights, and compare each library with its source framework.

The libraries stay in build/pretrained, where time_pretrained.py finds them.
"""

import argparse
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tables
from accuracy import PRECISIONS, TOLERANCES, Array, relative_error

import doccc

FOLDER = Path(__file__).resolve().parent / "build" / "pretrained"
NAMES = ("minilm", "resnet50", "vit", "bert", "gpt2", "whisper", "detr", "dinov2")
NEW_TOKENS = 20

Pair = tuple[Sequence[Array], Sequence[Array]]  # inputs, and the source framework's outputs
Route = tuple[str, Callable[..., doccc.Model], Sequence[Pair], Callable[[doccc.Model], str | None]]
"""A front end, the build, the samples, and a last check, which names a fault if it finds one."""


def minilm_routes() -> Iterator[Route]:
    """The ONNX file as it is published, with open batch and length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from pretrained import SENTENCES
    from transformers import AutoTokenizer

    name, path = "Xenova/all-MiniLM-L6-v2", FOLDER / "minilm.onnx"
    path.unlink(missing_ok=True)
    path.symlink_to(hf_hub_download(name, "onnx/model.onnx"))
    tokenizer, session = AutoTokenizer.from_pretrained(name), onnxruntime.InferenceSession(path)
    pairs = []
    for texts in (" ".join(SENTENCES * 3), list(SENTENCES), "", list(SENTENCES * 11)[:32], "word " * 510):
        encoded = tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=True)
        feed = {port.name: encoded[port.name] for port in session.get_inputs()}
        pairs.append((list(feed.values()), session.run(None, feed)))
    dims = {"batch_size": (1, 32), "sequence_length": (1, 512)}
    yield "onnx", partial(doccc.compile, path, dims=dims), pairs, lambda _: None


def exported_routes(name: str) -> Iterator[Route]:
    import pretrained
    import torch

    source = pretrained.MODELS[name]()
    pairs = [([x.numpy() for x in s], [y.numpy() for y in source.module(*s)]) for s in source.samples]
    last_check = partial(generation_fault, source) if name == "gpt2" else lambda _: None
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(source.samples[0], source.ranges, strict=False):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.export.export(source.module, source.samples[0], dynamic_shapes=shapes or None)
    inputs = [
        node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    ]
    by_symbol, by_place = {}, {}
    for port, tensor, axes in zip(program.graph_signature.user_inputs, inputs, source.ranges, strict=False):
        for axis, sizes in axes.items():
            if (symbol := tensor.shape[axis].node.expr).is_Symbol and str(symbol) not in by_symbol:
                by_symbol[str(symbol)] = by_place[f"{port}_{axis}"] = sizes
    yield "torch", partial(doccc.compile, program, dims=by_place), pairs, last_check

    path = FOLDER / f"{name}.onnx"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of every optional package it lacks.
    torch.onnx.export(program, f=path, verbose=False)
    yield "onnx", partial(doccc.compile, path, dims=by_symbol), pairs, last_check


def generation_fault(source: Any, model: doccc.Model) -> str | None:
    """Decodes greedily from an empty cache, through the library and through transformers' `generate`."""
    prompt, mask, *cache = source.samples[-1]
    wanted = source.module.model.generate(
        prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0
    )[0].tolist()
    tokens, cache = prompt[0].tolist(), [tensor.numpy() for tensor in cache]
    while len(tokens) < len(wanted):
        new = np.array([tokens[cache[0].shape[2] :]])
        logits, *cache = model(new, np.ones((1, len(tokens)), np.int64), *cache)
        tokens.append(int(logits[0, -1].argmax()))
    return None if tokens == wanted else f"it generates {tokens}, not {wanted}"


def check(name: str, route: Route, target: str) -> bool:
    """Prints one row, and says whether it passed."""
    front_end, build, pairs, last_check = route
    start = time.perf_counter()
    with build(target=target, output=FOLDER / f"{name}-{front_end}-{target}.so") as model:
        seconds, errors = time.perf_counter() - start, []
        for inputs, wanted in pairs:
            outputs = model.run({port.name: x for port, x in zip(model.inputs, inputs, strict=True)})
            errors += map(relative_error, outputs.values(), wanted)
        fault = (
            "over the tolerance" if max(errors) >= TOLERANCES[PRECISIONS[target][0]] else last_check(model)
        )
    np.savez(FOLDER / f"{name}.npz", *pairs[0][0])
    result = f"FAILED: {fault}" if fault else "ok"
    print(tables.row([name, front_end, f"{seconds:.1f}", f"{max(errors):.1e}", result]), flush=True)
    return not fault


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(tables.header(["Model", "Front end", "Build, s", "Error", "Result"]), flush=True)
    failures = 0
    for name in arguments.models:
        try:
            for route in minilm_routes() if name == "minilm" else exported_routes(name):
                failures += not check(name, route, arguments.target)
        except Exception as error:  # One model's failure must not hide the others' results.
            traceback.print_exc()
            print(tables.row([name, "", "", "", f"FAILED: {type(error).__name__}"]), flush=True)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
