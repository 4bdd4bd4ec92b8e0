"""Pictures of value tables and policies. Each function returns a matplotlib figure."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sb3_ac_family.envs.racetrack import MAX_SPEED, RacetrackEnv, routes
from sb3_ac_family.envs.single import COLOURS
from sb3_ac_family.mdp import Solution
from sb3_ac_family.mdp.blackjack import HIT, SHAPE, STICK

#: Larger grids get colours and arrows, but no numbers.
MOST_LABELLED_CELLS = 150
BLANK = "0.85"
STRATEGY_COLOURS = ("#f2c879", "#7fb2d9")
#: A Blackjack chart's panels: the title, whether an ace is usable, and the lowest total shown.
PANELS = (("No usable ace", 0, 11), ("Usable ace", 1, 12))


def plot_grid(
    source: Any,
    env: gym.Env | str | None = None,
    *,
    shape: tuple[int, int] | None = None,
    arrows: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw the values of a grid world as colours and its policy as arrows. Unvisited states are grey.

    A racetrack is drawn with the greedy route from each start, where no acceleration is dropped. A route ends in a
    cross where it leaves the track, and in a square where the car stays put or meets an unvisited state.

    Args:
        source: A tabular model, or a `Solution` of a `FiniteMDP`.
        env: FrozenLake, CliffWalking or Racetrack, or their id, to take the layout from. By default, the model's env.
        shape: (rows, columns) of any other grid. Observations with two numbers are read as (row, column).
        arrows: A symbol for each action of any other grid, such as "↑→↓←". Without them, actions are numbered.
        ax: Where to draw. By default, a new figure.
    """
    values, actions = _tables(source)
    world = gym.make(env).unwrapped if isinstance(env, str) else getattr(env, "unwrapped", None) or _env_of(source)
    if isinstance(world, RacetrackEnv) and shape is None:
        return _draw_routes(world.track, np.where(np.isnan(values), -1, actions), ax)
    letters, known_arrows = _layout(world)
    shape = shape or (values.shape if letters is None else letters.shape)
    if len(shape) != 2 or np.prod(shape) != values.size:
        fault = f"does not fill a grid of shape {shape}" if len(shape) == 2 else "has no rows and columns of its own"
        raise ValueError(
            f"A table of shape {values.shape} {fault}. "
            "Pass shape=(rows, columns), or env= for FrozenLake, CliffWalking and Racetrack."
        )
    symbols = arrows or known_arrows or [str(action) for action in range(source.q_values.shape[-1])]
    if len(symbols) != source.q_values.shape[-1]:
        raise ValueError(f"arrows needs a symbol for each of {source.q_values.shape[-1]} actions, got {arrows!r}.")
    letters = np.full(shape, "") if letters is None else letters.reshape(shape)
    values, actions = np.where(letters == "", values.reshape(shape), np.nan), actions.reshape(shape)

    if ax is None:
        inches = min(0.7, 12 / max(shape))
        ax = plt.subplots(figsize=(inches * shape[1] + 1.3, inches * shape[0] + 0.5), layout="constrained")[1]
    image = ax.imshow(values, cmap=plt.get_cmap("viridis").with_extremes(bad=BLANK))
    labelled = values.size <= MOST_LABELLED_CELLS
    for (row, column), value in np.ndenumerate(values):
        style: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False}
        if letters[row, column]:
            ax.text(column, row, str(letters[row, column]), color="0.3", size=13, **style)
        elif np.isfinite(value):
            style["color"] = "black" if np.asarray(image.norm(value)) > 0.6 else "white"
            symbol = symbols[actions.item(row, column)]
            ax.text(column, row - 0.12 * labelled, symbol, size=16 if labelled else 8, **style)
            if labelled:
                ax.text(column, row + 0.27, f"{value:.3g}", size=7, **style)
    ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(image, ax=ax, label="V")
    return ax.get_figure(root=True)  # type: ignore[return-value]


def plot_blackjack_strategy(
    source: Any, *, exact: Solution | None = None, axes: Sequence[Axes] | None = None
) -> Figure:
    """Draw when to hit and when to stick. Unvisited hands are grey.

    Args:
        source: A tabular model, or a `Solution`, for Blackjack.
        exact: A solution whose boundary between hitting and sticking is drawn as a line.
        axes: Two axes to draw on. By default, a new figure.
    """
    values, actions = _blackjack_tables(source)
    colours = ListedColormap(STRATEGY_COLOURS).with_extremes(bad=BLANK)
    axes = _draw_panels(np.where(np.isnan(values), np.nan, actions), axes, cmap=colours, vmin=STICK, vmax=HIT)
    legend: list[Any] = [
        Patch(color=STRATEGY_COLOURS[STICK], label="stick"),
        Patch(color=STRATEGY_COLOURS[HIT], label="hit"),
    ]
    if exact is not None:
        for ax, (_, ace, lowest) in zip(axes, PANELS, strict=True):
            n_hits = (_blackjack_tables(exact)[1][lowest:22, 1:, ace] == HIT).sum(axis=0)
            line = ax.stairs(
                lowest - 0.5 + n_hits, np.arange(0.5, 11), baseline=None, color="black", lw=2, label="exact"
            )
        legend.append(line)
    axes[-1].legend(handles=legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes[0].get_figure(root=True)  # type: ignore[return-value]


def plot_blackjack_values(source: Any, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Draw the value of each hand. Unvisited hands are grey.

    Args:
        source: A tabular model, or a `Solution`, for Blackjack.
        axes: Two axes to draw on. By default, a new figure.
    """
    colours = plt.get_cmap("RdBu").with_extremes(bad="0.6")
    axes = _draw_panels(_blackjack_tables(source)[0], axes, cmap=colours, vmin=-1, vmax=1)
    axes[0].figure.colorbar(axes[0].images[0], ax=list(axes), label="V")
    return axes[0].get_figure(root=True)  # type: ignore[return-value]


def _draw_panels(table: np.ndarray, axes: Sequence[Axes] | None, **style: Any) -> Sequence[Axes]:
    if axes is None:
        axes = list(plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")[1])
    for ax, (title, ace, lowest) in zip(axes, PANELS, strict=True):
        extent = (0.5, 10.5, lowest - 0.5, 21.5)
        ax.imshow(table[lowest:22, 1:, ace], origin="lower", extent=extent, aspect="auto", **style)
        ax.set(title=title, xlabel="Dealer shows", ylabel="Player's total", yticks=range(lowest, 22))
        ax.set_xticks(range(1, 11), ["A", *map(str, range(2, 11))])
    return axes


def _draw_routes(track: tuple[str, ...], actions: np.ndarray, ax: Axes | None) -> Figure:
    n_rows, n_columns = len(track), len(track[0])
    if actions.shape != (needed := (n_rows, n_columns, MAX_SPEED + 1, MAX_SPEED + 1)):
        raise ValueError(f"This track needs a table of shape {needed}, but the source's has {actions.shape}.")
    if ax is None:
        inches = min(0.35, 9 / max(n_rows, n_columns))
        ax = plt.subplots(figsize=(inches * n_columns + 0.3, inches * n_rows + 0.3), layout="constrained")[1]
    ax.imshow(np.array([[COLOURS[cell] for cell in row] for row in track], np.uint8))
    for route, end in routes(track, actions):
        rows, columns = np.array(route)[:, :2].T
        (line,) = ax.plot(columns, rows, marker="o", markersize=4, alpha=0.85)
        if end != "F":
            ax.scatter(columns[-1], rows[-1], s=90, marker="x" if end == "#" else "s", color=line.get_color(), zorder=3)
    ax.set(xticks=[], yticks=[])
    return ax.get_figure(root=True)  # type: ignore[return-value]


def _tables(source: Any) -> tuple[np.ndarray, np.ndarray]:
    """V, which is NaN where there is no estimate, and the index of the policy's likeliest action."""
    if isinstance(source, Solution):
        playable = source.mdp.sum_by_observation(~source.mdp.terminal) > 0
        return np.where(playable, source.state_values, np.nan), source.actions - source.mdp.action_space.start
    if not hasattr(source, "state_visit_counts"):
        raise TypeError(f"source must be a tabular model or a Solution of a FiniteMDP, got {type(source).__name__}.")
    visited = source.state_visit_counts > 0
    actions = np.zeros(visited.shape, dtype=int)
    if visited.any():
        observations = source.index.batch(cells := np.flatnonzero(visited))
        chosen, _ = source.predict(observations, deterministic=True, action_masks=source.policy.last_masks[cells])
        actions[visited] = chosen - source.policy.action_space.start
    return np.where(visited, source.state_values, np.nan), actions


def _blackjack_tables(source: Any) -> tuple[np.ndarray, np.ndarray]:
    values, actions = _tables(source)
    if values.shape != SHAPE:
        raise ValueError(f"Blackjack's states have the shape {SHAPE}, but this table has {values.shape}.")
    return values, actions


def _env_of(source: Any) -> gym.Env | None:
    venv, mdp = getattr(source, "env", None), getattr(source, "mdp", None)
    if venv is not None and (venv.has_attr("P") or venv.has_attr("track")):
        return venv.get_attr("unwrapped", 0)[0]
    if venv is not None and venv.has_attr("mdp"):
        mdp = venv.get_attr("mdp", 0)[0]
    # An MDP does not keep its track, but that of Racetrack-v0 is known by its states.
    if mdp is not None and mdp.index.shape[2:] == (MAX_SPEED + 1, MAX_SPEED + 1):
        usual = RacetrackEnv()
        return usual if mdp.index.shape == usual.mdp.index.shape and set(mdp.cells) == set(usual.mdp.cells) else None
    return None


def _layout(world: gym.Env | None) -> tuple[np.ndarray | None, str | None]:
    """A letter for each cell in which nobody acts, and the arrow of each action."""
    if isinstance(world, FrozenLakeEnv):
        letters = np.asarray(world.desc, dtype=str)
        return np.where(np.isin(letters, ["H", "G"]), letters, ""), "←↓→↑"
    if isinstance(world, CliffWalkingEnv):
        letters = np.full(world.shape, "")
        letters[-1, 1:-1], letters[-1, -1] = "C", "G"
        return letters, "↑→↓←"
    return None, None
