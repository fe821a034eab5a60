"""What the benchmark of language models asks of each contender, and how it times and judges them."""

import time
from collections.abc import Sequence
from statistics import median
from typing import Any, Protocol

import numpy as np
import torch

import doccc

_PAUSE_SECONDS = 0.05  # for the threads of the last contender to stop spinning


class Decoder(Protocol):
    def restart(self, ids: Sequence[int]) -> None:
        """Empties the cache, and then fills it with these tokens."""

    def rewind(self) -> None:
        """Forgets what was fed since the restart."""

    def feed(self, ids: Sequence[int]) -> Any:
        """Adds the tokens to the cache, and gives the last one's logits on the host."""


class Compiled:
    """A library from `doccc.compile`, through its plain Python call."""

    def __init__(self, model: doccc.Model) -> None:
        self._model, self._marked = model, model.new_state()
        self.rewind()

    def restart(self, ids: Sequence[int]) -> None:
        self._marked.reset()
        if ids:
            self._model(np.array([ids]), state=self._marked)
        self.rewind()

    def rewind(self) -> None:
        self._state = self._marked.copy()

    def feed(self, ids: Sequence[int]) -> Any:
        return self._model(np.array([ids]), state=self._state)[0]


def tokens_per_second(
    decoders: Sequence[Decoder], calls: Sequence[Sequence[int]], rounds: int
) -> list[float]:
    """The median of each. They take turns, so that a slow spell of the machine falls on all alike."""
    times: list[list[float]] = [[] for _ in decoders]
    for _ in range(rounds):
        for decoder, own in zip(decoders, times, strict=True):
            decoder.rewind()
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            for ids in calls:
                decoder.feed(ids)
            own.append(time.perf_counter() - start)
    return [sum(map(len, calls)) / median(own) for own in times]


def divergence(decoder: Decoder, ids: Sequence[int], reference: torch.Tensor, stride: int = 1) -> float:
    """The mean KL divergence of its next-token distributions from those of the `reference` logits.

    It is fed `stride` tokens at a time, and judged after each call.
    """
    decoder.restart([])
    ends = range(stride, len(ids) + 1, stride)
    logits = np.stack([np.array(decoder.feed(ids[end - stride : end])) for end in ends])
    own, true = (
        x.double().log_softmax(-1) for x in (torch.from_numpy(logits), reference[stride - 1 :: stride])
    )
    return float((true.exp() * (true - own)).sum(-1).mean())
