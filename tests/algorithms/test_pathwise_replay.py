"""What goes into the buffer, what comes out, and what survives a file."""

import os
import pickle
import threading
import zipfile
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformObservation, TransformReward
from stable_baselines3 import DDPG, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family import PathwisePG
from sb3_ac_family.maths.arrays import leaves
from tests.algorithms.pathwise import Counter, counters, probe, small
from tests.probes import Recorder, same, weights

HER = {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}


def bits(n_envs=1):
    return DummyVecEnv([partial(BitFlippingEnv, 4, continuous=True, max_steps=4)] * n_envs)


def assert_returns_stay_in_one_episode(model):
    """For a `Counter` that pays 1 and never terminates. Returns the batch and its numbers of steps."""
    batch = model.sample(3000)
    moved = batch.next_observations - batch.observations
    assert not moved[:, :2].any()
    assert moved[:, 2].min() >= 1
    np.testing.assert_allclose(batch.discounts[:, 0], model.gamma ** moved[:, 2], rtol=1e-5)
    np.testing.assert_allclose(batch.rewards, (1 - batch.discounts) / (1 - model.gamma), rtol=1e-4)
    return batch, set(moved[:, 2])


@pytest.mark.parametrize("n_envs", [1, 2])
def test_no_n_step_return_crosses_a_reset(n_envs):
    model = small(counters(n_envs), n_steps=3, gamma=0.5).learn(8 * n_envs).learn(8 * n_envs)
    assert assert_returns_stay_in_one_episode(model)[1] == {1, 2, 3}


@pytest.mark.parametrize("buffer_size", [5000, 2000], ids=["part full", "wrapped round"])
def test_recent_transitions_are_half_of_a_batch_and_only_they_have_long_returns(buffer_size):
    settings = {"n_steps": 3, "recent_fraction": 0.3, "gamma": 0.5, "gradient_steps": 0, "train_freq": 100}
    model = small(counters(2, length=-1), buffer_size=buffer_size, **settings).learn(3000)
    batch, kept = assert_returns_stay_in_one_episode(model)[0], min(buffer_size, 3000) // 2
    ages = 1499 - batch.observations[:, 2]
    assert kept - 10 < ages.max() < kept
    assert np.mean(ages < 0.3 * kept) == pytest.approx(0.5 + 0.5 * 0.3, abs=0.03)
    lengths = np.where(ages < 0.3 * kept, np.minimum(ages + 1, 3), 1)
    np.testing.assert_array_equal((batch.next_observations - batch.observations)[:, 2], lengths)


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_long_returns_are_sb3s_and_serve_dict_observations_too(ending):
    def paying_its_time():
        env = TransformReward(inner := Counter(ending=ending), lambda _: inner.time**2)
        return TransformObservation(env, lambda state: {"x": state}, spaces.Dict(x=inner.observation_space))

    def distinct(batch):
        return np.unique(np.hstack(leaves(tuple(batch))).round(3), axis=0)

    settings = {"n_steps": 3, "gamma": 0.5, "gradient_steps": 0}
    ours = small(paying_its_time(), "MultiInputPolicy", **settings).learn(13)
    sb3s = small(FlattenObservation(paying_its_time()), recent_fraction=1, **settings).learn(13)
    np.testing.assert_array_equal(distinct(ours.sample(500)), distinct(sb3s.sample(500)))


@pytest.mark.parametrize(("ending", "lengths"), [("truncated", {1}), ("terminated", {3})])
def test_old_transitions_keep_their_long_returns_once_an_episode_has_terminated(ending, lengths):
    settings = {"n_steps": 3, "train_freq": 1000, "gradient_steps": 1, "buffer_size": 1000}
    model = small(Counter(length=100, ending=ending), **settings).learn(1000)
    batch = model.sample(500)
    is_old = (batch.observations[:, 1] < 4) & (batch.observations[:, 2] < 90)
    assert set((batch.next_observations - batch.observations)[is_old, 2]) == lengths


def test_a_given_gradient_steps_counts_for_each_step(tmp_path):
    model = PathwisePG("MlpPolicy", Counter(), buffer_size=9)
    model.save(tmp_path / "model")
    assert model.train_freq.frequency == 8
    model.gradient_steps = 4
    given = PathwisePG("MlpPolicy", Counter(), buffer_size=9, gradient_steps=4)
    for own in (model, given, PathwisePG.load(tmp_path / "model", gradient_steps=4)):
        assert own.train_freq.frequency == 1


def test_every_transition_of_a_small_buffer_is_sampled_equally_often():
    batch, _ = assert_returns_stay_in_one_episode(small(counters(3), gamma=0.5, buffer_size=12).learn(21))
    _, counts = np.unique(batch.observations, axis=0, return_counts=True)
    assert counts == pytest.approx([250] * 12, abs=60)


def test_a_round_trains_on_whole_transitions_in_batches_that_differ():
    batches = list(small(counters(2), gradient_steps=0).learn(200).batches(23, 16))
    assert len({batch.observations.tobytes() for batch in batches}) == 23
    for batch in batches:
        assert {len(part) for part in batch} == {16}
        assert (batch.next_observations - batch.observations == [0, 0, 1]).all()


def test_the_step_at_which_a_callback_stops_is_stored():
    model = small(Counter(length=50), gamma=0.5).learn(100, Recorder(stop_at=7)).learn(3, reset_num_timesteps=False)
    assert model.replay_buffer.observations[: model.replay_buffer.size(), 0, 2].tolist() == list(range(10))
    assert_returns_stay_in_one_episode(model)


@pytest.mark.parametrize(
    ("n_envs", "options", "n_updates"),
    [
        (1, {}, 24),
        (4, {}, 24),
        (4, {"gradient_steps": 1}, 6),
        (1, {"train_freq": 10, "gradient_steps": 2}, 6),
        (1, {"train_freq": (2, "episode")}, 30),
        (1, {"learning_starts": 40}, 0),
        (1, {"buffer_size": 10}, 24),
        (1, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}, 24),
    ],
)
def test_the_number_of_updates_in_40_steps(n_envs, options, n_updates):
    assert small(counters(n_envs), **options).learn(40)._n_updates == n_updates


def test_an_episode_that_never_ends_stops_at_the_budget():
    assert small(Counter(length=-1), train_freq=(1, "episode")).learn(30).num_timesteps == 30


def test_a_failed_save_keeps_the_old_buffer_file(tmp_path):
    model = small().learn(10)
    model.save_replay_buffer(tmp_path / "buffer")
    saved = (tmp_path / "buffer.pkl").read_bytes()
    model.replay_buffer.unpicklable = threading.Lock()
    with pytest.raises(TypeError):
        model.save_replay_buffer(tmp_path / "buffer")
    assert os.listdir(tmp_path) == ["buffer.pkl"]
    assert (tmp_path / "buffer.pkl").read_bytes() == saved


@pytest.mark.parametrize(("n_envs", "changes"), [(2, {}), (1, {}), (3, {}), (2, {"gamma": 0.8}), (2, {"n_steps": 1})])
@pytest.mark.parametrize("first_size", [500, 24], ids=["part full", "wrapped round"])
def test_continuing_with_the_buffer_and_the_noise(n_envs, changes, first_size, tmp_path):
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    model = small(counters(2), n_steps=3, gamma=0.5, action_noise=noise, buffer_size=first_size).learn(36)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = PathwisePG.load(tmp_path / "model", counters(n_envs, first_label=10), buffer_size=500, **changes)
    loaded.load_replay_buffer(tmp_path / "buffer")
    kept = np.unique(assert_returns_stay_in_one_episode(loaded)[0].observations, axis=0)
    assert same(kept, np.unique(model.sample(3000).observations, axis=0))
    loaded.learn(6, reset_num_timesteps=False)
    assert loaded._n_updates == model._n_updates + 6
    assert max(assert_returns_stay_in_one_episode(loaded)[1]) == loaded.n_steps


def test_without_its_buffer_a_loaded_model_acts_on_its_policy_and_waits_for_data(tmp_path):
    model = small(stochastic_actor=False, noise_std=0).learn(30)
    model.save(tmp_path / "model")
    loaded = PathwisePG.load(tmp_path / "model", env := probe())
    assert vars(loaded).get("replay_buffer") is None
    assert same(weights(loaded.learn(16)), weights(model))
    np.testing.assert_allclose(env.actions[0], model.predict(env.observations[0])[0], atol=1e-6)
    assert not same(weights(loaded.learn(1)), weights(model))


def test_a_buffer_included_in_the_models_file_returns(tmp_path):
    small().learn(10).save(tmp_path / "model", include=["replay_buffer"])
    assert PathwisePG.load(tmp_path / "model").replay_buffer.size() == 10


def test_the_buffer_of_sb3s_ddpg_loads(tmp_path):
    DDPG("MlpPolicy", Counter(), buffer_size=50, policy_kwargs={"net_arch": []}).learn(20).save_replay_buffer(
        tmp_path / "b"
    )
    model = small(Counter(label=1), gamma=0.5)
    model.load_replay_buffer(tmp_path / "b")
    assert model.learn(3)._n_updates == 3
    assert_returns_stay_in_one_episode(model)


def test_a_wrong_buffer_file_is_refused_and_the_buffer_kept(tmp_path):
    model = small().learn(10)
    small(Counter()).save_replay_buffer(tmp_path / "shape")
    with zipfile.ZipFile(tmp_path / "later.pkl", "w") as later:
        later.writestr("data", '{"format_version": 9}')
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([]))
    for name, message in [("shape", "1 actions.*and 2"), ("later", "version 9.*version 3"), ("list", "holds a list")]:
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(tmp_path / name)
    assert model.replay_buffer.size() == 10


@pytest.mark.parametrize("n_envs", [1, 2])
def test_her_waits_for_an_episode_and_continues_from_files(n_envs, tmp_path):
    model = small(bits(), **HER, learning_starts=0, replay_buffer_kwargs={"copy_info_dict": True}).learn(30)
    assert model._n_updates >= 27
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert PathwisePG.load(tmp_path / "model").predict(model.observation_space.sample())[0].shape == (4,)
    loaded = PathwisePG.load(tmp_path / "model", bits(n_envs))
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert np.count_nonzero(loaded.replay_buffer.ep_length) == 30
    assert loaded.learn(10)._n_updates == model._n_updates + 10


@pytest.mark.slow
def test_her_solves_bit_flipping():
    env = BitFlippingEnv(6, continuous=True, max_steps=6)
    model = PathwisePG(env=env, **HER, gamma=0.9, buffer_size=10_000, seed=0).learn(6000)
    assert np.mean(model.ep_success_buffer) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 0}, "tau.*0"),
        ({"target_update_interval": 0}, "target_update_interval.*0"),
        ({"noise_std": -1}, "noise_std.*-1"),
        ({"action_noise": 0.1}, "action_noise.*0.1.*noise_std"),
        ({"gradient_steps": -2}, "gradient_steps.*-2"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage.*handle_timeout_termination"),
        ({"train_freq": 0}, "train_freq.*0"),
        ({"train_freq": (1, "epoch")}, "train_freq.*epoch"),
        ({"train_freq": (1, "episode"), "env": counters(2)}, "train_freq.*one env"),
        ({"policy_kwargs": {"n_critics": 0}}, "n_critics.*0"),
        ({"policy": DDPG.policy_aliases["MlpPolicy"]}, "policy.*TD3Policy"),
        ({"recent_fraction": 0}, "recent_fraction.*0"),
        ({"target_entropy": np.nan}, "target_entropy.*nan"),
        ({"n_steps": 3, "env": bits(), **HER}, "n_steps=3.*replay_buffer_class"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Discrete(2), "Discrete.*NPG"),
        (spaces.Box(0, 5, (1,), np.int64), "int64.*NPG"),
        (spaces.Box(np.float32([0, 1]), np.float32([1, 1])), "low < high.*TransformAction"),
        (spaces.Box(0, np.inf, (1,)), "finite.*TransformAction"),
    ],
)
def test_actions_that_cannot_be_served(space, message):
    with pytest.raises(AssertionError, match=message):
        small(probe(action_space=space))
