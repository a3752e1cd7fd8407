"""The recipe of docs/tables.md, against scikit-learn's fit on the pooled rows."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from .federation import Federation, site_of, warnings_in
from .test_docs import ROOT, fenced

MEANS, SCALES = np.array([50, 40_000, 0.003, 1e6]), np.array([10, 15_000, 0.001, 2])


def table_of(site):
    """Sites that differ in size, in their features and in what predicts their labels."""
    random = np.random.default_rng(site)
    standard = random.normal(site / 2 - 0.75, 1, (60 * (site + 1), 4))
    labels = random.random(len(standard)) < expit(standard @ [1, -1, site / 3, 0.5] + 1 - site)
    return MEANS + SCALES * standard, labels.astype(float)


@pytest.mark.parametrize("constants", [0, 1], ids=["as they are", "and a constant column"])
def test_the_recipe_gives_the_pooled_fit_in_the_original_units(constants, caplog):
    def widened(context):
        features, labels = table_of(site_of(context))
        return np.c_[features, np.full((len(labels), constants), 0.1)], labels

    names = {"table_of": widened}
    exec("\n".join(text for _, text in fenced(ROOT / "docs/tables.md")), names)
    federation = Federation(names["client"], 4)
    coefficients, intercept = names["regression"](federation, 4)

    features, labels = map(np.concatenate, zip(*map(table_of, range(4)), strict=True))
    pooled = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    pooled.fit(standard := (features - MEANS) / SCALES, labels)
    np.testing.assert_allclose(coefficients[:4], pooled.coef_[0] / SCALES, rtol=1e-3)
    np.testing.assert_allclose(coefficients[4:], 0, atol=1e-9)
    scores = features @ coefficients[:4] + intercept
    np.testing.assert_allclose(scores, pooled.decision_function(standard), atol=2e-3)
    assert [kind for _, kind, _ in federation.sent].count("query") == 4
    assert len(federation.asked(0, "train")) < 40 and not warnings_in(caplog)
