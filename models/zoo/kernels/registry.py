"""What a benchmark needs to know of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from models.harness.accuracy import Array

Function = TypeVar("Function", bound=Callable[..., Any])


class Draw:
    """Seeded inputs."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        return self.random.random(shape)

    def several(self, count: int, *shape: int) -> list[Array]:
        return [self(*shape) for _ in range(count)]

    def dominant(self, n: int) -> Array:
        """Symmetric and positive definite, so that no solver needs pivots."""
        half = self(n, n)
        return half + half.T + 2 * n * np.eye(n)

    def integers(self, limit: int, *shape: int, dtype: type = np.int32) -> Array:
        return self.random.integers(0, limit, shape).astype(dtype)


@dataclass(frozen=True)
class Kernel:
    """`make` gives the arguments for a size. One that has no size for the GPU goes element by element."""

    function: Callable[..., Any]
    make: Callable[[Draw, int], tuple[Any, ...]]
    cpu_size: int
    gpu_size: int | None

    def arguments(self, size: int) -> tuple[Any, ...]:
        return self.make(Draw(), size)


KERNELS: dict[str, Kernel] = {}


def kernel(
    make: Callable[[Draw, int], tuple[Any, ...]], cpu: int, gpu: int | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS[function.__name__] = Kernel(function, make, cpu, gpu)
        return function

    return register
