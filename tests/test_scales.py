"""The warning about features of very different scales."""

import numpy as np
import pytest
from sklearn import datasets

from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from .fedavg import fedavg_app
from .federation import Federation, train, warnings_in


@pytest.fixture
def warnings_of(caplog):
    """What one round of least squares on these sites' rows says about scales."""

    def run(tables, transposed=False, extra=None):
        def fit(site, _, arrays):
            (features, targets), (weights, bias, *rest) = tables[site], arrays
            errors = features @ (weights.T if transposed else weights) + bias - targets
            gradient = features.T @ errors / len(errors)
            gradients = [gradient.T if transposed else gradient, errors.mean(0), *rest]
            steps = zip(start, arrays, correct_gradients(gradients), strict=True)
            return {name: array - 1e-6 * step for name, array, step in steps}, len(errors)

        weights = np.zeros((tables[0][0].shape[1], outputs := tables[0][1].shape[1]))
        start = {"weights": weights.T if transposed else weights, "bias": np.zeros(outputs)}
        start |= extra or {}
        caplog.clear()
        train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), len(tables)), start, 1)
        return [text for text in warnings_in(caplog) if "different scales" in text]

    return run


def split(name, order, scale=lambda features: features):
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    rows = (
        labels.argsort() if order == "sorted" else np.random.default_rng(0).permutation(len(labels))
    )
    targets = np.eye(labels.max() + 1)[labels]
    return [(scale(features)[part], targets[part]) for part in np.array_split(rows, 4)]


def standardised(features):
    return (features - features.mean(0)) / np.where(features.std(0), features.std(0), 1)


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
@pytest.mark.parametrize("transposed", [False, True])
def test_raw_features_are_named_and_standardised_ones_are_not(order, transposed, warnings_of):
    for name, largest in ("wine", 12), ("breast_cancer", 23):  # proline, and the worst area
        (warning,) = warnings_of(split(name, order), transposed)
        assert f"feature {largest} " in warning
        assert not warnings_of(split(name, order, standardised), transposed)
    assert not warnings_of(split("digits", order), transposed)  # some pixels are always blank


@pytest.mark.parametrize("slopes", [(5, 5, 5), (-5, 0, 5)], ids=["alike", "differing"])
def test_one_strong_feature_among_useless_ones_is_no_alarm(slopes, warnings_of):
    tables = np.random.default_rng(0).normal(size=(3, 50_000, 12))
    assert not warnings_of([(x, k * x[:, :1]) for x, k in zip(tables, slopes, strict=True)])


def test_many_outputs_of_different_scales_are_no_alarm(warnings_of):
    tables = np.random.default_rng(0).normal(size=(4, 100, 12))
    assert not warnings_of([(x[:, :4], x[:, 4:] * 10.0 ** np.arange(8)) for x in tables])


def test_a_network_gets_no_warning(warnings_of):
    assert not warnings_of(split("wine", "sorted"), extra={"second": np.ones((2, 2))})
