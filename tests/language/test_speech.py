"""Whisper: its spectrogram, its task's tokens, and a sound file on the command line."""

import io
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

import doccc
from doccc.frontend.language.describing import describe
from doccc.runtime.prompts import PromptReader
from models.zoo.generators import prompt_for, seeded
from tests.language.support import byte_tokenizer, greedy

SAMPLES = np.random.default_rng(0).integers(-9000, 9000, 3000).astype("<i2")
CHOICES = {
    "lang_to_id": {"<|en|>": 10, "<|de|>": 11, "<|fr|>": 12},
    "task_to_id": {"transcribe": 13, "translate": 14},
    "no_timestamps_token_id": 319,
}


def write_wave(name, samples, rate=16_000):
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def test_whisper(cli, monkeypatch):
    reference, tokenizer = seeded("whisper", decoder_layers=1, eos_token_id=2), byte_tokenizer()
    reference.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        is_multilingual=True,
        **CHOICES,
        suppress_tokens=list(range(250, 320)),
        begin_suppress_tokens=list(range(240)),
    )
    reference.save_pretrained("whisper")
    tokenizer.save_pretrained("whisper")
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, n_fft=320)
    extractor.save_pretrained("whisper")
    model = doccc.compile("whisper", context=16, dims={"tokens": 1}, output="whisper.so")

    features = prompt_for(reference, 0)
    for options in ({"task": "transcribe"}, {"language": "de", "task": "translate"}):
        assert list(model.generate(features, 8, **options)) == greedy(reference, features, 8, **options)

    heard = extractor(SAMPLES / 2**15, sampling_rate=16_000, max_length=3200).input_features
    prompt = model._prompts.read(SAMPLES / 2**15, model.state, False, None, None)
    np.testing.assert_allclose(prompt.source, heard, atol=1e-4)
    write_wave("noise.wav", SAMPLES)
    expected = tokenizer.decode(greedy(reference, heard, 8, task="transcribe"), skip_special_tokens=True)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("noise.wav").read_bytes())))
    for path in ("noise.wav", "-"):
        assert cli("generate", "whisper.so", path, "--max-tokens", 8).out == expected + "\n"

    write_wave("fast.wav", SAMPLES, rate=44_100)
    assert "at 44100 Hz: convert it" in cli("generate", "whisper.so", "fast.wav").err
    assert "is no WAV file" in cli("generate", "whisper.so", "whisper.h").err
    Path("cut.wav").write_bytes(b"RIFF\x10\0\0\0WAVELIST\xff\xff\0\0")
    assert "is no WAV file" in cli("generate", "whisper.so", "cut.wav").err
    with pytest.raises(doccc.InputError, match=r"hears at most 0\.2 s"):
        model.generate(np.zeros(3201))
    with pytest.raises(doccc.InputError, match="no language 'xx'; it has "):
        model.generate(features, language="xx")


@pytest.mark.parametrize(
    ("settings", "language", "tokens"),
    [
        (CHOICES | {"language": "German", "task": "translate"}, None, [11, 14, 319]),
        (CHOICES | {"language": "<|de|>"}, "fr", [12, 13, 319]),
        (CHOICES | {"forced_decoder_ids": [[1, 12], [2, 14], [3, 319]]}, None, [12, 14, 319]),
        (CHOICES | {"forced_decoder_ids": [[1, None], [2, 14]]}, "en", [10, 14, 319]),
        ({"forced_decoder_ids": [[1, 12], [2, 13], [3, 319]]}, None, [12, 13, 319]),
    ],
)
def test_a_tuned_checkpoint_keeps_its_language_and_task(settings, language, tokens):
    model = seeded("whisper")
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=1, **settings)
    decoder = SimpleNamespace(cached=lambda state: 0, source_shape=(1, 16, 20))
    prompt = PromptReader(describe(model, 8), decoder).read(prompt_for(model, 0), None, False, language, None)
    assert prompt.tokens == [1, *tokens]
