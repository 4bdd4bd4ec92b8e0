"""The code of the README and the manual, on small budgets."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from sb3_ac_family import cli, register
from sb3_ac_family.compare import comparison

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SMALL = {
    "rl_zoo3.train": "-n 200 --eval-episodes 1 --n-evaluations 1 --n-trials 1 --no-optim-plots --seed 1",
    "rl_zoo3.enjoy": "-n 5 --no-render",
    "rl_zoo3.record_video": "-n 3 --no-render",
    "rl_zoo3.plots.plot_train": "-w 2",
}


def blocks(page, language):
    return re.findall(rf'^```{language}(?: title="(.*?)")?\n(.*?)^```', page.read_text("utf-8"), re.S | re.M)


def commands(page):
    lines = "".join(code for _, code in blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def pages(has):
    return pytest.mark.parametrize("page", list(filter(has, PAGES)), ids=lambda page: page.stem)


@pytest.fixture
def users_files(small_budgets, monkeypatch):
    """A block with a title is a file that the reader saves under that name."""
    for page in PAGES:
        for title, text in blocks(page, r"\w+"):
            if title:
                Path(title).write_text(text, "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())


@pages(lambda page: blocks(page, "python"))
def test_python(page, users_files, in_this_process):
    code = "\n".join(code for title, code in blocks(page, "python") if not title)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pages(lambda page: any(words[:2] == ["python", "-m"] for words in commands(page)))
def test_zoo_commands(page, users_files, monkeypatch):
    register()
    for _, _, module, *arguments in (words for words in commands(page) if words[:2] == ["python", "-m"]):
        if "<fingerprint>" not in "".join(arguments):
            monkeypatch.setattr(sys, "argv", [module, *arguments, *SMALL[module].split()])
            runpy.run_module(module, run_name="__main__")


@pages(lambda page: any(words[:2] == ["sb3-ac", "compare"] for words in commands(page)))
def test_comparisons_get_as_far_as_training(page, users_files, monkeypatch):
    """By then every name has been looked up and every model built. `tests/compare` covers the rest."""

    def stop(*_):
        raise StopIteration

    monkeypatch.setattr(comparison, "_train", stop)
    for _, *arguments in (words for words in commands(page) if words[:2] == ["sb3-ac", "compare"]):
        with pytest.raises(StopIteration):
            cli.main(arguments)
