import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import calibrant
from tests.sources.cases import RULES, Job

FEATURES = ["size", "weight", "colour"]


def animals(count, seed):
    """With a categorical column, and some missing numbers."""
    random = np.random.RandomState(seed)
    kind = random.randint(3, size=count)
    colours = np.where(random.rand(count) < 0.5, kind, random.randint(3, size=count))
    return pd.DataFrame(
        {
            "size": kind + random.normal(size=count),
            "weight": np.where(random.rand(count) < 0.1, np.nan, (kind == 1) + random.normal(size=count)),
            "colour": pd.Categorical.from_codes(colours, ["red", "black", "white"]),
            "label": np.array(["cow", "ant", "bee"])[kind],
        }
    )


def fitted(last=None, seed=9):
    columns = make_column_transformer((SimpleImputer(), ["size", "weight"]), (OneHotEncoder(), ["colour"]))
    train = animals(150, seed)
    return make_pipeline(columns, LogisticRegression() if last is None else last).fit(
        train[FEATURES], train["label"]
    )


def estimator(folder):
    model, test = fitted(), animals(60, 1)
    result = calibrant.compare(model, val=animals(300, 0), test=test, methods="vector", **RULES)
    return Job(result, test, load={"model": model}, exports=False)


CASES = {"estimator-source": estimator}
