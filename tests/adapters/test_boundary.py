"""Every kind of env gives the same steps, and tells its own score where it can."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecNormalize

from sb3_ac_family import A3C, NPG, REINFORCE, GymVecEnv, MCPrediction, TDLambdaActorCritic
from sb3_ac_family.adapters.batched import BatchedVecEnv, VectorInfos
from sb3_ac_family.adapters.choice import adapter_for, as_vec_env
from sb3_ac_family.adapters.step import Step
from tests.batched.simulators import Tensors, simulator
from tests.masks.tasks import by_info
from tests.networks import plain
from tests.probes import Clock, Probe, Recorder


def task():
    return by_info(Clock(spaces.Discrete(3), length=3, ending="truncated"))


KINDS = {
    "gym.Env": task,
    "VecEnv": lambda: make_vec_env(task),
    "Async": lambda: AsyncVectorEnv([task], context="fork"),
    "Async without shared memory": lambda: AsyncVectorEnv([task], shared_memory=False, context="fork"),
    "wrapped simulator": lambda: VecMonitor(GymVecEnv(simulator([task]))),
    "tensors": lambda: Tensors(simulator([task])),
} | {mode.value: partial(simulator, [task], mode) for mode in AutoresetMode}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:.*already wrapped")
def test_every_kind_of_env_gives_the_same_transitions(kind):
    adapter = adapter_for(as_vec_env(KINDS[kind]()))
    observations, masks, found = adapter.reset(), adapter.first_masks(), []
    while len(found) < 6:
        step = adapter.advance(adapter.present_masks(observations, masks).argmax(1), read_masks=True)
        assert type(step) is Step
        if step.idle is None or not step.idle[0]:
            totals = [(info["episode"]["r"], info["episode"]["l"]) for info in step.episodes(1)]
            led_to = (step.last if step.ends[0] else step.observations)[0]
            found.append((observations[0], led_to, step.rewards[0], step.ends[0], step.truncated[0], totals))
        observations, masks = step.observations, step.masks
    assert found == [(0, 1, 1, False, False, []), (1, 2, 1, False, False, []), (2, 3, 1, True, True, [(3, 3)])] * 2
    adapter.close()


class Leaving(BatchedVecEnv):
    """Two agents are paid 1 a step. The first leaves after two steps, and is back when the second ends after six."""

    render_mode = None

    def __init__(self):
        super().__init__(2, spaces.Discrete(7), spaces.Discrete(2))

    def _reset_all(self):
        self.time = 0
        return np.zeros(2, int), {}

    def _simulate(self, actions):
        idle, self.time = np.array([self.time >= 2, False]), self.time + 1
        ends, last, self.time = self.time == np.array([2, 6]), np.minimum(self.time, [2, 6]), self.time % 6
        starts, self.next_idle = np.full(2, self.time == 0), np.array([self.time >= 2, False])
        step = Step(last * ~starts, np.where(idle, 0.0, 1.0), ends, ends & False, starts, last, idle)
        return step, VectorInfos({}, {}, {})

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * 2

    set_attr = env_method = close = None


def test_rows_that_are_idle_for_many_steps_are_never_learned_from():
    model = MCPrediction("TabularPolicy", Leaving()).learn(24)
    assert model.state_values.tolist() == [4, 3, 4, 3, 2, 1, 0]
    assert model.state_visit_counts.tolist() == [4, 4, 2, 2, 2, 2, 0]
    assert model.n_episodes == 4

    rows = []
    model = NPG("MlpPolicy", Leaving(), n_steps=6, gamma=1, gae_lambda=1, policy_kwargs=plain())
    model.update = lambda batch: rows.extend(zip(batch.observations.tolist(), batch.returns.tolist(), strict=True))
    model.learn(12)
    assert sorted(rows) == [(0, 2), (0, 6), (1, 1), (1, 5), (2, 4), (3, 3), (4, 2), (5, 1)]

    model = REINFORCE("MlpPolicy", Leaving(), n_steps=4)
    model.update = lambda episodes: rows.append(episodes.rewards.tolist()) or {}
    model.learn(16)
    assert rows[-2:] == [[1] * 2, [1] * 8]

    assert A3C("MlpPolicy", Leaving(), n_steps=2, processes=False).learn(12)._n_updates == 4


def test_sb3_hears_of_an_episode_that_ended_many_steps_before_the_reset():
    (env := Leaving()).reset()
    *_, dones, infos = [env.step(np.zeros(2, int)) for _ in range(6)][-1]
    assert dones.all()
    assert [(info["episode"]["r"], info["terminal_observation"]) for info in infos] == [(2, 2), (6, 6)]
    assert {info["r"] for info in TDLambdaActorCritic("MlpPolicy", Leaving()).learn(600).ep_info_buffer} == {2, 6}


class Foreign(VecEnvWrapper):
    """As SuperSuit's is, it is a wrapper around something that is no `VecEnv`, and answers only what PPO asks."""

    def __init__(self, vector_env):
        self.num_envs, self.render_mode, self.envs = vector_env.num_envs, None, vector_env
        self.observation_space, self.action_space = vector_env.single_observation_space, vector_env.single_action_space
        self.venv = inner = SimpleNamespace(observation_space=self.observation_space)
        inner.reset, inner.step, inner.unwrapped = vector_env.reset, vector_env.step, inner

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, _, _ = self.venv.step(self.actions)
        return observations, rewards, terminated.astype(np.uint8), [{} for _ in rewards]

    def getattr_recursive(self, name):
        raise AttributeError(name)

    def getattr_depth_check(self, name, already_found):
        return None


class ForeignWithMasks(Foreign):
    """Also as SuperSuit's, it fills `reset_infos` only in `reset`."""

    def reset(self):
        observations, info = self.venv.reset()
        self.reset_infos = [{"action_mask": mask} for mask in info["action_mask"]]
        return observations

    def step_wait(self):
        observations, rewards, terminated, _, info = self.venv.step(self.actions)
        return observations, rewards, terminated, [{"action_mask": mask} for mask in info["action_mask"]]


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_an_env_may_give_the_same_info_dict_each_time(wrap):
    class OneInfo(Probe):
        def reset(self, **options):
            self.info = vars(self).get("info", {})
            self.info["action_mask"] = np.int8([1, 0])
            return super().reset(**options)[0], self.info

        def step(self, action):
            self.info["action_mask"] = np.int8([0, 1])
            return *super().step(action)[:2], True, False, self.info

    env = OneInfo(spaces.Box(0, 1, (1,)))
    NPG("MlpPolicy", wrap(make_vec_env(lambda: env)), n_steps=8).learn(8)
    assert np.ravel(env.actions).tolist() == [0] * 8


def test_a_new_episodes_mask_may_be_in_the_steps_own_info():
    tasks = simulator([lambda: by_info(Probe(action_space=spaces.Discrete(3)))] * 2, AutoresetMode.SAME_STEP)
    tasks.reset(seed=0)
    NPG("MlpPolicy", ForeignWithMasks(tasks), n_steps=64).learn(128)  # The envs refuse a forbidden action.
    assert len(tasks.unwrapped.envs[0].unwrapped.actions) == 64


@pytest.mark.filterwarnings("ignore:Training and eval env are not")
@pytest.mark.parametrize("use_action_mask", [True, False])
def test_any_vec_env_that_ppo_trains_on(use_action_mask):
    env = Foreign(simulator([Clock] * 2, AutoresetMode.SAME_STEP))
    model = NPG("MlpPolicy", env, n_steps=8, use_action_mask=use_action_mask)
    model.learn(16, EvalCallback(make_vec_env(Clock), verbose=0))
    assert model.rollout_buffer.episode_starts[:, 0].tolist() == [1, 0, 0, 0] * 2


def test_a_single_env_that_counts_its_own_score():
    env = TransformReward(RecordEpisodeStatistics(Clock()), lambda reward: reward / 10)
    assert {info["r"] for info in NPG("MlpPolicy", env, n_steps=8).learn(8).ep_info_buffer} == {4}


class Lives(gym.vector.VectorWrapper):
    """Reports as EnvPool's Atari games do: clipped rewards, an end at each life, and the game's own in the info."""

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        is_over = terminated & (self.env.unwrapped.n_lives % 3 == 2)
        self.env.unwrapped.n_lives += terminated
        return (
            observations,
            rewards.clip(0, 1),
            terminated,
            truncated,
            info | {"reward": rewards, "terminated": 1 * is_over},
        )


def test_envpools_games_are_logged_whole_and_unclipped():
    pool = gym.vector.SyncVectorEnv([partial(Clock, length=2, reward=lambda *_: 10)])
    pool.config, pool.n_lives = {"episodic_life": True, "reward_clip": True}, np.zeros(1, int)
    model = NPG("MlpPolicy", Lives(pool), n_steps=18).learn(1)
    assert [(info["r"], info["l"]) for info in model.ep_info_buffer] == [(60, 6)] * 2
    assert model.rollout_buffer.rewards.max() == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_ale_does_not_tell_its_score_and_that_is_said():
    gym.register_envs(pytest.importorskip("ale_py"))
    with pytest.warns(UserWarning, match="reward_clipping=False"):
        GymVecEnv(gym.make_vec("ALE/Pong-v5", 1))
    GymVecEnv(gym.make_vec("ALE/Pong-v5", 1, reward_clipping=False))


def test_a_dummy_vec_envs_buffers_follow_the_steps():
    def agree(callback):
        seen, buffers = callback.locals, (env.buf_obs[None], env.buf_rews, env.buf_dones)
        arrays = (seen["new_obs"], seen["rewards"], seen["dones"])
        return all(map(np.array_equal, buffers, arrays)) and env.buf_infos == list(seen["infos"])

    env = make_vec_env(lambda: Clock(length=3), 2)
    NPG("MlpPolicy", env, n_steps=8).learn(16, steps := Recorder(agree))
    assert steps.seen == [True] * 8
