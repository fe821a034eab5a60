"""Dynamic programs, sparse products and histograms."""

import numpy as np

from models.harness.accuracy import Array
from models.zoo.kernels.registry import Draw, kernel


@kernel(lambda draw, n: (draw.integers(1000, n, n),), cpu=500, gpu=700)
def floyd_warshall(distances: Array) -> None:
    for k in range(len(distances)):
        distances[:] = np.minimum(distances, distances[:, k : k + 1] + distances[k : k + 1, :])


@kernel(lambda draw, n: (draw.integers(4, n), draw.integers(4, n + n // 8)), cpu=800)
def edit_distance(a: Array, b: Array) -> int:
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0], table[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table[-1, -1]


@kernel(lambda draw, n: (draw.integers(4, n),), cpu=200)
def nussinov(bases: Array) -> Array:
    """The most pairs that each stretch of RNA can form. Two bases pair if their numbers add up to three."""
    n = len(bases)
    pairs = np.zeros((n, n), np.int32)
    for i in range(n - 2, -1, -1):
        for j in range(i + 1, n):
            if j > i + 1:
                pairs[i, j] = pairs[i + 1, j - 1] + (bases[i] + bases[j] == 3)
            for k in range(i, j):
                pairs[i, j] = max(pairs[i, j], pairs[i, k] + pairs[k + 1, j])
    return pairs


@kernel(lambda draw, n: (draw.integers(100, n) + 1, draw(n), np.zeros(20 * n)), cpu=1000, gpu=1000)
def knapsack(weights: Array, values: Array, best: Array) -> None:
    for item in range(len(weights)):
        weight = weights[item]
        best[weight:] = np.maximum(best[weight:], best[: len(best) - weight] + values[item])


@kernel(lambda draw, n: (np.log(draw(n, n)), np.log(draw(n, 8)), draw.integers(8, 8 * n)), cpu=128, gpu=256)
def viterbi(transitions: Array, emissions: Array, observed: Array) -> Array:
    """The logarithm of the likeliest path's probability, for each last state."""
    scores = emissions[:, observed[0]].copy()
    for t in range(1, len(observed)):
        scores = np.max(scores[:, np.newaxis] + transitions, axis=0) + emissions[:, observed[t]]
    return scores


def _sparse_rows(draw: Draw, n: int) -> tuple[Array, ...]:
    starts = np.concatenate([[0], np.cumsum(draw.integers(80, n))])
    return starts, draw.integers(n, starts[-1]), draw(starts[-1]), draw(n)


@kernel(_sparse_rows, cpu=40_000, gpu=2000)
def sparse_product(starts: Array, columns: Array, values: Array, x: Array) -> Array:
    y = np.empty(len(starts) - 1)
    for row in range(len(y)):
        first, last = starts[row], starts[row + 1]
        y[row] = values[first:last] @ x[columns[first:last]]
    return y


@kernel(lambda draw, n: (draw(n), draw(n)), cpu=1_000_000)
def histogram(samples: Array, weights: Array) -> Array:
    totals = np.zeros(256)
    for i in range(len(samples)):
        totals[int(samples[i] * 256)] += weights[i]
    return totals


@kernel(lambda draw, n: (draw(n), draw(n), min(n // 2000 + 1, 100)), cpu=200_000, gpu=1_000_000)
def ring_means(radii: Array, values: Array, rings: int) -> Array:
    """Azimuthal integration: the mean value in each ring."""
    means = np.zeros(rings)
    for ring in range(rings):
        inside = (radii >= ring / rings) & (radii < (ring + 1) / rings)
        means[ring] = values[inside].mean()
    return means


@kernel(lambda draw, n: (draw.integers(256, n, dtype=np.uint8),), cpu=100_000)
def crc16(data: Array) -> int:
    remainder = 0xFFFF
    for byte in data:
        remainder ^= int(byte)
        for _ in range(8):
            remainder = (remainder >> 1) ^ 0x8408 if remainder & 1 else remainder >> 1
    return remainder ^ 0xFFFF
