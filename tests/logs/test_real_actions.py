"""Judging a Gaussian policy from a log with densities."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_ac_family import NPG, RecordLog, evaluate_logged
from tests.logs.real_actions import ACTIONS, GAIN, STD, coverage, logged
from tests.networks import randomize
from tests.probes import Probe


def test_the_estimates_are_the_textbooks_with_a_mass_at_each_bound():
    actions, rewards, behavior = [0.2, 1.0, -1.0, 1.5], np.array([1.0, 2.0, 3.0, 4.0]), np.array([0.5, 0.2, 0.1, 0.4])
    log = pd.DataFrame(
        {"episode": [0, 0, 1, 1], "observation": 0, "action": actions, "reward": rewards, "probability": behavior}
    )
    target = stats.norm(0.1, 0.8)
    ratios = np.array([target.pdf(0.2), target.sf(1), target.cdf(-1), target.pdf(1.5)]) / behavior
    weights = ratios.reshape(2, 2).cumprod(1)
    whole = weights[:, 1] @ [3, 7]
    found = evaluate_logged(log, lambda _: (0.1, 0.8), action_space=ACTIONS)["value"]
    wanted = {
        "ordinary": whole / 2,
        "weighted": whole / weights[:, 1].sum(),
        "per_decision": weights.ravel() @ rewards / 2,
    }
    assert found.to_dict() == pytest.approx(wanted)


@pytest.mark.parametrize("clipped", [True, False])
def test_intervals_cover_or_are_infinite(clipped):
    covered, finite = coverage(range(40), 5, 0.8, 0.4, clipped)
    assert covered.min() >= 0.9
    assert finite.min() >= 0.9
    assert not coverage(range(5), 20, 0.9, 0.3, clipped)[1].any()


def test_plain_densities_at_clipped_actions_give_no_interval():
    log = logged(0, 5)
    log["probability"] = stats.norm.pdf(log["action"], GAIN * log["observation"], STD)
    result = evaluate_logged(log, lambda state: (GAIN * state, STD), action_space=ACTIONS)
    assert "the probabilities are not the behaviour policy's" in result.attrs["why_infinite"]["weighted"]


@pytest.mark.parametrize("kind", [NPG, PPO])
def test_a_recorded_run_has_the_densities_of_its_policy_also_from_a_file(kind, tmp_path):
    env = Probe(spaces.Box(-1, 1, (2,)), spaces.Box(np.float32([-0.7, 0]), np.float32([0.3, 9])))
    model = kind("MlpPolicy", env, n_steps=512, seed=0)
    randomize(model.policy, 0.1)
    model.learn(512, [recorder := RecordLog(), stop_at(400)])
    recorder.finished.to_csv(tmp_path / "log.csv")
    log = pd.read_csv(tmp_path / "log.csv")
    assert np.isclose(np.stack(recorder.finished["action"])[:, 0], 0.3).any()
    result, mean = evaluate_logged(log, model), log.groupby("episode")["reward"].sum().mean()
    np.testing.assert_allclose(result["value"], mean, rtol=1e-4)
    np.testing.assert_allclose(result["effective_sample_size"], log["episode"].nunique(), rtol=1e-4)


def stop_at(n_steps):
    return ConvertCallback(lambda seen, _: seen["self"].num_timesteps < n_steps)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (lambda _: 0.3, {"action_space": ACTIONS}, r"must return the tuple \(mean, std\)"),
        (lambda _: (0.3, 0), {"action_space": ACTIONS}, "no σ above 0"),
        (lambda _: (0.3, 1), {"action_space": ACTIONS, "deterministic": True}, "no deterministic=True"),
        (lambda _: (0.3, 0.7), {}, "give a Box as action_space"),
    ],
)
def test_a_target_that_has_no_density_is_refused(target, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_logged(logged(0, 2, 5), target, **options)


def test_other_distributions_are_neither_recorded_nor_judged():
    for model in (
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=9),
        NPG("MlpPolicy", gym.make("Pendulum-v1"), use_sde=True),
    ):
        with pytest.raises(ValueError, match="from a Gaussian of its own"):
            model.learn(1, RecordLog())
        with pytest.raises(ValueError, match="from a Gaussian of its own"):
            evaluate_logged(logged(0, 2, 5), model)
