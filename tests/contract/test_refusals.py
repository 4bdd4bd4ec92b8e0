"""Clear refusals."""

import inspect

import numpy as np
import pytest
from gymnasium import spaces

from tests.contract.case import for_cases
from tests.probes import Probe

BAD_VALUES = {
    "gamma": [-0.1, 1.5, float("nan"), "0.9", None],
    "gae_lambda": [-0.1, 1.5],
    "exploration_initial_eps": [1.5],
    "exploration_final_eps": [-0.1],
    "n_steps": [0, 2.5],
    "batch_size": [0],
    "learning_rate": [-1.0, float("inf"), "fast"],
    "ent_coef": [float("nan")],
    "seed": [-1],
}


@for_cases()
def test_bad_hyperparameters_are_named_at_construction_and_at_load(case, tmp_path):
    case.model().save(tmp_path / "model")
    for name in BAD_VALUES.keys() & {"seed", *inspect.signature(case.algorithm).parameters}:
        for value in BAD_VALUES[name]:
            message = f"{name}.*{value}"
            with pytest.raises(ValueError, match=message):
                case.model(**{name: value})
            with pytest.raises(ValueError, match=message):
                case.algorithm.load(tmp_path / "model", **{name: value})
    with pytest.raises(ValueError, match="gamma"):
        case.algorithm.load(tmp_path / "model", custom_objects={"gamma": 2})


@for_cases()
def test_an_unknown_keyword_is_named_with_the_nearest(case, tmp_path):
    with pytest.raises(TypeError, match=r"'gama'.*'gamma'"):
        case.model(gama=0.9)
    case.model().save(tmp_path / "model")
    with pytest.raises(TypeError, match=r"'gama'.*'gamma'"):
        case.algorithm.load(tmp_path / "model", gama=0.9)


@for_cases()
def test_budgets(case):
    model = case.model(gamma=np.float32(0.5), seed=np.int64(1))
    for budget in (-1, 0, float("nan"), -float("inf"), "100"):
        with pytest.raises(ValueError, match="total_timesteps"):
            model.learn(budget)
    assert model.learn(1e2).num_timesteps >= 100
    assert model.learn(np.int64(40)).num_timesteps >= 40
    assert model.gamma == 0.5


@for_cases()
def test_spaces_that_no_algorithm_serves(case):
    for actions in (spaces.Text(3), spaces.Tuple([spaces.Sequence(spaces.Discrete(2))])):
        with pytest.raises(AssertionError, match=type(actions).__name__):
            case.model(Probe(action_space=actions))
    with pytest.raises(ValueError, match="Text"):
        case.model(case.env(spaces.Text(3)))


@for_cases()
def test_learning_needs_an_env(case, tmp_path):
    case.model().save(tmp_path / "model")
    with pytest.raises(ValueError, match="set_env"):
        case.algorithm.load(tmp_path / "model").learn(10)


@for_cases(lambda case: case.has_networks)
def test_gsde_works_or_is_refused_by_name(case):
    env = case.env(action_space=spaces.Box(-1, 1, (2,)))
    if "use_sde" in inspect.signature(case.algorithm).parameters:
        model = case.model(env, use_sde=True).learn(64)
        assert model.policy.log_std.dim() == 2
    else:
        with pytest.raises(TypeError, match="use_sde"):
            case.model(env, use_sde=True)
