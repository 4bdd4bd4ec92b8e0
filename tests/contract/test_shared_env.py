"""Old scripts evaluate on the very env object that they train on, through a `VecEnv` of the evaluation's own."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ac_family import NPG, MCControl
from tests.probes import Clock, Recorder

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
def test_between_calls_of_learn(build):
    model, seen = build(env := Clock(length=5)), transitions()
    for _ in range(3):
        evaluate_policy(model.learn(7, seen, reset_num_timesteps=False), env, 1)
    assert follow_the_clock(seen)


@each_kind
def test_another_env_interrupts_no_episode(build):
    seen = transitions()
    build(Clock(length=5)).learn(56, [seen, EvalCallback(Clock(length=5), eval_freq=13, n_eval_episodes=1, verbose=0)])
    assert [before for before, _ in seen.seen] == [step % 5 for step in range(56)]
