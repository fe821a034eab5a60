"""Checks what a user gives a language model to start from, and feeds it to the library's functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.decoder import Decoder
from doccc.runtime.language import LanguageRecord, SpeechRecord, too_long
from doccc.runtime.speech import spectrogram
from doccc.runtime.state import State

if TYPE_CHECKING:
    from doccc.runtime.text import TextStream, Tokenizer

_UNKNOWN = -1  # among a prompt's tokens, the language that the model is to recognize


@dataclass(frozen=True)
class Prompt:
    """`tokens` go to the decoder, after the `cached` ones. With a `tokenizer`, the answer is text."""

    tokens: list[int]
    tokenizer: "Tokenizer | None"
    cached: int = 0
    source: NDArray[Any] | None = None  # the encoder's input
    languages: Sequence[int] = ()  # the tokens that `_UNKNOWN` may turn out to be

    @property
    def length(self) -> int:
        """In the tokens that the user gave, or the frames of a spectrogram."""
        return len(self.tokens) if self.source is None else int(self.source.shape[-1])

    def text_stream(self) -> "TextStream | None":
        """An encoder's text is not continued, so its answer has nothing before it."""
        if self.tokenizer is None:
            return None
        return self.tokenizer.stream_after(self.tokens if self.source is None else [])

    def feed(self, decoder: Decoder, state: State) -> NDArray[Any]:
        """Gives the logits of the first new token."""
        if self.source is not None:
            decoder.encode(self.source, state)
        tokens = self.tokens
        if self.languages:
            place = tokens.index(_UNKNOWN)
            logits = decoder.decode(tokens[:place], state)
            tokens = [max(self.languages, key=logits[0].item), *tokens[place + 1 :]]
        return decoder.decode(tokens, state)


class PromptReader:
    """For one library, whose tokenizer it loads when that is first needed."""

    def __init__(self, language: LanguageRecord, decoder: Decoder) -> None:
        self.language, self.decoder = language, decoder

    def read(self, given: Any, state: State, chat: bool, language: str | None, task: str | None) -> Prompt:
        cached = self.decoder.cached(state)
        if self.language.speech:
            return self._heard(given, self.language.speech, chat, language, task)
        if language or task:
            raise InputError("a language and a task are only for a model that takes speech")
        is_chat = _is_conversation(given) or chat
        tokenizer = self._tokenizer if is_chat or isinstance(given, str) else None
        if tokenizer is None:
            tokens = self._ids(given)
        elif is_chat:
            tokens = tokenizer.encode_chat(_messages(given, cached))
        else:
            tokens = tokenizer.encode_more(given) if cached else tokenizer.encode(given)
        self._check_length(len(tokens), cached)
        if self.decoder.source_shape:
            return Prompt(self.language.start_tokens, tokenizer, source=np.array([tokens], np.int64))
        return Prompt(tokens, tokenizer, cached)

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from doccc.runtime.text import Tokenizer

        if self.language.text is None:
            raise InputError(
                "the library has no tokenizer, since none came with the model that it was compiled from: "
                "generate from token ids, or compile a checkpoint that has a tokenizer.json"
            )
        return Tokenizer(self.language.text, self.language.context)

    def _ids(self, given: Any) -> list[int]:
        ids, vocabulary = _array(given), self.decoder.vocabulary
        is_one_row = ids.ndim == 1 or (ids.ndim == 2 and len(ids) == 1)
        if not is_one_row or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("a prompt is a string, a list of messages, or one sequence of token ids")
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"the token {outside[0]} is not in the vocabulary, 0..{vocabulary - 1}")
        return list(map(int, ids.flat))

    def _check_length(self, length: int, cached: int) -> None:
        if length == 0:
            raise InputError("the prompt is empty: the model needs at least one token to start from")
        if cached + length > self.language.context:
            earlier = f" after the {cached} in the state" * bool(cached)
            raise too_long(f"{length} tokens{earlier}", self.language.context)

    def _heard(
        self, given: Any, speech: SpeechRecord, chat: bool, language: str | None, task: str | None
    ) -> Prompt:
        """Samples are answered with text, and a spectrogram with ids."""
        sound, shape = _array(given), self.decoder.source_shape
        assert shape
        if chat or sound.dtype.kind != "f" or not (sound.ndim == 1 or sound.shape == shape):
            raise InputError(
                f"the model takes speech: a row of float samples at {speech.sample_rate} Hz, "
                f"or a spectrogram of the shape {list(shape)}"
            )
        language, task = language or speech.language, task or speech.task
        tokens = list(self.language.start_tokens)
        if language or speech.languages:
            tokens.append(_token_for("language", language, speech.languages) if language else _UNKNOWN)
        if task or speech.tasks:
            tokens.append(_token_for("task", task or "transcribe", speech.tasks))
        tokens += speech.after_task
        self._check_length(len(tokens), 0)
        is_samples = sound.ndim == 1
        return Prompt(
            tokens,
            self._tokenizer if is_samples else None,
            source=(spectrogram(sound, speech, int(shape[2])) if is_samples else sound).astype(np.float32),
            languages=() if language else list(speech.languages.values()),
        )


def _array(given: Any) -> NDArray[Any]:
    """What is no array of numbers becomes one of objects, which the caller refuses."""
    try:
        return np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:
        return np.array(None)


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(part, Mapping) for part in given)


def _messages(given: Any, cached: int) -> Sequence[Mapping[str, Any]]:
    if cached:
        raise InputError("a chat starts from an empty state: give all of its messages, in a list")
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (_is_conversation(messages) and all(isinstance(m, Mapping) and "role" in m for m in messages)):
        raise InputError(
            'a chat is a string, or a list of messages such as {"role": "user", "content": "Hi"}'
        )
    return list(messages)


def _token_for(what: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        raise InputError(
            f"the model has no {what} {name!r}; it has {', '.join(tokens) or 'no choice of them'}"
        )
    return tokens[name]
