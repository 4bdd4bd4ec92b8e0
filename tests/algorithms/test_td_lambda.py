import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family import TDLambdaActorCritic
from tests.algorithms.recording import FROZEN_TABLE, ascents
from tests.networks import both_paths, on_path, plain, randomize, vector
from tests.probes import Clock, Recorder, set_table

GAMMA, VALUES = 0.9, np.array([1.0, -2.0, 0.5, 3.0, 10.0])


def frozen(env, gae_lambda):
    model = TDLambdaActorCritic(
        "MlpPolicy", env, gamma=GAMMA, gae_lambda=gae_lambda, max_grad_norm=None, seed=0, policy_kwargs=FROZEN_TABLE
    )
    set_table(model.policy.value_net, VALUES)
    set_table(model.policy.action_net, np.zeros((5, 2)))
    return model


def forward_errors(ending, gae_lambda):
    """λ-return less V at each step of a four-step Clock, from the definition as a mixture of n-step returns."""
    values = np.append(VALUES[:4], VALUES[4] * (ending == "truncated"))
    errors = []
    for t in range(4):
        n_step = [sum(GAMMA**k for k in range(n)) + GAMMA**n * values[t + n] for n in range(1, 5 - t)]
        shares = [(1 - gae_lambda) * gae_lambda**k for k in range(3 - t)] + [gae_lambda ** (3 - t)]
        errors.append(np.dot(shares, n_step) - values[t])
    return np.array(errors)


@pytest.mark.parametrize("gae_lambda", [0, 0.6, 1])
def test_held_back_updates_equal_the_forward_view(gae_lambda):
    endings = ["terminated", "truncated"]
    env = DummyVecEnv([lambda ending=ending: Clock(ending=ending) for ending in endings])
    model = frozen(env, gae_lambda).learn(16)  # Two episodes in each env, so a trace that outlived one would show.
    errors = np.array([forward_errors(ending, gae_lambda) for ending in endings])
    scores = np.array([clock.actions for clock in env.envs]).reshape(2, 2, 4) - 0.5
    np.testing.assert_allclose(ascents(model, model.policy.value_net).sum(0)[:4, 0], 2 * errors.mean(0), atol=1e-5)
    np.testing.assert_allclose(
        ascents(model, model.policy.action_net).sum(0)[:4, 1], (scores.sum(1) * errors).mean(0), atol=1e-5
    )


def test_a_trace_survives_a_stop_but_not_a_reset():
    resumed = frozen(Clock(), 1).learn(9, Recorder(stop_at=2)).learn(2, reset_num_timesteps=False)
    reset = frozen(Clock(), 1).learn(9, Recorder(stop_at=2)).learn(4)
    for model in (resumed, reset):
        total = ascents(model, model.policy.value_net)[-4:].sum(0)[:4, 0]
        np.testing.assert_allclose(total, forward_errors("terminated", 1), atol=1e-5)


def test_each_network_steps_at_its_own_rate():
    textbook = plain(net_arch=[], optimizer_class=th.optim.SGD)
    env = Clock(length=1)
    model = TDLambdaActorCritic(
        "MlpPolicy", env, learning_rate=0.2, critic_learning_rate=0.3, max_grad_norm=None, policy_kwargs=textbook
    )
    set_table(model.policy.action_net, np.zeros((2, 2)))
    model.learn(1)
    assert model.policy.value_net.bias.item() == pytest.approx(0.3)
    assert model.policy.action_net.bias[int(env.actions[0])].item() == pytest.approx(0.1)


@pytest.mark.parametrize("gae_lambda", [0, 0.9])
def test_a_linear_critic_reaches_the_td_fixed_point(gae_lambda):
    feature = np.float32([[1], [-1], [0.5], [-0.5], [0]])  # V is not linear in it, so the answer depends on λ.
    env = TransformObservation(Clock(), feature.__getitem__, spaces.Box(-1, 1))
    model = TDLambdaActorCritic(
        "MlpPolicy", env, gamma=GAMMA, gae_lambda=gae_lambda, critic_learning_rate="lin_0.02", seed=0,
        policy_kwargs=plain(net_arch=[], optimizer_class=th.optim.SGD),
    ).learn(3000)  # fmt: skip

    features, identity, moves = np.column_stack([feature[:4], np.ones(4)]), np.eye(4), np.eye(4, k=1)
    traces = features.T @ np.linalg.inv(identity - GAMMA * gae_lambda * moves)
    fixed_point = np.linalg.solve(traces @ (identity - GAMMA * moves) @ features, traces @ np.ones(4))
    critic = model.policy.value_net
    np.testing.assert_allclose([critic.weight.item(), critic.bias.item()], fixed_point, atol=0.01)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_divergence_is_a_value_error():
    textbook = plain(net_arch=[], optimizer_class=th.optim.SGD)
    model = TDLambdaActorCritic(
        "MlpPolicy", Clock(), critic_learning_rate=50, max_grad_norm=None, seed=0, policy_kwargs=textbook
    )
    with pytest.raises(ValueError, match="diverged"):
        model.learn(1000)
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


def by_the_book(policy, clocks, n_steps, gae_lambda, rates, ent_coef):
    """Each env's traces in a loop, by autograd. The envs' updates at one step are averaged."""
    parameters = list(policy.parameters())

    def gradient(value):
        parts = th.autograd.grad(value.sum(), parameters, retain_graph=True, materialize_grads=True)
        return th.nn.utils.parameters_to_vector(parts)

    traces = {}
    for step in range(n_steps):
        change = 0
        for clock in clocks:
            t, action = step % clock.length, th.tensor(clock.actions[step][None]).float()
            value, log_prob, entropy = policy.evaluate_actions(th.tensor([t]), action)
            goes_on = t + 1 < clock.length or clock.ending == "truncated"
            error = 1 + goes_on * GAMMA * policy.predict_values(th.tensor([t + 1])).item() - value.item()
            critic, actor = traces[clock] if t else (0, 0)
            critic = GAMMA * gae_lambda * critic + gradient(value)
            actor = GAMMA * gae_lambda * actor + GAMMA**t * gradient(log_prob)
            traces[clock] = critic, actor
            change += rates[0] * error * critic + rates[1] * (error * actor + ent_coef * gradient(entropy))
        th.nn.utils.vector_to_parameters(th.tensor(vector(policy)) + change / len(clocks), parameters)
    return vector(policy)


@both_paths
@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.MultiBinary(2)], ids=str)
def test_all_envs_in_one_pass_equal_a_loop_over_them(actions, path):
    clocks = [Clock(actions, *episode) for episode in [(4, "terminated"), (3, "truncated"), (2, "both")]]
    for clock in clocks:
        clock.observation_space = spaces.Discrete(5)
    model = TDLambdaActorCritic(
        "MlpPolicy", DummyVecEnv([lambda clock=clock: clock for clock in clocks]), gamma=GAMMA, gae_lambda=0.7,
        critic_learning_rate=0.05, learning_rate=0.1, ent_coef=0.3, discount_weights=True, max_grad_norm=None, seed=0,
        policy_kwargs=plain(net_arch=[4], optimizer_class=th.optim.SGD),
    )  # fmt: skip
    randomize(model.policy)
    start = copy.deepcopy(model.policy)
    on_path(path, model).learn(3 * 9)
    np.testing.assert_allclose(vector(model.policy), by_the_book(start, clocks, 9, 0.7, (0.05, 0.1), 0.3), atol=1e-5)
