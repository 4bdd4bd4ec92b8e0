"""The four files of a report, made from stored runs alone."""

import base64
import html
import io
import os
import re
import shlex
from pathlib import Path, PurePosixPath

import jinja2
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave

from sb3_ac_family.compare.curves import check_clock, plot_each_task
from sb3_ac_family.compare.results import load, summarize, to_frame
from sb3_ac_family.compare.sections import Table, build_sections
from sb3_ac_family.compare.store import Record
from sb3_ac_family.files.atomic import atomic_write


def write_report(
    *folders: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, clock: str = "wall"
) -> str:
    """Write `results.csv`, `summary.md`, `learning_curves.png` and `report.html`, and return the summary's text.

    Args:
        folders: The output folders of one or more comparisons.
        output: Where the files go. The default is the first of `folders`.
        clock: `"wall"` or `"cpu"`, the seconds on the curves' time axis.
    """
    check_clock(clock)
    records = load(*folders)
    results = to_frame(records)
    sections = build_sections(records, results)

    pictures = {}
    for task, figure in plot_each_task(results, clock):
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        pictures[task] = np.array(canvas.buffer_rgba())
        figure.clear()
    embedded = {task: base64.b64encode(_png(pixels)).decode() for task, pixels in pictures.items()}
    table = _csv(results)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"text": _markdown_text, "table": _markdown_table, "enjoy": _enjoy_command}
    summary = templates.get_template("summary.md.jinja").render(sections=sections).rstrip() + "\n"
    page = templates.get_template("report.html.jinja").render(
        sections=sections, pictures=embedded, csv=base64.b64encode(table).decode()
    )

    files = {"results.csv": table, "summary.md": summary.encode(), "report.html": page.encode()}
    if pictures:
        files["learning_curves.png"] = _png(np.vstack(list(pictures.values())))
    for name, content in files.items():
        with atomic_write(Path(output or folders[0], name)) as file:
            file.write(content)
    return summary


def scores_html(results: pd.DataFrame, n_failures: int = 0) -> str:
    """For a notebook: the final scores, with a row for each task and algorithm."""
    scores = summarize(results)[["task", "algo", "seeds", "mean", "mean_low", "mean_high", "train_seconds"]]
    table = scores.to_html(
        index=False, na_rep="", float_format="{:.4g}".format, classes="tex2jax_ignore mathjax_ignore"
    )
    return table + (
        f"<p>Failed runs, which are left out: {n_failures}. See <code>failures</code>.</p>" * bool(n_failures)
    )


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    imsave(buffer, pixels, format="png")
    return buffer.getvalue()


def _csv(results: pd.DataFrame) -> bytes:
    """A spreadsheet takes `=A1` for a formula and `1-2` for a date, unless an apostrophe comes first."""
    texts = {
        name: [text if text[0].isalpha() else f"'{text}" for text in results[name]] for name in ("algo", "env", "task")
    }
    return results.assign(**texts).to_csv(index=False, lineterminator="\n").encode()


def _markdown_text(text: str) -> str:
    """`text` on one line, with nothing in it that Markdown would take for a tag, a link, emphasis or a table's edge."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?!\d)", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[<&](?! )|^>", lambda match: html.escape(match[0]), text)


def _markdown_table(table: Table) -> str:
    """Padded, so that it reads in a terminal too."""
    rows = [[_markdown_text(cell) for cell in row] for row in table]
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = [[label.ljust(first), *map(str.rjust, cells, widths)] for label, *cells in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _enjoy_command(record: Record) -> str:
    settings, log_folder = record["settings"], PurePosixPath(record["folder"]).parents[1]
    words = ["python", "-m", "rl_zoo3.enjoy", "--algo", settings["algo"], "--env", settings["task"]["env"]]
    words += ["-f", str(log_folder), "--exp-id", str(record["seed"] + 1)]
    return shlex.join(words + (["--gym-packages", *record["gym_packages"]] if record["gym_packages"] else []))
