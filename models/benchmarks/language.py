"""Time a language model with quantized weights beside llama.cpp, and measure what each loses to float32."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import doccc
from doccc.cores import usable_cores
from models.harness import tables
from models.harness.decoders import Compiled, Decoder, divergence, tokens_per_second
from models.zoo.texts import TEXTS

FOLDER = Path(__file__).parents[1] / "build" / "language"
CONTEXT, PROMPT, DECODED = 4096, 512, 64
WEIGHTS = ("int8", "int4")
STEPS = ("build", "divergence", "speed")
STRIDES = (1, 4)  # the tokens in a call, so that the kernels for decoding and for prompts are both judged


def files_of(checkpoint: str, weights: str) -> tuple[Path, Path]:
    """doccc's library, and the peer's file."""
    stem = f"{Path(checkpoint).name}-{weights}"
    return FOLDER / f"{stem}.so", FOLDER / f"{stem}.gguf"


def contenders(checkpoint: str, weights: str, threads: int) -> list[Decoder]:
    from models.harness import llama_peer  # which needs the extra llama-peer

    library, peer = files_of(checkpoint, weights)
    return [Compiled(doccc.load(library, threads=threads)), llama_peer.LlamaCpp(peer, CONTEXT, threads)]


def float_model(checkpoint: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()


def build(checkpoint: str, kinds: Sequence[str]) -> None:
    from models.harness import llama_peer

    FOLDER.mkdir(parents=True, exist_ok=True)
    model = float_model(checkpoint)
    for weights in kinds:
        library, peer = files_of(checkpoint, weights)
        doccc.compile(model, context=CONTEXT, weights=weights, output=library)
        llama_peer.build(model, weights, peer)


def print_divergences(checkpoint: str, kinds: Sequence[str], threads: int) -> None:
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(checkpoint), float_model(checkpoint)
    texts = {name: tokenizer(text).input_ids for name, text in TEXTS.items()}
    with torch.no_grad():
        references = {name: model(torch.tensor([ids])).logits[0] for name, ids in texts.items()}
    print(tables.header(["Weights", "Tokens in a call", "Text", "doccc's KL divergence", "llama.cpp's"]))
    for weights in kinds:
        decoders = contenders(checkpoint, weights, threads)
        for stride, (name, ids) in itertools.product(STRIDES, texts.items()):
            cells = (f"{divergence(decoder, ids, references[name], stride):.4f}" for decoder in decoders)
            print(tables.row([weights, stride, name, *cells]), flush=True)


def print_speeds(
    checkpoint: str, kinds: Sequence[str], threads: int, depths: Sequence[int], rounds: int
) -> None:
    works = {"prompt": [range(PROMPT)], "decoding": [[token] for token in range(DECODED)]}
    print(tables.header(["Weights", "Work", "Cached", "doccc, tokens/s", "llama.cpp", "Speed-up"]))
    for weights in kinds:
        decoders = contenders(checkpoint, weights, threads)
        for depth in depths:
            for decoder in decoders:
                decoder.restart(range(depth))
            for work, calls in works.items():
                own, peer = tokens_per_second(decoders, calls, rounds)
                cells = [weights, work, depth, f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}x"]
                print(tables.row(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--cached", nargs="+", type=int, default=[0, 2048])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if "build" in arguments.steps:
        build(arguments.checkpoint, arguments.weights)
    if "divergence" in arguments.steps:
        print_divergences(arguments.checkpoint, arguments.weights, arguments.threads)
    if "speed" in arguments.steps:
        print_speeds(
            arguments.checkpoint, arguments.weights, arguments.threads, arguments.cached, arguments.rounds
        )
