"""Values as people type them: each is read as it was meant, or refused with its key."""

import errno
import os
import pickle
import tempfile
from contextlib import closing

import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_ac_family.cli import main, parse_pairs
from sb3_ac_family.compare import ComparisonError, Variant
from sb3_ac_family.compare.experiments import Run
from sb3_ac_family.compare.planning import catalogue
from sb3_ac_family.compare.planning.hyperparams import read_entries
from sb3_ac_family.compare.running import process
from sb3_ac_family.compare.running.dry_run import check_experiments_start
from sb3_ac_family.compare.running.training import train
from sb3_ac_family.zoo.values import interpret_all, parameters_of
from tests.compare import envs
from tests.compare.helpers import plan


def lake(*pairs):
    return plan("a2c", env="FrozenLake-v1", env_kwargs=parse_pairs(pairs))[0]


def from_lines(tmp_path, lines, algo="a2c", env="CartPole-v1"):
    (tmp_path / "mine.yml").write_text(f"default:\n  policy: MlpPolicy\n  {lines}\n")
    (experiment,) = plan(Variant(algo, algo, conf=tmp_path / "mine.yml"), env=env)
    check_experiments_start([experiment])
    return experiment


@pytest.mark.parametrize("word", ["FALSE", "no", "Off", "'false'"])
def test_a_switch_is_off_however_it_is_spelt(word):
    experiment = lake(f"is_slippery:{word}")
    assert experiment.task.env_kwargs["is_slippery"] is False
    assert experiment.optimum == 1


def test_a_word_is_read_as_the_type_that_its_parameter_takes():
    def make(switch=True, mode="on", limit=None, size=1, rate=0.5, code: str | None = None, **others): ...

    def read(*pairs):
        return repr(list(interpret_all(parse_pairs(pairs), parameters_of(make)).values()))

    assert read("switch:YES", "mode:off", "limit:none", "size:010", "code:007") == "[True, 'off', None, 10, '007']"
    assert read("rate:1.000", "limit:inf", "a:no", "b:'no'", "c:1.125", "d:3,4") == repr(
        [1.0, float("inf"), False, "no", 1.125, (3, 4)]
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env-kwargs", "is_slippery:nope"], "is_slippery is the text 'nope'. Write true or false"),
        (["--env-kwargs", "success_rate:0,5"], "success_rate is the text '0,5'"),
        (["--env-kwargs", "max_episode_steps:1.000"], "max_episode_steps is 1.000. Write 1 or 1000"),
        (["--env-kwargs", "success_rate:2,5e-1"], "success_rate is the text '2,5e-1'"),
        (["--env-kwargs", "success_rate:1.000,5"], "success_rate is the text '1.000,5'"),
        (["--env-kwargs", "penalty:1,000.5"], "penalty is the text '1,000.5'"),
        (["--env-kwargs", "penalty:-20.000"], "penalty is -20.000. Write -20 or -20000"),
        (["--variant", "v", "dqn", "buffer_size:100.000"], "buffer_size is 100.000"),
        (["--variant", "v", "a2c", "use_sde:nein"], "use_sde is the text 'nein'"),
        (["-n", "20.000"], "-n is 20.000. Write 20 or 20000"),
        (["-n", "20,000"], "-n is the text '20,000'"),
        (["-n", "many"], "n_timesteps must be a whole number"),
    ],
)
def test_a_doubtful_value_on_the_command_line_is_refused(tmp_path, capsys, words, message):
    assert main(["compare", "--algos", "a2c", "--envs", "FrozenLake-v1", "-n", "9", *words, "-o", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("normalize: None", {"normalize": None}),
        ("normalize: 'False'", {"normalize": False}),
        ("policy_kwargs: None", {"policy_kwargs": None}),
        ("gamma: 1.000", {"gamma": 1.0}),
        ("n_steps: 010", {"n_steps": 10}),
        ("ent_coef: -010", {"ent_coef": -10}),
        ("use_rms_prop: 'no'", {"use_rms_prop": False}),
        ("env_kwargs: {sutton_barto_reward: 'no'}", {"env_kwargs": {"sutton_barto_reward": False}}),
    ],
)
def test_a_file_is_read_as_it_was_meant(tmp_path, line, meant):
    assert repr(from_lines(tmp_path, line).hyperparams) == repr({"policy": "MlpPolicy", **meant, "n_timesteps": 40})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("n_timesteps: 20.000", "n_timesteps is 20.000. Write 20 or 20000"),
        ("n_timesteps: !!float 20.000", "n_timesteps is 20.000"),
        ("n_steps: 1:30", "n_steps is the text '1:30'"),
        ("policy_kwargs: {net_arch: [1.000]}", "policy_kwargs: net_arch is 1.000"),
        ("policy_kwargs: dict(activation_fn=nn.Relu)", "policy_kwargs is .*no attribute 'Relu'"),
        ("policy_kwargs: dict(net_arch=[64)", "policy_kwargs is .*SyntaxError"),
        ("policy_kwargs: {activation_fn: nn.ReLU}", r"activation_fn is text.*dict\(activation_fn=nn.ReLU\)"),
        ("policy_kwargs: dict(net_arc=[8])", "'net_arc'.*starts without policy_kwargs"),
        ("policy_kwargs: dict(net_arch=8)\n  gamma: 0.9", r"starts without policy_kwargs: 'dict\(net_arch=8\)'\.\)"),
        ("normalize: ture", "normalize is 'ture': NameError"),
        ("env_wrapper: gymnasium.wrappers.Flaten", "env_wrapper is .*Flaten"),
        ("learning_rate: const_0.01", "learning_rate is 'const_0.01'"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(tmp_path, line, message):
    with pytest.raises(ComparisonError, match=rf"mine\.yml.*{message}"):
        from_lines(tmp_path, line)


@pytest.mark.parametrize("algo", catalogue.algorithms())
def test_no_shipped_value_is_doubtful(algo):
    for entry in read_entries(catalogue.shipped_file(algo)).values():
        assert interpret_all(entry, {}) == entry


@pytest.mark.parametrize("algo", ["npg", "ppo"])
def test_a_part_of_the_observation_that_is_no_array_is_named(monkeypatch, algo):
    class Errand(envs.Probe):
        observation_space = spaces.Dict(view=envs.Probe.observation_space, mission=spaces.Text(9))

    monkeypatch.setitem(gym.registry, "Errand-v0", EnvSpec("Errand-v0", Errand))
    with pytest.raises(ComparisonError, match=r"part 'mission' is a Text.*env_wrapper"):
        plan(algo, env="Errand-v0")


@pytest.mark.parametrize("slippery", [True, False])
def test_a_lake_that_is_drawn_anew_for_each_env_has_no_exact_values(tmp_path, slippery):
    experiment = lake("map_name:None", f"is_slippery:{slippery}")
    assert experiment.optimum is None
    assert "draws its own dynamics" in experiment.notes[-1]
    assert train(Run(experiment, 0), tmp_path / "zoo", lambda share: None)["exact_return"] is None


def test_a_full_disk_is_named_with_the_folder_to_clear(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"first\.pt") as raised:
        train(Run(plan("a2c")[0], 0), tmp_path / "zoo", lambda share: None)
    assert f"trained in {tempfile.gettempdir()}" in process.describe_error(raised.value)


def test_a_trainer_with_no_room_even_for_its_error_says_so():
    class NoRoom:
        def __reduce__(self):
            return exec, ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",)

    with closing(process.Trainer()) as trainer:
        outcome = trainer.train(pickle.dumps(NoRoom()), lambda share: None, lambda: False)
    assert "no room to write" in outcome.record["error"]
