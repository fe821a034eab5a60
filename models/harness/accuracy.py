"""What counts as a right answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from doccc.ir.accuracy import error_of

if TYPE_CHECKING:
    from torch import Tensor

    from models.zoo.networks import Network

Array = NDArray[Any]

TOLERANCES = {"fp32": 1e-4, "default": 5e-3, "tf32": 5e-3, "fp16": 1e-2, "bf16": 4e-2}

# The first of each target is what doccc uses when no precision is asked for. On CUDA that is PyTorch's
# default, in which only convolutions use tf32.
PRECISIONS = {"cpu": ("fp32", "bf16"), "cuda": ("default", "tf32", "fp32", "fp16", "bf16")}

# A model whose output hardly depends on its input would pass with a broken first layer.
LEAST_MOVEMENT = 3 * max(TOLERANCES.values())


@dataclass(frozen=True)
class Sample:
    """Inputs, and eager PyTorch's float32 output for them."""

    inputs: tuple[Array, ...]
    output: Array


def relative_error(output: Array, reference: Array) -> float:
    """As in `doccc check`, one wrong element shows. A non-finite output has an infinite error."""
    if output.shape != reference.shape:
        raise ValueError(f"the output has shape {output.shape}, but should have {reference.shape}")
    if not np.isfinite(output).all():
        return float("inf")
    return error_of(output, reference)


def movement_of(output: Array, earlier: Array) -> float:
    """‖output - earlier‖ / ‖earlier‖: how far another input moves the output as a whole."""
    exact = earlier.astype(np.float64)
    return float(np.linalg.norm(output - exact) / np.linalg.norm(exact))


def eager_output(network: "Network", inputs: "tuple[Tensor, ...]") -> Array:
    """The reference: eager PyTorch in float32, with tf32 off. It leaves PyTorch's defaults in force."""
    import torch

    allow_tf32("fp32")
    with torch.no_grad():
        output: Array = network(*inputs).cpu().numpy()
    allow_tf32("default")
    return output


def allow_tf32(precision: str) -> None:
    """Lets PyTorch use tf32 where doccc does at this precision."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision in ("default", "tf32")


def draw_samples(network: "Network", batch: int) -> tuple[Sample, Sample]:
    """Two samples whose outputs lie much further apart than any tolerance."""
    draws = [network.draw_inputs(batch, seed) for seed in (0, 1)]
    first, second = (Sample(tuple(x.numpy() for x in draw), eager_output(network, draw)) for draw in draws)
    movement = movement_of(second.output, first.output)
    if not LEAST_MOVEMENT < movement < float("inf"):
        raise ValueError(f"another input moves the output by {movement:.3f}: too weak a check")
    return first, second
