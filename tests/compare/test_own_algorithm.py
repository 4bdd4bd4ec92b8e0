"""An algorithm that lives outside the package."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from rl_zoo3.utils import ALGOS
from stable_baselines3 import A2C

from sb3_ac_family.cli import main
from sb3_ac_family.compare import ComparisonError, Variant, read_results
from sb3_ac_family.compare.analysis.results import load
from sb3_ac_family.compare.planning import catalogue
from sb3_ac_family.compare.reporting.report import _enjoy_command
from sb3_ac_family.zoo import ZooAlgorithm, register_algorithm, registration
from tests.compare.helpers import PROBE, ROOT, plan

ENTRIES = "default:\n  policy: MlpPolicy\n  n_steps: 7\n"
SCRIPT = f"""
from sb3_ac_family import NPG
from sb3_ac_family.checks import Count
from sb3_ac_family.compare import Variant, compare
from sb3_ac_family.declarations import setting
from sb3_ac_family.zoo import ZooAlgorithm, register_algorithm

class Mine(NPG):
    most: Count = setting(default=1000, doc="The steps that it bears.")

    def solve(self, product, g, precondition):
        assert self.num_timesteps <= self.most, "my own rule ran"
        return g

register_algorithm("mine", ZooAlgorithm(Mine), "mine.yml")
algos = ["sign_pg", "mine", Variant("frail", "mine", {{"most": 1}})]
options = dict(seeds=1, n_timesteps=20, evaluations=1, eval_episodes=1, jobs=1, output="out")
done = compare(algos, "{PROBE}", gym_packages=["tests.compare.envs", "sign_pg"], **options)
print(done.n_trained, done.failures)
"""


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """A user's file, in a zoo that forgets the test's algorithms afterwards."""
    known = catalogue.algorithms()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yml").write_text(ENTRIES)
    yield tmp_path / "mine.yml"
    for key in set(ALGOS) - set(known):
        del ALGOS[key], registration.REGISTERED_FILES[key]


def new_class():
    class Mine(A2C): ...

    return Mine


def test_classes_of_a_module_and_of_a_script_train_and_are_stored(entries):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "examples")])}
    entries.with_name("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, text=True)
    failure = {f"frail on {PROBE}, seed 0": "AssertionError: my own rule ran"}
    assert done.stdout.splitlines() == [f"2 {failure}"], done.stderr
    folder = read_results("out").set_index("algo")["folder"]["mine"]
    record = json.loads((entries.parent / "out" / folder / "run.json").read_text())
    assert (record["settings"]["hyperparams"]["n_steps"], record["policy_changed"]) == (7, True)

    words = shlex.split(_enjoy_command(load("out")[-1]))
    assert words[:3] == ["python", "-c", "import sign_pg, tests.compare.envs; from rl_zoo3.enjoy import enjoy; enjoy()"]


def test_the_registered_file_is_read_as_a_users_file_unless_another_is_given(entries, monkeypatch):
    register_algorithm("mine", ZooAlgorithm(new_class()), "mine.yml")
    monkeypatch.chdir(ROOT)
    (experiment,) = plan("mine")
    assert (experiment.hyperparams["n_steps"], experiment.notes[0]) == (7, "Hyperparameters from mine.yml.")
    (other := entries.with_name("other.yml")).write_text(ENTRIES.replace("7", "9"))
    assert plan(Variant("mine", "mine", conf=other))[0].hyperparams["n_steps"] == 9
    entries.write_text(ENTRIES + "  n_steps: 8\n")
    with pytest.raises(ComparisonError, match="'n_steps' appears twice"):
        plan("mine")
    entries.unlink()
    with pytest.raises(ComparisonError, match=r"Cannot read the hyperparameter file .*mine\.yml"):
        plan("mine")


def test_a_cell_may_run_twice_but_no_other_algorithm_is_replaced(entries):
    register_algorithm("mine", ZooAlgorithm(new_class()), entries)
    register_algorithm("mine", ZooAlgorithm(second := new_class()), entries)
    assert plan("mine")[0].users_class is second
    for key, algorithm in [("mine", A2C), ("a2c", type("A2C", (A2C,), {})), ("npg", type("NPG", (A2C,), {}))]:
        with pytest.raises(ValueError, match="already has an algorithm"):
            register_algorithm(key, ZooAlgorithm(algorithm), entries)
    with pytest.raises(ValueError, match="A key is made of"):
        register_algorithm("my/pg", ZooAlgorithm(second), entries)
    with pytest.raises(TypeError, match=r"ZooAlgorithm\(YourClass\)"):
        register_algorithm("bare", second, entries)


def test_the_command_finds_an_algorithm_through_its_module(entries, capsys, monkeypatch):
    assert main(["compare", "--algos", "listed", "--envs", "CartPole-v1", "-o", "out"]) == 2
    assert "name the module that registers it in --gym-packages" in capsys.readouterr().err
    source = "from stable_baselines3 import A2C\nfrom sb3_ac_family.zoo import *\n"
    entries.with_name("lab_algo.py").write_text(f"{source}register_algorithm('listed', ZooAlgorithm(A2C), 'mine.yml')")
    entries.write_text(ENTRIES.replace("default", "MyOwn-v3"))
    monkeypatch.setattr(catalogue, "algorithms", lambda: ["listed"])
    assert main(["list", "--gym-packages", "lab_algo"]) == 0
    assert "MyOwn-v3" in capsys.readouterr().out
