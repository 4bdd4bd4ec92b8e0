"""One run at a time, trained in this process."""

import multiprocessing
import shlex
import sys
import time

import numpy as np
import pytest
import torch as th
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train as zoo_train
from rl_zoo3.utils import ALGOS
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ac_family.compare import ComparisonError, Variant, store
from sb3_ac_family.compare.experiments import Outcome, Run
from sb3_ac_family.compare.running import snapshots
from sb3_ac_family.compare.running.training import train
from sb3_ac_family.zoo import ZooAlgorithm, register_algorithm, registration
from tests.compare import envs
from tests.compare.helpers import PACKAGE, PROBE, plan

TINY_PPO = {"n_steps": 10, "batch_size": 10, "n_epochs": 1, "n_envs": 2}


@pytest.fixture
def run(tmp_path_factory):
    def run(algo="a2c", hyperparams=None, seed=0, **options):
        folder = tmp_path_factory.mktemp("run") / "zoo"
        one = Run(plan(Variant(algo, algo, hyperparams or {}), **options)[0], seed)
        record = train(one, folder, lambda share: None)
        return record | record["evaluations"] | {"folder": folder, "run": one}

    return run


def weights(folder):
    _, parameters, _ = load_from_zip_file(next(folder.glob("*.zip")))
    return th.cat([tensor.flatten() for tensor in parameters["policy"].values()])


def episodes(result):
    return np.load(result["folder"] / "evaluations.npz")["results"]


def test_the_budget_pays_for_whole_updates_only(run):
    short, exact, over, next_update = (run(hyperparams={"n_steps": 20}, n_timesteps=n) for n in (19, 20, 39, 40))
    assert (short["policy_changed"], exact["policy_changed"]) == (False, True)
    assert th.equal(weights(exact["folder"]), weights(over["folder"]))
    assert not th.equal(weights(over["folder"]), weights(next_update["folder"]))


def test_a_point_on_the_curve_is_the_final_score_of_a_run_with_that_budget(run):
    settings = {"hyperparams": {"n_envs": 3, "learning_rate": 0.02, "normalize": True}, "eval_episodes": 30}
    curve = run(n_timesteps=40, evaluations=4, stochastic=True, **settings)
    assert curve["timesteps"] == [10, 20, 30, 40]
    assert len(set(curve["mean_return"])) > 2
    for point, budget in enumerate([10, 20, 30]):
        alone = run(n_timesteps=budget, evaluations=1, stochastic=True, **settings)
        np.testing.assert_array_equal(episodes(alone)[0], episodes(curve)[point])


def test_evaluation_sees_observations_normalised_as_in_training(run, monkeypatch):
    seen, predict = [], A2C.predict
    monkeypatch.setattr(A2C, "predict", lambda self, obs, *rest: seen.append(obs) or predict(self, obs, *rest))
    run(hyperparams={"normalize": True}, n_timesteps=200, evaluations=1, eval_episodes=40)
    assert np.std(seen) == pytest.approx(1, abs=0.1)  # Raw observations have 0.58.


def test_no_env_seed_is_shared_between_seeds_or_with_evaluation(run):
    used = []
    for seed in (0, 1):
        envs.reset_seeds.clear()
        run(hyperparams={"n_envs": 8}, seed=seed, evaluations=1)
        used.append((set(envs.reset_seeds[:8]), set(envs.reset_seeds[8:])))
    (training_0, evaluation_0), (training_1, evaluation_1) = used
    assert len(training_0 | training_1 | evaluation_0 | evaluation_1) == 8 + 8 + 2 + 2


def test_all_algorithms_play_the_same_episodes_and_each_seed_its_own(run):
    luck_only = {"env_kwargs": {"pay": 0, "noise": 1}, "eval_episodes": 33}
    first = episodes(run("a2c", {"normalize": True}, seed=3, **luck_only))
    second = episodes(run("dqn", {"buffer_size": 50}, seed=3, **luck_only))
    assert len(set(first[0])) == 33
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first[0], first[1])
    assert not set(first[0]) & set(episodes(run("a2c", seed=4, **luck_only))[0])


def test_training_time_leaves_out_evaluation_and_snapshots(run, monkeypatch):
    skipped, read_clocks = [0], snapshots.read_clocks

    def slow(function):
        def slowed(*arguments):
            skipped[0] += 1000
            return function(*arguments)

        return slowed

    monkeypatch.setattr(snapshots, "read_clocks", lambda: read_clocks() + skipped[0])
    monkeypatch.setattr(A2C, "predict", slow(A2C.predict))
    monkeypatch.setattr(th, "save", slow(th.save))
    result = run()
    assert skipped[0] > 0
    for clock in ("train_seconds", "cpu_seconds"):
        assert 0 < result[clock][0] < result[clock][1] < 1000


def test_cpu_seconds_include_child_processes():
    def work(done):
        while time.process_time() < 0.3:
            pass
        done.set()
        time.sleep(60)

    context = multiprocessing.get_context("fork")
    done, before = context.Event(), snapshots.read_clocks()[1]
    child = context.Process(target=work, args=(done,))
    child.start()
    done.wait()
    while_alive = snapshots.read_clocks()[1]
    child.kill()
    child.join()
    assert min(while_alive, snapshots.read_clocks()[1]) - before > 0.25


def test_a_policy_that_loops_is_cut_and_counted(run):
    result = run(env="CliffWalking-v1", evaluations=1)
    assert result["cut_episodes"] == [2]
    assert result["mean_return"][0] <= -1000
    assert result["exact_return"] == pytest.approx(result["mean_return"][0])


def test_a_time_limit_outside_monitor_does_not_hang_evaluation(run):
    wrapper = [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}}]
    assert run(hyperparams={"env_wrapper": wrapper}, env="MountainCar-v0")["mean_return"] == [-3, -3]


def test_scores_are_in_the_envs_own_rewards(run):
    wrapper = [{"gymnasium.wrappers.ClipReward": {"min_reward": 0}}]
    assert run(hyperparams={"env_wrapper": wrapper}, env="MountainCar-v0", eval_max_steps=7)["mean_return"] == [-7, -7]


def test_a_run_that_stops_early_is_no_result(run):
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < 30

    with pytest.raises(RuntimeError, match="stopped at step 30 of 40"):
        run(hyperparams={"callback": Stop()})


def test_the_recorded_zoo_command_trains_the_same_model(run, tmp_path, monkeypatch):
    result = run("trpo", {"n_steps": 20, "batch_size": 20}, seed=2, env_kwargs={"pay": 3})
    command = shlex.split(next(result["folder"].glob("*/command.txt")).read_text())
    monkeypatch.setattr(sys, "argv", [*command[2:], "-f", str(tmp_path)])
    zoo_train()
    assert th.equal(weights(result["folder"]), weights(tmp_path / "trpo" / "lab-Probe-v2_1"))


def test_enjoy_replays_the_scored_episode_of_a_stored_run(run, tmp_path, monkeypatch, capsys):
    result = run(hyperparams={"normalize": True}, env_kwargs={"pay": 3, "noise": 1}, seed=4)
    files = {str(p.relative_to(result["folder"])): p.read_bytes() for p in result["folder"].rglob("*") if p.is_file()}
    store.save(tmp_path, result["run"], Outcome({}, files))
    folder = store.experiment_folder(tmp_path, result["run"].experiment)
    words = f"enjoy --algo a2c --env {PROBE} --gym-packages {PACKAGE} --exp-id 5 --no-render -n 5".split()
    monkeypatch.setattr(sys, "argv", [*words, "-f", str(folder), "--seed", str(result["evaluation_seed"])])
    enjoy()
    assert f"Episode Reward: {episodes(result)[-1, 0]:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("env", ["lab/MasksInInfo-v2", "lab/MasksByMethod-v2"])
def test_maskable_ppo_trains_and_is_scored_within_masks_of_either_kind(run, env):
    result = run("ppo_mask", TINY_PPO | {"normalize": True}, env=env, eval_episodes=30)
    assert (result["mean_return"], result["policy_changed"]) == ([5, 5], True)
    assert MaskablePPO.load(next(result["folder"].glob("*.zip"))).n_steps == 10
    with pytest.raises(RuntimeError, match="a forbidden action"):
        run("ppo", TINY_PPO, env=env)


@pytest.mark.parametrize(
    ("algo", "env", "ignores"), [("ppo", "Taxi-v4", True), ("ppo_mask", "Taxi-v4", False), ("ppo", "Acrobot-v1", False)]
)
def test_a_run_knows_that_it_ignored_masks(run, algo, env, ignores):
    assert run(algo, TINY_PPO, env=env, evaluations=1, eval_max_steps=4)["ignores_masks"] is ignores


def test_maskable_ppo_learns_exactly_as_sb3_contribs_own_class_which_gets_its_masks_too(run, monkeypatch):
    monkeypatch.setitem(registration.REGISTERED_FILES, "plain", None)
    monkeypatch.setitem(ALGOS, "plain", MaskablePPO)
    register_algorithm("plain", ZooAlgorithm(MaskablePPO), registration.built_in_file("ppo"))
    ours, plain = (run(algo, TINY_PPO, env="lab/MasksByMethod-v2") for algo in ("ppo_mask", "plain"))
    assert th.equal(weights(ours["folder"]), weights(plain["folder"]))
    assert plain["mean_return"] == [5, 5]


def test_maskable_ppo_keeps_to_masks_in_the_zoos_own_commands(tmp_path, monkeypatch, capsys):
    plan("ppo_mask")
    shared = ["--algo", "ppo_mask", "--env", "lab/MasksInInfo-v2", "--gym-packages", PACKAGE, "-f", str(tmp_path)]
    small = "-n 20 --eval-freq 10 --eval-episodes 4 --seed 0 -params n_steps:10 batch_size:10 normalize:True"
    monkeypatch.setattr(sys, "argv", ["train", *shared, *small.split()])
    zoo_train()
    assert "episode_reward=5.00" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["enjoy", *shared, "--no-render", "-n", "20"])
    enjoy()
    assert "Mean reward: 5.00" in capsys.readouterr().out


def test_maskable_ppo_keeps_to_masks_when_it_goes_on_learning(tmp_path):
    plan("ppo_mask")
    model = ALGOS["ppo_mask"]("MlpPolicy", envs.MasksInInfo(), n_steps=3, batch_size=3, n_epochs=1, seed=0)
    for resets in (True, False, True, False):
        model.learn(3, reset_num_timesteps=resets).save(tmp_path / "model")
    assert len(model.ep_info_buffer) == 1  # The second three steps ended an episode of five.
    loaded = type(model).load(tmp_path / "model", envs.MasksInInfo(), force_reset=False)
    assert loaded.learn(3, reset_num_timesteps=False).num_timesteps == 9


def test_maskable_ppo_has_an_exact_return_on_taxi_and_refuses_continuous_actions(run):
    # Only a forbidden pickup or dropoff costs more than 1.
    result = run("ppo_mask", TINY_PPO, env="Taxi-v4", evaluations=1, eval_max_steps=4, stochastic=True)
    assert result["mean_return"][0] >= -4
    assert -4.001 < result["exact_return"] < 0
    with pytest.raises(ComparisonError, match="ppo_mask cannot run on Pendulum-v1: it takes Discrete"):
        plan("ppo_mask", env="Pendulum-v1")


def test_recurrent_ppo_runs_on_its_default_entry_and_is_scored_with_its_states(run, monkeypatch):
    calls, predict = [], RecurrentPPO.predict

    def watched(model, observations, state, starts, deterministic):
        answer = predict(model, observations, state, starts, deterministic)
        calls.append((state, starts.tolist(), answer[1]))
        return answer

    monkeypatch.setattr(RecurrentPPO, "predict", watched)
    run("ppo_lstm", TINY_PPO | {"policy_kwargs": {"lstm_hidden_size": 4}})
    given, starts, returned = zip(*calls, strict=True)
    assert starts == ([True] * 2, *[[False] * 2] * 4) * 2
    assert all(state is (None if step % 5 == 0 else returned[step - 1]) for step, state in enumerate(given))
    assert plan("ppo_lstm", env="lab/DictProbe-v2")[0].hyperparams["policy"] == "MultiInputLstmPolicy"
