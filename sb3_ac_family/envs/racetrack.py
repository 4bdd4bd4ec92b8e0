"""The racetrack of Sutton and Barto's Exercise 5.12."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from gymnasium import spaces

from sb3_ac_family.envs.single import FiniteMDPEnv
from sb3_ac_family.mdp import FiniteMDP, Outcomes

RIGHT_TURN = (
    "####........F",
    "##..........F",
    "#...........F",
    "#...........F",
    "........#####",
    ".......######",
    "......#######",
    "......#######",
    "......#######",
    "#.....#######",
    "#.....#######",
    "#.....#######",
    "##....#######",
    "##SSSS#######",
)
MAX_SPEED = 4
ACCELERATIONS = list(product((-1, 0, 1), repeat=2))

Car = tuple[int, int, int, int]


class RacetrackEnv(FiniteMDPEnv):
    """`Racetrack-v0`: drive from the start line to the finish in the fewest steps.

    The observation is (row, column, speed up, speed right), with speeds from 0 to 4. Action 3·(up + 1) + (right + 1)
    changes each speed by −1, 0 or +1; a change that would stop a moving car is ignored. Each step pays −1. A car that
    leaves the track goes back to a random cell of the start line, at rest.

    Args:
        track: Rows of equal length: "S" start line, "F" finish line, "." track, "#" off the track.
        slip: The chance that an acceleration is dropped.
        render_mode: "ansi", "rgb_array" or "human".
    """

    def __init__(self, track: Sequence[str] = RIGHT_TURN, slip: float = 0.1, render_mode: str | None = None) -> None:
        self.track = tuple(track)
        if len(set(map(len, self.track))) != 1 or not {"S", "F"} <= set("".join(self.track)) <= set("SF.#"):
            raise ValueError(f"track must be equally long rows of S, F, . and #, with an S and an F, got {track!r}.")
        if not 0 <= slip <= 1:
            raise ValueError(f"slip must be in [0, 1], got {slip!r}.")
        super().__init__(_racetrack_mdp(self.track, slip), render_mode)

    def _picture(self) -> list[str]:
        row, column = self._observations[self.state][:2]
        rows = list(self.track)
        rows[row] = f"{rows[row][:column]}@{rows[row][column + 1 :]}"
        return rows


def routes(track: tuple[str, ...], actions: np.ndarray) -> Iterator[tuple[list[Car], str]]:
    """From each start, where a table of actions leads if no acceleration is dropped, and how that ends.

    The end is "F" at the finish, "#" off the track, and "." where the car stays put or its action is negative.
    """
    for car in _starts(track):
        route, cell = [car], "."
        while cell == "." and actions[car] >= 0:
            cell, car = _drive(track, car, ACCELERATIONS[actions[car]])
            if car == route[-1]:
                break
            route.append(car)
        yield route, cell


def _starts(track: tuple[str, ...]) -> list[Car]:
    return [(row, column, 0, 0) for row, line in enumerate(track) for column, cell in enumerate(line) if cell == "S"]


@lru_cache(maxsize=4)
def _racetrack_mdp(track: tuple[str, ...], slip: float) -> FiniteMDP:
    """The MDP of a track. Its states are the positions and speeds that a car can reach, in breadth-first order."""
    starts = _starts(track)
    cars: list[Car] = list(starts)
    numbers = {car: state for state, car in enumerate(cars)}
    rows = []
    for state, car in enumerate(cars):  # The loop appends each new state to `cars`, and so visits it later.
        for action, wanted in enumerate(ACCELERATIONS):
            for chance, acceleration in ((1 - slip, wanted), (slip, (0, 0))):
                cell, moved = _drive(track, car, acceleration)
                arrivals = {"F": [car], "#": starts}.get(cell, [moved])
                for arrival in arrivals:
                    if numbers.setdefault(arrival, len(cars)) == len(cars):
                        cars.append(arrival)
                    rows.append((state, action, chance / len(arrivals), numbers[arrival], -1, cell == "F"))
    shape = (len(track), len(track[0]), MAX_SPEED + 1, MAX_SPEED + 1)
    return FiniteMDP(
        Outcomes.from_rows(rows),
        initial=(np.arange(len(cars)) < len(starts)) / len(starts),
        action_space=spaces.Discrete(len(ACCELERATIONS)),
        observation_space=spaces.MultiDiscrete(list(shape)),
        cells=np.ravel_multi_index(tuple(np.array(cars).T), shape),
    )


def _drive(track: tuple[str, ...], car: Car, acceleration: tuple[int, ...]) -> tuple[str, Car]:
    """Move along a straight line. Returns the first "F" or "#" on the way, or else ".", and where the car then is."""
    row, column, *speeds = car
    up, right = (min(max(speed + change, 0), MAX_SPEED) for speed, change in zip(speeds, acceleration, strict=True))
    if up == right == 0:
        up, right = speeds
    n_cells = max(up, right)
    for step in range(1, n_cells + 1):
        y, x = row - int(up * step / n_cells + 0.5), column + int(right * step / n_cells + 0.5)
        cell = track[y][x] if y >= 0 and x < len(track[0]) else "#"
        if cell in "F#":
            return cell, (y, x, up, right)
    return ".", (row - up, column + right, up, right)
