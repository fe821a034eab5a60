"""Calls a language model's functions: on a prompt, and then for one token after another."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.instance import Instance
from doccc.runtime.queues import queue_of
from doccc.runtime.state import State


class Decoder:
    """`source_shape` is that of the encoder's input, if the model has an encoder."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        signatures = (function.signature for function in instance.metadata.of_each_function())
        self._signatures = {signature.function: signature for signature in signatures}
        decode, encode = self._signatures["decode"], self._signatures.get("encode")
        self.vocabulary = int(decode.outputs[0].shape[1])
        self.source_shape = encode.inputs[0].shape if encode else None
        size = decode.inputs[0].shape[1]
        self._most_tokens = next((dim.max for dim in decode.dims if dim.name == size), None) or int(size)

    def cached(self, state: State) -> int:
        """How many tokens a prompt would follow. An encoder empties the cache."""
        if state._library.signature.state != self._signatures["decode"].state:
            raise InputError("state= takes a state from this model's new_state()")
        return 0 if self.source_shape else state.dims["past"]

    def encode(self, source: NDArray[Any], state: State) -> None:
        self._call("encode", source, state)

    def decode(self, tokens: list[int], state: State) -> NDArray[Any]:
        """The logits after these tokens, in as many calls as the library needs."""
        logits: NDArray[Any]
        for start in range(0, len(tokens), self._most_tokens):
            (logits,) = self._call(
                "decode", np.array([tokens[start : start + self._most_tokens]], np.int64), state
            )
        return logits

    def tokens_after(
        self, first_logits: NDArray[Any], state: State, settings: Sequence[NDArray[Any]], seed: int | None
    ) -> Generator[int, None, None]:
        """They are sampled with the `settings`, or chosen greedily if there are none.

        Each token is added to the cache before it is handed out. So a GPU is already at work on the next
        logits while the host waits for a token, and never idles.
        """
        seeds, chooser = np.random.PCG64(seed), self._signatures["sample" if settings else "greedy"]
        with queue_of(self._instance.bind()) as queue:
            logits, token = queue.put(first_logits), queue.put(np.zeros((1, 1), np.int64))
            choose = queue.prepare(chooser, [logits, *map(queue.put, settings)], token)
            decode = queue.prepare(self._signatures["decode"], [token], logits, state)
            while True:
                self._instance.require_open()
                choose(seeds.random_raw())
                queue.fetch(token)
                decode()
                yield queue.fetched()

    def _call(self, function: str, given: NDArray[Any], state: State) -> Sequence[Any]:
        session = self._instance.session(self._signatures[function], [given])
        return session.call([given], None, None, state=state)
