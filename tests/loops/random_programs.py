"""Seeded random functions with loops, branches and slices, as Python source that NumPy can run too.

All their indices are in range. Branches look only at integers, so that rounding cannot change a path.
"""

import random

import numpy as np

MATRICES, VECTORS, SCALARS = ("a", "b", "c"), ("x", "y"), ("s", "t")
_COUNTERS = "ijk"


def arguments(seed, n):
    """Odd seeds have integers, which wrap around exactly."""
    draw = np.random.default_rng(seed)
    shapes = [(n, n)] * len(MATRICES) + [(n,)] * len(VECTORS)
    arrays = [draw.integers(-3, 4, shape) if seed % 2 else draw.uniform(-1, 1, shape) / n for shape in shapes]
    return [*arrays, draw.integers(-n, n, n)]


def source(seed, n):
    writer = _Writer(random.Random(seed), n)
    lines = [line for _ in range(writer.draw.randint(1, 3)) for line in writer.loop([])]
    start, results = "s, t = x[0], y[1]", writer.draw.choice(["s, t", "s", "x[0]"])
    body = "".join(f"    {line}\n" for line in (start, *lines, f"return {results}"))
    return f"import numpy as np\n\n\ndef function(a, b, c, x, y, p):\n{body}"


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Writer:
    """Every counter lies from 1 to n - 2. Some programs touch few arrays, and so have many dependences."""

    def __init__(self, draw, n):
        self.draw, self.n = draw, n
        self.targets = draw.sample(MATRICES, draw.randint(1, 2)) + draw.sample(VECTORS, 1)
        self.oddness = draw.choice([0.05, 0.2, 0.5])

    def is_odd(self):
        return self.draw.random() < self.oddness

    def loop(self, counters):
        last, name = self.n - 1, _COUNTERS[len(counters)]
        ranges = [f"{last - 1}, 0, -1", f"1, {last}, 2", f"1, min(abs(p[0]), {last})"]
        for outer in counters:
            ranges += [f"1, {outer}", f"{outer}, {last}", f"1, {outer} + 1"]
        bounds = self.draw.choice(ranges) if self.is_odd() else f"1, {last}"
        return [f"for {name} in range({bounds}):", *_indented(self.body([*counters, name]))]

    def body(self, counters):
        return [line for _ in range(self.draw.choice([1, 1, 2, 3])) for line in self.statement(counters)]

    def statement(self, counters):
        kinds = [self.store, self.store, self.slice_store, self.through_scalar]
        kinds += [self.loop] * 3 * (len(counters) < len(_COUNTERS))
        return self.draw.choice([self.branch, self.jump, self.repeat] if self.is_odd() else kinds)(counters)

    def index(self, counters):
        own = self.draw.choice(counters)
        odd = [
            f"{own} - 1",
            f"{own} + 1",
            f"{self.n - 1} - {own}",
            "0",
            "-1",
            f"p[{own}]",
            f"{own} - 2",
            f"{own} // 2",
        ]
        return self.draw.choice(odd) if self.is_odd() else own

    def element(self, counters, names=(*MATRICES, *VECTORS)):
        name = self.draw.choice(names)
        if name in VECTORS:
            return f"{name}[{self.index(counters)}]"
        first = self.draw.choice(counters)
        others = [counter for counter in counters if counter != first] or counters
        return f"{name}[{self.index([first])}, {self.index(others)}]"

    def value(self, counters):
        operands = [self.element(counters) for _ in range(3)]
        if self.is_odd():
            part = self.parts(counters)
            operands[0] = self.draw.choice([*SCALARS, f"np.sum({part()})", f"({part()} @ {part()})"])
        forms = ["{}", "{} * {}", "{} - {}", "{} * {} + {}", "max({}, {})"]
        return self.draw.choice(forms).format(*operands)

    def store(self, counters):
        target = (
            self.element(counters, self.targets) if self.draw.random() < 0.85 else self.draw.choice(SCALARS)
        )
        value = self.value(counters)
        return [
            self.draw.choice(["{0} = {1}", "{0} += {1}", "{0} -= {1}", "{0} = min({0}, {1})"]).format(
                target, value
            )
        ]

    def through_scalar(self, counters):
        name, inner = self.draw.choice(SCALARS), self.statement(counters)
        return [
            f"{name} = {self.value(counters)}",
            *inner,
            f"{self.element(counters, self.targets)} = {name}",
        ]

    def parts(self, counters):
        """A function that gives slices, which all have one length."""
        own = self.draw.choice(counters)
        families = [
            [":"],
            ["1:-1", ":-2", "2:"],
            [f":{own}", f"1:{own} + 1", f"-{own}:"],
            [f"{own}:"],
            [":", "::-1"],
        ]
        family = self.draw.choice(families)

        def part(names=(*MATRICES, *VECTORS)):
            name, along, across = self.draw.choice(names), self.draw.choice(family), self.index(counters)
            if name in VECTORS:
                return f"{name}[{along}]"
            return self.draw.choice([f"{name}[{across}, {along}]", f"{name}[{along}, {across}]"])

        return part

    def slice_store(self, counters):
        part = self.parts(counters)
        value = self.draw.choice([part(), f"{part()} * {self.element(counters)}", f"{part()} - {part()}"])
        return [f"{part(self.targets)} {self.draw.choice(['=', '+='])} {value}"]

    def condition(self, counters):
        first, second = self.draw.choice(counters), self.draw.choice(counters)
        return self.draw.choice(
            [f"p[{first}] > 0", f"{first} > 2", f"{first} + 1 == {second}", f"{first} % 2"]
        )

    def branch(self, counters):
        otherwise = ["else:", *_indented(self.store(counters))] if self.draw.random() < 0.5 else []
        return [f"if {self.condition(counters)}:", *_indented(self.statement(counters)), *otherwise]

    def jump(self, counters):
        return [f"if {self.condition(counters)}:", f"    {self.draw.choice(['break', 'continue'])}"]

    def repeat(self, counters):
        start = f"left = p[{self.draw.choice(counters)}]"
        return [start, "while left > 0:", *_indented([*self.store(counters), "left -= 3"])]
