"""Published text-to-speech models, as ONNX files, with inputs for them and a measure for their speech."""

from dataclasses import dataclass

import numpy as np

from models.harness.accuracy import Array

LONGEST_TEXT = 512
MOST_FRAMES = 4000

# "Hello world," and "this is a test.", in the phonemes of Kokoro's vocabulary.
_HELLO = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 3]
_TEST = [81, 102, 61, 16, 102, 68, 16, 70, 16, 62, 156, 86, 61, 62, 4]
_SPACE = 16
_SENTENCES = [(_HELLO, _TEST), (_TEST, _HELLO), (_HELLO, _HELLO), (_TEST, _TEST)]
_WINDOW, _HOP, _BANDS = 1024, 600, 32
_DYNAMIC_RANGE = 1e-7


@dataclass(frozen=True)
class Voice:
    """`feeds` are inputs by name, of which the first is the one to time."""

    repository: str
    file: str
    dims: dict[str, tuple[int, int]]
    feeds: list[dict[str, Array]]


def piper() -> Voice:
    """Its two scales of noise are zero, so that each engine gives one waveform."""
    texts = [np.random.default_rng(length).integers(1, 120, (1, length)) for length in (60, 11)]
    scales = np.array([0, 1, 0], np.float32)
    return Voice(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        {"batch_size": (1, 1), "phonemes": (1, LONGEST_TEXT)},
        [{"input": text, "input_lengths": np.array([text.size]), "scales": scales} for text in texts],
    )


def kokoro(file: str) -> Voice:
    """The styles are seeded, with seeds at which the waveform stays within full scale."""
    styles = [np.random.default_rng(seed).standard_normal((1, 256)) * 0.3 for seed in (15, 16)]
    texts = [np.array([[0, *first, _SPACE, *last, 0]]) for first, last in _SENTENCES]
    return Voice(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        f"onnx/{file}",
        {"sequence_length": (1, LONGEST_TEXT)},
        [
            {"input_ids": text, "style": style.astype(np.float32), "speed": np.ones(1, np.float32)}
            for text in texts
            for style in styles
        ],
    )


VOICES = {"piper": piper(), "kokoro": kokoro("model.onnx"), "kokoro_int8": kokoro("model_quantized.onnx")}


def spectral_distance(waveform: Array, reference: Array) -> float:
    """The mean difference between two spectrograms in decibels, along the best alignment of their frames."""
    own, other = _spectrogram(waveform), _spectrogram(reference)
    costs = np.abs(own[:, None] - other[None]).mean(2)
    totals = np.full((len(own) + 1, len(other) + 1), np.inf)
    totals[0, 0] = 0
    for i, j in np.ndindex(costs.shape):
        totals[i + 1, j + 1] = costs[i, j] + min(totals[i, j], totals[i, j + 1], totals[i + 1, j])
    return float(totals[-1, -1] / max(costs.shape))


def _spectrogram(waveform: Array) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), _WINDOW)[::_HOP]
    powers = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))[:, :-1]) ** 2
    bands = powers.reshape(len(frames), _BANDS, -1).mean(2)
    return 10 * np.log10(bands + _DYNAMIC_RANGE * bands.max())
