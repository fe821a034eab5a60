"""The ordinary ways to write attention in PyTorch, and one module that holds many of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.support.side_by_side import SideBySide


@dataclass(frozen=True)
class Spelling:
    """`function` takes queries, keys and values, and then what `extra` makes of their two lengths."""

    function: Callable
    queries: int | None = None  # where they are not as many as the keys
    heads: tuple[int, int] = (2, 2)  # of queries, and of keys
    extra: Callable = lambda queries, keys: ()
    skips: bool = True  # whether positions alone hide keys

    def inputs(self, length, width):
        queries = self.queries or length
        shapes = [(1, self.heads[0], queries, width), *[(1, self.heads[1], length, width)] * 2]
        return (*map(torch.randn, shapes), *self.extra(queries, length))


def _distances(q, k):
    """How far each key lies behind each query. The last query is at the last key."""
    return torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def _future(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)


def _window(q, k, v, **options):
    return attend(q, k, v, (_distances(q, k) >= 0) & (_distances(q, k) < 21), **options)


def _capped(q, k, v):
    return (3 * torch.tanh(_scores(q, k) / 3)).masked_fill(_future(q, k), -math.inf).softmax(-1) @ v


def _added_lowest(q, k, v):
    mask = torch.full((q.shape[2], k.shape[2]), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    return (_scores(q, k) + mask).softmax(-1) @ v


def _repeated_heads(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return torch.where(_distances(q, k) >= 0, _scores(q, k), torch.finfo(q.dtype).min).softmax(-1) @ v


def _alibi(q, k, v):
    slopes = 0.5 ** torch.arange(2, 2 + q.shape[1])[:, None, None]
    return attend(q, k, v, (-slopes * _distances(q, k)).to(q.dtype).masked_fill(_future(q, k), -math.inf))


def _bucketed_bias(q, k, v, table):
    buckets = _distances(q, k).abs().add(1).log2().long().clamp(max=len(table) - 1)
    return attend(q, k, v, table[buckets].permute(2, 0, 1))


def _causal_with_padding(q, k, v, is_token):
    return attend(q, k, v, (_distances(q, k) >= 0) & is_token)


def _in_blocks(q, k, v):
    blocks = torch.arange(k.shape[2]) // 24
    return attend(q, k, v, blocks[:, None] == blocks)


def _with_sinks(q, k, v, sinks):
    """As in gpt-oss."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    is_hidden = (_distances(q, k) < 0) | (_distances(q, k) > 200)
    logits = _scores(q, k).masked_fill(is_hidden, torch.finfo(q.dtype).min)
    logits = torch.cat([logits, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


_grouped = partial(attend, enable_gqa=True)

SPELLINGS = {
    "plain": Spelling(attend, skips=False),
    "causal": Spelling(partial(attend, is_causal=True)),
    "causal with fewer queries": Spelling(partial(attend, is_causal=True), queries=19),
    "causal and grouped": Spelling(partial(_grouped, is_causal=True), heads=(4, 2)),
    "window": Spelling(_window),
    "window on both sides": Spelling(lambda q, k, v: attend(q, k, v, _distances(q, k).abs() <= 9)),
    "blocks": Spelling(_in_blocks),
    "capped": Spelling(_capped),
    "lowest added": Spelling(_added_lowest),
    "lowest selected, with repeated heads": Spelling(_repeated_heads, queries=5, heads=(6, 2)),
    "alibi": Spelling(_alibi),
    "bucketed bias": Spelling(_bucketed_bias, extra=lambda *_: [torch.randn(6, 2)], skips=False),
    "boolean input": Spelling(attend, extra=lambda *sizes: [torch.rand(sizes) < 0.7], skips=False),
    "added input": Spelling(attend, extra=lambda *sizes: [torch.randn(2, *sizes)], skips=False),
    "causal with padding": Spelling(_causal_with_padding, extra=lambda _, keys: [torch.arange(keys) > 2]),
    "shared queries": Spelling(lambda q, k, v: attend(q.expand_as(k), k, v), heads=(1, 2), skips=False),
    "sinks": Spelling(_with_sinks, extra=lambda *_: [torch.tensor([-1.0, 3.0])]),
    "one query with sinks": Spelling(_with_sinks, 1, (4, 2), lambda *_: [torch.tensor([-200.0, 0, 4, 200])]),
    "one query": Spelling(attend, queries=1, skips=False),
    "one query with a bias": Spelling(attend, 1, extra=lambda *sizes: [torch.randn(sizes)], skips=False),
    "one query, grouped": Spelling(_grouped, queries=1, heads=(8, 2), skips=False),
    "one query and one head of keys": Spelling(_grouped, queries=1, heads=(3, 1), skips=False),
    "one query in a window": Spelling(partial(_window, enable_gqa=True), queries=1, heads=(4, 2)),
}


class Together(SideBySide):
    """Each of the named spellings has inputs of its own, and one output."""

    def __init__(self, names, length, width):
        torch.manual_seed(0)
        groups = {name: SPELLINGS[name].inputs(length, width) for name in names}
        super().__init__({name: (SPELLINGS[name].function, *group) for name, group in groups.items()})
        self.counts = [len(group) for group in groups.values()]

    def answers(self, inputs):
        """In float64."""
        return [y.numpy() for y in self(*(x.double() if x.is_floating_point() else x for x in inputs))]
