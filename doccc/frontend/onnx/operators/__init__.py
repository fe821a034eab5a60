"""The translations of ONNX's operators, by family. Importing this package fills `TRANSLATIONS`.

An operator with no translation here is replaced by the function that ONNX defines it as, if it has one.
"""

from doccc.frontend.onnx.operators import (
    arithmetic,
    control,
    images,
    layers,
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
    "control",
    "images",
    "layers",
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
        "it needs a factorization": "Det",
        "it is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    }.items()
    for operator in operators.split()
}
