"""The files of a report, made from stored runs alone."""

import base64
import html
import io
import os
import re
import shlex
from collections import Counter
from pathlib import Path, PurePosixPath

import jinja2
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imsave

from sb3_ac_family.compare.analysis.aggregation import COLUMNS, Aggregate, NoAggregateError, aggregate_runs
from sb3_ac_family.compare.analysis.reference import Bounds, ReferenceScores, read_reference
from sb3_ac_family.compare.analysis.results import load, summarize, to_frame
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import zoo_program
from sb3_ac_family.compare.reporting.curves import TaskCurves, curves_by_task, draw_page, draw_rows
from sb3_ac_family.compare.reporting.drawing import check_clock, styles_of, to_pdf, to_svg
from sb3_ac_family.compare.reporting.latex import summary_tex
from sb3_ac_family.compare.reporting.panels import DESCRIPTIONS, draw_panels
from sb3_ac_family.compare.reporting.sections import Section, Table, build_overview, build_sections
from sb3_ac_family.compare.store import RunRecord, read_records
from sb3_ac_family.files.atomic import atomic_write


def write_report(
    *folders: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    clock: str = "wall",
    reference_scores: ReferenceScores | None = None,
) -> str:
    """Write `report.html` and the tables and figures beside it, and return the text of `summary.md`.

    Args:
        folders: The output folders of comparisons, or the zoo's log folders.
        output: Where the files go. The default is the first of `folders`, or for the zoo's `logs`, `logs-report`.
        clock: `"wall"` or `"cpu"`, the seconds on the curves' time axis.
        reference_scores: As in `aggregate`.
    """
    check_clock(clock)
    records, output = load(*folders), output_for(folders[0], output)
    results, reference = to_frame(records), reference_for(output, reference_scores)
    if clock == "cpu" and results["cpu_seconds"].isna().any():
        raise ComparisonError("The zoo records no CPU time. Leave out --clock cpu.")
    aggregate, overview = _across_tasks(results, records, reference)
    scores = summarize(results)
    sections = overview + build_sections(records, results, scores)
    failures = Counter((record["task"], record["algo"]) for record in records if "error" in record)
    styles = styles_of(results["algo"])

    files = {"results.csv": _csv(results), "summary.tex": summary_tex(scores, failures, aggregate).encode()}
    tasks = list(curves_by_task(results, clock, styles, failures))
    pictures = {task.title: _pixels(task) for task in tasks}
    if tasks:
        files["learning_curves.png"] = _png(np.vstack(list(pictures.values())))
        files["learning_curves.pdf"] = to_pdf(map(draw_page, tasks))
    panels = {}
    if aggregate is not None:
        panels = draw_panels(aggregate, clock, styles)
        files |= {"aggregate.csv": _csv(aggregate.to_frame()), "aggregate.pdf": to_pdf(panels.values())}

    templates = _templates()
    summary = templates.get_template("summary.md.jinja").render(sections=sections).rstrip() + "\n"
    page = templates.get_template("report.html.jinja").render(
        sections=sections,
        panels={DESCRIPTIONS[name]: to_svg(panel) for name, panel in panels.items()},
        pictures={task: _png(pixels) for task, pixels in pictures.items()},
        files=files,
    )
    if aggregate is None:
        _remove_earlier_aggregate(output)
    for name, content in (files | {"summary.md": summary.encode(), "report.html": page.encode()}).items():
        with atomic_write(output / name) as file:
            file.write(content)
    return summary


def output_for(first: str | os.PathLike[str], output: str | os.PathLike[str] | None) -> Path:
    """A folder of the zoo's is left as it is."""
    return Path(output or (first if read_records(Path(first)) else f"{Path(first).resolve()}-report"))


def reference_for(output: Path, reference_scores: ReferenceScores | None) -> Bounds | None:
    """The user's reference scores, unless a report in `output` would be written over their file."""
    written = [(output / name).resolve() for name in ("results.csv", "aggregate.csv")]
    if isinstance(reference_scores, str | os.PathLike) and Path(reference_scores).resolve() in written:
        raise ComparisonError(f"The report writes its own {reference_scores}. Give the reference scores another name.")
    return None if reference_scores is None else read_reference(reference_scores)


def _across_tasks(
    results: pd.DataFrame, records: list[RunRecord], reference: Bounds | None
) -> tuple[Aggregate | None, list[Section]]:
    """The aggregate if there is one, and the section that shows it or says why not. One task has neither."""
    if len({record["task"] for record in records}) < 2:
        return None, []
    try:
        aggregate = aggregate_runs(results, records, reference)
    except NoAggregateError as error:
        why, *notes = str(error).splitlines()
        return None, [Section("Across tasks", why, notes)]
    return aggregate, [build_overview(aggregate)]


def _remove_earlier_aggregate(output: Path) -> None:
    """It could be mistaken for that of the present runs. The header shows that a report wrote the file."""
    table = output / "aggregate.csv"
    if table.is_file() and table.read_bytes().startswith(",".join(COLUMNS).encode()):
        table.unlink()
        table.with_suffix(".pdf").unlink(missing_ok=True)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"text": _markdown_text, "table": _markdown_table, "enjoy": _enjoy_command}
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates


def _pixels(task: TaskCurves) -> np.ndarray:
    canvas = FigureCanvasAgg(figure := draw_rows([task]))
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())
    figure.clear()
    return pixels


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    imsave(buffer, pixels, format="png")
    return buffer.getvalue()


def _csv(table: pd.DataFrame) -> bytes:
    """A spreadsheet takes `=A1` for a formula and `1-2` for a date, unless an apostrophe comes first."""
    texts = {
        name: table[name].map(lambda text: text if text[0].isalpha() else f"'{text}", na_action="ignore")
        for name in ("algo", "other", "env", "task")
        if name in table
    }
    return table.assign(**texts).to_csv(index=False, lineterminator="\n").encode()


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


def _enjoy_command(record: RunRecord) -> str:
    settings, log_folder = record["settings"], PurePosixPath(record["folder"]).parents[1]
    words = zoo_program("enjoy", record.get("users_module"), record["gym_packages"])
    words += ["--algo", settings["algo"], "--env", settings["task"]["env"]]
    words += ["-f", str(log_folder), "--exp-id", str(record.get("exp_id", record["seed"] + 1))]
    return shlex.join(words + (["--gym-packages", *record["gym_packages"]] if record["gym_packages"] else []))
