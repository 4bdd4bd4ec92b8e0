"""The version of the code is part of what a run is."""

import importlib
import json
import linecache
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pandas as pd
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.utils import LinearSchedule

from sb3_ac_family.compare import ComparisonError, Variant, compare, read_results, store, summarize, write_report
from sb3_ac_family.compare.analysis.results import load
from sb3_ac_family.compare.experiments import Outcome, Run, to_json
from sb3_ac_family.compare.provenance import modules
from sb3_ac_family.compare.provenance.code import task_code
from sb3_ac_family.compare.running.training import train
from tests.compare.helpers import contents, plan, store_scores

FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format_{version}" for version in (1, 2))
PROJECT = {
    "own/__init__.py": "",
    "own/rules.py": "PAY = 1.0\n",
    "own/plots.py": "WIDTH = 1\n",
    "own/env.py": """
import gymnasium as gym

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, bonus):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        from . import rules

        return 0, rules.PAY + self.bonus, True, False, {}
""",
    "own_envs.py": "import gymnasium as gym\ngym.register('Shop-v0', 'own.env:Shop', kwargs={'bonus': 0})\n",
    "own_algo.py": "from stable_baselines3 import A2C\nclass Mine(A2C):\n    edition = 1\n",
    "own_wrapper.py": "import gymnasium as gym\nclass Wrap(gym.Wrapper):\n    edition = 1\n",
    "own_layer.py": "from torch import nn\nclass Bend(nn.Tanh):\n    edition = 1\n",
}
SCRIPT = """
import gymnasium as gym
import numpy as np
from sb3_ac_family.compare.provenance.code import algorithm_code, task_code
from sb3_ac_family import NPG

ACTIONS = {"a", "b", 0, 1}
PRICES = np.array([1.0, 2.0])
SEEDS = 5

def pay(action):
    return PRICES[action] if action in ACTIONS else 0

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    @property
    def limit(self):
        return 7

    def step(self, action):
        super().close()
        return 0, pay(action), True, False, {}

class Mine(NPG):
    gamma: float = 0.9

version = task_code(gym.envs.registration.EnvSpec("Shop-v0", Shop), {}).versions
version["algorithm"] = algorithm_code(Mine, {}).versions["script"]
print(version)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """A user's project. After each edit it is imported anew, as by a new command."""
    root = tmp_path / "project"
    for name, source in PROJECT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        gym.registry.pop("Shop-v0", None)
        modules._check_source.cache_clear()
        for name in [name for name in sys.modules if name.split(".")[0].split("_")[0] == "own"]:
            del sys.modules[name]

    def edit(name, old, new):
        source = (root / name).read_text()
        assert old in source
        (root / name).write_text(source.replace(old, new))
        forget()
        monkeypatch.setitem(ALGOS, "mine", importlib.import_module("own_algo").Mine)

    edit("own_algo.py", "", "")
    yield edit
    forget()


def planned(tmp_path):
    (tmp_path / "mine.yml").write_text("default: {policy: MlpPolicy, env_wrapper: [{own_wrapper.Wrap: {}}]}")
    layer = {"policy_kwargs": "dict(activation_fn=__import__('own_layer').Bend)"}
    return plan(Variant("mine", "mine", layer, tmp_path / "mine.yml"), env="Shop-v0", gym_packages=("own_envs",))[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "changes"),
    [
        ("own/env.py", "True", "False", {"task"}),
        ("own/rules.py", "1.0", "2.0", {"task"}),
        ("own_envs.py", ": 0", ": 1", {"task"}),
        ("own_algo.py", "= 1", "= 2", {"algo"}),
        ("own_wrapper.py", "= 1", "= 2", {"algo"}),
        ("own_layer.py", "= 1", "= 2", {"algo"}),
        ("own/rules.py", "PAY = 1.0", "# In euros.\n\nPAY=1.0", set()),
        ("own/plots.py", "1", "2", set()),
    ],
)
def test_an_edit_changes_the_version_of_what_runs_it(edit, tmp_path, name, old, new, changes):
    before = planned(tmp_path).code
    edit(name, old, new)
    after = planned(tmp_path).code
    assert {part for part in before if before[part] != after[part]} == changes


def test_the_same_command_trains_again_after_an_edit_and_not_after_undoing_it(edit, in_this_process, tmp_path):
    def run():
        options = {"seeds": 1, "n_timesteps": 5, "evaluations": 1, "eval_episodes": 1, "gym_packages": "own_envs"}
        done = compare("a2c", "Shop-v0", output=tmp_path / "out", **options)
        assert done.summary == write_report(tmp_path / "out")
        return done.n_trained, {row.mean_return: row.task.partition(" code")[0] for row in done.results.itertuples()}

    present, outdated = "Shop-v0, 5 steps", "Shop-v0, 5 steps (outdated"
    assert run() == (1, {1: present})
    edit("own/rules.py", "1.0", "2.0")
    assert run() == (1, {1: outdated, 2: present})
    edit("own/rules.py", "2.0", "1.0")
    assert run() == (0, {1: present, 2: outdated})


def test_a_trainer_refuses_other_code_than_was_planned(edit, tmp_path):
    run = Run(planned(tmp_path), 0)
    edit("own/rules.py", "1.0", "2.0")
    with pytest.raises(RuntimeError, match=r"rules\.py is not the own\.rules that the comparison was planned with"):
        train(run, tmp_path / "zoo", lambda share: None)


def test_an_env_of_a_script_is_known_by_its_own_code(tmp_path):
    def version(old="", new=""):
        (tmp_path / "script.py").write_text(SCRIPT.replace(old, new))
        return runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")["version"]

    edits = [("2.0", "3.0"), ("else 0", "else -1"), ("return 7", "return 8"), ("Discrete(2)", "Discrete(3)")]
    edits += [("0.9", "0.8")]
    assert len({str(version(*change)) for change in [(), *edits]}) == 6
    assert version() == version("SEEDS = 5", "\n\nSEEDS = 10")


def run_cells(monkeypatch, *cells):
    """A notebook has no file, and keeps the text of its cells in `linecache`. Returns its variables."""
    variables = {"__name__": "__main__"}
    for number, cell in enumerate(cells):
        name = f"<cell {number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), variables)
    return variables


def code_in_cells(monkeypatch, *cells):
    return task_code(EnvSpec("Shop-v0", run_cells(monkeypatch, *cells)["Shop"]), {}).versions


NOTEBOOK = [
    "import functools, gymnasium as gym\nfrom dataclasses import dataclass, field\nseed = 0",
    "@dataclass\nclass Rules:\n    bonus: float = 0.5\n    days: list = field(default_factory=set)",
    "rules = Rules(bonus=1.5)",
    "class Base(gym.Env):\n    limit: int = 7",
    "class Shop(Base):\n    price = 2\n    def reset(self, seed=None):\n        return rules.bonus * 3, seed",
]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("* 3", "* 4", True),
        ("1.5", "2.5", True),
        ("= 7", "= 8", True),
        ("=set", "=list", True),
        ("* 3, seed", "* 3, seed\nShop.price = 3", True),
        ("* 3, seed", "*3, seed  # Per day.", False),
        ("seed = 0", "seed = 1", False),
        # What Python 3.14 adds to a class once its annotations have been read.
        ("= 7", "= 7\nBase.__annotations_cache__ = {'limit': int}", False),
    ],
)
def test_an_env_of_a_notebook_is_known_by_its_source_and_the_values_that_it_names(monkeypatch, old, new, changes):
    edited = [cell.replace(old, new) for cell in NOTEBOOK]
    assert edited != NOTEBOOK
    assert (code_in_cells(monkeypatch, *NOTEBOOK) != code_in_cells(monkeypatch, *edited)) == changes


def test_functions_and_objects_among_the_settings_are_told_apart(monkeypatch):
    def setting(cell):
        return to_json(run_cells(monkeypatch, *NOTEBOOK[:2], cell)["value"])

    values = ["lambda x: x", "lambda x: -x", "lambda x, k=seed: k", "lambda x, k=2: k", "Rules(1)", "Rules(2)"]
    values += [f"functools.partial(lambda x, k: k, k={k})" for k in (1, 2)]
    values += [f"[lambda: 1, lambda: 2][{index}]" for index in (0, 1)]
    assert len({setting(f"value = {value}") for value in values * 2}) == len(values)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("def make(size):\n    return lambda: size\nShop = make(3)", "uses size from the function that defines it"),
        ("exec('class Shop:\\n def step(self): ...')", "The source text of Shop.step cannot be found"),
    ],
)
def test_code_that_its_source_text_does_not_determine_is_refused(monkeypatch, cell, message):
    with pytest.raises(ComparisonError, match=message):
        code_in_cells(monkeypatch, cell)


def test_the_hashes_in_stored_runs_still_match():
    """These two were computed by the release that wrote format 2."""
    spec = EnvSpec("Own-v0", "gymnasium.envs.toy_text:TaxiEnv", max_episode_steps=9, kwargs={"a": [1, (2.5, "b")]})
    assert task_code(spec, {}).versions["registration"] == "73732b09b1c5"
    assert to_json(LinearSchedule(1, 0, 1)) == "LinearSchedule #ffafe3b346de"


def test_the_version_of_a_script_is_the_same_in_every_process(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = set()
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        printed.add(subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True).splitlines()[-1])
    (only,) = printed
    assert "'script'" in only


def test_a_stock_env_is_known_by_gymnasiums_release_unless_it_is_registered_anew():
    stock = gym.spec("FrozenLake8x8-v1")
    assert task_code(stock, {}).versions == {"gymnasium": gym.__version__}
    assert "registration" in task_code(gym.envs.registration.EnvSpec(stock.id, stock.entry_point), {}).versions


def test_a_package_installed_from_a_folder_changes_without_a_new_version(tmp_path, monkeypatch):
    (info := tmp_path / "own_lab-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own-lab\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert modules._release("own-lab") == "1.0"
    (info / "direct_url.json").write_text("{}")
    found = set()
    for content in "ab":
        (info / "RECORD").write_text(f"own_lab.py,sha256={content},1\n")
        found.add(modules._release("own-lab"))
    assert len(found) == 2


def test_runs_of_different_releases_are_not_pooled(tmp_path):
    store_scores(tmp_path / "one", "a", [1, 2], versions={"torch": "2+cpu"})
    store_scores(tmp_path / "two", "a", [1, 2, 3], versions={"torch": "2+cu130"})
    store_scores(tmp_path / "three", "a", [7, 7, 7, 7], versions={"torch": "3"})
    summary = summarize(read_results(*tmp_path.iterdir()))
    assert summary[["seeds", "mean"]].to_numpy().tolist() == [[4, 7], [3, 2]]
    assert "Here torch is 3." in write_report(*sorted(tmp_path.iterdir()))


def test_a_run_records_the_release_of_its_envs_package_where_it_trains(tmp_path):
    (experiment,) = plan("a2c")
    experiment.code["task"]["psutil"] = "0.1"
    run = Run(experiment, 0)
    store.save(tmp_path, run, Outcome(train(run, tmp_path / "zoo", lambda share: None), {}))
    assert load(tmp_path)[0]["used"]["algo"]["psutil"] == psutil.__version__


def test_the_failures_of_code_that_was_mended_are_forgotten(tmp_path):
    store_scores(tmp_path, "a", [None], code={"task": {"source of own": "broken"}})
    store.mark_current(tmp_path, [store_scores(tmp_path, "a", [1], code={"task": {"source of own": "mended"}})])
    summary = write_report(tmp_path)
    assert "Failed" not in summary
    assert "## Toy-v0, 100 steps\n" in summary


def test_runs_in_format_1_stay_as_outdated_beside_new_ones(tmp_path, in_this_process):
    output = Path(shutil.copytree(FORMAT_1, tmp_path / "out"))
    stored, tiny = contents(output / "runs"), Variant("tiny a2c", "a2c", conf=output / "tiny.yml")
    done = compare(tiny, "FrozenLake-v1", output=output, seeds=1, n_timesteps=200, evaluations=2, eval_episodes=5)
    seeds = {row.algo.partition(" code")[0]: row.seeds for row in summarize(done.results).itertuples()}
    assert (done.n_trained, seeds) == (1, {"tiny a2c": 1, "tiny a2c (outdated": 2})
    assert stored.items() <= contents(output / "runs").items()


def test_format_1_loses_the_exact_values_of_a_random_lake(tmp_path):
    output = Path(shutil.copytree(FORMAT_1, tmp_path / "out"))
    for path in output.rglob("run.json"):
        record = json.loads(path.read_bytes())
        record["settings"]["task"]["env_kwargs"] = {"map_name": None}
        path.write_text(json.dumps(record))
    assert read_results(output)[["optimum", "exact_return"]].isna().all(axis=None)


def test_a_folder_in_format_2_opens_whole():
    """Never write the folder again: add another for a new format."""
    expected = pd.read_csv(FORMAT_2 / "results.csv")
    assert expected["task"].str.contains("outdated code").sum() == len(expected) / 2
    pd.testing.assert_frame_equal(read_results(FORMAT_2)[expected.columns], expected, check_dtype=False)
