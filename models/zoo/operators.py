"""Ordinary operators at real sizes. Each case stands for a whole kind of work.

A case is a function of a scale `n`, which is 1 on the CPU and 4 on the GPU. It gives a function, and then
that function's modules and inputs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

attend = functional.scaled_dot_product_attention
normal = torch.randn

Definition = Callable[[int], tuple[Any, ...]]


class Call(nn.Module):  # type: ignore[misc]
    """`function` of some modules, and then of the inputs."""

    def __init__(self, function: Callable[..., Any], *modules: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*self.parts, *inputs)


def example(definition: Definition, on_gpu: bool) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    function, *parts = definition(4 if on_gpu else 1)
    module = Call(function, *(part for part in parts if isinstance(part, nn.Module)))
    return module.eval().requires_grad_(False), tuple(part for part in parts if isinstance(part, Tensor))


def run_module(module: nn.Module, *inputs: Tensor) -> Any:
    return module(*inputs)


def _several(count: int, *shape: int) -> list[Tensor]:
    return [normal(shape) for _ in range(count)]


def _integers(bound: int, *shape: int, dtype: Any = torch.int64) -> Tensor:
    return torch.randint(bound, shape, dtype=dtype)


def _in_a_window(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    positions = partial(torch.arange, device=queries.device)
    distance = positions(queries.shape[2])[:, None] - positions(keys.shape[2])
    return attend(queries, keys, values, attn_mask=(distance >= 0) & (distance < 256))


def _capped_and_written_out(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    hidden = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool, device=queries.device).triu(1)
    scores = (30 * torch.tanh(queries @ keys.mT / 240)).masked_fill(hidden, -math.inf)
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


# These run in halves on the GPU, as their users would run them.
LAYERS: dict[str, Definition] = {
    "attention": lambda n: (attend, *_several(3, 1, 8 * n, 1024 * n, 128)),
    "causal": lambda n: (partial(attend, is_causal=True), *_several(3, 1, 8 * n, 1024 * n, 128)),
    "causal_grouped": lambda n: (
        partial(attend, is_causal=True, enable_gqa=True),
        normal(1, 8 * n, 2048, 64),
        *_several(2, 1, 2 * n, 2048, 64),
    ),
    "sliding_window": lambda n: (_in_a_window, *_several(3, 1, 4 * n, 2048, 64)),
    "causal_written_out": lambda n: (_capped_and_written_out, *_several(3, 1, 4 * n, 1024, 64)),
    "one_query": lambda n: (
        partial(attend, enable_gqa=True),
        normal(1, 32, 1, 128),
        *_several(2, 1, 8, 2048 * n, 128),
    ),
    "head_40": lambda n: (attend, *_several(3, n, 8, 1024 * n, 40)),
    "matmul": lambda n: (torch.matmul, *_several(2, 1024 * n, 1024 * n)),
    "matmul_tn": lambda n: (lambda a, b: a.T @ b, *_several(2, 1024 * n, 1024 * n)),
    "linear_large": lambda n: (run_module, nn.Linear(1024 * n, 1024 * n), normal(1024 * n, 1024 * n)),
    "linear_one_row": lambda n: (run_module, nn.Linear(2048 * n, 8192), normal(1, 2048 * n)),
    "linear_eight_rows": lambda n: (run_module, nn.Linear(8192, 2048 * n), normal(8, 8192)),
    "deep_product": lambda n: (lambda a, b: a.T @ b, *(x / 16 for x in _several(2, 65536 * n, 64))),
    "small_batched": lambda n: (torch.bmm, *_several(2, 8192 * n, 16, 16)),
    "gated_mlp": lambda n: (
        lambda gate, up, down, x: down(functional.silu(gate(x)) * up(x)),
        nn.Linear(1024, 4096),
        nn.Linear(1024, 4096),
        nn.Linear(4096, 1024),
        normal(256 * n * n, 1024),
    ),
    "deconvolution": lambda n: (run_module, nn.ConvTranspose2d(128, 64, 4, 2, 1), normal(n * n, 128, 64, 64)),
    "vocoder_upsampling": lambda n: (
        lambda layer, x: layer(functional.leaky_relu(x)),
        nn.ConvTranspose1d(256, 128, 16, 8, 4),
        normal(n, 256, 1024 * n),
    ),
    "group_norm": lambda n: (
        lambda norm, layer, x: layer(functional.silu(norm(x))),
        nn.GroupNorm(32, 128),
        nn.Conv2d(128, 128, 3, padding=1),
        normal(n, 128, 128, 128),
    ),
    "reflect_instance_norm": lambda n: (
        lambda layer, x: functional.instance_norm(layer(x)).relu(),
        nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
        normal(n, 64, 128, 128),
    ),
    "lstm": lambda n: (
        lambda layer, x: layer(x)[0],
        nn.LSTM(256, 256, 2, bidirectional=True),
        normal(200, n * n, 256),
    ),
}

# These keep their types on both targets.
ARRAY_OPERATIONS: dict[str, Definition] = {
    "transpose": lambda n: (lambda x: x.T.contiguous(), normal(2048 * n, 2048 * n)),
    "image_bytes": lambda n: (
        lambda x: (x.permute(0, 3, 1, 2) / 255).contiguous(),
        _integers(256, n * n, 1080, 1920, 3, dtype=torch.uint8),
    ),
    "bicubic": lambda n: (
        lambda x: functional.interpolate(x, (384, 640), mode="bicubic", antialias=True),
        normal(n * n, 3, 1080, 1920),
    ),
    "grid_sample": lambda n: (
        lambda x, places: functional.grid_sample(x, places.tanh(), align_corners=False),
        normal(n * n, 32, 128, 128),
        normal(n * n, 128, 128, 2),
    ),
    "class_map": lambda n: (lambda x: x.argmax(1), normal(n, 150, 256, 256)),
    "vocabulary_softmax": lambda n: (lambda x: x.softmax(-1), normal(8, 128256)),
    "vocabulary_argmax": lambda n: (lambda x: x.argmax(-1), normal(8, 128256)),
    "column_moments": lambda n: (lambda x: torch.var_mean(x, 0), normal(100_000 * n, 64)),
    "distances": lambda n: (lambda a, b: torch.cdist(a, b).min(1)[0], *_several(2, 2048 * n, 64)),
    "cumsum": lambda n: (lambda x: x.cumsum(-1), normal(16 * n, 65536)),
    "topk": lambda n: (lambda x: x.topk(50), normal(8, 128256)),
    "topk_of_few": lambda n: (lambda x: x.topk(8), normal(4096 * n, 128)),
    "sort": lambda n: (torch.sort, normal(65536 * n * n)),
    "sort_rows": lambda n: (torch.sort, normal(256 * n, 1024)),
    "index_add": lambda n: (
        lambda table, rows, updates: table.index_add(0, rows, updates),
        normal(10_000 * n, 128),
        _integers(10_000 * n, 100_000 * n),
        normal(100_000 * n, 128),
    ),
    "scatter_max": lambda n: (
        lambda table, places, updates: table.scatter_reduce(0, places, updates, "amax"),
        normal(250_000 * n),
        _integers(250_000 * n, 1_000_000 * n),
        normal(1_000_000 * n),
    ),
    "embedding_bag": lambda n: (
        run_module,
        nn.EmbeddingBag(100_000, 64),
        _integers(100_000, 2048 * n * n, 40),
    ),
    "select_by_mask": lambda n: (lambda x: x[x > 1], normal(1_000_000 * n)),
    "rfft": lambda n: (lambda x: torch.fft.rfft(x).abs(), normal(64 * n, 4096)),
    "fft2": lambda n: (lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0.5), normal(4 * n, 256, 256)),
    "spectrogram": lambda n: (
        lambda x, window: torch.stft(x, 1024, 256, window=window, return_complex=True).abs(),
        normal(n, 480_000),
        normal(1024),
    ),
    "integer_hash": lambda n: (
        lambda x: ((x * 1103515245 + 12345) ^ (x >> 7)) % 65521,
        _integers(1 << 20, 2_000_000 * n, dtype=torch.int32),
    ),
}

SIZED_BY_DATA = frozenset({"select_by_mask"})
"""The host must read the size of these cases' results, so no engine can replay them as a CUDA graph."""
