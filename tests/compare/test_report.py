import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.image import imread
from stable_baselines3 import A2C

from sb3_ac_family.cli import main
from sb3_ac_family.compare import (
    ComparisonError,
    pairwise,
    plot_curves,
    read_results,
    summarize,
    write_report,
)
from sb3_ac_family.compare.analysis.results import load, to_frame
from sb3_ac_family.compare.reporting.sections import build_sections
from tests.compare.helpers import contents, store_scores

FORMAT_1 = Path(__file__).parent / "format_1"
LOW, HIGH = [1, 2, 3, 4, 5], [6, 7, 8, 9, 100]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def section(folder):
    records = load(folder)
    (only,) = build_sections(records, to_frame(records), summarize(to_frame(records)))
    return only


def test_tables_use_the_final_score_not_the_best(tmp_path):
    store_scores(tmp_path, "low", LOW)
    store_scores(tmp_path, "high", HIGH)
    results = read_results(tmp_path)
    assert len(results) == 2 * 5 * 2
    high, low = summarize(results).to_dict("records")
    assert (high["algo"], high["seeds"], high["mean"], high["iqm"], low["mean"]) == ("high", 5, 26, 8, 3)
    assert 1 <= low["mean_low"] < 3 < low["mean_high"] <= 5
    assert (low["steps_per_second"], low["steps_per_cpu_second"]) == (25, 50)
    assert pairwise(results).set_index("algo")["probability"].to_dict() == {"high": 1, "low": 0}


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ({"low": LOW, "high": HIGH}, "Winner: high"),
        ({"low": LOW, "high": HIGH[:4]}, "Too few seeds (4)"),
        ({"low": LOW, "close": [2, 3, 4, 5, 6]}, "No clear winner"),
        ({"low": LOW, "high": HIGH, "twin": HIGH}, "No clear winner"),
        ({"low": LOW, "high": [*HIGH, None]}, "No winner is claimed: 1 run failed"),
        ({"high": HIGH}, "Only one algorithm"),
    ],
)
def test_a_winner_is_named_only_on_evidence(tmp_path, scores, verdict):
    for label, finals in scores.items():
        store_scores(tmp_path, label, finals)
    assert section(tmp_path).verdict.startswith(verdict)


@pytest.mark.parametrize("stored", [{}, {"evaluation_seed": 0}])
def test_only_runs_that_shared_their_episodes_get_a_note_on_that(tmp_path, stored):
    store_scores(tmp_path, "noisy", LOW, std=20, **stored)
    assert any("choice of evaluation episodes" in note for note in section(tmp_path).notes) == (not stored)


def test_lucky_episodes_make_no_winner_against_the_exact_returns(tmp_path):
    store_scores(tmp_path, "lucky", HIGH, exact_return=1)
    store_scores(tmp_path, "better", LOW, exact_return=2, std=20)
    assert section(tmp_path).verdict.startswith("No clear winner: lucky")
    assert "standard error of up to 10," in section(tmp_path).notes[0]


def test_the_report_says_that_masks_were_ignored(tmp_path):
    store_scores(tmp_path, "a", HIGH, ignores_masks=True)
    assert "masks, which were ignored" in " ".join(section(tmp_path).notes)


def test_runs_with_different_settings_are_shown_apart(tmp_path):
    store_scores(tmp_path, "a", LOW, hyperparams={"gamma": 0.5})
    store_scores(tmp_path, "a", HIGH, hyperparams={"gamma": 0.9}, versions={"torch": "3"}, policy_changed=False)
    notes = " ".join(section(tmp_path).notes)
    assert all(text in notes for text in ("gamma is 0.5", "gamma is 0.9", "torch 2 and 3", "never changed"))
    assert "masks" not in notes
    store_scores(tmp_path, "a", LOW, budget=200)
    store_scores(tmp_path, "a", LOW, budget=200, episodes=9)
    summary = summarize(read_results(tmp_path))
    assert list(summary["seeds"]) == [5] * 4
    assert list(summary["task"].unique()) == [
        "Toy-v0, 100 steps",
        "Toy-v0, 200 steps, eval_episodes=4",
        "Toy-v0, 200 steps, eval_episodes=9",
    ]


def test_several_folders_make_one_report_and_a_run_counts_once(tmp_path):
    store_scores(tmp_path / "one", "low", LOW[:3])
    store_scores(tmp_path / "two", "low", LOW)
    store_scores(tmp_path / "one", "high", HIGH)
    assert main(["report", str(tmp_path / "one"), str(tmp_path / "two"), "-o", str(tmp_path / "both")]) == 0
    assert list(summarize(pd.read_csv(tmp_path / "both" / "results.csv"))["seeds"]) == [5, 5]
    with pytest.raises(ComparisonError, match="appears twice"):
        summarize(pd.concat([read_results(tmp_path / "one"), read_results(tmp_path / "two")]))


@pytest.mark.parametrize(("clock", "seconds"), [("wall", [2, 4]), ("cpu", [1, 2])])
def test_curves_show_the_mean_against_steps_and_either_clock(tmp_path, clock, seconds):
    store_scores(tmp_path, "low", LOW[:3])
    by_steps, by_time = plot_curves(read_results(tmp_path), clock).axes
    assert by_steps.lines[0].get_xydata().tolist() == [[50, 1000], [100, 2]]
    assert list(by_time.lines[0].get_xdata()) == seconds
    assert set(by_steps.collections[0].get_paths()[0].vertices[:, 1]) == {1, 3, 1000}


def test_labels_stay_text_everywhere(tmp_path):
    labels = ["<script>x</script>", "=1+1", "1-2", "../../up", "a|b *c* [d](e) &amp;", r"$\nope$", "_λ_", "# `h`"]
    output = tmp_path / "with space"
    for label in labels:
        store_scores(output, label, [1, None], env="<b>/Toy-v0")
    summary = write_report(output)

    assert [path.name for path in tmp_path.iterdir()] == ["with space"]
    assert all(path.name.replace("-", "").replace("_", "").isalnum() for path in (output / "runs").iterdir())
    page = Page((output / "report.html").read_text(encoding="utf-8"))
    rendered = Page(MarkdownIt("commonmark").enable("table").render(summary))
    for shown in (page, rendered):
        assert {*labels, "<b>/Toy-v0, 100 steps"} <= set(shown.texts)
        assert not shown.tags & {"script", "i", "em", "code"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    with (output / "results.csv").open(encoding="utf-8") as file:
        cells = {row["algo"] for row in csv.DictReader(file)}
    assert cells == {label if label.startswith("a|b") else f"'{label}" for label in labels}
    legend = plot_curves(read_results(output)).axes[1].get_legend()
    assert {text.get_text().replace("\n", " ") for text in legend.get_texts()} == {
        f"{label} (1 seed)" for label in labels
    }


def test_a_folder_of_failures_still_has_a_report(tmp_path):
    store_scores(tmp_path, "a", [None])
    assert "a, seed 0: Boom" in write_report(tmp_path)


def test_unreadable_folders_are_refused_by_name(tmp_path):
    with pytest.raises(ComparisonError, match="at least one output folder"):
        write_report()
    with pytest.raises(ComparisonError, match="holds no runs"):
        read_results(tmp_path)
    store_scores(tmp_path, "a", [1])
    (path,) = tmp_path.rglob("run.json")
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text) | {"format_version": 3}))
    with pytest.raises(ComparisonError, match=r"format version 3.*up to 2"):
        read_results(tmp_path)
    path.write_text(text[:50])
    with pytest.raises(ComparisonError, match=r"run\.json is damaged"):
        read_results(tmp_path)


def test_a_save_that_fails_midway_leaves_no_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store_scores(tmp_path, "a", [1])
    with pytest.raises(ComparisonError, match="holds no runs"):
        read_results(tmp_path)
    store_scores(tmp_path, "a", [None])
    store_scores(tmp_path, "a", [2])
    assert list(read_results(tmp_path)["mean_return"]) == [1000, 2]
    assert not list(tmp_path.rglob("failed-*"))


def test_a_folder_in_format_1_opens_whole(tmp_path):
    """The folder was written by version 0.1.0. Never write it again: add another for a new format."""
    output = Path(shutil.copytree(FORMAT_1, tmp_path / "out"))
    stored = contents(output / "runs")
    summary, results = write_report(output), read_results(output)

    assert contents(output / "runs") == stored
    expected = pd.read_csv(FORMAT_1 / "results.csv")
    pd.testing.assert_frame_equal(results[expected.columns], expected, check_dtype=False)
    assert "Exact optimum: 0.7442" in summary
    assert "**Failed:** diverges, seed 0" in summary
    assert imread(output / "learning_curves.png").std() > 0
    for folder in results["folder"].unique():
        assert A2C.load(output / folder / "FrozenLake-v1.zip").num_timesteps == 200
