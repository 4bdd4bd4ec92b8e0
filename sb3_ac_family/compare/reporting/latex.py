"""`summary.tex`: the final scores as tables for a paper. They need only booktabs."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from sb3_ac_family.compare.analysis.aggregation import Aggregate
from sb3_ac_family.compare.reporting.formatting import absent_runs, number

# What fits on one page, in the width of its text.
MAX_ALGOS, MAX_TASKS = 4, 10
PREAMBLE = r"""% Final scores, from `sb3-ac`. Load booktabs in the preamble, and \input this file.
% pdfLaTeX has no glyph for most scripts, and shows the code point. XeLaTeX and LuaLaTeX use the document's font.
\ifdefined\Umathcode\providecommand{\sbacglyph}[1]{\symbol{"#1}}\else\providecommand{\sbacglyph}[1]{[U+#1]}\fi
"""
GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon"
)
MATH = {
    **dict(zip("αβγδεζηθικλμνξοπρςστυ", GREEK.split(), strict=True)),
    **{"φ": "varphi", "χ": "chi", "ψ": "psi", "ω": "omega", "µ": "mu", "ϵ": "epsilon", "Γ": "Gamma", "Δ": "Delta"},
    **{"Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ψ": "Psi", "Ω": "Omega"},
    **{"×": "times", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "∞": "infty", "·": "cdot"},
}
SPELLINGS = {
    **{char: rf"$\{name}$" for char, name in MATH.items()},
    **{char: "\\" + char for char in "#%&{}"},
    **{"_": r"\_\allowbreak{}", "/": r"/\allowbreak{}"},  # A long name may need two lines.
    # LaTeX's default text fonts would print other glyphs for these.
    **{char: rf"\texttt{{\symbol{{{ord(char)}}}}}" for char in '"^~'},
    **{"\\": r"\textbackslash{}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "$": r"\symbol{36}"},
    **{"`": r"\`{}", "ο": "o", "−": "$-$", "–": r"\textendash{}", "—": r"\textemdash{}", "²": "$^2$", "³": "$^3$"},
    **{"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "ł": r"\l{}", "Ł": r"\L{}", "’": "'{}"},
}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape(text: str) -> str:
    """`text` as LaTeX that prints it, and does nothing else."""
    spelt = "".join(map(_spell, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub(r"([-',])(?=\1)", r"\1\\kern0pt", spelt)  # Two of these in a row would form a ligature.


def _spell(char: str) -> str:
    if char in SPELLINGS:
        return SPELLINGS[char]
    if char.isascii() and char.isprintable():
        return char
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[1:] in ACCENTS:
        return rf"\{ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return rf"\sbacglyph{{{ord(char):04X}}}"


def summary_tex(summary: pd.DataFrame, failures: Mapping[tuple[str, str], int], aggregate: Aggregate | None) -> str:
    """A row for each task and a column for each algorithm, in as many tables as that takes.

    Args:
        summary: What `summarize` returns.
        failures: The number of failed runs, by task and algorithm.
    """
    scores = {(row["task"], row["algo"]): row for row in summary.to_dict("records")}
    overall = {} if aggregate is None else {row["algo"]: row for row in aggregate.scores.to_dict("records")}
    tasks = sorted({task for task, _ in [*scores, *failures]})
    algos = list(dict.fromkeys([*overall, *sorted(algo for _, algo in [*scores, *failures])]))
    tables: list[str] = []
    for columns, some_tasks in product(_parts(algos, MAX_ALGOS), _parts(tasks, MAX_TASKS)):
        groups = [[["Task", *map(escape, columns)]]]
        groups.append(
            [
                [escape(task), *(_score(scores.get((task, algo)), failures.get((task, algo), 0)) for algo in columns)]
                for task in some_tasks
            ]
        )
        caption = r"Mean final return over $n$ seeds, with its 95\% bootstrap interval from five seeds on."
        notes = []
        if aggregate is not None and some_tasks[-1] == tasks[-1]:
            groups.append([[f"IQM over {len(aggregate.tasks)} tasks", *(_iqm(overall.get(algo)) for algo in columns)]])
            caption += r" IQM is the interquartile mean of $n$ normalised scores, with its 95\% stratified bootstrap"
            caption += f" interval. {escape(aggregate.normalisation)}"
            notes = aggregate.notes
        tables.append("\n".join(_table(groups, caption, notes, len(tables) + 1)))
    return "\n".join([PREAMBLE, *tables])


def _parts(items: list[str], most: int) -> list[list[str]]:
    """As few parts as it takes, of about equal length."""
    return [[items[index] for index in part] for part in np.array_split(range(len(items)), -(-len(items) // most))]


def _table(groups: list[list[list[str]]], caption: str, notes: Sequence[str], place: int) -> Iterator[str]:
    yield from (r"\begin{table*}[tp]", r"\centering\small", rf"\caption{{{caption}}}\smallskip")
    yield rf"\label{{tab:comparison{f'-{place}' * (place > 1)}}}"
    column = r"p{\dimexpr%s\linewidth-2\tabcolsep\relax}"
    n_algos = len(groups[0][0]) - 1
    yield rf"\begin{{tabular}}{{{column % 0.27}*{{{n_algos}}}{{{column % min(0.24, 0.72 / n_algos)}}}}}"
    for rule, rows in zip([r"\toprule", r"\midrule", r"\midrule"], groups, strict=False):
        yield rule
        for first, *cells in rows:
            line = " & ".join([rf"\raggedright {first}", *(rf"\centering {cell}" for cell in cells)])
            yield rf"{line} \tabularnewline\addlinespace[2pt]"
    yield from (r"\bottomrule", r"\end{tabular}")
    if notes:
        yield rf"\par\smallskip{{\footnotesize\raggedright {escape(' '.join(notes))}\par}}"
    yield "\\end{table*}\n"


def _score(row: Mapping[Any, Any] | None, failed: int) -> str:
    absent = [f"{failed} failed"] * bool(failed)
    if row is None:
        return absent[0] if failed else "not run"
    return _cell([number(row[name]) for name in ("mean", "mean_low", "mean_high")], row["seeds"], absent)


def _iqm(row: Mapping[Any, Any] | None) -> str:
    if row is None:
        return "left out"
    return _cell([f"{row[name]:z.3f}" for name in ("value", "low", "high")], row["runs"], absent_runs(row))


def _cell(numbers: list[str], n: int, absent: list[str]) -> str:
    value, low, high = (re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot10^{\1\2}", text.replace(",", r"\,")) for text in numbers)
    details = [f"$[{low},$ ${high}]$"] * (low != "nan") + [", ".join([f"$n={n}$", *absent])]
    return f"${value}$" + r"\par\scriptsize " + r"\par ".join(details)
