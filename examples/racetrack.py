"""Sutton and Barto's Exercise 5.12: the routes that Monte Carlo control finds on a racetrack, beside the best ones."""

import matplotlib.pyplot as plt

from sb3_ac_family import FiniteMDP, MCControl, exact_return
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.plots import plot_grid


def main(n_steps=3_000_000, picture="racetrack.png"):
    model = MCControl("TabularPolicy", FiniteMDPVecEnv("Racetrack-v0"), gamma=1.0, seed=1000).learn(n_steps)
    best = FiniteMDP.from_env("Racetrack-v0").solve()
    figure, axes = plt.subplots(1, 2, figsize=(8, 4.4), layout="constrained")
    plot_grid(model, ax=axes[0])
    plot_grid(best, ax=axes[1])
    axes[0].set_title(f"Monte Carlo: return {exact_return(model, 'Racetrack-v0'):.2f}")
    axes[1].set_title(f"Exact: return {best.expected_return:.2f}")
    figure.savefig(picture)


if __name__ == "__main__":
    main()
