"""Keep evaluations in docs/results.csv, and from it rewrite the marked tables of docs/results.md and their picture."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

ROOT = Path(__file__).parents[1]
PAGE, STORE, PICTURE = (ROOT / "docs" / name for name in ("results.md", "results.csv", "img/results-mujoco.png"))
RUN = ["group", "env", "algo"]
COLUMNS = [*RUN, "seed", "timesteps", "mean_return", "cpu_seconds", "exact_return"]
STYLES = {
    "npg": ("NPG", "C0", "-"), "pathwise_pg": ("PathwisePG", "C3", "-"), "trpo": ("TRPO", "C2", "--"),
    "ppo": ("PPO", "C1", "--"), "ppo, untuned": ("PPO, untuned", "C7", ":"), "sac": ("SAC", "C4", "--"),
}  # fmt: skip


def store(group: str, results: pd.DataFrame) -> None:
    old, new = pd.read_csv(STORE), results.assign(group=group)[COLUMNS]
    is_replaced = old.set_index(RUN).index.isin(new.set_index(RUN).index)
    pd.concat([old[~is_replaced], new]).round(3).to_csv(STORE, index=False)


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 10 else 2}f}".replace("-", "−")


def cell(runs: pd.DataFrame) -> str:
    """The mean final return, which is exact where it can be, its range over the seeds, and a run's CPU seconds."""
    final = runs.sort_values("timesteps").groupby("seed").last()
    scores = final["exact_return"].fillna(final["mean_return"])
    span = f" ({number(scores.min())} to {number(scores.max())})" * bool(scores.min() < scores.max())
    return f"{number(scores.mean())}{span}, {final['cpu_seconds'].mean():,.0f} s"


def table(results: pd.DataFrame) -> str:
    cells = results.groupby(["algo", "env"]).apply(cell, include_groups=False).unstack(fill_value="")
    rows = [["", *cells.columns], *([algo, *row] for algo, row in cells.iterrows())]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---|" + "--:|" * len(cells.columns), *body])


def draw(results: pd.DataFrame) -> None:
    figure = Figure((10, 3.2), layout="constrained")
    for axes, (env, runs) in zip(figure.subplots(1, 4), results.groupby("env"), strict=True):
        for algo, own in runs.groupby("algo"):
            (label, colour, dashes), points = STYLES[algo], own.groupby("timesteps")
            seconds, returns = points["cpu_seconds"].mean(), points["mean_return"]
            axes.plot(seconds, returns.mean(), dashes, color=colour, label=label, marker=".")
            axes.fill_between(seconds, returns.min(), returns.max(), color=colour, alpha=0.12, linewidth=0)
        axes.set(title=env, xlabel="CPU seconds", xscale="log", xlim=(7, 2000), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    in_order = [lines[label] for label, *_ in STYLES.values()]
    figure.legend(handles=in_order, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.axes[0].set_ylabel("greedy return")
    figure.savefig(PICTURE, dpi=110)


def publish() -> None:
    """A table's place is the paragraph after a comment with its group's name."""
    results, page = pd.read_csv(STORE), PAGE.read_text("utf-8")
    for group, rows in results.groupby("group"):
        page = re.sub(rf"(?<=<!-- {group} -->\n\n)(\|.*\n)+", table(rows) + "\n", page)
    PAGE.write_text(page, "utf-8")
    draw(results[results["group"].isin(["mujoco", "replay", "sac"])])
