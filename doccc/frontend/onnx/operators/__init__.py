"""The translations of ONNX's operators, by family. Importing this package fills `TRANSLATIONS`.

An operator with no translation here is replaced by the function that ONNX defines it as, if it has one.
"""

from doccc.frontend.onnx.operators import arithmetic, images, layers, quantized, sequences, signals, tensors

__all__ = ["REFUSED", "arithmetic", "images", "layers", "quantized", "sequences", "signals", "tensors"]

REFUSED = {
    operator: reason
    for reason, operators in {
        "it is a loop that carries state": "GRU LSTM Loop RNN Scan SequenceMap",
        "it needs a factorization": "Det",
        "it sorts": "TopK",
        "the data decide its size": "NonMaxSuppression NonZero Unique",
        "it is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    }.items()
    for operator in operators.split()
}
