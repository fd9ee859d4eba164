"""ai.onnx.ml and the string ops, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from support.models import floats
from support.onnx_ops.agreement import assert_agrees, on_each_device, run
from support.onnx_ops.machine_learning import TIES, X, labels, one_node, trees

from ferrule.errors import ModelError, RunError, ShapeError, UnsupportedError

WORDS = np.array([["b", "z", "a"], ["a", "a", "c"]], object)
TEXTS = np.array(["One, two  and é three", "", "a b"], object)


def agrees(op, x, device="reference", outputs=1, **attributes):
    assert_agrees(one_node(op, x, outputs, **attributes), device, {"x": x}, tolerance=1e-4)


def numbers(count, seed=1):
    return floats(count, seed=seed).tolist()


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tree_regressors(aggregate, dtype):
    for forest in (trees("target", [0, 1]) | {"n_targets": 2}, trees("target", [0]) | {"base_values": [2.0]}):
        attributes = {"n_targets": 1, "aggregate_function": aggregate} | forest
        agrees("TreeEnsembleRegressor", np.tile(TIES, (400, 1)).astype(dtype), **attributes)


@on_each_device
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize(
    ("classes", "signed", "base"), [(2, True, [0.1]), (2, False, None), (3, True, [0.1, 0.2, 0.0])]
)
def test_tree_classifiers(device, transform, classes, signed, base):
    forest = trees("class", [0] if classes == 2 else [0, 1, 2], signed) | labels(classes, "int64s")
    agrees("TreeEnsembleClassifier", TIES, device, 2, post_transform=transform, base_values=base, **forest)


def test_faulty_trees_are_refused():
    forest = trees("target", [0]) | {"n_targets": 1}
    for change, error, words in [
        ({"nodes_truenodeids": [1] * len(forest["nodes_modes"])}, ModelError, "cycle"),
        ({"nodes_truenodeids": [99] * len(forest["nodes_modes"])}, ShapeError, "does not have"),
        ({"nodes_featureids": [4] * len(forest["nodes_modes"])}, ShapeError, "reads 5 features"),
        ({"nodes_values": [0.0]}, ShapeError, "differ in length"),
    ]:
        with pytest.raises(error, match=words):
            run(one_node("TreeEnsembleRegressor", X, **forest | change), x=X)


@on_each_device
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_linear_models(device, transform, rows, classes):
    weights = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows), "post_transform": transform}
    agrees("LinearClassifier", X, device, 2, **weights, **labels(classes))
    agrees("LinearRegressor", X, device, targets=rows, **weights)


def test_probit():
    agrees("LinearRegressor", np.float32([[0.01], [0.3], [0.9]]), coefficients=[1.0], post_transform="PROBIT")


@on_each_device
@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 3])
def test_support_vector_machines(device, kernel, classes):
    counts, pairs = [2, 3, 1][:classes], classes * (classes - 1) // 2
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(4 * sum(counts))}
    voting = {"vectors_per_class": counts, "coefficients": numbers((classes - 1) * sum(counts)), "rho": numbers(pairs)}
    for odds in ({}, {"prob_a": numbers(pairs, 2), "prob_b": numbers(pairs, 3)}):
        agrees("SVMClassifier", X, device, 2, **shared, **voting, **odds, **labels(classes))
    summing = {"n_supports": sum(counts), "coefficients": numbers(sum(counts)), "rho": [0.2], "one_class": classes - 2}
    agrees("SVMRegressor", X, device, **shared, **summing)


COUNTING = {"domain": "", "opset": 20, "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
POOL = {"pool_strings": list("abbaac"), "ngram_counts": [0, 2], "ngram_indexes": [3, 0, 2, 1], "weights": numbers(4)}
TOKENS = {"domain": "com.microsoft", "opset": 1, "pad_value": "#"}


@on_each_device
@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("Scaler", X.astype(np.float64), {"offset": numbers(4), "scale": numbers(4, 2)}),
        ("Binarizer", X, {"threshold": 0.5}),
        ("Imputer", TIES, {"imputed_value_floats": numbers(4), "replaced_value_float": np.nan}),
        ("Imputer", X.astype(np.int64), {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
        *(("Normalizer", np.trunc(X), {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        *(("FeatureVectorizer", X, {"inputdimensions": [size]}) for size in (3, 6)),
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", X, {"cats_int64s": [1, -1]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
        ("LabelEncoder", X.astype(np.int64), {"opset": 1, "classes_strings": ["a", "b"]}),
        ("LabelEncoder", TIES, {"opset": 4, "keys_floats": [np.nan, 0.5], "values_strings": ["none", "half"]}),
        ("ZipMap", X[:, :3], labels(3)),
        ("ZipMap", X[:, :2], labels(2, "int64s")),
        *(("TfIdfVectorizer", WORDS, {"mode": mode, **COUNTING, **POOL}) for mode in ("TF", "IDF", "TFIDF")),
        ("Tokenizer", TEXTS, {"tokenexp": r"\w+", "mark": 0, "mincharnum": 2, **TOKENS}),
        ("Tokenizer", TEXTS, {"separators": [" ", ","], "mark": 1, "mincharnum": 1, **TOKENS}),
        ("Tokenizer", TEXTS, {"separators": [""], "mark": 0, "mincharnum": 1, **TOKENS}),
        ("StringSplit", TEXTS, {"domain": "", "opset": 20, "outputs": 2, "delimiter": " ", "maxsplit": 2}),
        ("StringSplit", TEXTS + " ", {"domain": "", "opset": 20, "outputs": 2}),
        ("RegexFullMatch", TEXTS, {"domain": "", "opset": 20, "pattern": r"[\w ,]*"}),
    ],
)
def test_features_and_text(device, op, x, attributes):
    agrees(op, x, device, **attributes)


@on_each_device
def test_maps(device):
    type = helper.make_map_type_proto(helper.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    for op, attributes in [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 1]}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 5}),
    ]:
        assert_agrees(one_node(op, None, type=type, **attributes), device, {"x": {3: 1.5, 1: -2.25}})


def test_what_cannot_be_answered_is_refused():
    with pytest.raises(RunError, match="none of its categories is 'z'"):
        run(one_node("OneHotEncoder", WORDS, cats_strings=["a", "b", "c"], zeros=0), x=WORDS)
    for pattern in ("[[:alpha:]]+", r"\pL"):
        with pytest.raises(UnsupportedError, match="pattern"):
            run(one_node("RegexFullMatch", WORDS, domain="", opset=20, pattern=pattern), x=WORDS)
