"""Returns that were cut short: how they are completed, stored and carried."""

import copy
import pickle

import numpy as np
import pytest
from scipy.sparse import linalg

from sb3_ac_family import MCPrediction, OffPolicyMCPrediction
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.mdp import FiniteMDP
from sb3_ac_family.tables.tails import PRODUCTS, Tails
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import Recorder
from tests.tabular.tasks import PREDICTION, Script, build

both = pytest.mark.parametrize("algorithm", PREDICTION)
RESULTS = ("state_values", "q_values", "state_standard_errors", "q_standard_errors", "bootstrapped_shares")


def with_tails(algorithm, seed=0, steps=1000):
    mdp = random_mdp(0, time_limit=2)
    return build(algorithm, FiniteMDPVecEnv(mdp, 32), target_policy=random_policy(0, mdp), seed=seed).learn(steps)


def assert_same_results(first, second):
    for name in RESULTS:
        np.testing.assert_allclose(getattr(first, name), getattr(second, name), rtol=1e-12, err_msg=name)


def deterministic(successors, rewards, time_limit):
    transitions, everywhere = np.eye(len(rewards))[successors, None], np.full(len(rewards), 1 / len(rewards))
    return FiniteMDP.from_arrays(transitions, np.c_[rewards], initial=everywhere, time_limit=time_limit)


def test_sums_fade_and_merge_in_bounded_memory():
    rng, tails, dense, sizes = np.random.default_rng(0), Tails(3), np.zeros((len(PRODUCTS), 3, 2)), []
    for _ in range(300):
        fading, entries, states = rng.uniform(0.9, 1, 3), rng.integers(3, size=100), rng.integers(2, size=100)
        shares = {"p": rng.random(100) * rng.integers(2, size=100), "r": rng.normal(size=100), "x": rng.random(100)}
        tails.fade(np.arange(3), fading)
        tails.add(entries, states, **shares)
        for sums, name in zip(dense, PRODUCTS, strict=True):
            sums *= fading[:, None] ** len(name)
            np.add.at(sums, (entries, states), np.prod([shares[letter] for letter in name], axis=0))
        sizes.append(len(pickle.dumps(tails)))
    np.testing.assert_allclose(tails.merged()[2:], dense.reshape(len(PRODUCTS), 6))
    assert max(sizes[200:]) < 1.1 * max(sizes[:100])


@both
def test_a_saved_model_and_a_copy_have_the_same_results_and_go_on(algorithm, tmp_path):
    model = with_tails(algorithm)
    assert np.isfinite(model.q_standard_errors[:-1]).all()
    model.save(tmp_path / "model")
    assert_same_results(algorithm.load(tmp_path / "model"), model)
    twin = copy.deepcopy(model)
    assert_same_results(twin, model)
    assert_same_results(twin.learn(500), model.learn(500))


@both
@pytest.mark.parametrize("steps", [1000, None], ids=["tails", "untrained"])
def test_set_parameters_replaces_all_that_was_learned(algorithm, steps):
    model = with_tails(algorithm, seed=1)
    source = with_tails(algorithm) if steps else build(algorithm, random_mdp(0))
    assert not np.allclose(model.state_values, source.state_values)
    model.set_parameters(source.get_parameters())
    assert_same_results(model, source)
    assert model.policy.state_dict().keys() == source.policy.state_dict().keys()


@both
def test_a_policy_saved_alone_keeps_its_tables(algorithm, tmp_path):
    policy = with_tails(algorithm).policy
    policy.save(tmp_path / "policy")
    assert type(policy).load(tmp_path / "policy").state_dict().keys() == policy.state_dict().keys()


@both
def test_writing_to_values_takes_effect_until_they_are_computed_and_then_raises(algorithm):
    model = build(algorithm, Script([0, 1], [1], terminated=False, truncated=True), gamma=0.5)
    model.state_values[1] = 10
    assert model.learn(3).state_values.tolist() == [6, 10]
    for name in RESULTS[:-1]:
        with pytest.raises(ValueError, match="read-only"):
            getattr(model, name)[0] = 0


@both
def test_a_last_state_that_was_never_left_counts_as_0_and_makes_the_error_infinite(algorithm):
    env = Script([0, 1], [0], terminated=False, truncated=True)
    model = build(algorithm, env).learn(100, Recorder(lambda callback: setattr(env, "rewards", [callback.n_calls % 2])))
    assert model.state_values == pytest.approx([0.5, 0])
    assert model.state_standard_errors.tolist() == model.q_standard_errors[:, 0].tolist() == [np.inf, np.inf]


def test_one_cut_at_an_unknown_state_among_many_episodes_only_widens_the_error():
    def vary(callback):
        env.rewards, env.ending = [callback.n_calls % 2], (callback.n_calls != 7, callback.n_calls == 7)

    env = Script([0, 1], [0])
    model = build(MCPrediction, env).learn(400, Recorder(vary))
    assert model.state_standard_errors[0] == pytest.approx(0.5 / 399**0.5 + 0.5 / 400)


@both
def test_endless_episodes_at_gamma_1_spoil_only_the_states_that_lead_to_them(algorithm):
    # 0 and 1 lead to each other for ever, 2 leads to 0, and 3 to 4 and the terminal state 5.
    mdp = deterministic([1, 0, 0, 4, 5, 5], [1, 2, 4, 8, 16, 0], time_limit=1)
    model = build(algorithm, FiniteMDPVecEnv(mdp, 100)).learn(300)
    assert model.state_values == pytest.approx([1, 2, 4 + 1, 24, 16, 0])
    assert np.isinf(model.state_standard_errors).all()


def test_a_rare_way_into_an_endless_loop_makes_the_error_infinite():
    transitions = [[[0, 0.01, 0.495, 0.495]], [[0, 1, 0, 0]], [[0, 0, 1, 0]], [[0, 0, 0, 1]]]
    rewards = np.zeros((4, 1, 4))
    rewards[0, 0, 2] = rewards[1, 0, 1] = 1
    env = FiniteMDPVecEnv(FiniteMDP.from_arrays(transitions, rewards, initial=[0.9, 0.1, 0, 0], time_limit=1), 500)
    assert build(MCPrediction, env).learn(500).state_standard_errors[0] == np.inf
    assert build(MCPrediction, env, gamma=0.5).learn(500).state_standard_errors[0] < 0.05


def test_ordinary_weights_that_make_the_tails_grow_give_no_finite_error():
    env = Script([0, 0], [1], n_actions=2, terminated=False, truncated=True)
    options = {"target_policy": [0], "weighted": False, "gamma": 0.999}
    models = [build(OffPolicyMCPrediction, env, seed=seed, **options).learn(51) for seed in range(6)]
    growing = [model for model in models if model.visit_counts[0, 0] > 25]
    assert growing
    assert all(model.state_values[0] > 0 and model.state_standard_errors[0] == np.inf for model in growing)


@pytest.mark.parametrize("converges", [True, False])
def test_many_last_states_are_solved_for_by_iteration_or_else_directly(converges, monkeypatch):
    rng, lgmres, calls = np.random.default_rng(0), linalg.lgmres, []

    def spy(system, b, **options):
        calls.append(lgmres(system, b, **options) if converges else (0 * b, 1))
        return calls[-1]

    monkeypatch.setattr(linalg, "lgmres", spy)
    mdp = deterministic(rng.permutation(600), rng.normal(size=600), time_limit=3)
    model = build(MCPrediction, FiniteMDPVecEnv(mdp, 3000), gamma=0.9).learn(9000)
    assert model.state_values == pytest.approx(mdp.evaluate(gamma=0.9).state_values)
    assert calls
    assert all(failed != converges for _, failed in calls)


@both
def test_a_stop_completes_the_episodes_under_way_with_the_values_of_their_states(algorithm):
    model = build(algorithm, Script(range(4), [1, 2, 4])).learn(100, Recorder(stop_at=5))
    assert model.state_values.tolist() == [7, 6, 4, 0]
    assert model.state_visit_counts.tolist() == [2, 2, 1, 0]
    assert model.bootstrapped_shares.tolist() == [0.5, 0.5, 0, 0]


@both
@pytest.mark.parametrize(("stop_at", "n_steps"), [(None, 6), (5, 5)])
def test_the_episode_under_way_at_the_budget_is_finished_or_cut_by_a_stop(algorithm, stop_at, n_steps):
    model = build(algorithm, Script(range(4), [1, 2, 4])).learn(4, Recorder(stop_at=stop_at))
    assert (model.num_timesteps, model.state_visit_counts.sum()) == (n_steps, n_steps)
    assert model.state_values.tolist() == [7, 6, 4, 0]
