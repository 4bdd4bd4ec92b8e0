"""Section 5.8 of the book."""

import numpy as np
import pytest

from sb3_ac_family import OffPolicyMCPrediction
from sb3_ac_family.maths.importance import log_discounting_aware_weights
from tests.logs.tasks import continuing, play, policies, uniform
from tests.mdp.random_mdps import random_mdp, random_policy


def build(mdp, target, **options):
    return OffPolicyMCPrediction("TabularPolicy", mdp, target_policy=target, **{"discounting_aware": True} | options)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("gamma", [0, 0.6, 1])
def test_against_equations_5_9_and_5_10(gamma, weighted):
    mdp = random_mdp(0)
    target, log = random_policy(0, mdp), play(mdp, uniform(mdp), 60, 0)
    target[0] = [1, 0]
    sums = {"v": np.zeros((2, 4)), "q": np.zeros((2, 4, 2))}
    for _, steps in log.groupby("episode"):
        S, A, R = (steps[name].to_numpy() for name in ("observation", "action", "reward"))
        ρ, T = target[S, A] / 0.5, len(S)
        for t in range(T):
            for table, entry, first in (("v", (S[t],), t), ("q", (S[t], A[t]), t + 1)):
                for h in range(t + 1, T + 1):
                    weight = (1 if h == T else 1 - gamma) * gamma ** (h - t - 1) * ρ[first:h].prod()
                    sums[table][:, *entry] += weight * R[t:h].sum(), weight if weighted else h == T
    model = build(mdp, target, gamma=gamma, weighted=weighted, first_visit=False).learn_from(log)
    for values, (above, below) in ((model.state_values, sums["v"]), (model.q_values, sums["q"])):
        np.testing.assert_allclose(values[:3], above[:3] / below[:3])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("horizon", [2, 60])
def test_it_finds_the_exact_values_in_episodes_that_are_cut(weighted, horizon):
    mdp = continuing(1)
    behavior, target = policies(1, mdp, 0.4)
    log, exact = play(mdp, behavior, 60_000 // horizon, 1, horizon), mdp.evaluate(target, gamma=0.6)
    model = build(mdp, target, gamma=0.6, weighted=weighted).learn_from(log)
    assert (np.abs(model.state_values - exact.state_values) < 3 * model.state_standard_errors).all()
    assert model.state_standard_errors.max() < 0.3
    if horizon == 60:
        plain = build(mdp, target, gamma=0.6, weighted=weighted, discounting_aware=False).learn_from(log)
        assert np.isinf(plain.state_standard_errors).all()


def test_a_thousand_steps_stay_in_range():
    log_weights, _ = log_discounting_aware_weights(np.full(1000, 1e3), np.arange(1000) == 999, 0.5)
    assert log_weights[0] == pytest.approx(np.log(1e3) + 999 * np.log(500), abs=0.01)


def test_it_is_not_per_decision():
    with pytest.raises(ValueError, match="discounting_aware=True and per_decision=True"):
        build(random_mdp(0), None, per_decision=True)
