"""Format 1 files of tasks and policies that the files of each class do not cover, written by the last release."""

import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import sb3_ac_family
from tests.probes import Probe, same, weights

FOLDER = Path(__file__).parent / "format_1_more"
RECORDS = json.loads((FOLDER / "predictions.json").read_text())


def opened(name):
    return getattr(sb3_ac_family, RECORDS[name]["algorithm"]).load(FOLDER / name / "model.zip")


def assert_predicts_as_it_did(predictor, name):
    actions, _ = predictor.predict(np.array(RECORDS[name]["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, RECORDS[name]["actions"], atol=1e-5)


@pytest.mark.parametrize("name", RECORDS)
def test_a_model_predicts_as_it_did_and_goes_on_learning(name, tmp_path):
    opened(name).save(tmp_path / "again")
    for model in (opened(name), type(opened(name)).load(tmp_path / "again")):
        assert_predicts_as_it_did(model, name)
    model.set_env(Probe(model.observation_space, model.action_space))
    before = weights(model)
    assert not same(weights(model.learn(64, reset_num_timesteps=False)), before)


@pytest.mark.parametrize("name", RECORDS)
def test_a_policy_saved_alone_predicts_as_it_did(name, tmp_path):
    kind = type(opened(name).policy)
    policy = kind.load(FOLDER / name / "policy.pth", "cpu")
    assert_predicts_as_it_did(policy, name)
    policy.save(tmp_path / "again.pth")
    assert_predicts_as_it_did(kind.load(tmp_path / "again.pth", "cpu"), name)


def test_npg_with_real_actions_keeps_its_discount_on_more_envs():
    model = sb3_ac_family.NPG.load(FOLDER.parent / "format_1" / "NPG.zip", make_vec_env("Pendulum-v1", 3))
    assert model.gamma == 0.9


def test_a_replay_buffer_of_observations_that_start_off_zero():
    model = opened("shifted_observations")
    model.load_replay_buffer(FOLDER / "shifted_observations" / "replay_buffer.pkl")
    buffer = model.replay_buffer
    # The task paid the observation times the action.
    paid = buffer.observations[:, 0, 0] * model.policy.unscale_action(buffer.actions[:, 0])[:, 0]
    np.testing.assert_allclose(buffer.rewards[:, 0], paid, atol=1e-4)
    assert set(buffer.next_observations.ravel()) == {-1, 0, 1}
    model.train(1)
