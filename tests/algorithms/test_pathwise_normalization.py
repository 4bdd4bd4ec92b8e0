"""Under VecNormalize, replay is stored in the env's units and normalised as it is sampled."""

import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from tests.algorithms.pathwise import counters, small
from tests.probes import Recorder


def test_replay_is_stored_raw_and_normalised_as_it_is_sampled():
    env = VecNormalize(counters(2, reward=7.0))
    model = small(env).learn(40)
    buffer = model.replay_buffer
    assert set(buffer.rewards[:20].flat) == {7}
    np.testing.assert_allclose(buffer.next_observations[:20] - buffer.observations[:20] - [0, 0, 1], 0, atol=1e-4)
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 100, 400, 49.0
    batch = model.sample(200)
    assert set(np.round(batch.observations[:, 2] * 20 + 100, 2)) == {0, 1, 2, 3, 4}
    np.testing.assert_allclose(batch.rewards, 1, rtol=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: VecFrameStack(VecNormalize(env), 2),
        lambda env: VecFrameStack(VecNormalize(env, norm_obs=False), 2),
        lambda env: VecNormalize(VecFrameStack(env, 2)),
    ],
    ids=["outside", "outside, rewards only", "inside"],
)
def test_frames_may_be_stacked_on_either_side(wrap):
    assert small(wrap(counters(1))).learn(20)._n_updates == 4


def test_stacked_frames_are_sampled_as_they_were_seen_while_the_statistics_stand():
    normalizer = VecNormalize(counters(2), training=False)
    normalizer.obs_rms.mean[:], normalizer.obs_rms.var[:] = [1, 2, 3], [1, 4, 16]
    acted_on = Recorder(lambda callback: callback.model._last_obs.copy())
    model = small(VecFrameStack(normalizer, 2), gradient_steps=0).learn(24, acted_on)
    seen, sampled = np.concatenate(acted_on.seen), model.sample(1000).observations
    np.testing.assert_allclose(np.unique(sampled.round(4), axis=0), np.unique(seen.round(4), axis=0), atol=1e-4)


@pytest.mark.parametrize("training", [False, True], ids=["fixed statistics", "moving statistics"])
def test_each_stacked_frame_is_stored_raw_and_normalised_by_the_present_statistics(training):
    normalizer = VecNormalize(counters(2), training=training)
    model = small(VecFrameStack(normalizer, 2), gradient_steps=0).learn(24)
    happened = np.array([[[env, step // 5, step % 5] for env in (0, 1)] for step in range(12)], float)
    following = np.concatenate([happened, happened + np.array([0, 0, 1])], axis=2)
    np.testing.assert_allclose(model.replay_buffer.next_observations[:12], following, atol=1e-4)
    np.testing.assert_allclose(model.replay_buffer.observations[:12, :, 3:], happened, atol=1e-4)

    normalizer.obs_rms.mean[:], normalizer.obs_rms.var[:] = [1, 2, 3], [1, 4, 16]
    restored = model.sample(1000).next_observations * np.tile([1, 2, 4], 2) + np.tile([1, 2, 3], 2)
    assert set(map(tuple, restored.round(3))) == set(map(tuple, following.reshape(-1, 6)))
