"""Compare the greedy tokens of language models in float32 with those of transformers' own `generate`.

Published models are compiled by their names and continue real prompts. Seeded ones stand for the
architectures whose checkpoints are large. The exit status is 1 if any token differs.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import doccc
from models.harness import tables
from models.zoo import generators, speech

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "t5-small": "google-t5/t5-small",
    "whisper-tiny": "openai/whisper-tiny",
}
_TEXTS = {
    "smollm2": ["Why is the sky blue?", "Übersetze „Grüße aus Köln“ und füge drei Emojis hinzu."],
    "gpt2": ["The lighthouse keeper climbed the stairs, and", "One, two, three, four. " * 30],
    "t5-small": [
        "translate English to German: The old bridge was closed for repairs all summer.",
        "summarize: " + "The river rose overnight, and the village moved its animals to the hills. " * 12,
    ],
}
_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
_SAMPLE_RATE = 16_000
_NEW_TOKENS = 48

Pair = tuple[doccc.Model, Any, dict[str, Any], list[int], str | None]
"""A library, a prompt and its options, and the tokens and the text that transformers gives."""


def _greedy(model: Any, prompt: Any, **options: Any) -> list[int]:
    """Only the new tokens, with the one that ends the text."""
    steps = model.generate(
        prompt, max_new_tokens=_NEW_TOKENS, do_sample=False, num_beams=1, return_dict_in_generate=True,
        output_scores=True, **options,
    )  # fmt: skip
    return list(steps.sequences[0, -len(steps.scores) :].tolist())


def of_text(name: str, library: doccc.Model) -> Iterator[Pair]:
    family = transformers.AutoModelForSeq2SeqLM if name == "t5-small" else transformers.AutoModelForCausalLM
    model = family.from_pretrained(PUBLISHED[name], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED[name])
    for text in _TEXTS[name]:
        if is_chat := bool(tokenizer.chat_template):
            messages = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            prompt = tokenizer(text, return_tensors="pt")
        tokens = _greedy(model, prompt["input_ids"], attention_mask=prompt["attention_mask"])
        yield library, text, {"chat": is_chat}, tokens, tokenizer.decode(tokens, skip_special_tokens=True)


def of_speech(name: str, library: doccc.Model) -> Iterator[Pair]:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(PUBLISHED[name], dtype=torch.float32)
    processor, samples = transformers.AutoProcessor.from_pretrained(PUBLISHED[name]), spoken_sentence()
    features = processor(samples, sampling_rate=_SAMPLE_RATE, return_tensors="pt").input_features
    for options in ({"task": "transcribe"}, {"language": "de", "task": "translate"}):
        tokens = _greedy(model, features, **options)
        yield library, samples, options, tokens, processor.decode(tokens, skip_special_tokens=True)


def spoken_sentence() -> Any:
    """In Piper's voice, from ONNX Runtime."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    voice = speech.piper()
    settings = json.loads(Path(hf_hub_download(voice.repository, f"{voice.file}.json")).read_text())
    ids = np.array([[settings["phoneme_id_map"][sign][0] for sign in "_".join(f"^{_PHONEMES}$")]])
    session = onnxruntime.InferenceSession(hf_hub_download(voice.repository, voice.file))
    sound = session.run(None, voice.feeds[0] | {"input": ids, "input_lengths": np.array([ids.size])})[
        0
    ].ravel()
    step = settings["audio"]["sample_rate"] / _SAMPLE_RATE
    return np.interp(np.arange(0, len(sound), step), np.arange(len(sound)), sound).astype(np.float32)


def of_seeded(model: Any, library: doccc.Model) -> Iterator[Pair]:
    for length in (1, 13):
        prompt = generators.prompt_for(model, length)
        yield library, prompt, {}, _greedy(model, prompt), None


def is_same(pair: Pair) -> bool:
    library, prompt, options, tokens, text = pair
    generation = library.generate(prompt, max_new_tokens=_NEW_TOKENS, **options)
    pieces = list(generation)
    return generation.tokens == tokens and (text is None or "".join(pieces) == text)


def main() -> int:
    names = [*PUBLISHED, *(f"seeded-{kind}" for kind in generators.SETTINGS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(tables.header(["Model", "Build, s", "Tokens", "Equal"]), flush=True)
    is_wrong = False
    for name in arguments.models:
        model = (
            f"hf:{PUBLISHED[name]}" if name in PUBLISHED else generators.seeded(name.removeprefix("seeded-"))
        )
        start = time.perf_counter()
        with doccc.compile(model, target=arguments.target, precision="fp32") as library:
            seconds = time.perf_counter() - start
            if name in PUBLISHED:
                pairs = list((of_text if name in _TEXTS else of_speech)(name, library))
            else:
                pairs = list(of_seeded(model, library))
            are_equal = all(map(is_same, pairs))
        count = sum(len(tokens) for *_, tokens, _ in pairs)
        print(tables.row([name, f"{seconds:.0f}", count, "yes" if are_equal else "NO"]), flush=True)
        is_wrong |= not are_equal
    return int(is_wrong)
