"""Many small PyTorch functions as one model, so that one library tests them all."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support.accuracy import error_between


class SideBySide(torch.nn.Module):
    """Each case is a function with one result, and its arguments: tensors, or the shapes of random ones."""

    def __init__(self, cases, dtype=torch.float32):
        super().__init__()
        self.cases, self.dtype = cases, dtype
        self.draw(seed=0)

    def draw(self, seed):
        torch.manual_seed(seed)
        given = (each for _, *arguments in self.cases.values() for each in arguments)
        self.inputs = tuple(torch.randn(x).to(self.dtype) if isinstance(x, tuple) else x for x in given)

    def forward(self, *inputs):
        rest = iter(inputs)
        return tuple(
            function(*(next(rest) for _ in arguments)) for function, *arguments in self.cases.values()
        )

    def errors_over(self, tolerance, run):
        """The cases whose error against float64 is not under `tolerance`."""
        answers = self(*(x.double() if x.is_floating_point() else x for x in self.inputs))
        results = zip(self.cases, tree_leaves(run(*self.inputs)), answers, strict=True)
        errors = {name: error_between(y.double(), answer.double()) for name, y, answer in results}
        return {name: error for name, error in errors.items() if not error < tolerance}


def recipes_of(library):
    return [region["variants"][0]["recipe"] for region in library.report["regions"]]
