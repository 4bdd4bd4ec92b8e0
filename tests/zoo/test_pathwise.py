"""The stock zoo commands, in this process."""

import sys

import pytest
import yaml
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_ac_family import PathwisePG, register
from sb3_ac_family.zoo.entries import hyperparams_path

QUICK = ["-n", "120", "--eval-episodes", "1", "-params", "learning_starts:100"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(command, *arguments):
        common = ["zoo", "--algo", "pathwise_pg", "--env", "Pendulum-v1", "-f", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", [*common, *arguments])
        command()

    register()
    return run


def test_train_continue_and_enjoy_without_a_buffer(run, tmp_path, monkeypatch, capsys):
    noise = ["noise_type:'ornstein-uhlenbeck'", "noise_std:0.3"]
    run(train, "--save-replay-buffer", *QUICK, *noise)
    first = tmp_path / "pathwise_pg" / "Pendulum-v1_1" / "Pendulum-v1.zip"
    assert isinstance(PathwisePG.load(first).action_noise, OrnsteinUhlenbeckActionNoise)
    run(train, "-i", str(first), *QUICK, *noise)
    assert PathwisePG.load(tmp_path / "pathwise_pg" / "Pendulum-v1_2" / first.name)._n_updates >= 120 + 20

    monkeypatch.setattr(ReplayBuffer, "__init__", lambda *_, **__: pytest.fail("enjoy allocated a replay buffer"))
    run(enjoy, "--no-render", "-n", "200")
    assert "Mean reward" in capsys.readouterr().out


def test_optimize(run, capsys):
    run(train, "-optimize", "--n-trials", "2", "--n-evaluations", "1", "--no-optim-plots", *QUICK)
    output = capsys.readouterr().out
    assert "Number of finished trials:  2" in output
    assert "pessimism" in output.split("Best trial")[1]


def test_every_entry_holds_settings_that_the_constructor_takes():
    entries = yaml.safe_load(hyperparams_path("pathwise_pg").read_bytes())
    tasks = {"default", "Pendulum-v1", "MountainCarContinuous-v0", "LunarLanderContinuous-v3"}
    assert entries.keys() >= tasks
    for entry in entries.values():
        settings = {name: value for name, value in entry.items() if name not in ("n_timesteps", "n_envs", "noise_type")}
        assert PathwisePG(env="Pendulum-v1", **settings).learn(10).num_timesteps == 10


def test_stacked_frames_with_normalisation(run, tmp_path):
    run(train, *QUICK, "frame_stack:2", "normalize:True", "train_freq:1")
    model = PathwisePG.load(tmp_path / "pathwise_pg" / "Pendulum-v1_1" / "Pendulum-v1.zip")
    assert (model.observation_space.shape, model._n_updates) == ((6,), 20)
