"""The translations of ONNX's operators, by family. Importing this package fills `TRANSLATIONS`.

An operator with no translation here is replaced by the function that ONNX defines it as, if it has one.
"""

from doccc.frontend.onnx.operators import (
    arithmetic,
    choices,
    control,
    draws,
    fused,
    fused_attention,
    images,
    layers,
    ml,
    ml_trees,
    quantized,
    quantized_contrib,
    quantized_layers,
    selection,
    sequences,
    signals,
    tensors,
    weights,
)

__all__ = [
    "REFUSED",
    "arithmetic",
    "choices",
    "control",
    "draws",
    "fused",
    "fused_attention",
    "images",
    "layers",
    "ml",
    "ml_trees",
    "quantized",
    "quantized_contrib",
    "quantized_layers",
    "selection",
    "sequences",
    "signals",
    "tensors",
    "weights",
]

REFUSED = {
    operator: reason
    for reason, operators in {
        "it loops over a sequence": "SequenceMap",
        "it is laid out for one CPU; save the model at an optimization level below ORT_ENABLE_ALL": " ".join(
            f"com.microsoft.nchwc.{name}" for name in ("Conv", "ReorderInput", "ReorderOutput")
        ),
    }.items()
    for operator in operators.split()
}
