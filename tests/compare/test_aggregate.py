"""The numbers across tasks, against cases worked by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.compare_aggregate import coverage
from sb3_ac_family.compare import ComparisonError, aggregate, read_results
from sb3_ac_family.compare.analysis import stratified
from sb3_ac_family.compare.analysis.stratified import Strata
from tests.compare.helpers import store_scores

SCALES = {"A-v0": (0, 10), "B-v0": (-100, 100)}


@pytest.fixture
def folder(tmp_path):
    """On `SCALES`, x scores 0.1 0.2 0.3 1 and 0 0.5 0.6 2, and y scores 0.2 0.2 0.2 0.2 and 0.1 0.1 0.1 0.9."""
    store_scores(tmp_path, "x", [1, 2, 3, 10], env="A-v0")
    store_scores(tmp_path, "x", [-100, 0, 20, 300], env="B-v0")
    store_scores(tmp_path, "y", [2, 2, 2, 2], env="A-v0")
    store_scores(tmp_path, "y", [-80, -80, -80, 80], env="B-v0")
    return tmp_path


def curves(grids):
    """One run on each task, whose return is its step count and whose seconds are a tenth of that."""
    rows = [(task, "x", 0, step, step, step / 10) for task, grid in grids.items() for step in grid]
    return pd.DataFrame(rows, columns=["task", "algo", "seed", "timesteps", "mean_return", "cpu_seconds"])


def test_a_case_worked_by_hand(folder):
    found = aggregate(folder, reference_scores=SCALES)
    assert list(found.scores["algo"]) == ["x", "y"]
    assert list(found.scores["value"]) == pytest.approx([(0.2 + 0.3 + 0.5 + 0.6) / 4, (0.1 + 0.2 * 3) / 4])
    # On A, x's four runs win 0, 2, 4 and 4 of their four pairs. On B they win 0, 3, 3 and 4.
    assert list(found.improvement["value"]) == pytest.approx([20 / 32, 12 / 32])
    forth, back = found.improvement[["low", "high"]].to_numpy()
    assert forth == pytest.approx(1 - back[::-1])
    shares = found.profiles.set_index(["algo", "threshold"])["value"]
    assert [shares["x", at] for at in (0, 0.2, 0.98, 1, 2)] == [7 / 8, 5 / 8, 2 / 8, 1 / 8, 0]
    # Halfway, every run has 1,000: that is 100 on A, and 5.5 on B.
    curve = found.curves.query("algo == 'x'")[["timesteps", "cpu_seconds", "value"]]
    assert curve.to_numpy() == pytest.approx(np.array([[50, 1, 52.75], [100, 2, 0.4]]))
    assert (found.notes, "reference scores" in found.normalisation) == ([], True)


def test_without_reference_scores_the_scale_is_the_range_of_all_evaluations(folder):
    store_scores(folder, "left out", [-5000], env="A-v0")
    found = aggregate(folder)
    assert found.tasks[["low", "high"]].to_numpy().tolist() == [[1, 1000], [-100, 1000]]
    assert found.scores["value"][0] == pytest.approx((1 / 999 + 2 / 999 + 9 / 999 + 100 / 1100) / 4)


@pytest.mark.parametrize(("tasks", "runs"), [(2, 1), (2, 3), (3, 5), (4, 4)])
def test_equal_numbers_of_runs_give_scipys_trimmed_mean(tasks, runs):
    scores = np.random.default_rng(0).normal(size=(tasks * runs, 3))
    value = stratified.interquartile_mean(scores, Strata([runs] * tasks)).value
    assert value == pytest.approx(stats.trim_mean(scores, 0.25))


def test_a_task_with_more_runs_weighs_no_more():
    # The middle half is the upper half of the first task, and the lower half of the second.
    scores = np.array([0, 1, 2, 3, 4, 5, 6, 7])
    strata = Strata([2, 6])
    assert stratified.interquartile_mean(scores[:, None], strata).value == pytest.approx([(1 + 3) / 2])
    assert stratified.profile(scores, 1.5, strata).value == 0.5
    chance = stratified.probability_of_improvement(scores, [9, 9, 9, 0, 0, 0], strata, Strata([3, 3], seed=1))
    assert chance.value == 0.5
    assert np.isnan([chance.low, chance.high]).all()


def test_runs_are_resampled_within_their_task():
    scores, strata = np.repeat([0.0, 1.0], 5), Strata([5, 5])
    assert np.ravel(stratified.interquartile_mean(scores[:, None], strata)).tolist() == [0.5] * 3
    assert stratified.profile(scores, 0.5, strata) == pytest.approx((0.5, 0.4, 0.6))
    assert stratified.probability_of_improvement(scores + 1, scores, strata, Strata([5, 5], 1)) == (1, 0.9, 1)


# The docs' figures, from benchmarks/compare_aggregate.py on other samples. The standard error here is about 0.01.
@pytest.mark.parametrize(
    ("kind", "tasks", "runs", "documented"),
    [("normal", 5, 3, [0.96, 0.87, 0.99]), ("one run in five fails", 5, 10, [0.95, 0.96, 0.97])],
)
def test_intervals_cover_as_often_as_documented(kind, tasks, runs, documented):
    assert coverage(kind, tasks, runs, trials=500, seed=0) == pytest.approx(documented, abs=0.03)


def test_curves_take_the_last_evaluation_within_each_share_of_the_budget():
    scales = dict.fromkeys("AB", (0, 1))
    found = aggregate(curves({"A": [33, 66, 100], "B": [250, 500, 750, 1000]}), reference_scores=scales)
    assert list(found.curves["value"]) == [(33 + 250) / 2, (66 + 500) / 2, (100 + 1000) / 2]
    assert list(found.curves["cpu_seconds"]) == pytest.approx(found.curves["value"] / 10)
    rounded = aggregate(curves({"A": [33, 66, 100], "B": [333, 666, 1000]}), reference_scores=scales)
    assert list(rounded.curves["value"]) == [183, 366, 550]
    short = aggregate(curves({"A": [1, 2], "B": [250, 500, 750, 1000]}), reference_scores=scales)
    assert list(short.curves["value"]) == [250.5, 501]


def test_failed_and_missing_runs_are_counted_and_named(folder):
    store_scores(folder, "z", [5, None, 5, 5], env="A-v0")
    store_scores(folder, "z", [50, 50], env="B-v0")
    store_scores(folder, "broken", [9] * 4, env="A-v0")
    store_scores(folder, "broken", [None] * 4, env="B-v0")
    found = aggregate(folder, reference_scores=SCALES)
    assert found.scores.iloc[0][["algo", "runs", "failed_runs", "missing_runs"]].tolist() == ["z", 5, 1, 2]
    assert found.left_out[["algo", "runs", "failed_runs"]].to_numpy().tolist() == [["broken", 4, 4]]
    assert found.notes == [
        "broken is left out: it has no finished run on B-v0, 100 steps. Failed: 4 on B-v0, 100 steps.",
        "z has failed runs, which are not counted and may flatter it: 1 on A-v0, 100 steps.",
        "z lacks runs that another algorithm has: 2 on B-v0, 100 steps.",
        "z: no interval, which needs 3 runs on every task.",
    ]
    assert aggregate(read_results(folder), reference_scores=SCALES).scores["missing_runs"][0] == 3


def test_tasks_that_cannot_count_are_named(folder):
    store_scores(folder, "x", [1], env="Alone-v0")
    for label in "xy":
        store_scores(folder, label, [1000], env="Flat-v0")
        store_scores(folder, label, [None], env="Broken-v0")
    results = read_results(folder)
    outdated = results[results["env"] == "A-v0"].assign(task="A-v0, 100 steps (outdated code 91c2e0)")
    found = aggregate(folder)
    assert list(found.tasks["task"]) == ["A-v0, 100 steps", "B-v0, 100 steps"]
    assert [note.partition("because ")[2] for note in found.notes] == [
        "only one algorithm was run: Alone-v0, 100 steps.",
        "every run failed: Broken-v0, 100 steps.",
        "all evaluations are equal, so only reference scores can give a scale: Flat-v0, 100 steps.",
    ]
    assert "code has changed since" in aggregate(pd.concat([results, outdated])).notes[0]


def test_an_env_that_counts_twice_is_pointed_out(folder):
    """A short trial in the same folder is a task of its own."""
    for label in "xy":
        store_scores(folder, label, [1, 2, 3, 4], env="A-v0", budget=10)
    assert aggregate(folder).notes == [
        "A-v0 counts as 2 tasks: A-v0, 10 steps; A-v0, 100 steps. "
        "To count it once, move the other runs out of the folder."
    ]


def test_one_name_for_two_versions_of_the_code_is_pointed_out(tmp_path):
    for env, version in [("A-v0", "1"), ("B-v0", "2")]:
        store_scores(tmp_path, "x", [1, 2, 3], env=env, code={"algo": {"source of mine": version}})
    assert aggregate(tmp_path).notes == ["x did not run the same code on all tasks. These differ: source of mine."]


def test_results_that_cannot_be_aggregated_are_refused(folder):
    results = read_results(folder)
    for rows, message in [
        (results[results["env"] == "A-v0"], "two or more tasks"),
        (results.drop(index=0), "x on A-v0, 100 steps lacks evaluations"),
        (results.replace({"mean_return": {300: np.nan}}), "no finite mean_return"),
        (pd.concat([results, results]), "appears twice"),
    ]:
        with pytest.raises(ComparisonError, match=message):
            aggregate(rows)


def test_two_settings_under_one_label_are_each_one_algorithm_across_tasks(tmp_path):
    for env in ("A-v0", "B-v0"):
        store_scores(tmp_path, "x", [1, 2, 3], env=env, hyperparams={"gamma": 0.9})
        store_scores(tmp_path, "x", [3, 4, 5], env=env, hyperparams={"gamma": 0.8})
    found = aggregate(tmp_path)
    assert (found.scores["algo"].str.fullmatch(r"x #\w{6}").tolist(), found.notes) == ([True, True], [])
