"""`distributed=True`, on gloo."""

import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import A3C, NPG, REINFORCE, MCControl, PathwisePG, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.core import distributed
from sb3_ac_family.experience.replay import Transitions
from sb3_ac_family.maths import ranks
from tests.distributed.launching import free_port, on_ranks, results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The ranks are forks")


class Weather(gym.Env):
    """Nothing depends on the actions, so a seed gives the same steps wherever it is played."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, ending=0.1):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        observation = np.float32(self.np_random.normal([300, 0], [20, 0.1]))
        return observation, float(observation[0]), self.np_random.random() < self.ending, False, {}


class SameActions(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        rollout = self.model.trajectory
        rollout.choices[..., 0] = 5 * rollout.observations[..., 1]


def weights(model):
    tensors = [tensor.detach() for tensor in (*model.policy.parameters(), *model.policy.buffers())]
    return np.concatenate([tensor.double().ravel() for tensor in tensors])


@pytest.fixture(autouse=True)
def weights_are_sent_once(monkeypatch):
    """Ranks that drift apart are set right, which would hide a missing average."""
    take, calls = distributed._take_first_weights, set()

    def once(model):
        call = (id(model), model._n_learn_calls)
        assert call not in calls or model.policy.networks().batch_norms
        calls.add(call)
        take(model)

    monkeypatch.setattr(distributed, "_take_first_weights", once)


@pytest.mark.parametrize("endings", [(0.3, 0.05), (0, 0.3), (0, 0)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (NPG, {"sub_sampling_factor": 1, "cg_max_steps": 3}),
        (QActorCritic, {}),
        (REINFORCE, {"normalize_advantage": True}),
    ],
)
def test_two_ranks_make_the_updates_of_one_process_on_their_joined_data(kind, settings, endings):
    """A step in which a Gymnasium vector env resets is no real row, so the ranks hold different numbers."""

    def learned(own):
        env = gym.vector.SyncVectorEnv([lambda e=e: gym.wrappers.TimeLimit(Weather(e), 40) for e in own])
        model = kind("MlpPolicy", env, n_steps=24, seed=0, distributed=True, **settings)
        before = weights(model)
        model.learn(144, SameActions())
        return weights(model), before, model.num_timesteps, sorted(info["r"] for info in model.ep_info_buffer)

    alone, before, *counts = learned(endings)
    first, second = results(lambda rank: learned(endings[rank : rank + 1]))
    np.testing.assert_array_equal(first[0], second[0])
    assert np.mean(np.isclose(first[0], alone, rtol=1e-4, atol=2e-5)) > 0.99 > 0.5 > np.mean(before == alone)
    assert list(first[2:]) == list(second[2:]) == counts


def test_pathwise_makes_the_update_of_one_process_on_the_joined_batch():
    columns = [np.random.default_rng(size).random((40, size), np.float32) for size in (2, 1, 1, 1, 2)]

    def updated(rows):
        model = PathwisePG("MlpPolicy", Weather(), stochastic_actor=False, seed=0, distributed=True).learn(2)
        with ranks.pooling(model.n_ranks > 1):
            for _ in range(3):
                model.update(model.policy.networks(), Transitions(*(column[rows] for column in columns)))
        return weights(model)

    first, second = results(lambda rank: updated(slice(10, 40) if rank else slice(10)))
    np.testing.assert_array_equal(first, second)
    assert np.mean(np.isclose(first, updated(slice(40)), atol=2e-5)) > 0.99


@pytest.mark.parametrize(
    ("kind", "policy", "env_id", "budget"),
    [
        (PathwisePG, "MlpPolicy", "Pendulum-v1", 420),
        (NPG, "MlpLstmPolicy", "Taxi-v4", 4096),
        (REINFORCE, "MlpPolicy", "MountainCar-v0", 1200),
    ],
)
def test_three_ranks_without_a_seed_play_apart_and_stay_alike(kind, policy, env_id, budget):
    def learned(_):
        model = kind(policy, make_vec_env(env_id, seed=0), distributed=True).learn(budget)
        return weights(model), model._n_updates, model.trajectory.observations.tobytes()

    (first, n_updates, _), *others = found = results(learned, 3)
    assert n_updates > 1
    assert all(np.array_equal(first, other[0]) for other in others)
    assert len({own[2] for own in found}) == 3


def test_they_learn_and_the_file_goes_on_with_any_number(tmp_path):
    def learned(rank):
        model = NPG("MlpPolicy", "CartPole-v1", seed=0, distributed=True).learn(20_480)
        model.save(tmp_path / f"rank{rank}")
        return model.n_steps, model._n_updates

    def continued(_):
        model = NPG.load(tmp_path / "rank0", gym.make("CartPole-v1"), force_reset=False)
        return model.n_steps, model.learn(2048, reset_num_timesteps=False).num_timesteps

    assert results(learned) == [(1024, 10)] * 2
    assert os.listdir(tmp_path) == ["rank0.zip"]
    assert evaluate_policy(NPG.load(tmp_path / "rank0"), make_vec_env("CartPole-v1", seed=0), 5)[0] > 300
    assert continued(0) == (2048, 22_528)
    assert results(continued, 4) == [(512, 22_528)] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="The batch policy is Linux's")
def test_only_gloos_threads_get_the_batch_policy():
    def policies(rank):
        NPG("MlpPolicy", "CartPole-v1", n_steps=8, distributed=True).learn(16)
        return os.sched_getscheduler(0), {os.sched_getscheduler(int(name)) for name in os.listdir("/proc/self/task")}

    for own, of_all_threads in results(policies):
        assert own == os.SCHED_OTHER
        assert os.SCHED_BATCH in of_all_threads


def test_a_batch_norms_statistics_are_those_of_rank_0():
    class Normed(th.nn.BatchNorm1d):
        def __init__(self):
            super().__init__(64)

    def learned(_):
        options = {"activation_fn": Normed, "net_arch": [64]}
        model = QActorCritic("MlpPolicy", Weather(), n_steps=16, policy_kwargs=options, distributed=True)
        return weights(model.learn(64))

    np.testing.assert_array_equal(*results(learned))


def test_one_rank_writes_and_any_can_stop_all(tmp_path, capfd):
    def learned(rank):
        folder = str(tmp_path / str(rank))
        model = NPG("MlpPolicy", "CartPole-v1", n_steps=50, distributed=True, verbose=1)
        writers = [CheckpointCallback(50, folder), EvalCallback(make_vec_env("CartPole-v1"), None, None, 1, 50, folder)]
        stop = ConvertCallback(lambda *_: not (rank == 1 and model.num_timesteps == 120))
        stopped = model.learn(1000, [CallbackList(writers), stop]).num_timesteps, model._n_updates
        return *stopped, model.learn(100, reset_num_timesteps=False).num_timesteps

    assert results(learned) == [(120, 1, 220)] * 2
    assert os.listdir(tmp_path) == ["0"]
    assert capfd.readouterr().out.count("Eval num_timesteps=100,") == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, "Rank 1 raised ZeroDivisionError"),
        (lambda: np.nan, "Rank 1 raised ValueError: .*NaN"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "A rank has ended"),
    ],
)
def test_a_rank_that_fails_ends_the_others_with_its_cause(fault, cause):
    def learned(rank):
        steps = iter(range(1000))
        env = gym.wrappers.TransformReward(Weather(), lambda own: fault() if (next(steps), rank) == (50, 1) else own)
        NPG("MlpPolicy", env, n_steps=32, distributed=True).learn(1000)

    first, _, third = on_ranks(learned, 3)
    for error in (first, third):
        with pytest.raises(ranks.RankError, match=cause):
            raise error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: NPG("MlpPolicy", Weather(), n_steps=8 + rank, distributed=True), "the same n_steps"),
        (lambda _: NPG("MlpPolicy", VecNormalize(make_vec_env(Weather)), distributed=True), "VecNormalize"),
    ],
)
def test_ranks_that_would_differ_are_refused(make, message):
    assert all(message in str(error) for error in on_ranks(lambda rank: make(rank).learn(16)))


def test_an_evaluation_on_the_training_env_is_refused():
    def learned(_):
        model = NPG("MlpPolicy", "CartPole-v1", n_steps=64, distributed=True)
        model.learn(1000, EvalCallback(model.get_env(), eval_freq=40, n_eval_episodes=1))

    assert all("another env than the training one" in str(error) for error in on_ranks(learned))


def test_loaded_models_play_apart_whatever_the_script_has_seeded_or_edits(tmp_path):
    NPG("MlpPolicy", Weather(), n_steps=32, distributed=True).save(tmp_path / "model")

    class Edits(SameActions):
        def _on_rollout_end(self):
            self.model.rollout_buffer.advantages = self.model.rollout_buffer.advantages + self.model.rank

    def learned(_):
        model = NPG.load(tmp_path / "model", Weather()).learn(64, Edits())
        return model.trajectory.choices, weights(model)

    (first, own), (second, other) = results(learned)
    assert not np.isin(first, second).any()
    np.testing.assert_array_equal(own, other)


@pytest.mark.parametrize("kind", [A3C, TDLambdaActorCritic, MCControl])
def test_the_other_classes_refuse(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} takes no distributed=True"):
        kind(next(iter(kind.policy_aliases)), "FrozenLake-v1", distributed=True)


def test_the_zoo_under_torchrun_leaves_one_folder(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    train = "-m rl_zoo3.train -- --algo npg --env CartPole-v1 -n 4096 --eval-freq 2048 --eval-episodes 1"
    done = subprocess.run([*torchrun, *train.split()], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "logs/npg").iterdir()
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [2048, 4096]
    model = NPG.load(folder / "CartPole-v1.zip")
    assert (model.distributed, model.num_timesteps) == (True, 4096)
