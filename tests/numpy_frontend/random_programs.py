"""Random functions in which arrays change their names, alias and are written, among loops and jumps.

`python -m tests.numpy_frontend.random_programs FIRST STOP` tries that range of seeds.
"""

import linecache
import random
import sys

import numpy as np

from doccc import InputError
from tests.numpy_frontend.support import assert_like_numpy, integers, interpreted

ARRAYS, NUMBERS = "abcd", "stu"

PROLOGUE = """\
def helper(x, y, k):
    if k % 3 == 0:
        return x
    for i in range(4):
        if x[i] % 4 == 0:
            x[i] += 1
            return y
    return x + y

def f(n, a, b):
    c, d, s, t, u = a + 1, b[::-1], 0, n, 1
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def filled(self, templates, counters):
        """Each of A, B and S in one of the templates stands for a variable, and K for a position."""
        choices = {"A": ARRAYS, "B": ARRAYS, "S": NUMBERS, "K": ["0", "-1", "s % 4", *counters * 2]}
        template = self.random.choice(templates)
        return "".join(
            self.random.choice(choices[letter]) if letter in choices else letter for letter in template
        )

    def condition(self, counters):
        tests = [
            "A[K] % 2",
            "S % 3 == 0",
            "A[K] > B[K]",
            "K > 1",
            "n > 2",
            "K != 1 and A[K] % 3",
            "S > 4 or K == 2",
        ]
        return self.filled(tests, counters)

    def plain(self, counters):
        x, y, z = self.random.sample(ARRAYS, 3)
        rebinding = [
            "A = B",
            "A = B + S",
            "A = A * 3 % 7",
            "A = B[::-1]",
            "A = B.copy()",
            "A = helper(A, B, S)",
        ]
        swaps = [
            f"{x}, {y} = {y}, {x}",
            f"{x}, {y}, {z} = {y}, {z}, {x}",
            f"{x}, {y} = {y}, {x} + 1",
            "s, t = t, s + 1",
        ]
        stores = [
            "A[K] += S",
            "A[K] = B[K] + 1",
            "A += B",
            "A[1:] = B[:-1]",
            "A[B % 2 == 0] += 1",
            "A[:K] += 2",
        ]
        numbers = ["S += A[K]", "S = S + 1", "S = K", "S = A[K:].sum() % 5", "S = S if A[K] % 2 else S"]
        return self.filled(rebinding + swaps + stores + numbers, counters)

    def block(self, counters, depth):
        lines = [
            line
            for _ in range(self.random.choice([1, 1, 2, 3 - depth // 2]))
            for line in self.statement(counters, depth)
        ]
        return [f"    {line}" for line in lines]

    def statement(self, counters, depth):
        kind = self.random.choice(
            ["plain"] * (3 + 2 * depth) + ["if", "for", "for", "while", "jump"] * (depth < 3)
        )
        counter = "ijk"[depth % 3]
        if kind == "plain":
            return [self.plain(counters)]
        if kind == "jump":
            jump = self.filled(["return A, S", *["break", "continue"] * len(counters)], counters)
            return [f"if {self.condition(counters)}:", f"    {jump}"]
        if kind == "if":
            head, inner = [f"if {self.condition(counters)}:"], counters
        elif kind == "for":
            ends = self.filled(["n", "3", "1, 4", "K", "3, K, -1"], counters)
            head, inner = [f"for {counter} in range({ends}):"], [*counters, counter]
        else:
            head = [
                f"{counter} = -1",
                f"while {counter} < {self.filled(['2', 'S % 3'], counters)}:",
                f"    {counter} += 1",
            ]
            inner = [*counters, counter]
        otherwise = ["else:", *self.block(counters, depth + 1)] if self.random.random() < 0.3 else []
        return [*head, *self.block(inner, depth + 1), *otherwise]

    def source(self):
        ending = self.filled(["return A, S", "return A + B, s + t + u"], [])
        return PROLOGUE + "\n".join([*self.block([], 0), *self.block([], 1), f"    {ending}\n"])


def check(seed, through=interpreted):
    """Whether the function was compiled. It may be refused, but only for an alias that cannot be followed."""
    source, name, scope = Writer(seed).source(), f"<random program {seed}>", {}
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope)
    for n in 0, 3, 4:
        try:
            assert_like_numpy(
                scope["f"], n, integers(9, 4, seed=seed), integers(9, 4, seed=n), through=through
            )
        except Exception as error:
            if isinstance(error, InputError) and "may or may not be the same" in str(error):
                return False
            error.add_note(f"with the seed {seed} and n = {n}:\n{source}")
            raise
    return True


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    print(f"{np.sum([check(seed) for seed in seeds])} of {len(seeds)} were compiled, and are right")
