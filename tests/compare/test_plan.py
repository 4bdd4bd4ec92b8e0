import gymnasium as gym
import pytest
from gymnasium import spaces
from rl_zoo3.utils import ALGOS

from sb3_ac_family.cli import main, parse_pairs
from sb3_ac_family.compare import ComparisonError, Variant, compare, store
from sb3_ac_family.compare.planning import catalogue
from sb3_ac_family.compare.running.dry_run import check_experiments_start
from tests.compare.helpers import PROBE, plan

FILE = "CartPole-v1:\n  policy: MlpPolicy\n  learning_rate: 0.001\n  n_steps: 100\n"


def from_file(tmp_path, content, env="CartPole-v1", name="my file.yml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan(Variant("a2c", "a2c", conf=tmp_path / name), env=env)[0]


def test_every_problem_is_named_at_once_and_nothing_is_written(tmp_path, capsys):
    output = tmp_path / "out"
    command = ["compare", "--algos", "TPRO", "ddpg", "--envs", "cartpole-v1", "CartPole-v1", "-n", "9"]
    assert main([*command, "-o", str(output)]) == 2
    algo, env, pair = capsys.readouterr().err.splitlines()
    assert "'TPRO'. The nearest is trpo" in algo
    assert "'cartpole-v1'. The nearest is CartPole-v1" in env
    assert "ddpg cannot run on CartPole-v1: it takes Box actions" in pair
    assert "dqn" in pair
    assert not output.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_timesteps": 0}, "n_timesteps must be a whole number of at least 1, not 0"),
        ({"n_timesteps": float("nan")}, "n_timesteps must"),
        ({"n_timesteps": None}, r"different budgets \(a2c 500,000, ppo 100,000\)"),
        ({"seeds": 0}, "seeds must"),
        ({"seeds": [-1]}, "Each seed must"),
        ({"seeds": range(10**12)}, "Each seed must"),
        ({"jobs": 0}, "jobs must"),
        ({"eval_episodes": 1.5}, "eval_episodes must"),
        ({"clock": "sun"}, "clock must"),
        ({"device": "gpu"}, "device must"),
        ({"algos": []}, "at least one algorithm"),
        ({"algos": ["a2c", Variant("a2c", "ppo")]}, "used more than once"),
        ({"algos": [Variant("two\nlines", "ppo")]}, "one line"),
        ({"algos": [Variant("typo", "a2c", {"gama": 0.9})]}, "typo cannot run on CartPole-v1.*gama"),
        ({"algos": [Variant("a2c", "a2c", conf="absent.yml")]}, "Cannot read .* absent.yml"),
        ({"env_kwargs": {"gravty": 1}}, "gravty"),
        ({"gym_packages": "absent_package"}, "Cannot import the package 'absent_package'"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(tmp_path, changes, message):
    arguments = {"algos": ["a2c", "ppo"], "envs": "CartPole-v1", "n_timesteps": 1e2, "output": tmp_path / "out"}
    with pytest.raises(ComparisonError, match=message):
        compare(**arguments | changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--variant", "npg", "gamma:0.9"], "needs a label and an algorithm"),
        (["--variant", "mine", "npg", "gamma=0.9"], "Write NAME:VALUE"),
        (["--algos", "npg", "--conf", "trpo", "x.yml"], "not among those compared: npg"),
    ],
)
def test_bad_variants_are_refused(tmp_path, capsys, words, message):
    assert main(["compare", *words, "--envs", "CartPole-v1", "-o", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_values_on_the_command_line_are_python_or_else_text():
    parsed = parse_pairs(["a:1e-3", "b:false", "c:8x8", "d:lin_1e-3", "e:dict(x=[1])", "f:max", "g:'1'", "h:1e5"])
    assert parsed == {"a": 0.001, "b": False, "c": "8x8", "d": "lin_1e-3", "e": {"x": [1]}, "f": "max", "g": "1"} | {
        "h": 100_000
    }
    assert isinstance(parsed["h"], int)


def test_entries_that_agree_give_the_budget():
    assert [one.task.n_timesteps for one in plan("ppo", "trpo", env="CartPole-v1", n_timesteps=None)] == [100_000] * 2


@pytest.mark.parametrize(
    "typed",
    [
        FILE.replace("0.001", "1e-3").replace("100", "1e2"),
        FILE.replace("0.001", "1.0E-3"),
        FILE.replace("\n", "\r\n"),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("CartPole", "cartpole"),
    ],
)
def test_a_file_as_people_type_it_gives_the_same_entry(tmp_path, typed):
    expected = {"policy": "MlpPolicy", "learning_rate": 0.001, "n_steps": 100, "n_timesteps": 40}
    assert repr(from_file(tmp_path, typed).hyperparams) == repr(expected)


def test_a_python_file_is_read_too(tmp_path):
    source = "hyperparams = {'CartPole-v1': dict(policy='MlpPolicy', gamma=1 - 0.5)}"
    assert from_file(tmp_path, source, name="mine.py").hyperparams["gamma"] == 0.5


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "has no entries"),
        ("gamma: 0.9\n", "'gamma' holds 0.9, not hyperparameters"),
        (FILE.replace("  ", "\t"), "line 2"),
        (FILE.replace("CartPole", "Acrobot"), "no entry for CartPole-v1 and no 'default'. Its entries: Acrobot-v1"),
        (FILE.replace("-v1", "_v1") + "default:\n  policy: MlpPolicy\n", "'CartPole_v1'.*Did you mean CartPole-v1"),
        (FILE + FILE.lower(), "several entries"),
        (FILE + FILE, "'CartPole-v1' appears twice.*\n.*line 5"),
        (FILE + "  n_steps: 5\n", "'n_steps' appears twice"),
        (FILE.replace("0.001", "0,001"), "learning_rate is the text '0,001'"),
        (FILE.replace("0.001", "'1e-3'"), "learning_rate is the text '1e-3'"),
        (FILE.replace("  policy: MlpPolicy\n", ""), "names no policy"),
        (FILE.replace("MlpPolicy", "MLPPolicy"), "unknown policy 'MLPPolicy'. Set policy to one of MlpPolicy"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, typed, message):
    with pytest.raises(ComparisonError, match=message):
        from_file(tmp_path, typed)


def test_the_latest_older_version_of_a_task_is_used_and_named(tmp_path):
    versions = [f"lab/Probe-v{version}:\n  policy: MlpPolicy\n  n_steps: {version}\n" for version in (0, 1, 3)]
    experiment = from_file(tmp_path, "".join(versions) + "default:\n  policy: MlpPolicy\n", env=PROBE)
    assert experiment.hyperparams["n_steps"] == 1
    assert "the entry for lab/Probe-v1 was used" in experiment.notes[-1]


def test_only_an_untuned_entry_is_noted():
    assert plan("trpo", env="CartPole-v1")[0].notes == ()
    assert "No tuned entry" in plan("trpo")[0].notes[0]


@pytest.mark.parametrize(("env", "change"), [("lab/DictProbe-v2", "MultiInputPolicy"), ("Blackjack-v1", "Flatten")])
def test_a_built_in_default_entry_is_fitted_to_the_observations(env, change):
    experiments = plan("trpo", "ppo", env=env)
    check_experiments_start(experiments)
    assert all(change in experiment.notes[-1] for experiment in experiments)


def test_an_entrys_env_arguments_define_the_task_but_its_time_limit_does_not():
    variant = Variant("mine", "a2c", {"env_kwargs": {"pay": 2, "noise": 1, "max_episode_steps": 3}})
    assert plan(variant, env_kwargs={"noise": 0})[0].task.env_kwargs == {"pay": 2, "noise": 0}


def test_any_change_of_settings_gets_another_folder(tmp_path):
    def folder(hyperparams=None, **changes):
        return store.experiment_folder(tmp_path, plan(Variant("a", "a2c", hyperparams or {}), **changes)[0])

    folders = [folder(), folder({"gamma": 0.5}), folder({"f": lambda: 1}), folder({"f": lambda: 2})]
    changes = {"n_timesteps": 41, "evaluations": 4, "eval_episodes": 3, "eval_max_steps": 9, "stochastic": True}
    folders += [folder(**{name: value}) for name, value in (changes | {"env_kwargs": {"pay": 2}}).items()]
    assert len(set(folders)) == len(folders)
    assert folder({"gamma": 1.0, "n_steps": 8}) == folder({"n_steps": 8, "gamma": 1})


@pytest.mark.parametrize("algo", catalogue.BUILT_IN_ACTIONS)
def test_the_listed_spaces_are_those_of_the_built_in_constructors(algo):
    env = gym.Env()
    env.observation_space, env.action_space = spaces.Box(0, 1), spaces.Dict({"a": spaces.Discrete(2)})
    with pytest.raises(AssertionError, match="only supports") as refusal:
        ALGOS[algo](next(iter(ALGOS[algo].policy_aliases)), env)
    taken = {kind for kind in catalogue.ALL_ACTIONS if str(kind) in str(refusal.value)}
    assert taken == set(catalogue.action_spaces(algo))
    has_dict_policy = any("MultiInput" in name for name in ALGOS[algo].policy_aliases)
    assert has_dict_policy == (spaces.Dict in catalogue.observation_spaces(algo))


def test_list_shows_spaces_and_entries(capsys):
    assert main(["list"]) == 0
    blocks = {block.partition(":")[0]: " ".join(block.split()) for block in capsys.readouterr().out.split("\n\n")}
    assert "actions Box observations" in blocks["ddpg"]
    assert "Tuple" in blocks["npg"]
    assert "CartPole-v1" in blocks["npg"]
    assert "CartPole-v1" not in blocks["ddpg"]
