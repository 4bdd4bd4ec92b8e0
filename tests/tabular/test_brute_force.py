"""Values and standard errors against a plain computation from the steps that a callback has recorded."""

import numpy as np
import pytest

from sb3_ac_family.envs import FiniteMDPVecEnv
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import Recorder
from tests.tabular.coverage import ESTIMATORS
from tests.tabular.tasks import build

GAMMA, N_STATES = 0.9, 4


def step_of(callback):
    """The state, the action, the reward, whether the episode ends, and the state at which it is cut."""
    seen = callback.locals
    info = seen["infos"][0]
    cut_at = info["terminal_observation"] if info.get("TimeLimit.truncated") else None
    return callback.model._last_obs[0], seen["actions"][0], seen["rewards"][0], seen["dones"][0], cut_at


def samples(steps, policy, estimator, first_visit, table):
    """In the order of the updates: the entry, the episode, the weight, and the return as a row (r, *P)."""
    ends = np.flatnonzero([step[3] for step in steps]) + 1
    for number, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
        episode, W, G = steps[start:end], 1.0, np.zeros(1 + N_STATES)
        entries = [state if table == "v" else 2 * state + action for state, action, *_ in episode]
        if episode[-1][4] is not None:
            G[1 + episode[-1][4]] = 1
        for t, (state, action, reward, *_) in reversed(list(enumerate(episode))):
            ratio = 1 if estimator == "on-policy" else policy[state, action] / 0.5
            G = GAMMA * G + reward * np.eye(1 + N_STATES)[0]
            for_q = W, G
            W, G = (W, ratio * G) if estimator == "per-decision" else (ratio * W, G)
            weight, row = for_q if table == "q" else (W, G)
            if not (first_visit and entries[t] in entries[:t]):
                yield entries[t], number, *((1, weight * row) if estimator == "ordinary" else (weight, row))


def shares_by_episode(visits, size, step_size, weighted):
    """Each episode's share of each entry, and of its row (r, *P), by applying the rule one return at a time."""
    x, rows = np.zeros((size, visits[-1][1] + 1)), np.zeros((size, visits[-1][1] + 1, 1 + N_STATES))
    counts, masses = np.zeros(size), np.full(size, 0.0 if weighted else 1.0)
    for entry, episode, weight, row in visits:
        counts[entry] += 1
        masses[entry] += step_size(counts[entry]) * (weight - masses[entry])
        step = step_size(counts[entry]) * weight / masses[entry]
        x[entry] *= 1 - step
        rows[entry] *= 1 - step
        x[entry, episode] += step
        rows[entry, episode] += step * row
    return x, rows


def worth(model, steps, policy, estimator, first_visit, table, size, step_size):
    """How many episodes of the target policy each entry of an unweighted average is worth."""
    visits = list(samples(steps, policy, "weighted", first_visit, table))
    if estimator == "ordinary":
        return 1 / (shares_by_episode(visits, size, step_size, True)[0] ** 2).sum(axis=1).clip(1e-9)
    counts = np.bincount([visit[0] for visit in visits], minlength=size).clip(1)
    squared_weight = model.Q.transitions.weight_moments(policy, np.full_like(policy, 0.5), 2, GAMMA)[table]
    return np.minimum(counts, 2 / step_size(counts)) / squared_weight


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("first_visit", "options", "step_size"),
    [
        (True, {}, lambda n: 1 / n),
        (False, {}, lambda n: 1 / n),
        (False, {"step_exponent": 0.8}, lambda n: n**-0.8),
        (True, {"learning_rate": 0.03}, lambda n: 0.03),
    ],
    ids=["first", "every", "1/n^0.8", "constant"],
)
def test_values_and_errors_with_tails(estimator, first_visit, options, step_size):
    mdp = random_mdp(1, time_limit=3)
    policy, recorder, (algorithm, kind) = random_policy(1, mdp), Recorder(step_of), ESTIMATORS[estimator]
    options = options | kind | {"target_policy": policy, "gamma": GAMMA, "first_visit": first_visit}
    model = build(algorithm, FiniteMDPVecEnv(mdp, 1), every=100, **options).learn(2000, recorder)

    tables = {
        name: shares_by_episode(
            list(samples(recorder.seen, policy, estimator, first_visit, name)), size, step_size, estimator == "weighted"
        )
        for name, size in (("v", N_STATES), ("q", 2 * N_STATES))
    }
    means = {name: rows.sum(axis=1) for name, (_, rows) in tables.items()}
    inverse = np.linalg.inv(np.eye(N_STATES) - means["v"][:, 1:])
    completion = np.append(1, inverse @ means["v"][:, 0])
    own = {}
    for name, (x, rows) in tables.items():
        e = rows @ completion - x * (means[name] @ completion)[:, None]
        squares, cubes = (e**2).sum(axis=1), (e**3).sum(axis=1)
        own[name] = np.sqrt((squares + 2 * (cubes / squares.clip(1e-300)) ** 2) / (1 - (x**2).sum(axis=1)))
        if estimator in ("ordinary", "per-decision"):
            n = worth(model, recorder.seen, policy, estimator, first_visit, name, len(x), step_size)
            own[name] *= np.sqrt(1 + 8 / n)
    errors = {name: own[name] + means[name][:, 1:] @ inverse @ own["v"] for name in own}

    assert means["v"][:-1, 1:].sum(axis=1).min() > 0.05
    assert model.state_values == pytest.approx(means["v"] @ completion)
    assert model.q_values.ravel() == pytest.approx(means["q"] @ completion)
    assert model.state_standard_errors == pytest.approx([*errors["v"][:-1], np.inf])
    assert model.q_standard_errors.ravel() == pytest.approx([*errors["q"][:-2], np.inf, np.inf])
