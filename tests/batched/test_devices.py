"""What only a second device can show. Without a GPU, `make test-device` runs these on a fake one."""

import copy

import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_ac_family import NPG, REINFORCE, QActorCritic
from sb3_ac_family.envs import TorchCartPole, TorchPendulum
from tests.networks import DEVICE, needs_gpu, vector
from tests.probes import Recorder


@needs_gpu
@pytest.mark.skipif(DEVICE != "fake", reason="only the fake device counts its waits")
@pytest.mark.filterwarnings("ignore:No episode finished")
@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        (NPG, TorchCartPole, {}),
        (NPG, TorchPendulum, {}),
        (NPG, TorchPendulum, {"use_sde": True, "sde_sample_freq": 2}),
        (QActorCritic, TorchPendulum, {}),
        (REINFORCE, TorchCartPole, {}),
    ],
)
def test_no_step_waits_and_the_waits_of_an_update_are_bounded(kind, task, settings):
    from tests.fake_device import WAITS

    model = kind("MlpPolicy", task(128, DEVICE), n_steps=16, **settings).learn(1)
    WAITS.clear()
    model.learn(16 * 128, steps := Recorder(lambda _: WAITS.total()), reset_num_timesteps=False)
    assert len(set(steps.seen[1:])) == 1, str(WAITS)
    assert WAITS.total() <= 200, str(WAITS.most_common())


@needs_gpu
@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize(("saved_on", "model_on", "env_on"), [(1, 1, 1), (1, 0, 0), (0, 1, 1), (1, 0, 1), (0, 1, 0)])
def test_a_rollout_is_resumed_on_any_device(use_sde, saved_on, model_on, env_on, tmp_path):
    devices, env = ["cpu", DEVICE], TorchPendulum(4, ["cpu", DEVICE][saved_on])
    model = NPG("MlpPolicy", env, n_steps=8, seed=0, use_sde=use_sde, cg_max_steps=2)
    model.learn(32, ConvertCallback(lambda seen, _: seen["self"].num_timesteps < 20)).save(tmp_path / "model")
    twin = TorchPendulum(4, devices[env_on])
    twin.state, twin.ages = (copy.deepcopy(own).to(twin.device) for own in (env.state, env.ages))
    loaded = NPG.load(tmp_path / "model", twin, devices[model_on], force_reset=False)
    start = vector(model.policy)
    expected, found = (vector(own.learn(12, reset_num_timesteps=False).policy) - start for own in (model, loaded))
    assert loaded.num_timesteps == 32
    np.testing.assert_allclose(found, expected, rtol=2e-2, atol=2e-2 * np.abs(expected).max())
