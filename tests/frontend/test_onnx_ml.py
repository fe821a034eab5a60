"""The operators of ai.onnx.ml, beside ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import doccc
from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, imported, onnx_runtime

FEATURES = 4
COMPARISONS = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def rows(missing=False, dtype=np.float32):
    """Few distinct values, so that many lie exactly on thresholds."""
    values = np.array([-1, 0, 0.1, 0.5, 2, np.inf, np.nan] if missing else [-1, 0, 0.1, 0.5, 2], dtype)
    return np.random.default_rng(0).choice(values, (60, FEATURES))


def model_of(operator, x, outputs=1, version=3, **attributes):
    names = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(operator, ["x"], names, domain="ai.onnx.ml", **attributes)
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph([node], "case", [port], list(map(helper.make_empty_tensor_value_info, names)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", version)], ir_version=10)


def check(operator, x, outputs=1, **attributes):
    model = model_of(operator, x, outputs, **attributes)
    assert_same(run(imported(model), [x]), onnx_runtime(model, [x]))


def coefficients(count):
    values = np.random.default_rng(1).normal(size=(FEATURES + 1, count))
    return {"coefficients": values[1:].ravel().tolist(), "intercepts": values[0].tolist()}


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("Scaler", rows(), {"offset": [1.0, 2.0, 3.0, 4.0], "scale": [0.5, 3.0, 1.0, -1.0]}),
        *(("Normalizer", rows(), {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", rows(), {"threshold": 0.1}),
        (
            "Imputer",
            rows(True),
            {"imputed_value_floats": [1.0, 2.0, 3.0, 4.0], "replaced_value_float": np.nan},
        ),
        ("FeatureVectorizer", rows(), {"inputdimensions": [6]}),
        ("OneHotEncoder", rows(dtype=np.int64), {"cats_int64s": [2, -1, 7]}),
        ("LabelEncoder", rows(dtype=np.int64), {"keys_int64s": [2, -1], "values_floats": [0.5, 9.0]}),
        ("LinearRegressor", rows(), {"targets": 2, **coefficients(2)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_and_regressors(operator, x, attributes):
    check(operator, x, **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize(("scores", "labels"), [(3, [7, 5, 9]), (2, [0, 1]), (1, [3, 8])])
def test_linear_classifiers(transform, scores, labels):
    check(
        "LinearClassifier",
        rows(),
        2,
        classlabels_ints=labels,
        post_transform=transform,
        **coefficients(scores),
    )


def forest(role, targets, positive=False, deepest=4):
    """Five random trees with every kind of test, of which the first is a lone leaf."""
    random, nodes, weights = np.random.default_rng(2), [], []

    def grow(tree, depth):
        position, number = len(nodes), sum(node[0] == tree for node in nodes)
        nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
        if depth == 0 or random.random() < 0.15:
            weights.extend(
                (tree, number, n, random.random() / 5 if positive else random.normal()) for n in targets
            )
        else:
            test = (
                f"BRANCH_{random.choice(COMPARISONS)}",
                int(random.integers(FEATURES)),
                random.choice([0, 0.1, 0.5]),
            )
            nodes[position] = (
                tree,
                number,
                *test,
                grow(tree, depth - 1),
                grow(tree, depth - 1),
                int(random.integers(2)),
            )
        return number

    for tree in range(5):
        grow(tree, tree * deepest // 4)
    fields = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    names = [f"nodes_{name}" for name in fields.split()] + [
        f"{role}_{n}" for n in ("treeids", "nodeids", "ids", "weights")
    ]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return {name: list(column) for name, column in zip(names, columns, strict=True)}


@pytest.mark.parametrize(
    ("function", "deepest"), [("SUM", 2), ("SUM", 8), ("AVERAGE", 4), ("MIN", 4), ("MAX", 4)]
)
@pytest.mark.parametrize("x", [rows(True), rows(True, np.float64)], ids=lambda x: x.dtype.name)
def test_tree_regressors(function, deepest, x):
    attributes = {"n_targets": 2, "aggregate_function": function, "base_values": [1.0, -2.0]}
    check("TreeEnsembleRegressor", x, **attributes, **forest("target", [0, 1], deepest=deepest))


@pytest.mark.parametrize(
    ("labels", "scored", "positive", "attributes"),
    [
        ([4, 2, 6], [0, 1, 2], True, {}),
        ([4, 2, 6], [0, 1, 2], False, {"post_transform": "SOFTMAX", "base_values": [0.5, 0.0, 0.1]}),
        ([0, 1], [0], True, {}),
        ([0, 1], [0], False, {"post_transform": "LOGISTIC", "base_values": [0.3]}),
    ],
)
def test_tree_classifiers(labels, scored, positive, attributes):
    trees = forest("class", scored, positive)
    check("TreeEnsembleClassifier", rows(True), 2, classlabels_int64s=labels, **attributes, **trees)


def test_the_newer_ensemble_tests_membership():
    def tensor(values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    check(
        "TreeEnsemble",
        rows(True),
        version=5,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=tensor([6, 1, 6], np.uint8),
        nodes_featureids=[0, 1, 2],
        nodes_splits=tensor([0, 0.5, 0]),
        nodes_trueleafs=[0, 1, 1],
        nodes_truenodeids=[1, 0, 3],
        nodes_falseleafs=[1, 1, 1],
        nodes_falsenodeids=[2, 1, 4],
        nodes_missing_value_tracks_true=[1, 0, 0],
        membership_values=tensor([2, 3, 1, np.nan, 2, np.nan]),
        leaf_targetids=[0, 1, 0, 1, 0],
        leaf_weights=tensor([1, 10, 100, 1000, 0.5]),
    )


@pytest.mark.parametrize("targets", [[0], [0, 1, 2]])
def test_a_cpu_library_descends_one_level_at_a_time(targets, tmp_path):
    x = np.tile(rows(True), (100, 1))
    model = model_of(
        "TreeEnsembleRegressor", x, n_targets=len(targets), **forest("target", targets, deepest=8)
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    library = doccc.compile(model, dims={"n": (1, len(x))}, dump=tmp_path)

    assert "for level in serial(" in next(tmp_path.glob("*schedule*.ir")).read_text()
    for count in (1, len(x) - 1):
        assert_same([library(x[:count])], onnx_runtime(model, [x[:count]]))


def test_a_library_walks_trees_and_drops_a_zip_map(target):
    x, trees = rows(True), forest("class", [0, 1, 2], True)
    model = model_of("TreeEnsembleClassifier", x, 2, classlabels_int64s=[4, 2, 6], **trees)
    expected = onnx_runtime(model, [x])
    zip_map = helper.make_node("ZipMap", ["y1"], ["named"], domain="ai.onnx.ml", classlabels_int64s=[4, 2, 6])
    model.graph.node.append(zip_map)
    model.graph.output[1].name = "named"
    library = doccc.compile(model, target=target)
    assert_same(library(x), expected)
    assert any("ZipMap is dropped" in remark["message"] for remark in library.report["remarks"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classlabels_strings": ["a", "b"]}, "encode them as integers"),
        ({"nodes_featureids": 9}, "reads feature 9 of 4"),
        ({"nodes_truenodeids": 0}, "cycle"),
        ({"nodes_falsenodeids": 999}, "which it lacks"),
    ],
)
def test_bad_ensembles_are_refused(change, message):
    trees = forest("class", [0]) | {"classlabels_int64s": [0, 1]}
    trees |= {
        key: value if isinstance(value, list) else [value] * len(trees[key]) for key, value in change.items()
    }
    with pytest.raises(InputError, match=message):
        imported(model_of("TreeEnsembleClassifier", rows(), 2, **trees))
