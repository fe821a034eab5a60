"""Time float32 products on the GPU beside eager PyTorch, both with their default precision.

Each error is the largest of any element against float64, over the largest result.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import doccc
from models.harness import tables
from models.harness.turns import seconds_of
from models.zoo.operators import Call

SQUARE = (4096, 4096)
HEADS = (1, 32, 2048, 64)


def cases() -> dict[str, tuple[nn.Module, list[tuple[int, ...]]]]:
    """Each module, and the shapes of its inputs."""
    return {
        "`a @ b`, 4096 cubed": (Call(torch.matmul), [SQUARE, SQUARE]),
        "`a.T @ b`, 4096 cubed": (Call(lambda a, b: a.T @ b), [SQUARE, SQUARE]),
        "A linear layer, 4096 cubed": (nn.Linear(*SQUARE), [SQUARE]),
        "Attention, 32 heads of 2048 by 64": (Call(functional.scaled_dot_product_attention), [HEADS] * 3),
    }


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    print(tables.header(["Product", "doccc, ms", "PyTorch, ms", "Ratio", "doccc's error", "PyTorch's"]))
    for name, (module, shapes) in cases().items():
        examples = tuple(torch.randn(shape) for shape in shapes)
        model = doccc.compile(module.eval(), examples, target="cuda")
        inputs = [x.cuda() for x in examples]
        engines = [partial(model, *inputs), partial(module.cuda(), *inputs)]
        exact = copy.deepcopy(module).double()(*(x.double() for x in inputs))
        errors = (f"{(engine() - exact).abs().max() / exact.abs().max():.1e}" for engine in engines)
        ours, theirs = seconds_of(engines, 20, "cuda")
        print(
            tables.row([name, f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{theirs / ours:.2f}x", *errors])
        )
    print(f"\nOn {torch.cuda.get_device_name()}.")
