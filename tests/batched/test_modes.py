"""Every autoreset mode gives the exact answers: a step that only resets is never learned from."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ac_family as family
from sb3_ac_family.envs import FiniteMDPEnv
from sb3_ac_family.experience import transition_queues
from tests.algorithms.recording import FROZEN_TABLE, ascents
from tests.batched.simulators import Tensors, each_mode, simulator
from tests.contract.case import for_cases
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import Clock, Probe, same, set_table, snapshot

BOX = spaces.Box(-1, 1, (1,))


class Ruler(gym.ObservationWrapper):
    """A clock that shows its length beside the time."""

    observation_space = spaces.Box(0, 9, (2,))

    def __init__(self, length, ending):
        super().__init__(Clock(BOX, length, ending))

    def observation(self, time):
        return np.float32([time, self.env.length])


def clocks(mode, ending):
    """One lasts 4 steps, and two are cut after 2 and 3 or run the whole 4."""
    limits = (2, 3, 9) if ending == "truncated" else (9, 9)
    return simulator([lambda limit=limit: gym.wrappers.TimeLimit(Clock(), limit) for limit in limits], mode)


@each_mode
@pytest.mark.parametrize("kind", [family.MCPrediction, family.OffPolicyMCPrediction, family.MCControl])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_tables_hold_the_steps_that_are_left(kind, mode, ending):
    options = {"n_steps": 5, "learning_rate": 0.5} if kind is family.MCControl else {}
    model = kind("TabularPolicy", clocks(mode, ending), gamma=1, seed=0, **options).learn(3000)
    np.testing.assert_allclose(model.state_values, [4, 3, 2, 1, 0], atol=1e-6)
    assert model.visit_counts[4].sum() == 0
    assert {info["r"] - info["l"] for info in model.ep_info_buffer} == {0}


@each_mode
def test_a_random_task_with_a_policy_that_knows_no_last_state(mode):
    mdp = random_mdp(1, time_limit=3)
    table = random_policy(1, mdp)
    env = simulator([partial(FiniteMDPEnv, mdp)] * 8, mode)
    model = family.MCPrediction("TabularPolicy", env, target_policy=lambda s: table[:3][s], seed=0).learn(12_000)
    errors = (model.state_values - mdp.evaluate(table).v)[:3] / model.state_standard_errors[:3]
    assert np.abs(errors).max() < 3.5
    assert model.state_standard_errors[:3].max() < 0.15


@each_mode
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("kind", [family.NPG, family.QActorCritic])
def test_a_batch_has_only_transitions_and_bootstraps_from_the_last_state(kind, mode, tensors):
    env = simulator([partial(Clock, length=2, ending="truncated")] * 2, mode)
    options = {"n_steps": 6, "gamma": 0.5, "gae_lambda": 1, "policy_kwargs": FROZEN_TABLE}
    model, batches = kind("MlpPolicy", Tensors(env) if tensors else env, **options), []
    set_table(model.policy.value_net, [7, 5, 12])
    model.update = batches.append
    model.learn(12)
    pairs = sorted(zip(batches[0].observations.tolist(), batches[0].returns.tolist(), strict=True))
    count = 4 if mode is AutoresetMode.NEXT_STEP else 6
    assert pairs == [(0, 1 + 0.5 + 0.25 * 12)] * count + [(1, 1 + 0.5 * 12)] * count


@each_mode
@pytest.mark.parametrize("tensors", [False, True])
def test_reinforce_gets_whole_episodes(mode, tensors):
    env, seen = clocks(mode, "truncated"), set()
    model = family.REINFORCE("MlpPolicy", Tensors(env) if tensors else env, n_steps=5, gamma=1)

    def update(episodes):
        reached = dict(
            zip(np.flatnonzero(episodes.cut), [] if episodes.cut_at is None else episodes.cut_at.tolist(), strict=True)
        )
        for start, end in zip(episodes.starts, episodes.ends, strict=True):
            seen.add(
                (*episodes.observations[start : end + 1].tolist(), float(episodes.returns(1)[start]), reached.get(end))
            )
        return {}

    model.update = update
    model.learn(90)
    assert seen == {(0, 1, 2.0, 2), (0, 1, 2, 3.0, 3), (0, 1, 2, 3, 4.0, None)}


@each_mode
def test_traces_give_the_lambda_return(mode):
    env = simulator([partial(Clock, length=2, ending="truncated")], mode)
    model = family.TDLambdaActorCritic("MlpPolicy", env, gamma=0.5, gae_lambda=0.4, policy_kwargs=FROZEN_TABLE)
    set_table(model.policy.value_net, [7, 5, 12])
    model.learn(6)
    steps = ascents(model, model.policy.value_net)[..., 0]
    first, second = 1 + 0.5 * 5 - 7, 1 + 0.5 * 12 - 5
    assert len(steps) == (4 if mode is AutoresetMode.NEXT_STEP else 6)
    np.testing.assert_allclose(steps, [[first, 0, 0], [0.2 * second, second, 0]] * (len(steps) // 2), atol=1e-6)


@each_mode
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: VecNormalize(family.GymVecEnv(env))], ids=["bare", "normalised"]
)
def test_replay_holds_only_transitions(mode, ending, n_steps, wrap, monkeypatch):
    monkeypatch.setattr(transition_queues, "MOST_STEPS", 4)
    env = wrap(simulator([partial(Ruler, length, ending) for length in (1, 2, 5)], mode))
    model = family.PathwisePG("MlpPolicy", env, n_steps=n_steps, gamma=1, buffer_size=999).learn(120).learn(120)
    buffer = model.replay_buffer
    size = buffer.size()
    assert size >= 39
    np.testing.assert_allclose(buffer.next_observations[:size] - buffer.observations[:size] - [1, 0], 0, atol=1e-4)
    assert np.allclose(buffer.rewards[:size], 1)
    drawn = buffer.sample(500)
    np.testing.assert_allclose(drawn.rewards[:, 0], (drawn.next_observations - drawn.observations)[:, 0], atol=1e-4)
    is_last = np.isclose(*drawn.next_observations.numpy().T, atol=1e-4)
    np.testing.assert_array_equal(drawn.dones[:, 0], is_last & (ending == "terminated"))


@pytest.mark.parametrize("chances", [(1, 0, 0), (1, 1, 0), (1, 0.5, 0.1)])
def test_replay_loses_nothing_while_an_env_is_idle_for_long(chances, monkeypatch):
    monkeypatch.setattr(transition_queues, "MOST_STEPS", 4)
    queues, rng, given, rows = transition_queues.TransitionQueues(3), np.random.default_rng(0), [], []
    for step in range(200):
        numbers, real = 1000 * np.arange(3) + step, rng.random(3) < chances
        given += numbers[real].tolist()
        ends = np.array(chances) < 1  # An env is idle only between episodes.
        if row := queues.exchange((numbers, ends, [{}] * 3), real):
            rows.append((row[0].copy(), row[1].copy()))
    stored, dones = map(np.array, zip(*rows, strict=True))
    assert len(set(stored.flat)) == stored.size >= len(given) - 2 * 4
    assert set(stored.flat) <= set(given)
    assert np.all((np.diff(stored, axis=0) == 1) | dones[:-1])


@each_mode
@for_cases(lambda case: case.algorithm is not family.A3C)
def test_a_sync_vector_env_gives_what_a_dummy_vec_env_does(case, mode):
    make = partial(case.env, length=3, ending="truncated")
    models = [
        case.model(env).learn(96) for env in (SyncVectorEnv([make] * 2, autoreset_mode=mode), make_vec_env(make, 2))
    ]
    np.testing.assert_allclose(
        *(
            [x for value in snapshot(m).values() if isinstance(value, np.ndarray) for x in value.ravel()]
            for m in models
        ),
        atol=1e-5,
    )
    assert same(*([info["l"] for info in model.ep_info_buffer] for model in models))


@each_mode
def test_stacked_frames_hold_nothing_of_the_episode_before(mode):
    env, batches = VecFrameStack(family.GymVecEnv(simulator([partial(Ruler, 2, "truncated")], mode)), 2), []
    model = family.NPG("MlpPolicy", env, n_steps=6)
    model.update = batches.append
    model.learn(6)
    assert set(map(tuple, batches[0].observations.tolist())) == {(0, 0, 0, 2), (0, 2, 1, 2)}
    assert model.trajectory.cut_observations()[0].tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("kind", [family.NPG, family.QActorCritic, family.REINFORCE])
def test_a_rollout_of_nothing_but_resets(kind):
    model = kind("MlpPolicy", simulator([partial(Probe, length=1)]), n_steps=1).learn(8)
    assert model._n_updates == 4
