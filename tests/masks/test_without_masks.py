"""Where a caller hands `predict` no mask: on the model's own env, and from what training has seen."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ac_family import (
    A3C,
    NPG,
    MCControl,
    MCExploringStarts,
    MCPrediction,
    OffPolicyMCControl,
    RecordLog,
    with_masks,
)
from sb3_ac_family.adapters.masks import attached_masks
from sb3_ac_family.envs import TorchCartPole
from sb3_ac_family.plots import plot_grid
from tests.contract.case import for_cases
from tests.masks.tasks import Masked, by_info, by_method
from tests.networks import VECTOR
from tests.probes import Probe, Recorder, leaves

THREE = spaces.Discrete(3)
discrete = for_cases(lambda case: case.takes(THREE))
table_and_network = for_cases(lambda case: case.algorithm in (MCControl, NPG))
VARIES = r"different action masks.*action_masks=.*with_masks"
UNKNOWN = r"trained with action masks.*with_masks"


def evaluate(predictor, env):
    """`Masked` fails on a forbidden action."""
    evaluate_policy(predictor, env, 8, deterministic=False)


# The model's own env


@discrete
@pytest.mark.parametrize("mask", [by_info, by_method])
def test_the_models_own_env_hands_on_its_masks(case, mask):
    model = case.model(case.adapt(mask(Probe(action_space=THREE))))
    evaluate(model, model.get_env())
    evaluate(model.learn(64), model.get_env())
    evaluate(model.policy, model.env)


@pytest.mark.parametrize("space", [VECTOR, spaces.Dict(position=VECTOR), spaces.Box(0, 255, (8, 8, 3), np.uint8)])
def test_however_the_model_came_by_it(space, tmp_path):
    def env():
        return Masked(Probe(space, THREE))

    model = NPG("MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy", given := env(), n_steps=8)
    model.learn(16, Recorder(lambda _: model.save(tmp_path / "model"), stop_at=1))
    evaluate(model, model.get_env())
    for other in (NPG.load(tmp_path / "model", env()), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        n_steps = given.n_steps
        evaluate(other, other.get_env())
        assert given.n_steps == n_steps
    model.set_env(env())
    evaluate(model, model.get_env())


@pytest.mark.parametrize("mask", [by_info, by_method])
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_any_other_env_needs_with_masks(mask):
    given = VecNormalize(make_vec_env(lambda: mask(Probe(VECTOR, THREE)), 2))
    model = NPG("MlpPolicy", given, n_steps=8).learn(16)
    for env in (given, mask(Probe(VECTOR, THREE))):
        with pytest.raises(ValueError, match=UNKNOWN):
            evaluate(model, env)
        evaluate(model, with_masks(env))


@table_and_network
def test_a_callback_may_evaluate_on_it_and_training_steps_stay_plain(case):
    def look(callback):
        if callback.n_calls == 5:
            evaluate(callback.model, callback.training_env)
        return type(callback.locals["new_obs"]), type(callback.model._last_obs)

    seen = []
    case.model(Masked(Probe(action_space=THREE))).learn(64, Recorder(lambda callback: seen.append(look(callback))))
    assert set(seen) == {(np.ndarray, np.ndarray)}


def test_tensors_stay_on_their_device():
    class OnlyLeft(TorchCartPole):
        def action_masks(self):
            return self.state[:, :2] * 0 + self.state.new_tensor([1, 0])

    model = NPG("MlpPolicy", OnlyLeft(4), n_steps=8)
    for _ in range(2):
        assert evaluate_policy(model, model.get_env(), 4, deterministic=False)[0] < 12
        assert model.learn(1).trajectory.tensor_device is not None


def test_a3cs_workers_each_step_their_own_process():
    env = make_vec_env(
        lambda: Masked(Probe(VECTOR, THREE)), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    model = A3C("MlpPolicy", with_masks(env), n_steps=8).learn(64)
    evaluate(model, model.get_env())
    model = A3C("MlpPolicy", lambda: Masked(Probe(VECTOR, THREE)), n_workers=2, n_steps=8).learn(64)
    evaluate(model, model.get_env())
    env.close()


@pytest.mark.parametrize("space", [VECTOR, spaces.Dict(position=VECTOR), spaces.Tuple([VECTOR])])
def test_a_copy_of_the_observations_has_their_masks_and_a_pickle_is_plain(space):
    observations = with_masks(Masked(Probe(space, THREE))).reset()
    assert attached_masks(observations).sum() == 2
    for other in (observations.copy(), copy.copy(observations), copy.deepcopy(observations)):
        np.testing.assert_equal(other, observations)
        np.testing.assert_equal(attached_masks(other), attached_masks(observations))
    assert b"sb3_ac_family" not in pickle.dumps(observations)
    np.testing.assert_equal(dict(leaves(pickle.loads(pickle.dumps(observations)))), dict(leaves(observations)))


def test_sums_are_plain_and_so_are_the_observations_of_an_env_without_masks():
    assert type(NPG("MlpPolicy", "CartPole-v1").get_env().reset()) is np.ndarray
    observations = with_masks(Masked(Probe(VECTOR, THREE))).reset()
    assert type(observations.sum()) is np.float32
    assert type(observations + 1) is np.ndarray
    assert attached_masks(observations[:1]) is None


def test_an_earlier_observation_does_not_get_the_present_mask():
    env = with_masks(by_method(Probe(action_space=THREE)))
    first = env.reset()
    env.step(np.argmax(env.env_method("action_masks"), axis=1))
    assert attached_masks(first) is None


# What training has seen


@discrete
def test_masks_that_vary_for_one_observation_must_be_given(case, tmp_path):
    model = case.model(case.adapt(Masked(Probe(action_space=THREE)))).learn(128)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for one in (model, type(model).load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        for method in (one.predict, one.action_probabilities):
            with pytest.raises(ValueError, match=VARIES):
                method(0)
        assert one.predict(0, action_masks=[0, 0, 1])[0] == 2


def test_a_log_tells_of_them_too():
    MCControl("TabularPolicy", Masked(Probe(action_space=THREE))).learn(64, recorder := RecordLog())
    with pytest.raises(ValueError, match=VARIES):
        OffPolicyMCControl("TabularPolicy", Probe(action_space=THREE)).learn_from(recorder.log).predict(0)


@table_and_network
def test_one_observation_whose_mask_varies_casts_doubt_on_all(case):
    model = case.model(Probe(action_space=THREE))
    for masks in ([[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [0, 1, 0]]):
        model.policy.note_masks(np.array([0, 1]), np.array(masks, bool))
    with pytest.raises(ValueError, match="observation 0 has had different"):
        model.predict(1)


def test_a_table_whose_masks_vary_can_be_drawn():
    model = MCControl("TabularPolicy", Masked(gym.make("FrozenLake-v1")), seed=0).learn(200)
    assert plot_grid(model).axes


@for_cases(lambda case: case.algorithm in (MCControl, MCExploringStarts, NPG))
def test_taxis_masks_are_remembered_and_a_state_never_met_is_refused(case):
    model, taxi = case.model("Taxi-v4").learn(600), gym.make("Taxi-v4").unwrapped
    met = np.flatnonzero(model.policy.seen_masks.table.any(axis=1))
    assert all(taxi.action_mask(state)[action] for state, action in zip(met, model.predict(met)[0], strict=True))
    with pytest.raises(ValueError, match=UNKNOWN):
        model.predict(np.setdiff1d(np.arange(500), met))


def test_an_earlier_table_keeps_to_its_last_masks():
    model = MCControl("TabularPolicy", "Taxi-v4", seed=0).learn(600)
    parameters, met = model.get_parameters(), np.flatnonzero(model.visit_counts.any(axis=1))
    parameters["policy"].pop("seen_masks", None)
    earlier = MCControl("TabularPolicy", "Taxi-v4")
    earlier.set_parameters(parameters)
    np.testing.assert_array_equal(earlier.action_probabilities(met), model.action_probabilities(met))
    with pytest.raises(ValueError, match=UNKNOWN):
        earlier.predict(np.arange(500))


# A task that changes


class Forbidding(gym.Wrapper):
    def __init__(self, env, action):
        super().__init__(env)
        self.action = action

    def info(self):
        return {} if self.action is None else {"action_mask": np.arange(3) != self.action}

    def reset(self, **options):
        return self.env.reset(**options)[0], self.info()

    def step(self, action):
        return *self.env.step(action)[:4], self.info()


def pays_for_2(case, forbidden, space=None):
    return case.adapt(Forbidding(Probe(space, THREE, lambda _, action: float(action == 2)), forbidden))


@discrete
@pytest.mark.parametrize("later", [None, 0], ids=["no mask", "another mask"])
@pytest.mark.parametrize("way", ["set_env", "load"])
def test_the_remembered_masks_follow_a_new_env(case, later, way, tmp_path):
    model = case.model(pays_for_2(case, 2)).learn(64)
    assert not model.action_probabilities(np.arange(3))[:, 2].any()
    if way == "load":
        model.save(tmp_path / "model")
        model = case.algorithm.load(tmp_path / "model", pays_for_2(case, later))
    else:
        model.set_env(pays_for_2(case, later))
    chances = model.learn(400).action_probabilities(np.arange(3))
    assert chances[:, 2].any()
    np.testing.assert_allclose(chances, model.action_probabilities(np.arange(3), [np.arange(3) != later] * 3))


@pytest.mark.parametrize("space", [None, VECTOR], ids=["finite", "real"])
def test_and_an_env_that_stops_giving_masks(space):
    env = Forbidding(Probe(space, THREE, lambda _, action: float(action == 2)), 2)
    model = NPG("MlpPolicy", env, n_steps=128, seed=0).learn(128)
    env.action = None
    with pytest.raises(ValueError, match="with_masks"):
        model.learn(128).predict(env.observation_space.sample())
    assert model.learn(1024).predict(env.observation_space.sample(), deterministic=True)[0] == 2


def test_a3cs_workers_tell_the_parent_that_the_masks_are_gone():
    model = A3C("MlpPolicy", lambda: Forbidding(Probe(None, THREE), 2), n_workers=2, n_steps=8).learn(64)
    model.set_env(lambda: Probe(None, THREE))
    assert model.learn(64).action_probabilities(0)[2] > 0


@table_and_network
def test_a_model_that_learned_with_masks_can_be_a_target_policy(case):
    target = case.model(gym.make("Taxi-v4")).learn(256)
    seen = Recorder(lambda callback: callback.locals["action_masks"][0, callback.locals["actions"][0]])
    MCPrediction("TabularPolicy", "Taxi-v4", target_policy=target, seed=0).learn(200, seen)
    assert all(seen.seen)
