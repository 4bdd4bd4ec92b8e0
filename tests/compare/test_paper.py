"""The files that go into a paper. LaTeX, Poppler and a browser are used where they are installed."""

import os
import re
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from sb3_ac_family.cli import main
from sb3_ac_family.compare import aggregate, plot_aggregate, read_results, summarize, write_report
from sb3_ac_family.compare.reporting.drawing import styles_of
from sb3_ac_family.compare.reporting.latex import summary_tex
from tests.compare.helpers import store_scores
from tests.compare.test_report import Page

LABELS = ["<script>x</script>", "=1+1", r"$\nope$ 5% & #1"]
ENVS = ["<b>/A-v0", "B-v0"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for env in ENVS:
        for label, scores in zip(LABELS, ([7, 8, 9], [4, 5, 6], [1, None, 3]), strict=True):
            store_scores(folder, label, scores, env=env)
    (folder / "scores.csv").write_text("env,low,high\n" + "".join(f"{env},0,10\n" for env in ENVS))
    assert main(["report", str(folder), "--reference-scores", str(folder / "scores.csv")]) == 0
    return folder


def test_both_reports_open_with_the_aggregate_and_keep_labels_as_text(report):
    summary = MarkdownIt("commonmark").enable("table").render((report / "summary.md").read_text("utf-8"))
    for page in map(Page, (summary, (report / "report.html").read_text("utf-8"))):
        opening = page.texts[page.texts.index("Across 2 tasks") : page.texts.index("B-v0, 100 steps")]
        assert {*LABELS, "<b>/A-v0, 100 steps", "Failed", "0.200"} <= set(opening)
        assert any("the reference scores given" in text for text in opening)
        assert any("may flatter it: 1 on <b>/A-v0" in text for text in opening)
        assert not page.tags & {"script", "i", "em", "code"}
        assert all(link.startswith(("data:", "#")) for link in page.links)


def test_the_csv_holds_every_statistic_with_its_absent_runs(report):
    table = pd.read_csv(report / "aggregate.csv")
    assert set(table["statistic"]) == {"iqm", "reference_scores", "improvement", "curve", "profile"}
    iqm = table[table["statistic"] == "iqm"]
    assert (list(iqm["algo"]), list(iqm["value"])) == ([f"'{label}" for label in LABELS], [0.8, 0.5, 0.2])
    assert set(table["other"].dropna()) == set(iqm["algo"])
    assert set(table[table["algo"] == f"'{LABELS[2]}"]["failed_runs"]) == {2}


@pytest.mark.parametrize(("name", "pages"), [("aggregate.pdf", 5), ("learning_curves.pdf", 2)])
def test_figures_are_vector_graphics_of_a_columns_width(report, name, pages):
    content = (report / name).read_bytes()
    assert re.findall(rb"/MediaBox \[ 0 0 (\d+) ", content) == [b"234"] * pages
    assert b"/Subtype /Image" not in content
    assert b"/Type3" not in content


def test_a_panel_that_the_user_saves_has_no_type_3_fonts(report, tmp_path):
    plot_aggregate(aggregate(report))["profiles"].savefig(tmp_path / "profiles.pdf")
    assert b"/Type3" not in (tmp_path / "profiles.pdf").read_bytes()


@needs("pdftotext")
@pytest.mark.parametrize("name", ["aggregate.pdf", "learning_curves.pdf"])
def test_every_page_names_each_algorithm_and_its_failures(report, name):
    for page in output_of("pdftotext", report / name, "-").split("\f")[:-1]:
        assert all(text in " ".join(page.split()) for text in (*LABELS, "failed)"))


def test_algorithms_differ_without_colour():
    styles = styles_of(map(str, range(44))).values()
    assert len({(style["marker"], style["linestyle"]) for style in styles}) == 44


def test_panels_show_the_aggregate_and_long_labels_fit_the_page(tmp_path):
    for index in range(3):
        for env, budget in [("A-v0", 100), ("B-v0", 200)]:
            store_scores(tmp_path, f"{index} " + "long name " * 7, [index] * 3, env=env, budget=budget)
    found = aggregate(tmp_path, reference_scores=dict.fromkeys(["A-v0", "B-v0"], (0, 10)))
    figures = plot_aggregate(found, "cpu")
    assert figures["steps"].axes[0].lines[0].get_xydata().tolist() == [[0.5, 100], [1, 0]]
    assert figures["time"].axes[0].lines[2].get_xydata().tolist() == [[1, 100], [2, 0.2]]
    assert figures["iqm"].axes[0].lines[1].get_xydata().tolist() == [[0.2, 0]]
    for figure in figures.values():
        figure.draw_without_rendering()
        assert figure.axes[0].bbox.height > 100
        for text in figure.findobj(lambda one: isinstance(one, Text) and "long name" in one.get_text()):
            assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())
            assert text.get_fontsize() >= 7


@needs("pdflatex", "pdftotext")
def test_the_table_compiles_and_prints_labels_as_they_are(report, tmp_path):
    labels = [r"\input{x}", "[a]*~^|", '"b" c--d', "{e", "TD(λ) é 字"]
    for label in labels:
        store_scores(tmp_path, label, [-1234.5, 1e-7, 1e-7, 1e-7, 1e-7])
    many = pd.concat([summarize(read_results(tmp_path)).assign(task=f"Task {n}") for n in range(20)])
    (tmp_path / "many.tex").write_text(summary_tex(many, {("Task 0", "mc_es"): 5}, None), "ascii")
    shutil.copy(report / "summary.tex", tmp_path)
    document = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}\input{%s}\end{document}"
    texts = {}
    for name in ("summary", "many"):
        (tmp_path / "paper.tex").write_text(document % name)
        log = output_of("pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "paper", cwd=tmp_path)
        assert not re.search("Overfull|too large", log)
        texts[name] = output_of("pdftotext", "-raw", tmp_path / "paper.pdf", "-")
    assert all(text in texts["summary"] for text in (*LABELS, ENVS[0], "0.800", "2 failed", "may flatter it"))
    assert all(text in texts["many"] for text in (*labels[:4], "TD(λ)", "[U+5B57]", "Task 19", "5 failed", "not run"))


@needs("chromium")
def test_a_browser_shows_every_picture(report, tmp_path):
    """The page forbids scripts, so another page frames it and looks."""
    look = "this.replaceWith([...this.contentDocument.images].map(image => image.naturalWidth > 0).join())"
    (tmp_path / "frame.html").write_text(f'<iframe src="{(report / "report.html").as_uri()}" onload="{look}"></iframe>')
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = output_of("chromium", *flags.split(), f"--user-data-dir={tmp_path}", (tmp_path / "frame.html").as_uri())
    assert f"<body>{','.join(['true'] * 7)}</body>" in shown


def test_a_report_says_why_it_has_no_aggregate_and_keeps_no_earlier_one(report, tmp_path):
    store_scores(tmp_path, "x", [None], env="A-v0")
    (tmp_path / "aggregate.csv").write_text("my own")
    assert "Across" not in write_report(tmp_path)
    assert (tmp_path / "aggregate.csv").read_text() == "my own"
    for name in ("aggregate.csv", "aggregate.pdf"):
        shutil.copy(report / name, tmp_path)
    store_scores(tmp_path, "x", [None], env="B-v0")
    assert re.search("There is no aggregate.*every run failed: A-v0", write_report(tmp_path), re.S)
    assert not list(tmp_path.glob("aggregate.*"))
