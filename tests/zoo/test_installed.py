"""The zoo's own commands, as subprocesses, against the built wheel and outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from sb3_ac_family.zoo import ALGORITHMS

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs the Python of a new environment that holds the wheel and borrows this one's other packages."""
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(folder / "env", symlinks=True)
    executable = folder / "env" / "bin" / "python"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PATH"] = f"{executable.parent}{os.pathsep}{environment['PATH']}"
    install = [sys.executable, "-m", "pip", "--python", executable, "install", "--no-deps", "--no-index"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True, capture_output=True, env=environment)
    # A plain path entry: the .pth files in that folder, the checkout's among them, are not run.
    next(folder.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "work").mkdir()

    def run(*arguments, **variables):
        done = subprocess.run(
            [executable, *arguments], cwd=folder / "work", env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run.folder = folder / "work"
    return run


@pytest.fixture(scope="module")
def trained(python):
    command = "-m rl_zoo3.train --algo npg --env CartPole-v1 -n 8000 --eval-freq 2000 --seed 0 -P -tb tb"
    output = python(*command.split())
    assert "site-packages/sb3_ac_family/hyperparams/npg.yml" in output
    return python.folder / "logs" / "npg" / "CartPole-v1_1"


def test_train_then_enjoy(python, trained):
    assert (trained / "best_model.zip").exists()
    assert list(python.folder.glob("tb/CartPole-v1/NPG_1/events.*"))
    command = "-m rl_zoo3.enjoy --algo npg --env CartPole-v1 -f logs --exp-id 1 -n 600 --no-render"
    output = python(*command.split())
    assert float(output.split("Mean reward: ")[1].split()[0]) > 50


def test_every_other_command_and_algorithm(python, trained):
    """Through the function behind the `rl_zoo3` command, in one process because each start takes seconds."""
    commands = [
        "all_plots -a npg -e CartPole-v1 -f logs --no-display -o results",
        "plot_train -a npg -e CartPole-v1 -f logs -w 5",
        "train --algo npg --env CartPole-v1 -n 1000 --seed 1 -f continued "
        f"-i {trained.relative_to(python.folder)}/CartPole-v1.zip",
    ]
    for key in ALGORITHMS:
        task = f"--algo {key} --env {'Blackjack-v1' if key.startswith('mc') else 'Pendulum-v1'} -f each"
        commands += [
            f"train {task} -n 600 --eval-freq 300 --eval-episodes 1 --seed 1",
            f"enjoy {task} -n 5 --no-render",
            f"train {task} -n 200 -optimize --n-trials 1 --n-evaluations 1 --eval-episodes 1 --no-optim-plots --seed 1",
        ]
    script = f"""
        import runpy, sys
        from rl_zoo3.cli import main
        for command in {commands}:
            sys.argv = ["rl_zoo3", *command.split()]
            main()
        sys.argv[1:] = "--algo npg --env CartPole-v1 -f logs --exp-id 1 -n 10 --no-render".split()
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")
    """
    assert "Loading pretrained agent" in python("-c", textwrap.dedent(script))
    assert (python.folder / "results.pkl").exists()
    assert list(trained.glob("videos/*.mp4"))
    for key in ALGORITHMS:
        assert "COMPLETE" in next(python.folder.glob(f"each/{key}/report_*.csv")).read_text()


def test_the_hook_loads_nothing_else(python):
    listing = "import sys; print(*sys.modules)"
    hooked, bare = (set(python(*flags, "-c", listing).split()) for flags in ([], ["-S"]))
    assert {name for name in hooked - bare if name.split(".")[0] not in sys.stdlib_module_names} == {
        "sb3_ac_family_hook"
    }


def test_importing_the_package_leaves_the_heavy_tools_alone(python):
    output = python("-c", "import sys, sb3_ac_family; print(sb3_ac_family.__file__, *sys.modules)").split()
    assert "site-packages" in output[0]
    assert not {"rl_zoo3", "optuna", "dask", "matplotlib"} & set(output)


def test_a_look_does_not_use_the_hook_up_and_a_failure_does_not_stop_the_zoo(python, tmp_path):
    (tmp_path / "rl_zoo3.py").write_text("")
    (tmp_path / "sb3_ac_family.py").write_text("raise ImportError('broken on purpose')")
    script = "import importlib.util; importlib.util.find_spec('rl_zoo3'); import rl_zoo3; print('imported')"
    output = python("-c", script, PYTHONPATH=str(tmp_path))
    assert "could not add its algorithms to rl-zoo3: broken on purpose" in output
    assert "imported" in output
    assert python("-c", script, PYTHONPATH=str(tmp_path), SB3_AC_FAMILY_NO_HOOK="1") == "imported\n"
