"""Finds the patches that Winograd's transforms would get wrong, from the energy of their inputs.

The transforms mix a patch's inputs, and rely on those outside an output's window to cancel. A NaN or an
infinity never cancels, and a huge value leaves its rounding error behind. That error grows with the root of
the patch's energy, where a direct sum's grows with the root of its own window's. So a patch is computed
directly if its energy is not finite, or is out of proportion to that of its quietest window.

An energy is a sum of squares. Each channel is weighted by the energy of its filters, so that one in large
units cannot hide an outlier in another.
"""

from collections.abc import Sequence

import numpy as np

from doccc.ir.expr import Expr, Space, apply, const, where
from doccc.ir.index import Axis
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define
from doccc.ir.types import DType

# Squares underflow, so a window with no energy is known to be negligible only beside a patch with this much.
_LEAST_ENERGY_BESIDE_BLANKS = 1e-20
_LARGEST = float(np.finfo(np.float32).max)
_ONE = const(1, DType.F32)


def channel_gains(contraction: Contraction, channels: Sequence[Axis]) -> Nest:
    """The energy of each channel's weights. The rest of the depth is taps."""
    taps = [axis for axis in contraction.depth if axis not in channels]
    squares = contraction.right * contraction.right
    axes, over = [*contraction.batch, *channels], [*contraction.columns, *taps]
    return define("gains", axes, squares, Space.CONSTANT, over=over, combiner=Op.ADD)


def energy_of(value: Expr, gain: Expr) -> Expr:
    """The square comes first, so that a value that might overflow a transform has an infinite energy."""
    return gain * (value * value)


def output_factor(window_energy: Expr, patch_energy: Expr) -> Expr:
    """Zero for an output whose window holds only zeros, and otherwise one.

    Multiplying by it makes such outputs exact, so the edge of an empty area needs no direct sums.
    """
    is_blank = apply(Op.EQ, window_energy, 0)
    is_certain = apply(Op.LT, _LEAST_ENERGY_BESIDE_BLANKS, patch_energy)
    return where(apply(Op.AND, is_blank, is_certain), 0, _ONE)


def energy_allowed(window_energy: Expr, factor: Expr, inputs_ratio: float, contrast: float) -> Expr:
    """The most that a window's patch may have, which has `inputs_ratio` times as many inputs.

    They may be `contrast` times as large as the window's, in root mean square.
    """
    allowed = window_energy * (inputs_ratio * contrast**2)
    return where(apply(Op.EQ, factor, 0), _LARGEST, apply(Op.MIN, allowed, _LARGEST))


def needs_direct_sums(patch_energy: Expr, allowed: Expr | float = _LARGEST) -> Expr:
    """One or zero. A NaN fails the comparison, as an infinity does."""
    return where(apply(Op.LE, patch_energy, allowed), 0, _ONE)
