"""What a language model's library holds besides its functions, in a section of its own."""

import msgspec

from doccc.errors import InputError
from doccc.runtime.metadata import Metadata

_SECTION = ".doccc.language"


class TextRecord(msgspec.Struct, frozen=True):
    tokenizer: str  # the JSON of the `tokenizers` package
    chat_template: str
    special_tokens: dict[str, str]  # by the names under which a template knows them
    drops_spaces: bool = False  # whether decoding removes those before punctuation and English endings


class SpeechRecord(msgspec.Struct, frozen=True):
    """How Whisper's spectrogram is made, and the tokens that tell it what to write."""

    sample_rate: int
    window: int
    hop: int
    filters: list[list[float]]  # for each mel band, the weight of each frequency
    languages: dict[str, int]
    tasks: dict[str, int]
    after_task: list[int]
    language: str | None = None  # These two hold unless a generation names its own.
    task: str | None = None


class LanguageRecord(msgspec.Struct, frozen=True):
    """Only a model with an encoder has `start_tokens`, which its decoder is given first."""

    context: int
    start_tokens: list[int]
    end_tokens: list[int]
    never_first: list[int]
    text: TextRecord | None
    speech: SpeechRecord | None

    def sections(self) -> dict[str, bytes]:
        return {_SECTION: msgspec.msgpack.encode(self)}


def too_long(length: str, context: int) -> InputError:
    return InputError(
        f"the prompt has {length}, and the context holds {context}: "
        "shorten it, or compile with a larger --context"
    )


def language_of(metadata: Metadata) -> LanguageRecord:
    if _SECTION not in metadata.sections:
        raise InputError(
            f"{metadata.path} is no language model's library: compile hf:NAME, a checkpoint's folder, a "
            "transformers model with no examples, or an ONNX decoder with --context"
        )
    try:
        return msgspec.msgpack.decode(metadata.sections[_SECTION], type=LanguageRecord)
    except ValueError as error:
        raise InputError(f"{metadata.path} is damaged: {error}") from error
