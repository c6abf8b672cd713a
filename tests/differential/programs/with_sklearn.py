"""Programs that use scikit-learn."""

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

from tests.differential.runner import main
from tests.differential.table import Blocks, Items, program

X = np.random.default_rng(0).random((40, 3))
Y = (X.sum(axis=1) > 1.5).astype(int)


class Shift(TransformerMixin, BaseEstimator):
    def __init__(self, by=1):
        self.by = by

    def fit(self, x, y=None):
        self.low_ = x.min(axis=0)
        return self

    def transform(self, x):
        return x - self.low_ + self.by


@program
def pipeline_with_the_programs_own_steps():
    pipeline = make_pipeline(Shift(), FunctionTransformer(lambda x: np.log(x)), Ridge())
    return Items(
        lambda by: clone(pipeline).set_params(shift__by=by).fit(X, Y).named_steps,
        [1, 2],
        then=lambda steps: (steps.shift, make_pipeline(*steps.values()).predict(X).round(9)),
    )


@program
def clones_of_a_seeded_estimator():
    tree = DecisionTreeClassifier(splitter="random", random_state=np.random.RandomState(0))
    return Items(lambda rows: clone(tree).fit(X[:rows], Y[:rows]).predict(X), [20, 30])


@program
def fit_that_does_not_converge():
    return Items(lambda model: model.fit(X, Y).n_iter_, [LogisticRegression(max_iter=1)])


@program
def prediction_before_fitting():
    return Items(Ridge().predict, [X], raises=True)


@program
def prediction_in_blocks():
    tree = DecisionTreeClassifier(random_state=np.random.RandomState(0)).fit(X, Y)
    return Blocks(tree.predict_proba, [X], {"block_size": 9})


if __name__ == "__main__":
    main()
