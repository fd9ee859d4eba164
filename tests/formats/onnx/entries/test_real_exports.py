"""Models as scikit-learn, XGBoost and LightGBM users export them, against those libraries' own predictions."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, ensemble, linear_model, neighbors, pipeline, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer

from ferrule import ort

pytestmark = pytest.mark.filterwarnings("ignore")


def table(seed, rows=400, missing=0.0):
    """Four measurements and a category, and three classes that depend on both."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.standard_normal((rows, 4)), rng.integers(12, size=rows)]).astype(np.float32)
    y = np.digitize(x[:, 0] - x[:, 1] * x[:, 2] + 2 * np.isin(x[:, 4], [1, 4, 5, 10]), [0, 1.5])
    x[:, :4][rng.random((rows, 4)) < missing] = np.nan
    return x, y


def assert_predicts_alike(estimator, exported, x, on_host=("ZipMap",)):
    session = ort.InferenceSession(exported.SerializeToString())
    for rows in (x, x[:1]):
        first, *rest = session.run(None, {session.get_inputs()[0].name: rows})
        if not rest:
            np.testing.assert_allclose(first.ravel(), estimator.predict(rows), atol=1e-4)
            continue
        chances = [list(row.values()) for row in rest[0]] if isinstance(rest[0], list) else rest[0]
        np.testing.assert_allclose(chances, estimator.predict_proba(rows), atol=1e-4)
        assert first.ravel().tolist() == estimator.predict(rows).tolist()
    assert {name.split()[0] for name in session._program.host_ops} <= set(on_host)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(20, random_state=0),
        ensemble.ExtraTreesRegressor(10, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
        linear_model.LogisticRegression(),
        linear_model.Ridge(),
        neighbors.KNeighborsRegressor(3),
        svm.SVC(probability=True, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learn_pipelines(estimator):
    numbers = pipeline.make_pipeline(SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer((numbers, [0, 1, 2, 3]), (preprocessing.OneHotEncoder(), [4]))
    x, y = table(0, missing=0.1)
    whole = pipeline.make_pipeline(columns.set_params(sparse_threshold=0), estimator).fit(x, y)
    assert_predicts_alike(whole, skl2onnx.to_onnx(whole, x[:1], target_opset=18), table(1, 100, missing=0.1)[0])


def test_tf_idf_of_text():
    words = np.random.default_rng(0).choice(["red", "green", "blue", "cat", "dog", "runs", "sits", "fast"], (60, 6))
    texts = np.array([" ".join(row) for row in words], object)
    whole = pipeline.make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression())
    whole.fit(texts, ["cat" in text for text in texts] + np.zeros(60, int))
    exported = skl2onnx.to_onnx(whole, texts[:1].astype(str), target_opset=18)
    strings = ("Reshape", "StringNormalizer", "Tokenizer", "Flatten", "Unsqueeze", "TfIdfVectorizer", "ZipMap")
    assert_predicts_alike(whole, exported, texts, strings)


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library, classes):
    (x, y), inputs = table(0, 1500, missing=0.1), [("x", FloatTensorType([None, 5]))]
    y = np.minimum(y, classes - 1) if classes else y
    if library == "xgboost":
        model = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_estimators=15, n_jobs=1).fit(x, y)
        exported = onnxmltools.convert_xgboost(model, initial_types=inputs)
    else:
        model = (lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor)(n_estimators=15, n_jobs=1, verbose=-1)
        model.fit(x, y, categorical_feature=[4])
        assert "||" in str(model.booster_.dump_model()), "no split is on a set of categories"
        exported = onnxmltools.convert_lightgbm(model, initial_types=inputs)
    assert_predicts_alike(model, exported, table(1, 300, missing=0.1)[0])
