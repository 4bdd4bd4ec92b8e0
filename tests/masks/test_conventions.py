"""No class takes a forbidden action, whichever way the env says it and wherever the model acts."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_ac_family import (
    A3C,
    NPG,
    REINFORCE,
    GymVecEnv,
    MCExploringStarts,
    MCPrediction,
    PathwisePG,
    exact_return,
    with_masks,
)
from sb3_ac_family.envs import FiniteMDPVecEnv, TorchCartPole
from tests.batched.simulators import Tensors, each_mode, simulator
from tests.contract.case import for_cases, from_rollouts
from tests.masks.tasks import Masked, by_info, by_method
from tests.mdp.random_mdps import random_mdp
from tests.networks import ACTION_KINDS, VECTOR, randomize
from tests.parallel.helpers import Watcher
from tests.probes import Probe

THREE = spaces.Discrete(3, start=-1)
ONE_PROCESS = {A3C: {"processes": False}}
discrete = for_cases(lambda case: case.takes(THREE))
both_conventions = pytest.mark.parametrize("mask", [by_info, by_method])


def masked(case, mask, actions=THREE, **options):
    return case.adapt(mask(Probe(action_space=actions, **options)))


@discrete
@both_conventions
def test_training_and_every_kind_of_evaluation(case, mask):
    def env():
        return make_vec_env(lambda: masked(case, mask), 2)

    evaluations = [EveryNTimesteps(32, EvalCallback(env(), eval_freq=1, verbose=0))]
    evaluations += [MaskableEvalCallback(env(), eval_freq=16, verbose=0)] * (mask is by_method)
    model = case.model(env(), **ONE_PROCESS.get(case.algorithm, {}))
    given = evaluations[0].callback.eval_env
    model.learn(200, evaluations)
    evaluate_policy(model, with_masks(masked(case, mask)), deterministic=False)
    evaluate_with_masks(model, masked(case, by_method), warn=False)
    assert evaluations[0].callback.last_mean_reward > -np.inf
    assert evaluations[0].callback.eval_env is given


@discrete
def test_masks_can_be_turned_off(case):
    with pytest.raises(AssertionError, match="a forbidden action"):
        case.model(masked(case, by_info), use_action_mask=False).learn(200)


@from_rollouts
@both_conventions
@pytest.mark.parametrize("kind", ["MultiDiscrete", "MultiBinary"])
def test_several_choices(case, mask, kind):
    model = case.model(masked(case, mask, ACTION_KINDS[kind]), ent_coef=0.1).learn(100)
    allowed = [0, 1, 1, 0, 1] if kind == "MultiDiscrete" else [0, 1, 1, 1, 1, 0]
    chances = model.action_probabilities(0, allowed)
    np.testing.assert_array_equal(chances > 0, allowed)
    assert chances.sum() == pytest.approx(model.action_space.shape[0])
    evaluate_policy(model, with_masks(masked(case, mask, ACTION_KINDS[kind])), deterministic=False)


@each_mode
@both_conventions
@for_cases(lambda case: case.takes(THREE) and case.algorithm not in (A3C, MCExploringStarts))
def test_vector_envs(case, mask, mode):
    makers = [lambda: masked(case, mask)] * 3
    for env in (simulator(makers, mode), Tensors(simulator(makers, mode)), SyncVectorEnv(makers, autoreset_mode=mode)):
        assert case.model(env).learn(90).num_timesteps >= 90


def test_a_vector_env_with_its_own_method():
    class OnlyLeft(TorchCartPole):
        def action_masks(self):
            return self.state[:, :2] * 0 + self.state.new_tensor([1, 0])

    model = NPG("MlpPolicy", OnlyLeft(4), n_steps=16).learn(1)
    assert not model.trajectory.choices.any()
    assert evaluate_with_masks(model, model.get_env(), 4, deterministic=False)[0] < 12


@both_conventions
def test_other_processes_and_wrappers(mask):
    env = make_vec_env(
        lambda: mask(Probe(VECTOR, THREE)), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    evaluation = EvalCallback(VecNormalize(make_vec_env(lambda: mask(Probe(VECTOR, THREE)))), eval_freq=20, verbose=0)
    NPG("MlpPolicy", VecNormalize(env), n_steps=32).learn(64, evaluation)
    A3C("MlpPolicy", env, n_steps=16).learn(200)
    assert min(env.get_attr("n_steps")) > 32
    env.close()


@pytest.mark.parametrize("watched", [False, True])
def test_a3cs_workers_tell_the_parent_of_masks(watched):
    model = A3C("MlpPolicy", "Taxi-v4", n_workers=2, n_steps=16).learn(300, Watcher() if watched else None)
    table, env = model.policy.seen_masks.table, gym.make("Taxi-v4").unwrapped
    met = np.flatnonzero(table.any(axis=1))
    assert len(met) > 5
    np.testing.assert_array_equal(table[met], [env.action_mask(state) for state in met])


@discrete
def test_a_mask_that_allows_nothing_names_the_env_and_the_step(case):
    class Stuck(Masked):
        def draw(self, is_over=False):
            return super().draw(self.n_steps == 2)

    makers = iter([Masked, Stuck])
    env = make_vec_env(lambda: case.adapt(next(makers)(Probe(action_space=THREE))), 2)
    with pytest.raises(ValueError, match="allows no action in env 1 at step 3"):
        case.model(env, **ONE_PROCESS.get(case.algorithm, {})).learn(64)


def test_the_same_from_tensors():
    class Stuck(TorchCartPole):
        def action_masks(self):
            return (self.ages + self.ages.new_tensor([9, 0]) != 2)[:, None].repeat(1, 2)

    with pytest.raises(ValueError, match="allows no action in env 1 at step 3"):
        NPG("MlpPolicy", Stuck(2), n_steps=5).learn(1)


@discrete
def test_predict_and_probabilities(case):
    model = case.model(case.env(action_space=THREE)).learn(64)
    masks = [[1, 0, 0], [0, 0, 1]]
    assert model.predict(np.array([0, 1]), action_masks=masks)[0].tolist() == [-1, 1]
    assert model.predict(0, deterministic=True, action_masks=masks[1])[0] == 1
    np.testing.assert_allclose(model.action_probabilities(np.array([0, 1]), masks), masks)
    assert model.action_probabilities(0).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="needs 3 entries"):
        model.predict(0, action_masks=[1, 1])
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(0, action_masks=[0, 0, 0])


def test_box_actions_have_neither():
    for model in (NPG("MlpPolicy", "Pendulum-v1"), PathwisePG("MlpPolicy", "Pendulum-v1", buffer_size=9)):
        with pytest.raises(ValueError, match="discrete actions"):
            model.action_probabilities(np.zeros(3))
        with pytest.raises(ValueError, match="Action masks need"):
            model.predict(np.zeros(3), action_masks=[1])


def test_acting_without_the_masks_is_never_silent(tmp_path):
    model = NPG("MlpPolicy", Masked(Probe(VECTOR, THREE)), n_steps=32).learn(1)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for one in (model, NPG.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        with pytest.raises(ValueError, match=r"trained with action masks.*with_masks"):
            one.predict(VECTOR.sample())


@pytest.mark.filterwarnings("error")
def test_masks_that_follow_from_the_observation_are_remembered(tmp_path):
    masks = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0], [0, 0, 0]], bool)
    mdp = replace(random_mdp(0, n_actions=3, time_limit=9), action_masks=masks)
    model = NPG("MlpPolicy", FiniteMDPVecEnv(mdp, 8), n_steps=16).learn(1)
    randomize(model.policy)
    model.save(tmp_path / "model")
    chances = NPG.load(tmp_path / "model").action_probabilities(np.arange(3))
    np.testing.assert_array_equal(chances > 0, masks[:3])
    exact = mdp.evaluate([*chances, [1, 0, 0]], horizon=9).expected_return
    assert exact_return(model, mdp, deterministic=False) == pytest.approx(exact)


def test_prediction_is_of_the_policy_among_the_allowed_actions():
    masks = np.array([[1, 0, 1], [0, 1, 1], [1, 0, 0], [1, 1, 1]], bool)
    mdp = replace(random_mdp(0, n_actions=3), action_masks=masks)
    model = MCPrediction("TabularPolicy", FiniteMDPVecEnv(mdp, 64), seed=0).learn(50_000)
    errors = model.state_values - mdp.evaluate(masks / masks.sum(axis=1, keepdims=True)).v
    assert (np.abs(errors[:3]) < 3.5 * model.state_standard_errors[:3]).all()


def test_an_env_that_begins_to_mask_in_mid_episode():
    class Late(Masked):
        def draw(self, is_over=False):
            info = super().draw(is_over)
            self.groups = self.groups if self.n_steps > 5 else [np.ones(3, bool)]
            return info if self.n_steps > 5 else {}

    model, seen = REINFORCE("MlpPolicy", Late(Probe(action_space=THREE, length=10)), n_steps=4), []
    model.update = lambda episodes: seen.append(episodes.observations["forbidden"].sum(axis=1).tolist()) or {}
    model.learn(12)
    assert seen == [[0] * 6 + [1] * 4]


@discrete
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.filterwarnings("ignore:No episode finished")
def test_an_evaluation_on_the_training_env_leaves_no_stale_mask(case, vector):
    if vector and case.algorithm is A3C:
        pytest.skip("it takes no vector env")
    make = [lambda: masked(case, by_info, length=9)] * 8
    model = case.model(
        SyncVectorEnv(make) if vector else make_vec_env(make[0], 8), **ONE_PROCESS.get(case.algorithm, {})
    )
    model.learn(200, EvalCallback(model.get_env(), eval_freq=11, n_eval_episodes=8, verbose=0))
    evaluate_policy(model, with_masks(model.get_env()), 8)
    assert model.learn(24, reset_num_timesteps=False).num_timesteps >= 224


def test_an_env_that_hands_masks_on_can_be_saved(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    callbacks = [EvalCallback(env, eval_freq=32, verbose=0), CheckpointCallback(32, tmp_path, save_vecnormalize=True)]
    NPG("MlpPolicy", env, n_steps=32).learn(32, callbacks)
    (path,) = tmp_path.glob("*.pkl")
    assert b"sb3_ac_family" not in path.read_bytes()
    assert type(VecNormalize.load(path, make_vec_env("CartPole-v1")).reset()) is np.ndarray


def test_a_tuple_of_batches_has_one_for_each_choice():
    model = NPG("MlpPolicy", Probe(action_space=spaces.MultiDiscrete([2, 2])))
    masks = (np.array([[1, 0], [1, 0]]), np.array([[0, 1], [0, 1]]))
    assert model.predict(np.zeros(2, int), action_masks=masks)[0].tolist() == [[0, 1]] * 2


def test_sb3_contribs_evaluation_passes_over_last_states():
    env = GymVecEnv(simulator([lambda: by_method(Probe(action_space=THREE))] * 2))
    assert evaluate_with_masks(NPG("MlpPolicy", env), env, 4, return_episode_rewards=True)[1] == [4] * 4


def test_an_attribute_that_is_no_method_is_left_alone():
    class Table(Probe):
        action_masks = np.ones((3, 7))

    for env in (Table(), SyncVectorEnv([Table]), make_vec_env(Table)):
        assert NPG("MlpPolicy", env, n_steps=4).learn(1).policy.seen_masks is None
    assert A3C("MlpPolicy", Table, n_workers=2, n_steps=4).learn(1).policy.seen_masks is None
    others = make_vec_env(Table, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    NPG("MlpPolicy", others, n_steps=4, use_action_mask=False).learn(1)
    with pytest.raises(ValueError, match="use_action_mask=False"):
        NPG("MlpPolicy", others, n_steps=4).learn(1)


@pytest.mark.parametrize("outer", [lambda env: env, VecMonitor, lambda env: VecFrameStack(env, 2)])
@pytest.mark.parametrize("given", [lambda env: env, with_masks], ids=["plain", "with_masks"])
@pytest.mark.filterwarnings("ignore:.*(not of the same type|already wrapped)")
def test_an_evaluation_under_vec_normalize_gets_the_statistics_and_the_masks(outer, given):
    training, evaluation = (VecNormalize(make_vec_env(lambda: by_info(Probe(VECTOR, THREE)))) for _ in range(2))
    evaluation.training = False
    callback = EvalCallback(given(outer(evaluation)), eval_freq=32, verbose=0, deterministic=False)
    NPG("MlpPolicy", outer(training), n_steps=32).learn(32, callback)
    assert callback.last_mean_reward > -np.inf
    assert evaluation.obs_rms.count == training.obs_rms.count > 32
