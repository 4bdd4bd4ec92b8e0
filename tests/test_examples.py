import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "budget", "result"),
    [
        ("blackjack", {"n_steps": 500}, None),
        ("figure_5_1", {"episode_counts": (100, 1000)}, None),
        ("figure_5_2", {"n_steps": 5000}, None),
        ("figure_5_3", {"n_runs": 3, "most_episodes": 20}, pytest.approx(10.156, abs=1e-3)),
        ("figure_5_4", {"n_runs": 2, "n_steps": 2000}, None),
        ("racetrack", {"n_steps": 5000}, None),
    ],
)
def test_an_example_draws_its_picture(name, budget, result, tmp_path):
    main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    assert main(**budget, picture=tmp_path / "picture.png") == result
    assert plt.imread(tmp_path / "picture.png").std() > 0.05
    plt.close("all")


def test_reinforce_on_the_corridor_follows_the_exact_gradient(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "figure_13_1.py"))
    returns = example["main"](n_runs=40, n_episodes=60, picture=tmp_path / "{}.png")
    exact = list(example["exact_ascent"](2**-13, 60))
    assert exact[0] == pytest.approx(-82.11, abs=0.01)
    assert returns[-13, None] == pytest.approx(exact[-3], abs=10)  # A return's spread is about its size.
    assert returns[-9, -6] == pytest.approx(-11.657, abs=3)
    assert all(plt.imread(tmp_path / f"{number}.png").std() > 0.05 for number in ("13_1", "13_2"))
    plt.close("all")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("npg_cartpole", "Greedy return over 20 episodes"),
        ("kakade_plateau", "natural gradient: reward per step 1.98"),
        ("bias_and_variance", "true critic, Q − V: bias 0.00"),
    ],
)
def test_a_script_draws_its_picture(name, printed, small_budgets, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert printed in capsys.readouterr().out
    assert plt.imread(f"out/{name}.png").std() > 0.05


@pytest.mark.parametrize(("name", "printed"), [("battery", "A week earns"), ("dispatcher", "With 0.8 new jobs")])
def test_a_task_in_its_own_spaces_is_learned_and_evaluated(name, printed, small_budgets, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_toy_algorithm_trains_through_the_zoo(tmp_path):
    command = [sys.executable, EXAMPLES / "sign_pg.py", "--algo", "sign_pg", "--env", "CartPole-v1", "-n", "500"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "logs/sign_pg/CartPole-v1_1/CartPole-v1.zip").exists()


def test_the_reader_can_play_tic_tac_toe(small_budgets, monkeypatch, capsys):
    answers = itertools.cycle(["X", "", *"012345678"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    runpy.run_path(str(EXAMPLES / "tictactoe.py"), run_name="__main__")
    assert re.search(r"free square.*(You win|A draw|You lose)", capsys.readouterr().out, re.S)
