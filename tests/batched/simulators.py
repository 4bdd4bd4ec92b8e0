"""Vector envs that have no single envs to reset, in each autoreset mode, of arrays or of tensors."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from sb3_ac_family.maths.arrays import map_arrays

each_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


class Opaque(gym.vector.VectorWrapper):
    """Pays for a step that only resets too, as a careless reward wrapper would."""

    def __init__(self, env):
        super().__init__(env)
        self.resting = False

    def reset(self, **options):
        self.resting = False
        return self.env.reset(**options)

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        rewards = np.where(self.resting, 1000.0, rewards)
        self.resting = (terminated | truncated) & (self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP)
        return observations, rewards, terminated, truncated, info


class Tensors(gym.vector.VectorWrapper):
    """Its own conversions go through DLPack, which a test that counts the product's does not see."""

    def __init__(self, env, device="cpu", with_infos=True):
        super().__init__(env)
        self.device, self.with_infos = device, with_infos

    def tensors(self, answer):
        def convert(array):
            return th.as_tensor(array, device=self.device) if array.dtype != object else array

        return map_arrays(convert, answer) if self.with_infos else (*map_arrays(convert, answer[:-1]), answer[-1])

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": np.from_dlpack(options["reset_mask"].cpu())}
        return self.tensors(self.env.reset(seed=seed, options=options))

    def step(self, actions):
        assert actions.device.type == self.device
        return self.tensors(self.env.step(np.from_dlpack(actions.cpu())))


def simulator(makers, mode=AutoresetMode.NEXT_STEP):
    return Opaque(SyncVectorEnv(makers, autoreset_mode=mode, copy=False))
