import numpy as np
import pytest
from gymnasium import spaces

from sb3_ac_family import NPG
from sb3_ac_family.adapters import monitor
from tests.networks import plain
from tests.probes import Clock, Probe, Recorder, set_table


def linear_model(env, **options):
    return NPG("MlpPolicy", env, gamma=0.9, seed=0, policy_kwargs=plain(net_arch=[]), **options)


@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("both", 1), ("terminated", 1)])
def test_a_time_limit_bootstraps_from_the_last_state(ending, target):
    model = linear_model(Clock(length=1, ending=ending), n_steps=3)
    set_table(model.policy.value_net, [-5, 10])
    rollout = model.learn(3).rollout_buffer
    np.testing.assert_allclose(rollout.returns, target)
    np.testing.assert_allclose(rollout.advantages, target + 5)
    assert (rollout.rewards == 1).all()


def test_the_edge_of_a_rollout_bootstraps():
    model = linear_model(Clock(length=3), n_steps=2, gae_lambda=1)
    set_table(model.policy.value_net, [1, 2, 20, 4])
    np.testing.assert_allclose(model.learn(2).rollout_buffer.returns[:, 0], [1 + 0.9 * 19, 19])


def test_a_stop_loses_no_step_and_a_reset_starts_afresh():
    model = linear_model(Clock(length=20), n_steps=6)
    model.learn(100, Recorder(stop_at=4)).learn(1, reset_num_timesteps=False)
    assert model.rollout_buffer.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert model.num_timesteps == 6
    model.learn(100, Recorder(stop_at=4), reset_num_timesteps=False).learn(1)
    assert model.rollout_buffer.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_stop_on_the_last_step_of_a_rollout_loses_no_update():
    model = linear_model(Clock(length=20), n_steps=6).learn(100, Recorder(stop_at=6))
    assert model.learn(1, reset_num_timesteps=False)._n_updates == 2


def test_the_raw_sample_is_kept_and_the_clipped_one_executed():
    env = Probe(action_space=spaces.Box(10, 20))
    model = NPG("MlpPolicy", env, n_steps=64, seed=0, policy_kwargs=plain(log_std_init=1)).learn(64)
    samples = model.rollout_buffer.actions[:, 0]
    assert np.abs(samples - 15).max() > 10
    np.testing.assert_allclose(env.actions, samples.clip(10, 20), rtol=1e-6)


def test_action_noise_is_not_the_stream_of_the_env():
    model = NPG("MlpPolicy", "CartPole-v1", seed=5)
    assert model.rng.random() != np.random.default_rng(5).random()


def test_the_monitor_stays_small_and_exact(monkeypatch):
    monkeypatch.setattr(monitor, "KEPT_REWARDS", 4)
    monkeypatch.setattr(monitor, "KEPT_EPISODES", 2)
    env = monitor.BoundedMonitor(Clock(length=11))
    for _ in range(9):
        env.reset()
        *_, info = [env.step(0) for _ in range(11)][-1]
        assert len(env.rewards) <= 4
        assert (info["episode"]["r"], info["episode"]["l"]) == (11, 11)
    assert env.get_episode_lengths() == [11] * 3


@pytest.mark.parametrize("env", ["Blackjack-v1", "CartPole-v1"])
def test_predict_explains_a_reset_pair(env):
    model = NPG("MlpPolicy", env)
    with pytest.raises(ValueError, match="reset"):
        model.predict(model.get_env().envs[0].reset())
