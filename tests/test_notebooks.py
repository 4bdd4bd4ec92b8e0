"""The notebooks, in a real kernel and on small budgets, and what a notebook shows of a model and of a comparison."""

import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from sb3_ac_family import NPG, MCPrediction
from sb3_ac_family.compare import Comparison, read_results

ROOT = Path(__file__).parents[1]
COUNT_FORKS = "import os\nforks = []\nos.register_at_fork(after_in_parent=lambda: forks.append(1))"


def run(name, parameters, folder, monkeypatch, more=lambda source: source):
    """The outputs of each cell, by its source."""
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code), "Store notebooks without their outputs."
    sources = [cell.source for cell in code]
    for cell in code:
        cell.source = parameters if "parameters" in cell.metadata.get("tags", ()) else more(cell.source)
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return {source: cell.outputs for source, cell in zip(sources, code, strict=True)}


def shown(outputs, words, kind):
    return "".join(
        output.get("data", {"text": output.get("text", "")}).get(kind, "")
        for source in outputs
        for output in outputs[source]
        if words in source
    )


def test_monte_carlo(tmp_path, monkeypatch):
    outputs = run("monte_carlo", "STEPS = 9000", tmp_path, monkeypatch)
    assert "<caption>MCPrediction</caption>" in shown(outputs, "values = MCPrediction", "text/html")
    assert shown(outputs, "plot_blackjack_strategy(", "image/png")
    assert "The best: -0.0431" in shown(outputs, "best = ", "text")
    assert "doubly_robust" in (judged := shown(outputs, "evaluate_logged(log", "text/html"))
    assert "inf<" not in judged
    assert shown(outputs, "evaluate_logged(timid", "text/html").count("inf<") == 8


@pytest.mark.parametrize("trains_comparison", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_ladder_with_a3c_in_processes(trains_comparison, tmp_path, monkeypatch):
    """Starting a comparison's cluster takes most of the time, so the quick run plans it and shows stored runs."""
    if not trains_comparison:
        shutil.copytree(ROOT / "tests/compare/format_1", tmp_path / "out/ladder")

    def counting_forks(source):
        if source.startswith("compare(") and not trains_comparison:
            return f"from sb3_ac_family.compare import comparison\ncomparison._train = lambda *_: {{}}\n{source}"
        return f"{COUNT_FORKS}\n{source}\nprint('forks:', len(forks))" if source.startswith('train("A3C"') else source

    outputs = run("ladder", "STEPS = 600\nSEEDS = 1", tmp_path, monkeypatch, counting_forks)
    assert shown(outputs, 'train("A3C"', "text") == "forks: 2\n"
    assert "<caption>NPG</caption>" in shown(outputs, 'train("NPG"', "text/html")
    assert shown(outputs, "plt.subplots", "image/png")
    assert ("reinforce</td>" if trains_comparison else "a2c</td>") in shown(outputs, "compare([", "text/html")


def test_a_model_shows_what_was_set_and_no_more():
    assert NPG("MlpPolicy", "CartPole-v1")._repr_html_().count("<tr>") == 5
    page = NPG("MlpPolicy", "CartPole-v1", gamma=0.5, policy_kwargs={"features_extractor_kwargs": {}})._repr_html_()
    assert "<th>gamma</th><td>0.5</td>" in page
    model = MCPrediction("TabularPolicy", "FrozenLake-v1", target_policy=np.zeros(16)).learn(200)
    assert "a table of shape (16, 4)" in model._repr_html_()
    assert f"<th>episodes</th><td>{model.n_episodes}</td>" in model._repr_html_()


@pytest.mark.parametrize("text", ["<script>alert(1)</script>"])
def test_a_users_text_stays_text(text):
    model = type(text, (NPG,), {})("MlpPolicy", "CartPole-v1", learning_rate=lambda _: 1e-3)
    results = read_results(ROOT / "tests/compare/format_1").assign(algo=text, task=text)
    for page in (model._repr_html_(), Comparison(results, "", 0, {text: text})._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<script>" not in page
        assert "<function" not in page
    assert "left out: 1" in page
    assert "left out: 1" in Comparison(results[:0], "", 0, {text: text})._repr_html_()
