"""What figures share: a style for each algorithm that is distinct in grey, and pages as wide as a paper's column."""

import io
from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from sb3_ac_family.compare.errors import ComparisonError

CLOCKS = {
    "wall": ("train_seconds", "Training time (wall seconds)"),
    "cpu": ("cpu_seconds", "Training time (CPU seconds)"),
}
COLUMN_INCHES, POINTS = 3.25, 7
MARKERS = "os^DvPX*<>h"
DASHES = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2))]
Styles = dict[str, dict[str, Any]]

PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # A label with dollar signs is no formula.
PRINT: Any = PLAIN_TEXT | {
    **dict.fromkeys(["font.size", "axes.labelsize", "xtick.labelsize", "ytick.labelsize", "legend.fontsize"], POINTS),
    "lines.linewidth": 1.0,
    "lines.markersize": 3.5,
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.5,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,  # Many publishers refuse the default, Type 3.
    "svg.fonttype": "path",
    "svg.hashsalt": "sb3-ac",
}


class Page(Figure):
    """Keeps its font type when a user saves it: Matplotlib reads that setting only on saving."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with mpl.rc_context({"pdf.fonttype": PRINT["pdf.fonttype"]}):
            super().savefig(*args, **kwargs)


def check_clock(clock: str) -> None:
    """Refuse a clock that runs do not record."""
    if clock not in CLOCKS:
        raise ComparisonError(f"clock must be 'wall' or 'cpu', not {clock!r}.")


def styles_of(algos: Iterable[str]) -> Styles:
    """Any two of up to 44 algorithms differ in marker or dashes, and neighbours in both."""
    colors = mpl.color_sequences["tab10"]
    return {
        algo: {
            "color": colors[index % len(colors)],
            "linestyle": DASHES[index % len(DASHES)],
            "marker": MARKERS[index % len(MARKERS)],
            "markerfacecolor": "white" if index % 2 else colors[index % len(colors)],
        }
        for index, algo in enumerate(sorted(set(algos)))
    }


def draw_band(axes: Axes, x: Any, estimate: Sequence[Any], style: dict[str, Any], **line: Any) -> None:
    """A line through the values of `estimate`, over a band between its two ends."""
    x, value, low, high = (np.asarray(part, dtype=float) for part in (x, *estimate))
    axes.fill_between(
        x, low, high, color=style["color"], alpha=0.15, linewidth=0, step="post" if "drawstyle" in line else None
    )
    look: dict[str, Any] = {"markevery": slice(None, None, -max(1, len(x) // 10)), **style, **line}
    axes.plot(x, value, **look)


def style_axes(axes: Axes) -> None:
    """A faint grid, and no frame."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def scale_time(axes: Axes, seconds: Sequence[np.ndarray]) -> None:
    """A logarithmic axis where, on a linear one, the fastest algorithm's curve would be a sliver."""
    first, totals = min(one[0] for one in seconds), [one[-1] for one in seconds]
    if not (first > 0 and max(totals) > 4 * min(totals)):
        axes.set_xlim(left=0)
        return
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=[1] if max(totals) > 300 * first else [1, 3]))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def column_page(inches: float, title: str, legend: Sequence[tuple[Line2D, str]] = ()) -> Figure:
    """An empty page whose plots get `inches` of height, however long its title and its legend are."""
    n_columns = 2 if all(len(label) <= 24 for _, label in legend) else 1
    labels, title = [fill(label, 44) for _, label in legend], fill(title, 48)
    lines = -(-sum(label.count("\n") + 1 for label in labels) // n_columns) + title.count("\n") + 1
    figure = Page(figsize=(COLUMN_INCHES, inches + 0.135 * lines), layout="constrained")
    figure.suptitle(title, fontsize=POINTS, fontweight="bold")
    if legend:
        spacing: dict[str, Any] = {"handlelength": 3.4, "labelspacing": 0.25, "columnspacing": 1, "borderpad": 0}
        handles = [line for line, _ in legend]
        figure.legend(handles, labels, loc="outside lower center", ncols=n_columns, frameon=False, **spacing)
    return figure


@mpl.rc_context(PRINT)
def to_pdf(pages: Iterable[Figure]) -> bytes:
    """The same pages give the same bytes."""
    with PdfPages(buffer := io.BytesIO(), metadata={"CreationDate": None}) as pdf:
        for page in pages:
            pdf.savefig(page)
    return buffer.getvalue()


@mpl.rc_context(PRINT)
def to_svg(page: Figure) -> bytes:
    """With letters as outlines, so that it needs no font."""
    page.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()
