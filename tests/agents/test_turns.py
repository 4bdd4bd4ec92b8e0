"""Games in turns, and self-play."""

import copy
from collections import defaultdict

import numpy as np
import pettingzoo
import pytest
from gymnasium.wrappers import TransformObservation
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ac_family import NPG, MCControl, MCPrediction, TurnBasedEnv
from sb3_ac_family.core import self_play
from tests.agents.tasks import Nim
from tests.probes import same, weights

WINNING = {1: 1, 2: 2, 4: 1, 5: 2, 7: 1}


def test_a_step_runs_to_the_seats_next_turn_and_the_seats_take_turns():
    env = TurnBasedEnv(Nim(), opponent=lambda heap: 1)
    games = [[env.reset()[0], *(env.step(action)[:3] for action in actions)] for actions in ([2, 2, 1], [1, 1, 1])]
    assert games[0] == [7, (4, 0.01, False), (1, 0.01, False), (0, 1, True)]
    assert games[1] == [6, (4, 0.01, False), (2, 0.01, False), (0, -0.99, True)]


def test_the_values_against_a_given_opponent_are_exact():
    env = TurnBasedEnv(Nim(), opponent=lambda heap: 1)
    model = MCPrediction("TabularPolicy", env, target_policy=lambda heap: 1, gamma=0.5).learn(200)
    wanted = {1: 1, 3: 0.51, 5: 0.265, 7: 0.1425, 2: -0.99, 4: -0.485, 6: -0.2325}
    np.testing.assert_allclose(model.state_values[list(wanted)], list(wanted.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "policy", "settings"), [(MCControl, "TabularPolicy", {}), (NPG, "MlpPolicy", {"n_steps": 256})]
)
def test_self_play_finds_the_winning_moves_and_logs_its_results(kind, policy, settings):
    model = kind(policy, [Nim(), Nim()], seed=0, **settings).learn(8000, log_interval=None)
    assert {heap: model.predict(heap, deterministic=True)[0] for heap in WINNING} == WINNING
    logged = model.logger.name_to_value
    assert logged["self_play/return_against_random"] > 0.5
    assert -1 < logged["self_play/return_against_earlier"] < logged["self_play/return_against_random"]
    assert evaluate_policy(model, model.get_env(), 100)[0] > 0.7  # After `learn`, the opponent is chance.


@pytest.mark.parametrize(("policy", "starts_late"), [("MlpPolicy", True), ("MlpLstmPolicy", False)])
def test_only_games_that_are_not_logged_have_random_openings_and_none_with_memory(policy, starts_late):
    model, heaps = NPG(policy, Nim(), n_steps=32, seed=0).learn(32), defaultdict(set)
    with self_play.playing_itself(model):
        (env,) = self_play.games_without_opponent(model.env)
        for _ in range(300):
            heap, _ = env.reset()
            heaps[env._present_opponent().name].add(heap)
    assert heaps["random"] == {5, 6, 7}
    assert heaps[None] == set(range(1 if starts_late else 5, 8))


def test_the_pool_is_bounded_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(self_play, "FEWEST_STEPS", 8)
    model = NPG("MlpLstmPolicy", Nim(), n_steps=64, seed=0).learn(512)
    pool = model._pool_of_copies.weights
    assert len(pool) == self_play.MOST_COPIES
    assert not pool[0]["action_net.weight"].equal(pool[-1]["action_net.weight"])
    model.save(tmp_path / "model")
    loaded = NPG.load(tmp_path / "model", Nim())
    assert all(
        own["action_net.weight"].equal(other["action_net.weight"])
        for own, other in zip(pool, loaded._pool_of_copies.weights, strict=True)
    )
    assert loaded.learn(64)._pool_of_copies.n_steps > 512


def test_a_seed_and_a_copy_repeat_a_run_of_tic_tac_toe():
    first, second = (
        NPG("MultiInputPolicy", pettingzoo.make("aec", "classic/tictactoe-v3"), n_steps=64, seed=1).learn(128)
        for _ in range(2)
    )
    assert same(weights(first), weights(second))
    assert all(info["r"] in (-1, 0, 1) for info in first.ep_info_buffer)
    model = NPG("MlpPolicy", Nim(), n_steps=32, seed=1).learn(64)
    twin = copy.deepcopy(model)
    assert same(*(weights(own.learn(64, reset_num_timesteps=False)) for own in (model, twin)))


def test_a_game_of_tic_tac_toe_without_a_random_opening_takes_two_moves_or_more(monkeypatch):
    monkeypatch.setattr(self_play, "OPENING_CHANCE", 0.0)
    model = NPG("MultiInputPolicy", pettingzoo.make("aec", "classic/tictactoe-v3"), n_steps=64, seed=1).learn(128)
    assert min(info["l"] for info in model.ep_info_buffer) >= 2


def test_self_play_has_wider_networks_which_a_file_keeps(tmp_path):
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    NPG("MultiInputPolicy", game).save(tmp_path / "model")
    assert NPG.load(tmp_path / "model").policy.net_arch == [128, 128]
    assert NPG("MultiInputPolicy", game, policy_kwargs={"net_arch": [8]}).policy.net_arch == [8]
    assert NPG("MultiInputPolicy", TurnBasedEnv(game, lambda _: 0)).policy.net_arch != [128, 128]


def test_a_model_can_be_the_opponent():
    perfect = MCPrediction("TabularPolicy", Nim(), target_policy=lambda heap: heap % 3 or 1)
    model = NPG("MlpPolicy", TurnBasedEnv(Nim(), perfect), n_steps=64, seed=0).learn(64)
    assert model._pool_of_copies is None
    assert all(info["r"] < 0 for info in list(model.ep_info_buffer)[1::2])  # The second seat can only lose.


def test_self_play_is_refused_where_opponents_could_not_play_as_the_learner_does():
    with pytest.raises(ValueError, match="would not see or act through TransformObservation"):
        NPG("MlpPolicy", TransformObservation(TurnBasedEnv(Nim()), lambda heap: 7 - heap, None)).learn(1)
    apart = make_vec_env(
        lambda: TurnBasedEnv(Nim()), vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    with pytest.raises(ValueError, match="games in this process"):
        NPG("MlpPolicy", apart).learn(1)
    apart.close()


def test_seeded_games_are_played_from_each_seat():
    env = TurnBasedEnv(Nim())
    assert [env.reset(seed=seed) and env.seat for seed in range(4)] == ["first", "second"] * 2


def test_an_sb3_opponent_gets_the_observations_mask_and_its_own_statistics(monkeypatch):
    def make():
        return TurnBasedEnv(pettingzoo.make("aec", "classic/tictactoe-v3"))

    (normalizer := VecNormalize(make_vec_env(make), norm_obs_keys=["observation"])).obs_rms["observation"].mean -= 5
    opponent, seen = MaskablePPO("MultiInputPolicy", normalizer, seed=0), []
    opponent.policy.features_extractor.register_forward_pre_hook(
        lambda _, given: seen.append(given[0]["observation"].min())
    )
    env = TurnBasedEnv(pettingzoo.make("aec", "classic/tictactoe-v3"), opponent)
    for seed in range(10):
        turn = (env.reset(seed=seed)[0], 0, False)
        while not turn[2]:
            turn = env.step(turn[0]["action_mask"].argmax())
        assert not turn[3], "PettingZoo truncates a game at an illegal move"
    assert min(seen) > 4
