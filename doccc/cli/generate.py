"""`doccc generate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from doccc.cli.parsing import LibraryArgument
from doccc.errors import InputError

if TYPE_CHECKING:
    from doccc.runtime.generation import Generation


def generate(
    library: LibraryArgument,
    prompt: Annotated[
        str,
        typer.Argument(metavar="PROMPT", help="Text, or for speech a WAV file. - reads standard input."),
    ],
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt as a user's message.")] = False,
    max_tokens: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Stop after this many new tokens.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample, with the logits divided by this.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample among the K likeliest.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample among the likeliest that add up to P.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="For sampling. Without it, each run draws anew.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="What is spoken, such as en, if it is known.")
    ] = None,
    task: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="For speech: transcribe or translate.")
    ] = None,
) -> None:
    """Stream a language model's answer, and then print its rates."""
    from doccc.runtime.model import load
    from doccc.runtime.speech import read_wave

    with load(library) as model:
        speech = model._prompts.language.speech
        given: Any = prompt
        if speech:
            given = read_wave(_contents(prompt), _name_of(prompt), speech)
        elif prompt == "-":
            given = _standard_input()
        generation = model.generate(
            given,
            max_new_tokens=max_tokens,
            chat=chat,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            language=language,
            task=task,
        )
        for piece in generation:
            print(piece, end="", flush=True)
        print(flush=True)
    _print_rates(generation, "frames" if speech else "tokens")


def _contents(path: str) -> bytes:
    if path == "-" and sys.stdin is None:
        raise InputError("standard input is closed: pipe the prompt to it, or give the prompt in place of -")
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {_name_of(path)}: {error.strerror}") from error


def _name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _standard_input() -> str:
    try:
        return _contents("-").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"standard input is not UTF-8 at byte {error.start}: convert it, as with `iconv -f FROM -t UTF-8`"
        ) from error


def _print_rates(generation: "Generation", prompt_unit: str) -> None:
    if generation.ended_by == "context":
        print("stopped at the end of the context; compile with a larger --context to go on", file=sys.stderr)
    for what, count, unit, seconds in (
        ("prompt", generation.prompt_length, prompt_unit, generation.prompt_seconds),
        ("generated", len(generation.tokens), "tokens", generation.seconds),
    ):
        rate = count / seconds if count else 0
        print(f"{what}: {count} {unit} in {seconds:.3f} s, {rate:,.1f} {unit}/s", file=sys.stderr)
