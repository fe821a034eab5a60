"""The translations of ATen's operators, by family. Importing this package fills `TRANSLATIONS`.

An operator with no translation here is first decomposed by PyTorch into Core ATen operators.
"""

from doccc.frontend.torch.operators import (
    arithmetic,
    assertions,
    bags,
    counts,
    draws,
    grouped,
    indices,
    layers,
    linear_algebra,
    quantized,
    recurrent,
    selection,
    tensors,
    weights,
)
from doccc.frontend.torch.operators.numbers import size_arithmetic, with_found_sizes

__all__ = [
    "CHECKING",
    "MAY_RETURN_OPERAND",
    "NEVER_WRITING",
    "REFUSED",
    "TAKING_ITEMS",
    "arithmetic",
    "assertions",
    "bags",
    "counts",
    "draws",
    "grouped",
    "indices",
    "layers",
    "linear_algebra",
    "quantized",
    "recurrent",
    "selection",
    "size_arithmetic",
    "tensors",
    "weights",
    "with_found_sizes",
]

# These can return the very tensor that they were given, although their schemas do not say so.
MAY_RETURN_OPERAND = {"alpha_dropout", "dropout", "feature_dropout", "type_as", "_unsafe_view"}

# These are translated only where they write nothing, although their schemas say that they may.
NEVER_WRITING = {"fused_moving_avg_obs_fake_quant"}

# These check their operands' values, so they run even where nothing reads their results.
CHECKING = {"_assert_async", "_assert_async.msg", "_assert_scalar", "one_hot"}

# Where these are given a number from the data for an integer, they take it as a tensor of rank 0.
TAKING_ITEMS = {"select.int", "select_scatter", "slice.Tensor"}

REFUSED = {"_native_batch_norm_legit_functional": "it updates its statistics; call eval() on the module"}
