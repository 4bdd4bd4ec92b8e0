import matplotlib.pyplot as plt
import numpy as np
import pytest

from sb3_ac_family import MCControl
from sb3_ac_family.envs import FiniteMDPVecEnv, RacetrackEnv
from sb3_ac_family.mdp import FiniteMDP
from sb3_ac_family.plots import plot_blackjack_strategy, plot_blackjack_values, plot_grid


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def symbols(figure):
    """By (row, column), the first text in each cell."""
    return {tuple(round(x) for x in text.get_position()[::-1]): text.get_text() for text in figure.axes[0].texts[::-1]}


def test_the_cliffs_arrows_lead_along_its_edge():
    cells = symbols(plot_grid(FiniteMDP.from_env("CliffWalking-v1").solve(), "CliffWalking-v1"))
    assert ["".join(cells[row, column] for column in range(12)) for row in (2, 3)] == ["→" * 11 + "↓", "↑CCCCCCCCCCG"]


def test_a_model_is_drawn_on_its_own_lake_without_unvisited_states():
    model = MCControl("TabularPolicy", "FrozenLake-v1")
    model.q_values[6, 1], model.visit_counts[6, 1] = 0.5, 1
    figure = plot_grid(model)
    assert symbols(figure) == {(1, 2): "↓", (3, 3): "G"} | dict.fromkeys([(1, 1), (1, 3), (2, 3), (3, 0)], "H")
    assert figure.axes[0].images[0].get_array().compressed().tolist() == [0.5]


def test_any_other_grid_needs_its_shape():
    best = FiniteMDP.from_env("KakadeTwoState-v0").solve(gamma=0.9)
    assert symbols(plot_grid(best, shape=(1, 2), arrows="o>")) == {(0, 0): ">", (0, 1): "o"}
    for draw, message in [
        (lambda: plot_grid(best), "shape="),
        (lambda: plot_grid(best, shape=(1, 2), arrows="o"), "arrows"),
        (lambda: plot_blackjack_values(best), "Blackjack"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
    with pytest.raises(TypeError, match="tabular model"):
        plot_grid(np.zeros((4, 4)))


def drawn_routes(figure):
    """Each as a list of (column, row)."""
    return [line.get_xydata().tolist() for line in figure.axes[0].lines]


def test_the_best_routes_cross_the_racetrack_in_as_many_steps_as_their_values_say():
    env = RacetrackEnv(slip=0)
    best = env.mdp.solve()
    routes = drawn_routes(plot_grid(best))
    assert [route[0] for route in routes] == [[column, 13] for column in range(2, 6)]
    assert [1 - len(route) for route in routes] == best.state_values[13, 2:6, 0, 0].tolist()
    assert {env.track[int(route[-1][1])][int(route[-1][0])] for route in routes} == {"F"}


def test_a_model_is_drawn_on_its_own_track_with_its_crashes_and_stops():
    model = MCControl("TabularPolicy", RacetrackEnv(["..F", "#..", "SSS"]))
    for car, action in {(2, 0, 0, 0): 7, (2, 1, 0, 0): 7, (1, 1, 1, 0): 5, (2, 2, 0, 0): 4}.items():
        model.q_values[car][action] = model.visit_counts[car][action] = 1
    figure = plot_grid(model)
    assert drawn_routes(figure) == [[[0, 2], [0, 1]], [[1, 2], [1, 1], [2, 0]], [[2, 2]]]
    assert [mark.get_offsets().tolist() for mark in figure.axes[0].collections] == [[[0, 1]], [[2, 2]]]
    with pytest.raises(ValueError, match="This track needs"):
        plot_grid(model, "Racetrack-v0")
    with pytest.raises(ValueError, match=r"no rows and columns.*Racetrack"):
        plot_grid(model.env.get_attr("mdp")[0].solve())


@pytest.mark.parametrize("env", [lambda: "Racetrack-v0", lambda: FiniteMDPVecEnv("Racetrack-v0", 2)])
def test_the_usual_track_is_found(env):
    assert len(drawn_routes(plot_grid(MCControl("TabularPolicy", env())))) == 4


def test_blackjack_charts_put_each_hand_in_its_place():
    best = FiniteMDP.from_env("Blackjack-v1").solve()
    hard, soft = plot_blackjack_strategy(best, exact=best).axes
    assert hard.images[0].get_array()[12 - 11].tolist() == [1, 1, 1, 0, 0, 0, 1, 1, 1, 1]
    assert (soft.patches[0].get_data().values + 0.5).tolist() == [19, 18, 18, 18, 18, 18, 18, 18, 19, 19]
    assert plot_blackjack_values(best).axes[1].images[0].get_array()[13 - 12, 2 - 1] == best.state_values[13, 2, 1]
