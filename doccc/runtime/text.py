"""Turns text and chats into tokens, and tokens back into text, with what a library holds."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers

from doccc.errors import InputError
from doccc.runtime.language import TextRecord, too_long

_FIRST_TRIED_LENGTH = 1 << 16
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_NEEDLESS_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    def __init__(self, record: TextRecord, context: int) -> None:
        self._record, self._context = record, context
        self._tokenizer = tokenizers.Tokenizer.from_str(record.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, is_start: bool = True) -> list[int]:
        """The start of a text gets the special tokens that the model expects there."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at position {error.start}") from error
        self._refuse_if_vast(text)
        return list(self._tokenizer.encode(text, add_special_tokens=is_start).ids)

    def encode_more(self, text: str) -> list[int]:
        """Text that follows other text gets no space before it, as SentencePiece's kind puts at a start."""
        newline = self.encode("\n", is_start=False)
        if len(newline) > 1:  # The first is that space.
            after_newline = self.encode(f"\n{text}", is_start=False)
            if after_newline[: len(newline)] == newline:
                return after_newline[len(newline) :]
        return self.encode(text, is_start=False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation so far, up to where the model's answer begins."""
        if not self._record.chat_template:
            raise InputError("the model has no chat template: give it plain text to continue")
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, **self._record.special_tokens
            )
        except Exception as error:  # A template is the checkpoint's, and may raise anything.
            raise InputError(f"the model's chat template failed: {error}") from error
        return self.encode(text, is_start=False)

    def stream_after(self, before: Sequence[int]) -> "TextStream":
        return TextStream(self.decode, before, _NEEDLESS_SPACES if self._record.drops_spaces else ())

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _refuse_if_vast(self, text: str) -> None:
        """Tokenizing takes a second for each megabyte, so ever longer starts of the text are tried first."""
        length = _FIRST_TRIED_LENGTH
        while length < len(text):
            # What follows may change the last few tokens, but not halve their number.
            if len(self._tokenizer.encode(text[:length])) > 2 * self._context:
                raise too_long(f"over {self._context} tokens", self._context)
            length *= 4

    @cached_property
    def _template(self) -> jinja2.Template:
        """With the settings and the names that transformers gives to templates."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        return sandbox.from_string(self._record.chat_template)


class TextStream:
    """The text that tokens add to those `before`. Each of the `joined` phrases loses its spaces.

    A token's text may depend on the one before it, as in whether it starts with a space. So the tokens of the
    last piece are decoded again with the new ones.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], before: Sequence[int], joined: Sequence[str]
    ) -> None:
        self._decode, self._joined = decode, joined
        self._unfinished = (_PARTIAL, *(phrase[:end] for phrase in joined for end in range(1, len(phrase))))
        self._shown = list(before)
        self._waiting: list[int] = []

    def add(self, token: int, is_last: bool) -> str:
        """Empty while the next token may still change it, as when a character's bytes lie in several."""
        self._waiting.append(token)
        shown, whole = self._decode(self._shown), self._decode(self._shown + self._waiting)
        # Where bytes are decoded as a run, a character that is cut short spoils those before it.
        piece = whole.removeprefix(shown) if whole.startswith(shown) else self._decode(self._waiting)
        if not piece or (piece.endswith(self._unfinished) and not is_last):
            return ""
        self._shown, self._waiting = self._waiting, []
        for phrase in self._joined:
            piece = piece.replace(phrase, phrase.strip())
        return piece


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
