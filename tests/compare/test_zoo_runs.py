"""Reports on the folders that the zoo's own `train` leaves."""

import json
import runpy
import sys
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch as th
import yaml

from sb3_ac_family import cli, register
from sb3_ac_family.compare import ComparisonError, read_results, summarize, write_report


def zoo_run(logs, algo, number, evaluations=None, episodes=(), steps=1000, config=None, env="Task-v0", **args):
    """`evaluations` maps steps to returns, and `steps` are those of the final model, if there is one."""
    (settings := (run := logs / algo / f"{env}_{number}") / env).mkdir(parents=True)
    args = {"algo": algo, "env": env, "seed": number, "n_timesteps": -1, "eval_episodes": 2, "eval_freq": 500} | args
    for name, values in (("args", args), ("config", {"n_timesteps": 1e3} | (config or {}))):
        (settings / f"{name}.yml").write_text(yaml.dump(OrderedDict(values)))
    if evaluations:
        results = [[value - 1, value + 1] for value in evaluations.values()]
        np.savez(run / "evaluations", timesteps=list(evaluations), results=results)
    for index in (0, 1):
        rows = "".join(f"{value},400,{time + 1}\n" for time, value in list(enumerate(episodes))[index::2])
        (run / f"{index}.monitor.csv").write_text(f'#{{"t_start": 0}}\nr,l,t\n{rows}')
    if steps:
        with zipfile.ZipFile(run / f"{env}.zip", "w") as model:
            model.writestr("data", json.dumps({"num_timesteps": steps}))


def test_what_the_zoo_has_written(tmp_path, monkeypatch, capsys):
    register()
    monkeypatch.chdir(tmp_path)
    for algo, every in (("npg", 100), ("a2c", 100), ("reinforce", -1), ("dqn", -1)):
        arguments = f"train --algo {algo} --env CartPole-v1 -n 200 --eval-freq {every} --eval-episodes 2 --seed 1"
        monkeypatch.setattr(sys, "argv", [*arguments.split(), *["-params", "n_steps:200"] * (algo == "npg")])
        runpy.run_module("rl_zoo3.train", run_name="__main__")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "logs").rglob("*")}
    assert cli.main(["report", "logs/"]) == 0
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "logs").rglob("*")}
    assert "logs-report" in capsys.readouterr().err
    assert "--exp-id 1" in (tmp_path / "logs-report/report.html").read_text("utf-8")
    scores = summarize(read_results("logs")).set_index("algo")
    assert scores["mean"]["a2c"] == np.load("logs/a2c/CartPole-v1_1/evaluations.npz")["results"][1].mean()
    assert scores["task"]["npg"] == scores["task"]["a2c"] == "CartPole-v1, 200 steps, the zoo's evaluations"
    assert scores["task"]["dqn"] == scores["task"]["reinforce"] == "CartPole-v1, 200 steps, training episodes"


def test_runs_are_compared_at_the_same_steps(tmp_path):
    zoo_run(tmp_path, "a", 1, {496: 1, 992: 2})
    zoo_run(tmp_path, "b", 1, {500: 4, 1000: 6, 1500: 7}, steps=1500)
    found = read_results(tmp_path)[["algo", "timesteps", "mean_return", "std_return"]]
    assert found.to_numpy().tolist() == [["a", 500, 1, 1], ["a", 992, 2, 1], ["b", 500, 4, 1], ["b", 992, 6, 1]]


def test_a_score_is_shown_at_its_own_step(tmp_path):
    zoo_run(tmp_path, "a", 1, {500: 1, 1000: 2})
    zoo_run(tmp_path, "b", 1, {600: 3}, eval_freq=600)
    zoo_run(tmp_path, "c", 1, {1200: 9}, episodes=range(20), steps=2000, eval_freq=1200)
    last = read_results(tmp_path).groupby("algo").last()
    assert last[["timesteps", "mean_return"]].to_numpy().tolist() == [[1000, 2], [600, 3], [1000, 9]]
    assert last["task"].nunique() == 3
    assert "last evaluation, at 600 steps" in write_report(tmp_path, output=tmp_path / "report")


def test_a_table_is_of_the_env_that_the_zoo_evaluated_on(tmp_path):
    for algo in ("a2c", "npg"):
        zoo_run(tmp_path, algo, 1, {1000: 1}, config={"env_kwargs": {"size": 3, "max_episode_steps": 9}})
    assert [task.partition(",")[0] for task in read_results(tmp_path).sort_values("algo")["task"]] == [
        "Task-v0",
        "Task-v0 (size=3)",
    ]


def test_the_runs_of_a_comparison_are_not_taken_for_the_zoos(tmp_path):
    zoo_run(tmp_path / "out/runs/label", "a", 1, {1000: 1})
    (tmp_path / "out/runs/label/a/Task-v0_1/run.json").touch()
    with pytest.raises(ComparisonError, match="holds no runs"):
        read_results(tmp_path)


def test_a_training_curve_is_the_mean_of_each_tenth_in_the_order_of_time(tmp_path):
    zoo_run(tmp_path, "a", 1, episodes=range(20))
    found = read_results(tmp_path)
    np.testing.assert_array_equal(found["timesteps"], np.arange(100, 1001, 100))
    np.testing.assert_allclose(found["mean_return"], np.arange(0.5, 20, 2))
    np.testing.assert_allclose(found["train_seconds"], np.arange(2, 21, 2))


def test_what_must_not_be_pooled_is_named(tmp_path):
    logs, whole = tmp_path / "logs", {500: 0, 1000: 1}
    zoo_run(logs, "a", 1, whole)
    zoo_run(logs, "a", 2, {500: 0, 1000: 3})
    zoo_run(logs, "a", 10, {500: 0, 1000: 5}, seed=2)
    zoo_run(logs, "a", "9_f00d", whole, seed=2)
    zoo_run(logs, "a", 3, {500: 9, 900: 9}, steps=950)
    zoo_run(logs, "a", 4, whole, steps=None)
    zoo_run(logs, "a", 5, episodes=[1, 2], steps=900)
    zoo_run(logs, "a", 6, {1000: 0, 2000: 1}, steps=2000, n_timesteps=2000)
    zoo_run(logs, "a", 7, whole, env_kwargs={"size": (1, 2)})
    zoo_run(logs, "b", 1, whole, config={"activation_fn": th.nn.ReLU})
    zoo_run(logs, "b", 2, whole, config={"activation_fn": th.nn.Tanh})
    zoo_run(logs, "b", 3, whole, config={"activation_fn": th.nn.Tanh}, trained_agent="earlier.zip")
    zoo_run(logs, "a", 8, whole)
    (logs / "a/Task-v0_8/evaluations.npz").write_bytes(b"PK\x03\x04")
    text, scores = write_report(logs).replace("\\", ""), summarize(read_results(logs))
    assert scores[["seeds", "mean"]].to_numpy().tolist() == [[1, 1], [2, 3], *[[1, 1]] * 4]
    for said in (
        f"Seed 2 was repeated. {logs}/a/Task-v0_10 counts, and not {logs}/a/Task-v0_2, {logs}/a/Task-v0_9_f00d.",
        "Task-v0_3: unfinished, at 950 steps",
        "Task-v0_4: unfinished, with no final model",
        "Task-v0_5: unfinished, at 900 steps",
        "Task-v0_8: ",
        "## Task-v0, 2,000 steps",
        "## Task-v0 (size=[1, 2]), 1,000 steps",
        "Kept apart from runs with the same label and other settings",
    ):
        assert said in text
    assert "nan" not in text
    assert "training episodes" not in text
    with pytest.raises(ComparisonError, match="no CPU time"):
        write_report(logs, clock="cpu")


def test_a_file_of_settings_runs_no_code(tmp_path):
    zoo_run(tmp_path, "a", 1, {1000: 1})
    config = tmp_path / "a/Task-v0_1/Task-v0/config.yml"
    config.write_text(f"n_timesteps: 1000\nhook: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]")
    assert len(read_results(tmp_path)) == 1
    assert not (tmp_path / "made").exists()
    config.write_text("[")
    with pytest.raises(ComparisonError, match="Task-v0 cannot be read"):
        read_results(tmp_path)
