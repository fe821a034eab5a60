"""Time a language model of Llama 3.2 1B's shape on the GPU, beside PyTorch at its best.

doccc generates through `Model.generate`, with a cache that grows. The peer replays one compiled step, or one
compiled prompt, as a CUDA graph. An error is that of the logits, against transformers' in float32. The exit
status is 1 if doccc's error in 16 bits is over the tolerance.
"""

import argparse
import copy
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

import doccc
from models.harness import tables
from models.harness.accuracy import relative_error
from models.harness.export import BUILD
from models.harness.pool import Pool, Worker, pool_for
from models.harness.trial_cuda import Replay
from models.zoo import llama

CONTEXT, DECODED, TOLERANCE = 8192, 64, 0.02
_TIMEOUT = 900


@dataclass(frozen=True)
class Work:
    """A prompt of so many tokens, or else one token after so many."""

    tokens: int
    is_prompt: bool = False

    def __str__(self) -> str:
        return f"A prompt of {self.tokens:,}" if self.is_prompt else f"A token after {self.tokens:,}"

    def ids(self, vocabulary: int) -> Tensor:
        seeded = torch.Generator().manual_seed(self.tokens)
        return torch.randint(vocabulary, (1, self.tokens + (not self.is_prompt)), generator=seeded).cuda()


WORKS = (Work(256), Work(4096), Work(2048, is_prompt=True))


class Contender:
    """It lives in a worker. Each of its methods answers for all of its `works`."""

    def __init__(self, works: tuple[Work, ...], layers: int, vocabulary: int) -> None:
        self.model = llama.seeded(layers, vocabulary)
        self.ids = {work: work.ids(vocabulary) for work in works}

    def logits(self, work: Work) -> Any:
        raise NotImplementedError

    def seconds_of(self, work: Work) -> float:
        raise NotImplementedError

    def errors(self) -> dict[Work, float]:
        exact = copy.deepcopy(self.model).to("cuda", torch.float32)
        wanted = {work: exact(ids, logits_to_keep=1).logits[:, 0] for work, ids in self.ids.items()}
        return {work: relative_error(_array(self.logits(work)), _array(wanted[work])) for work in wanted}

    def seconds(self) -> dict[Work, float]:
        return {work: self.seconds_of(work) for work in self.ids}


class Compiled(Contender):
    def __init__(self, weights: Any, layers: int, vocabulary: int, jobs: int) -> None:
        super().__init__(WORKS, layers, vocabulary)
        path = BUILD / f"llama-{layers}-{weights or 'fp16'}.so"
        options = {"context": CONTEXT, "weights": weights, "jobs": jobs, "output": path}
        self.library = doccc.compile(self.model.cpu(), target="cuda", **options)
        self.states = {work: self.library.new_state() for work in WORKS}
        for work, ids in self.ids.items():
            if not work.is_prompt:
                self.library(ids[:, :-1].clone(), state=self.states[work])

    def logits(self, work: Work) -> Any:
        ids = self.ids[work] if work.is_prompt else self.ids[work][:, -1:].clone()
        return self.library(ids, state=self.states[work].copy())

    def seconds_of(self, work: Work) -> float:
        state = self.states[work].copy()
        if work.is_prompt:
            self.logits(work)  # so that the clocks are up, as they are for the peer's replays
            return _seconds(lambda: self.library(self.ids[work], state=state))
        tokens = self.library.generate([0], max_new_tokens=DECODED + 3, state=state)
        next(tokens), next(tokens)
        start = time.perf_counter()
        for _ in range(DECODED):
            next(tokens)
        seconds = time.perf_counter() - start
        tokens.close()
        return seconds / DECODED


class Peer(Contender):
    def __init__(self, work: Work, layers: int, vocabulary: int) -> None:
        from torch._inductor import config

        super().__init__((work,), layers, vocabulary)
        ids = self.ids[work]
        config.freezing, config.coordinate_descent_tuning = work.is_prompt, not work.is_prompt
        if work.is_prompt:
            self.replay = Replay(torch.compile(self._prompt, dynamic=False), (ids,))
        else:
            step = llama.Step(self.model, ids[:, :-1])
            self.replay = Replay(torch.compile(step, dynamic=False), (ids[:, -1:].clone(),))

    def _prompt(self, ids: Tensor) -> tuple[Tensor]:
        return (self.model(ids, use_cache=False, logits_to_keep=1).logits[:, 0],)

    def logits(self, work: Work) -> Any:
        return self.replay()[0]

    def seconds_of(self, work: Work) -> float:
        calls = 1 if work.is_prompt else DECODED
        self.replay()
        return _seconds(lambda: [self.replay() for _ in range(calls)]) / calls


def _seconds(call: Any) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _array(logits: Tensor) -> Any:
    return logits.float().cpu().numpy()


def _contenders(pool: Pool, arguments: argparse.Namespace) -> list[tuple[str, Worker]]:
    sizes = arguments.layers, arguments.vocabulary
    kinds = {"fp16": None, "int4": "int4"}
    ours = [(name, pool.start(Compiled, weights, *sizes, 2 * pool.share)) for name, weights in kinds.items()]
    return ours + [("PyTorch", pool.start(Peer, work, *sizes)) for work in WORKS if not arguments.no_peers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=llama.LAYERS)
    parser.add_argument("--vocabulary", type=int, default=llama.VOCABULARY)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    BUILD.mkdir(exist_ok=True)
    errors: dict[tuple[str, Work], float] = {}
    times: dict[tuple[str, Work], list[float]] = {}
    with pool_for(2 + len(WORKS), None) as pool:
        contenders = _contenders(pool, arguments)
        pending = [(name, pool.submit(worker.call, "errors", _TIMEOUT)) for name, worker in contenders]
        for name, future in pending:
            errors |= {(name, work): error for work, error in future.result().items()}
        for _ in range(arguments.rounds):
            for name, worker in contenders:
                for work, seconds in worker.call("seconds", _TIMEOUT).items():
                    times.setdefault((name, work), []).append(seconds)

    names = list(dict.fromkeys(name for name, _ in contenders))
    titles = [*(f"{name}, ms (error)" for name in names), *(f"{name} over fp16" for name in names[1:])]
    print(tables.header(["Work", *titles]))
    for work in WORKS:
        own = [median(times[name, work]) for name in names]
        cells = (f"{t * 1e3:#.4g} ({errors[name, work]:.1e})" for name, t in zip(names, own, strict=True))
        print(tables.row([work, *cells, *(f"{seconds / own[0]:.2f}" for seconds in own[1:])]))
    print(f"\nMedians of {arguments.rounds} rounds on {torch.cuda.get_device_name()}.")
    return int(not all(errors["fp16", work] < TOLERANCE for work in WORKS))
