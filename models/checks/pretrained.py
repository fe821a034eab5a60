"""Compile published models, and compare each library with its source framework.

The libraries stay in build/pretrained, where benchmarks/pretrained.py finds them.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

import doccc
from models.harness import tables
from models.harness.accuracy import PRECISIONS, TOLERANCES, Array, movement_of, relative_error
from models.harness.cases import FRONT_ENDS
from models.harness.export import BUILD
from models.harness.pool import WorkerError, pool_for
from models.zoo import speech

FOLDER = BUILD / "pretrained"
EXPORTED = ("minilm", "resnet50", "vit", "bert", "gpt2", "whisper", "detr", "dinov2")
FILES = ("minilm_optimized", *speech.VOICES)  # These exist only as ONNX files, and have no seeded form.
NAMES = (*EXPORTED, *FILES)
NEW_TOKENS = 20
# Kokoro's speech lies about 5 to 7 dB from that of another sentence.
MOST_DECIBELS = 3.0
PEER_MARGIN = 1.1
DURATION_TOLERANCE = 0.03


class Subject(NamedTuple):
    """What to compile, and the inputs to try with the source framework's outputs for them."""

    model: Any
    dims: dict[str, tuple[int, int]]
    pairs: Sequence[tuple[Sequence[Array], Sequence[Array]]]
    last_check: Callable[[doccc.Model], str | None] = lambda _: None  # Names a fault, if it finds one.
    bounds: dict[str, int] | None = None
    error: Callable[[Array, Array], float] = relative_error
    tolerance: float | None = None  # for an `error` of its own
    summary: Callable[[Sequence[float]], Any] = np.max


@dataclass(frozen=True)
class Check:
    name: str
    front_end: str
    target: str
    precision: str
    seeded: bool

    def run(self) -> tuple[float, float, str | None]:
        """The seconds of the build, the worst error, and the fault if there is one."""
        stem = (BUILD / "seeded" if self.seeded else FOLDER) / self.name
        stem.parent.mkdir(parents=True, exist_ok=True)
        path = stem.with_suffix(".onnx") if self.front_end == "onnx" else None
        if path and self.name in speech.VOICES:
            subject = published_voice(self.name, path)
        elif path and self.name.startswith("minilm") and not self.seeded:
            subject = published_minilm(path, is_optimized=self.name != "minilm")
        else:
            subject = exported(self.name, self.seeded, path)
        if path:
            np.savez(stem, *subject.pairs[0][0])
        tolerance = TOLERANCES[self.precision]
        first, second = (outputs[0] for _, outputs in subject.pairs[:2])
        if first.shape == second.shape and (movement := movement_of(second, first)) < 3 * tolerance:
            raise ValueError(f"another input moves the output by {movement:.3f}: too weak a check")
        tolerance = subject.tolerance or tolerance

        precision = None if self.precision == "default" else self.precision
        options: dict[str, Any] = {"target": self.target, "precision": precision, "dims": subject.dims}
        start, output = time.perf_counter(), f"{stem}-{self.front_end}-{self.target}.so"
        with doccc.compile(subject.model, output=output, bounds=subject.bounds, **options) as model:
            seconds, errors = time.perf_counter() - start, []
            for inputs, wanted in subject.pairs:
                outputs = model.run({port.name: x for port, x in zip(model.inputs, inputs, strict=True)})
                errors += [subject.error(*pair) for pair in zip(outputs.values(), wanted, strict=True)]
            worst = float(subject.summary(errors))
            fault = subject.last_check(model) if worst < tolerance else "over the tolerance"
        return seconds, worst, fault


def published_voice(name: str, path: Path) -> Subject:
    from huggingface_hub import hf_hub_download

    voice = speech.VOICES[name]
    path.unlink(missing_ok=True)
    path.symlink_to(hf_hub_download(voice.repository, voice.file))
    subject = Subject(path, voice.dims, spoken_by(voice), bounds={"*": speech.MOST_FRAMES})
    if name == "kokoro":
        return subject._replace(error=distance_at_equal_length, tolerance=MOST_DECIBELS)
    return beside_float_voice(subject, speech.VOICES["kokoro"]) if name == "kokoro_int8" else subject


def spoken_by(voice: speech.Voice) -> list[tuple[list[Array], list[Array]]]:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(voice.repository, voice.file))
    return [(list(feed.values()), session.run(None, feed)) for feed in voice.feeds]


def distance_at_equal_length(waveform: Array, reference: Array) -> float:
    """Kokoro's waveform follows the phases of rounding errors, so only its spectrogram can agree."""
    if waveform.size != reference.size:
        raise ValueError(f"it speaks for {waveform.size} samples, not {reference.size}")
    return speech.spectral_distance(waveform, reference)


def beside_float_voice(quantized: Subject, voice: speech.Voice) -> Subject:
    """Two right runs of a quantized voice are as far from each other as each is from the float voice.

    So doccc must stay as near to the float voice as ONNX Runtime does, on average.
    """
    pairs = spoken_by(voice)
    wanted, peers = ([waveform for _, (waveform,) in each] for each in (pairs, quantized.pairs))

    def check_duration(model: doccc.Model) -> str | None:
        ratio = sum(model(*inputs).size for inputs, _ in pairs) / sum(waveform.size for waveform in wanted)
        return f"it speaks {ratio:.2f} times as long" if abs(ratio - 1) > DURATION_TOLERANCE else None

    return quantized._replace(
        pairs=pairs,
        last_check=check_duration,
        error=speech.spectral_distance,
        tolerance=PEER_MARGIN * fmean(map(speech.spectral_distance, peers, wanted)),
        summary=fmean,
    )


def published_minilm(path: Path, is_optimized: bool) -> Subject:
    """The ONNX file as it is published, or after ONNX Runtime's optimizer, with open batch and length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoTokenizer

    from models.zoo.pretrained import SENTENCES

    name = "Xenova/all-MiniLM-L6-v2"
    path.unlink(missing_ok=True)
    published = hf_hub_download(name, "onnx/model.onnx")
    if is_optimized:
        optimize_model(published, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))
    else:
        path.symlink_to(published)
    tokenizer, session = AutoTokenizer.from_pretrained(name), onnxruntime.InferenceSession(path)
    pairs = []
    for texts in (" ".join(SENTENCES * 3), list(SENTENCES), "", list(SENTENCES * 11)[:32], "word " * 510):
        encoded = tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=True)
        types = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}
        feed = {port.name: encoded[port.name].astype(types[port.type]) for port in session.get_inputs()}
        pairs.append((list(feed.values()), session.run(None, feed)))
    return Subject(path, {"batch_size": (1, 32), "sequence_length": (1, 512)}, pairs)


def exported(name: str, seeded: bool, onnx_path: Path | None) -> Subject:
    """The model through `torch.export`, and from there to ONNX if there is a path for that."""
    import torch

    from models.zoo import pretrained

    source = pretrained.MODELS[name](seeded)
    pairs = [([x.numpy() for x in s], [y.numpy() for y in source.module(*s)]) for s in source.samples]
    program = torch.export.export(source.module, source.samples[0], dynamic_shapes=source.dynamic_shapes())
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    # An ONNX file keeps the names of the symbols. From torch.export, each is named after its first place.
    by_symbol, by_place = {}, {}
    for node, axes in zip(inputs, source.ranges, strict=False):
        for axis, sizes in axes.items():
            if (symbol := node.meta["val"].shape[axis].node.expr).is_Symbol and str(symbol) not in by_symbol:
                by_symbol[str(symbol)] = by_place[f"{node.name}_{axis}"] = sizes
    subject = Subject(program, by_place, pairs)
    if onnx_path:
        logging.getLogger("torch.onnx").setLevel(
            logging.ERROR
        )  # It warns of every optional package it lacks.
        torch.onnx.export(program, f=onnx_path, verbose=False)
        subject = Subject(onnx_path, by_symbol, pairs)
    return subject._replace(last_check=partial(generation_fault, source)) if name == "gpt2" else subject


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=NAMES)
    parser.add_argument("--precision", choices=TOLERANCES, help="default: the target's")
    parser.add_argument("--seeded", action="store_true", help="seed the weights, and download nothing")
    parser.add_argument("--jobs", type=int, help="processes at a time (default: one for each core)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for one row")
    arguments = parser.parse_args()
    precision = arguments.precision or PRECISIONS[arguments.target][0]
    names = arguments.models or (EXPORTED if arguments.seeded else NAMES)
    if arguments.seeded and set(names) & set(FILES):
        parser.error(f"these have no seeded form: {', '.join(FILES)}")
    checks = [
        Check(name, front_end, arguments.target, precision, arguments.seeded)
        for name in dict.fromkeys(names)
        for front_end in (("onnx",) if name in ("minilm", *FILES) else FRONT_ENDS)
    ]
    print(tables.header(["Model", "Front end", "Build, s", "Error", "Result"]), flush=True)
    failures = 0
    with pool_for(len(checks), arguments.jobs) as pool:
        pending = {pool.submit(pool.run, check, arguments.timeout): check for check in checks}
        for done in as_completed(pending):
            check = pending[done]
            try:
                seconds, worst, fault = done.result()
                cells = [f"{seconds:.1f}", f"{worst:.1e}"]
            except WorkerError as error:
                print(f"{check.name} through {check.front_end}: {error}", file=sys.stderr, flush=True)
                cells, fault = ["", ""], error.summary
            failures += fault is not None
            result = f"FAILED: {fault}" if fault else "ok"
            print(tables.row([check.name, check.front_end, *cells, result]), flush=True)
    return 1 if failures else 0
