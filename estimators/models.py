"""Classifiers that scikit-learn fits, kept as bare arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

_FOREST_DEPTH = 20
_FOREST_ROWS = 1024  # at a time, since each walks every tree


def log_odds(chance: np.ndarray) -> np.ndarray:
    return logit(np.clip(chance, 0.005, 0.995))


@dataclass
class Logistic:
    weights: np.ndarray
    bias: float

    @classmethod
    def fit(
        cls, features: np.ndarray, success: np.ndarray, l2: float, standardise: bool = True
    ) -> "Logistic":
        scaler: Any = StandardScaler().fit(features)
        scale = scaler.scale_ if standardise else np.ones(features.shape[1])
        model = LogisticRegression(C=1 / l2, max_iter=2000).fit((features - scaler.mean_) / scale, success)
        weights = model.coef_[0] / scale
        return cls(weights, float(np.ravel(model.intercept_)[0] - weights @ scaler.mean_))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return expit(features @ self.weights + self.bias)


@dataclass
class Forest:
    """All trees' nodes in one table. A leaf is its own child, so every walk can take the same number of steps."""

    roots: np.ndarray  # [trees]
    children: np.ndarray  # [nodes, 2]
    feature: np.ndarray
    threshold: np.ndarray
    chance: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, success: np.ndarray, trees: int) -> "Forest":
        split_features = min(10, features.shape[1])
        forest = RandomForestClassifier(
            trees,
            max_depth=_FOREST_DEPTH,
            max_features=split_features,  # type: ignore
            random_state=0,
            n_jobs=-1,  # type: ignore
        )
        grown = [estimator.tree_ for estimator in forest.fit(features, success).estimators_]
        roots = np.cumsum([0, *(tree.node_count for tree in grown[:-1])])
        children = []
        for root, tree in zip(roots, grown, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
        return cls(
            roots,
            np.concatenate(children).astype(np.int32),
            np.concatenate([tree.feature.clip(min=0) for tree in grown]).astype(np.int32),
            np.concatenate([tree.threshold for tree in grown]),
            np.concatenate([tree.value[:, 0, 1] for tree in grown]),
        )

    def __call__(self, features: np.ndarray) -> np.ndarray:
        chances = []
        # scikit-learn's thresholds lie between float32 values.
        for rows in np.array_split(features.astype(np.float32), -(-len(features) // _FOREST_ROWS)):
            nodes = np.tile(self.roots, (len(rows), 1))
            for _ in range(_FOREST_DEPTH):
                right = np.take_along_axis(rows, self.feature[nodes], axis=1) > self.threshold[nodes]
                nodes = self.children[nodes, right.astype(np.intp)]
            chances.append(self.chance[nodes].mean(axis=1))
        return np.concatenate(chances)
