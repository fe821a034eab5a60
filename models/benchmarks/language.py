"""Time a language model with quantized weights beside llama.cpp, and measure what each loses to float32."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import doccc
from doccc.cores import usable_cores
from models.harness import llama_peer, tables
from models.harness.decoders import Compiled, Decoder, divergence, tokens_per_second

FOLDER = Path(__file__).parents[1] / "build" / "language"
CONTEXT, PROMPT, DECODED = 4096, 512, 64
STEPS = ("build", "divergence", "speed")
STRIDES = (1, 16)  # the tokens in a call, so that the kernels for decoding and for prompts are both judged

TEXT = (
    "The lighthouse stood at the end of a long spit of shingle, and for most of the year nobody went there "
    "but the keeper and the boy who brought his bread. Each evening the keeper climbed the hundred and "
    "twelve steps, trimmed the wick, wound the clockwork that turned the lens, and wrote the state of the "
    "weather in a book. A lens of that kind is made of rings of glass, each of which bends the light by a "
    "slightly different angle, so that rays which left the flame in every direction go out to sea side by "
    "side. It weighs far less than a solid lens of the same power, and it wastes less light. Sailors told "
    "one tower from another by counting the seconds between the flashes. When electricity reached the coast "
    "in 1931, a motor took the place of the clockwork, and a bulb no larger than a pear took the place of "
    "the flame. The keeper stayed on for another twenty years, because somebody had to clean the salt from "
    "the windows. Today a computer in a distant office checks the lamp once a minute, and ships find their "
    "position from satellites. Why, then, is the light still lit? Receivers fail, batteries run down, and a "
    "person at the wheel on a dark night likes to see with their own eyes that the rocks are where the "
    "chart says they are."
)


def files_of(checkpoint: str, weights: str) -> tuple[Path, Path]:
    """doccc's library, and the peer's file."""
    stem = f"{Path(checkpoint).name}-{weights}"
    return FOLDER / f"{stem}.so", FOLDER / f"{stem}.gguf"


def contenders(checkpoint: str, weights: str, threads: int) -> list[Decoder]:
    library, peer = files_of(checkpoint, weights)
    return [Compiled(doccc.load(library, threads=threads)), llama_peer.LlamaCpp(peer, CONTEXT, threads)]


def float_model(checkpoint: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()


def build(checkpoint: str, kinds: Sequence[str]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    model = float_model(checkpoint)
    for weights in kinds:
        library, peer = files_of(checkpoint, weights)
        doccc.compile(model, context=CONTEXT, weights=weights, output=library)
        llama_peer.build(model, weights, peer)


def print_divergences(checkpoint: str, kinds: Sequence[str], threads: int) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT).input_ids
    with torch.no_grad():
        reference = float_model(checkpoint)(torch.tensor([ids])).logits[0]
    print(tables.header(["Weights", "Tokens in a call", "doccc's KL divergence", "llama.cpp's"]))
    for weights in kinds:
        decoders = contenders(checkpoint, weights, threads)
        for stride in STRIDES:
            cells = (f"{divergence(decoder, ids, reference, stride):.4f}" for decoder in decoders)
            print(tables.row([weights, stride, *cells]), flush=True)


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
    parser.add_argument("--weights", nargs="+", choices=llama_peer.FORMATS, default=list(llama_peer.FORMATS))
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
