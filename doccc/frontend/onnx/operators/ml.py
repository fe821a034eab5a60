"""The numeric operators of `ai.onnx.ml`, which scikit-learn's pipelines export: scalers and linear models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import checks, contractions, indexing, reductions, scalar, special, views
from doccc.frontend.sizes import fixed, require, text
from doccc.ir.expr import cast, where
from doccc.ir.operations import Op
from doccc.ir.types import DType

DOMAIN = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of their codes
_NO_STRINGS = "strings are not supported; encode them as integers before fitting, as a LabelEncoder does"


def as_rows(x: Tensor) -> Tensor:
    """A vector is one row of features."""
    require(x.rank in (1, 2), f"it needs rows of features, not {text(x.shape)}")
    return x if x.rank == 2 else views.unsqueeze(x, [0])


def post_transformed(kind: str, scores: Tensor) -> Tensor:
    if kind == "LOGISTIC":
        return pointwise(scalar.sigmoid, scores)
    if kind == "PROBIT":
        return pointwise(lambda p: special.erfinv(2 * p - 1) * math.sqrt(2), scores)
    if kind == "SOFTMAX_ZERO":  # A score of zero stays zero.
        scores = pointwise(
            lambda score: where(scalar.less(1e-7, scalar.absolute(score)), score, -math.inf), scores
        )
    return scores if kind == "NONE" else reductions.softmax(scores, [1], safe=True)


def post_transform(node: Node) -> str:
    return node.choice("post_transform", *TRANSFORMS)


def for_two_classes(second: Tensor, is_probability: bool) -> Tensor:
    """Both classes' scores from the second one's, which is a probability or else a margin."""
    return views.concat([pointwise(lambda score: int(is_probability) - score, second), second], 1)


def labels_of(node: Node, attribute: str) -> Tensor:
    require(not node.get("classlabels_strings"), _NO_STRINGS)
    return node.graph.constant(node.get(attribute) or [0, 1], DType.I64)


def best_labels(labels: Tensor, scores: Tensor) -> Tensor:
    return indexing.take(labels, reductions.arg_extreme(Op.MAX, scores, 1, keep=False), 0)


def _floats(node: Node, attribute: str, otherwise: Sequence[float] = ()) -> Tensor:
    return node.graph.constant(node.get(attribute) or otherwise, DType.F32)


@translates(f"{DOMAIN}.Scaler")
def _scaler(node: Node, x: Tensor) -> Tensor:
    wide = DType.F64 if x.dtype is DType.F64 else DType.F32
    offset, scale = _floats(node, "offset", [0]).to(wide), _floats(node, "scale", [1]).to(wide)
    return ((x.to(wide) - offset) * scale).to(DType.F32)


@translates(f"{DOMAIN}.Normalizer")
def _normalizer(node: Node, x: Tensor) -> Tensor:
    kind, x = node.choice("norm", "MAX", "L1", "L2"), x.to(DType.F32)
    norms = reductions.reduce(Op.MAX, x, [-1]) if kind == "MAX" else reductions.norm(x, int(kind[1]), [-1])
    return pointwise(lambda value, norm: where(scalar.equal(norm, 0), value, value / norm), x, norms)


@translates(f"{DOMAIN}.Binarizer")
def _binarizer(node: Node, x: Tensor) -> Tensor:
    return pointwise(scalar.less, node.get("threshold"), x.to(DType.F64)).to(x.dtype)


@translates(f"{DOMAIN}.Imputer")
def _imputer(node: Node, x: Tensor) -> Tensor:
    kind = "float" if x.dtype.is_float else "int64"
    fills, marker = node.get(f"imputed_value_{kind}s"), node.get(f"replaced_value_{kind}")
    require(fills, f"it has no imputed_value_{kind}s")
    is_missing = pointwise(scalar.is_nan, x) if math.isnan(marker) else pointwise(scalar.equal, x, marker)
    return pointwise(where, is_missing, node.graph.constant(fills, x.dtype), x)


@translates(f"{DOMAIN}.ArrayFeatureExtractor")
def _array_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return indexing.take(x if x.rank > 1 else as_rows(x), views.flatten(indices), -1)


@translates(f"{DOMAIN}.FeatureVectorizer")
def _feature_vectorizer(node: Node, *parts: Tensor) -> Tensor:
    widths = node.get("inputdimensions") or []
    require(len(widths) == len(parts), "inputdimensions must have a size for each input")
    rows = [(views.flatten(x, 1) if x.rank > 1 else as_rows(x)).to(DType.F32) for x in parts]
    return views.concat(
        [views.pad(x, [0, 0], [0, n - x.shape[1]]) for x, n in zip(rows, widths, strict=True)], 1
    )


@translates(f"{DOMAIN}.OneHotEncoder")
def _one_hot_encoder(node: Node, x: Tensor) -> Tensor:
    require(node.get("cats_int64s"), _NO_STRINGS)
    categories = node.graph.constant(node.get("cats_int64s"), DType.I64)
    hot = pointwise(scalar.equal, views.unsqueeze(x.to(DType.I64), [-1]), categories)
    if not node.get("zeros"):
        checks.check(reductions.reduce(Op.MAX, hot, [-1]), "a value is none of its categories")
    return hot.to(DType.F32)


@translates(f"{DOMAIN}.LabelEncoder")
def _label_encoder(node: Node, x: Tensor) -> Tensor:
    def listed(role: str) -> Any:
        lists = (node.get(f"{role}_{kind}") for kind in ("tensor", "int64s", "floats"))
        found = next((each for each in lists if each is not None), None)
        require(found is not None, _NO_STRINGS)
        return np.array(found, np.float32 if node.get(f"{role}_floats") else None)

    keys, values = node.graph.constant(listed("keys")).to(x.dtype), listed("values")
    default = node.get(
        "default_tensor", node.get("default_float" if values.dtype.kind == "f" else "default_int64")
    )
    table = node.graph.constant(np.append(values, default).astype(values.dtype))

    def place(value: Any, key: Any, position: Any) -> Any:
        is_same = scalar.either(
            scalar.equal(value, key), scalar.both(scalar.is_nan(value), scalar.is_nan(key))
        )
        return where(is_same, position, len(values))

    places = pointwise(place, views.unsqueeze(x, [-1]), keys, indexing.iota(x, keys.shape[0]))
    return indexing.take(table, reductions.reduce(Op.MIN, places, [-1], keep=False), 0)


def _linear_scores(node: Node, x: Tensor) -> Tensor:
    x = as_rows(x).to(DType.F32)
    weight = views.reshape(_floats(node, "coefficients"), [-1, fixed(x.shape[1])])
    return contractions.linear(x, weight, _floats(node, "intercepts", [0]))


@translates(f"{DOMAIN}.LinearRegressor")
def _linear_regressor(node: Node, x: Tensor) -> Tensor:
    return post_transformed(post_transform(node), _linear_scores(node, x))


@translates(f"{DOMAIN}.LinearClassifier")
def _linear_classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    scores, labels, kind = _linear_scores(node, x), labels_of(node, "classlabels_ints"), post_transform(node)
    if scores.shape[1] != 1:
        return best_labels(labels, scores), post_transformed(kind, scores)
    is_second = pointwise(lambda score: cast(scalar.less(0, score), DType.I64), views.select(scores, 1, 0))
    if len(node.get("classlabels_ints", ())) == 2:
        scores = for_two_classes(scores, is_probability=kind != "LOGISTIC")
        kind = kind if kind == "LOGISTIC" else "NONE"
    return indexing.take(labels, is_second, 0), post_transformed(kind, scores)


@translates(f"{DOMAIN}.ZipMap")
def _zip_map(node: Node, x: Tensor) -> Tensor:
    labels = node.get("classlabels_int64s") or [
        label.decode() for label in node.get("classlabels_strings", ())
    ]
    node.graph.remark(f"ZipMap is dropped: its output is an array, with a column for each of {list(labels)}")
    return x
