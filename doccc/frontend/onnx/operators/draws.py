"""The random operators."""

from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import draws, reductions
from doccc.frontend.sizes import Shape, require, text
from doccc.ir.types import DType


def _result_type(node: Node, default: DType) -> DType:
    if node.get("seed") is not None:
        node.graph.remark("its `seed` attribute is not used: give the call a seed instead")
    return element_type(node.get("dtype")) if node.get("dtype") else default


def _float_tensor(node: Node, like: Tensor | None) -> tuple[Shape, DType]:
    dtype = _result_type(node, like.dtype if like else DType.F32)
    require(dtype.is_float and not dtype.is_float8, f"it cannot draw values of the type {dtype}")
    return like.shape if like else tuple(node.get("shape")), dtype


@translates("RandomUniform", "RandomUniformLike")
def _uniform(node: Node, like: Tensor | None = None) -> Tensor:
    return draws.uniform(node.graph, *_float_tensor(node, like), node.get("low"), node.get("high"))


@translates("RandomNormal", "RandomNormalLike")
def _normal(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = _float_tensor(node, like)
    scale, mean = float(node.get("scale")), float(node.get("mean"))
    return (draws.normal(node.graph, shape, dtype) * scale + mean).to(dtype)


@translates("Bernoulli")
def _bernoulli(node: Node, probabilities: Tensor) -> Tensor:
    return draws.bernoulli(probabilities).to(_result_type(node, probabilities.dtype))


@translates("Multinomial")
def _multinomial(node: Node, logits: Tensor) -> Tensor:
    require(logits.rank == 2, f"it needs a row of classes for each sample, not {text(logits.shape)}")
    drawn = draws.with_replacement(reductions.softmax(logits.widened(), [1]), node.get("sample_size"))
    return drawn.to(_result_type(node, DType.I32))
