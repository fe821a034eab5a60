"""Turns sound into the log-mel spectrogram that Whisper's encoder takes."""

import io
import wave
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.language import SpeechRecord

_QUIETEST_POWER = 1e-10
_DECADES_KEPT = 8  # below the loudest band


def read_wave(contents: bytes, origin: str, speech: SpeechRecord) -> NDArray[np.float32]:
    """The samples of a file, from -1 to 1, with its channels mixed."""
    remedy = f"convert it, as with `ffmpeg -i IN -ac 1 -ar {speech.sample_rate} OUT.wav`"
    try:
        with wave.open(io.BytesIO(contents)) as sound:
            channels, width, rate, count, *_ = sound.getparams()
            data = sound.readframes(count)
    except (wave.Error, EOFError, RuntimeError) as error:  # The last is for a chunk past the file's end.
        raise InputError(f"{origin} is no WAV file of 16-bit samples: {remedy}") from error
    if (width, rate) != (2, speech.sample_rate):
        raise InputError(f"{origin} has {8 * width}-bit samples at {rate} Hz: {remedy}")
    whole_frames = len(data) // (width * channels)
    samples = np.frombuffer(data, "<i2", whole_frames * channels).reshape(-1, channels)
    return np.asarray(samples.mean(axis=1) / 2**15, np.float32)


def spectrogram(samples: NDArray[Any], speech: SpeechRecord, frames: int) -> NDArray[np.float32]:
    """Of shape [1, bands, frames]. Silence fills the frames past the sound's end."""
    room, rate = frames * speech.hop, speech.sample_rate
    if len(samples) > room:
        raise InputError(
            f"the sound lasts {len(samples) / rate:.1f} s at {rate} Hz, and the model hears at most "
            f"{room / rate:g} s: give it in parts"
        )
    if not np.isfinite(samples).all():
        raise InputError("the sound has a sample that is NaN or infinite")
    centred = np.pad(np.pad(samples, (0, room - len(samples))), speech.window // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(centred, speech.window)[:: speech.hop][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(speech.window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(np.array(speech.filters) @ power.T, _QUIETEST_POWER))
    levels = np.maximum(levels, levels.max() - _DECADES_KEPT)
    return np.asarray((levels[None] + 4) / 4, np.float32)
