"""Training notices an evaluation on its own env where that is a fact, and guesses nothing."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ac_family import NPG, REINFORCE, MCControl, PathwisePG, with_masks
from tests.contract.case import for_cases
from tests.probes import Clock, Probe, Recorder

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
each_kind = pytest.mark.parametrize(
    "build", [lambda env: NPG("MlpPolicy", env, n_steps=7), lambda env: MCControl("TabularPolicy", env)]
)


def transitions():
    return Recorder(lambda callback: (callback.model._last_obs[0], callback.locals["new_obs"][0]))


def follow_the_clock(recorder):
    before, after = np.transpose(recorder.seen)
    return (after == (before + 1) % 5).all()


@each_kind
def test_in_a_callback(build):
    env, seen = Clock(length=5), transitions()
    build(env).learn(56, [seen, EvalCallback(env, eval_freq=13, n_eval_episodes=1, verbose=0)])
    assert follow_the_clock(seen)


@each_kind
def test_in_a_callback_that_holds_the_users_vec_env(build):
    env, seen = make_vec_env(lambda: Clock(length=5)), transitions()
    build(env).learn(56, [seen, EveryNTimesteps(13, EvalCallback(env, eval_freq=1, n_eval_episodes=1, verbose=0))])
    assert follow_the_clock(seen)


@each_kind
@pytest.mark.parametrize("way", ["get_env", "with_masks", "with_masks on a VecEnv"])
def test_between_calls_of_learn_through_a_wrapper_of_ours(build, way):
    env = make_vec_env(lambda: Clock(length=5)) if "VecEnv" in way else Clock(length=5)
    model, seen = build(env), transitions()
    for _ in range(3):
        model.learn(7, seen, reset_num_timesteps=False)
        evaluate_policy(model, model.get_env() if way == "get_env" else with_masks(env), 1)
    assert follow_the_clock(seen)


@each_kind
def test_a_callback_that_predicts_and_changes_the_env_interrupts_nothing(build):
    def meddle(callback):
        callback.model.predict(0)
        env.note = object()
        callback.model.predict(0)

    env, seen = Clock(length=5), transitions()
    build(env).learn(56, [seen, Recorder(meddle)])
    assert [before for before, _ in seen.seen] == [step % 5 for step in range(56)]


def test_a_reset_is_seen_though_a_wrapper_hands_back_the_array_of_its_last_step():
    model = REINFORCE("MlpPolicy", VecFrameStack(make_vec_env(lambda: Probe(spaces.Box(0, 1), length=5)), 2), n_steps=8)
    lengths = []
    model.update = lambda episodes: lengths.extend(episodes.ends - episodes.starts + 1) or {}
    model.learn(8).learn(8)
    assert lengths == [5, 5]


@for_cases()
@pytest.mark.filterwarnings("ignore:.*take turns")
def test_the_users_env_and_callback_are_left_as_they_are(case):
    def attributes():
        held = (env, env.envs[0], callback.eval_env, callback.eval_env.envs[0])
        return [{name for name in vars(own) if name != "actions"} for own in held]

    env, callback = case.envs(2), EvalCallback(case.envs(1), eval_freq=8, verbose=0)
    for own in (env, callback.eval_env):
        own.reset()
    before, given = attributes(), callback.eval_env
    case.model(env).learn(32, [callback, during := Recorder(lambda _: set(vars(env)) | set(vars(given)))])
    assert attributes() == before
    assert callback.eval_env is given
    assert not {"reset", "step", "step_wait", "__getstate__"} & set().union(*during.seen)


@each_kind
def test_another_env_interrupts_no_episode(build):
    seen = transitions()
    build(Clock(length=5)).learn(56, [seen, EvalCallback(Clock(length=5), eval_freq=13, n_eval_episodes=1, verbose=0)])
    assert [before for before, _ in seen.seen] == [step % 5 for step in range(56)]


class OwnForward(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic)


@pytest.mark.parametrize(("policy", "buffer"), [(OwnForward, None), ("MlpPolicy", RolloutBuffer)])
def test_a_rollout_that_an_evaluation_cuts_short_is_learned_from(policy, buffer):
    model = NPG(policy, Clock(), n_steps=16, rollout_buffer_class=buffer)
    model.learn(20, EvalCallback(model.get_env(), eval_freq=20, n_eval_episodes=1, verbose=0))
    assert (model._n_updates, len(model.rollout_buffer.rewards)) == (2, 4)


def test_replay_stores_nothing_of_an_evaluation_under_vec_normalize():
    def counter():
        clock = Clock(spaces.Box(-1, 1), length=20, reward=lambda time, _: time)
        return TransformObservation(clock, lambda time: np.float32([time]), spaces.Box(0, 20))

    env = VecNormalize(make_vec_env(counter))
    model = PathwisePG("MlpPolicy", env, buffer_size=99)
    buffer = model.learn(30, EvalCallback(env, eval_freq=10, n_eval_episodes=1, verbose=0)).replay_buffer
    times = buffer.observations[: buffer.size()].ravel()
    assert times.tolist() == [*range(9)] * 3
    np.testing.assert_allclose(buffer.next_observations[:27].ravel(), times + 1)
    np.testing.assert_allclose(buffer.rewards[:27].ravel(), times, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Training and eval env are not")
@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1)])
@pytest.mark.parametrize("wrapped", [0, 1])
def test_with_masks_on_one_env_only_still_shares_the_statistics(action_space, wrapped):
    normalizers = [VecNormalize(make_vec_env(lambda: Probe(spaces.Box(5, 6), action_space))) for _ in range(2)]
    training, evaluation = (with_masks(env) if index == wrapped else env for index, env in enumerate(normalizers))
    NPG("MlpPolicy", training, n_steps=32).learn(32, EvalCallback(evaluation, eval_freq=32, verbose=0))
    assert normalizers[1].obs_rms.count > normalizers[0].obs_rms.count > 32


def test_a_callback_keeps_an_env_that_it_takes_while_learning():
    later = make_vec_env(Clock)
    evaluation = EvalCallback(make_vec_env(Clock), verbose=0)
    change = Recorder(lambda _: setattr(evaluation, "eval_env", later))
    NPG("MlpPolicy", make_vec_env(Clock), n_steps=8).learn(8, [evaluation, change])
    assert evaluation.eval_env is later
