"""The loop that generates tokens with a language model's functions."""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.decoder import Decoder
from doccc.runtime.language import LanguageRecord
from doccc.runtime.prompts import Prompt
from doccc.runtime.state import State

_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 1e-30, 1e30  # well inside float32's range


@dataclass(frozen=True)
class Sampling:
    """With none of the first three, or a temperature of 0, the likeliest token is always taken."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None

    def __post_init__(self) -> None:
        _check("temperature", self.temperature, Real, 0, _HIGHEST_TEMPERATURE, "a number from 0 to 1e30")
        _check("top_k", self.top_k, Integral, 0, 2**63 - 1, "an integer from 0 to 2**63 - 1")
        _check("top_p", self.top_p, Real, 0, 1, "a number from 0 to 1")
        _check("seed", self.seed, Integral, 0, 2**64 - 1, "an integer from 0 to 2**64 - 1")

    @property
    def settings(self) -> list[NDArray[Any]]:
        """The inputs of the function `sample` after the logits. Empty if the choice is greedy."""
        temperature = 1 if self.temperature is None else self.temperature
        if temperature < _LOWEST_TEMPERATURE or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return []
        return [
            np.array(temperature, np.float32),
            np.array(self.top_k or 0, np.int64),
            np.array(1 if self.top_p is None else self.top_p, np.float32),
        ]


class Generation(Iterator[Any]):
    """New tokens, or pieces of their text, from `Model.generate`. Each is computed when it is asked for.

    `tokens` are the new ones so far. `ended_by` is None until there are no more. The seconds are those that
    the library took, for the prompt and for the new tokens.
    """

    def __init__(
        self,
        decoder: Decoder,
        language: LanguageRecord,
        prompt: Prompt,
        state: State,
        sampling: Sampling,
        max_new_tokens: int | None,
    ) -> None:
        _check("max_new_tokens", max_new_tokens, Integral, 0, math.inf, "an integer of at least 0")
        self.tokens: list[int] = []
        self.ended_by: Literal["end_token", "max_new_tokens", "context"] | None = None
        self.prompt_length = prompt.length
        self.prompt_seconds = self.seconds = 0.0
        self._decoder, self._language = decoder, language
        self._prompt, self._state, self._sampling = prompt, state, sampling
        self._following: Generator[int, None, None] | None = None
        self._text = prompt.text_stream()
        self._wanted = max_new_tokens
        self._room = language.context - prompt.cached - len(prompt.tokens)
        self._is_closed = False

    def __next__(self) -> Any:
        try:
            while not self._is_closed and (token := self._next_token()) is not None:
                if self._text is None:
                    return token
                if piece := self._text.add(token, is_last=bool(self.ended_by)):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """Stop early, and free what the generation holds on the device."""
        self._is_closed = True
        if self._following:
            self._following.close()

    def _next_token(self) -> int | None:
        if self._following is None:
            start = time.perf_counter()
            logits = self._prompt.feed(self._decoder, self._state)
            logits[0, np.isin(np.arange(logits.size), self._language.never_first)] = -np.inf
            settings, seed = self._sampling.settings, self._sampling.seed
            self._following = self._decoder.tokens_after(logits, self._state, settings, seed)
            self.prompt_seconds = time.perf_counter() - start
            self._end_if_done()
        if self.ended_by:
            return None
        start = time.perf_counter()
        self.tokens.append(next(self._following))
        self._end_if_done()
        self.seconds += time.perf_counter() - start
        return self.tokens[-1]

    def _end_if_done(self) -> None:
        if self.tokens and self.tokens[-1] in self._language.end_tokens:
            self.ended_by = "end_token"
        elif len(self.tokens) == self._wanted:
            self.ended_by = "max_new_tokens"
        elif len(self.tokens) == self._room:
            self.ended_by = "context"
        if self.ended_by:
            self.close()


def _check(keyword: str, value: Any, kind: Any, least: float, most: float, wanted: str) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most
    ):
        raise InputError(f"{keyword} must be {wanted}, not {value!r}")
