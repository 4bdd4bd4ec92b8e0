"""The `sb3-ac` command."""

import argparse
import os
import shutil
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_ac_family.compare import ComparisonError, FailedRunsWarning, Variant, compare, write_report
from sb3_ac_family.compare.reporting.report import output_for
from sb3_ac_family.zoo.checks import COUNTS
from sb3_ac_family.zoo.values import DOUBTFUL_NUMBER, Unquoted, interpret

SOME_RUNS_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
EXAMPLE = "example:\n  sb3-ac compare --algos npg trpo a2c --envs CartPole-v1 Acrobot-v1 --seeds 5 -n 100000 -o out/"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = vars(build_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        return command(**arguments)
    except (ComparisonError, OSError) as error:
        print(f"sb3-ac: {error}", file=sys.stderr)
        return SOME_RUNS_FAILED if isinstance(error, ConnectionError) else BAD_INPUT
    except KeyboardInterrupt:
        print("\nInterrupted. Finished runs are stored, and the same command goes on from there.", file=sys.stderr)
        return INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    """The parser of all three subcommands. Each option is a keyword of its subcommand's function."""
    layout: dict[str, Any] = {"epilog": EXAMPLE, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(prog="sb3-ac", description="Compare rl-zoo3 algorithms fairly.", **layout)
    commands = parser.add_subparsers(required=True, title="commands")
    words: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    run = commands.add_parser("compare", help="train the missing runs of a comparison and report", **layout)
    run.set_defaults(command=_compare)
    add = run.add_argument_group("what to compare").add_argument
    add("--algos", metavar="ALGO", help="zoo algorithms, each on its zoo entry", **words)
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("LABEL ALGO", "NAME:VALUE"),
        help="an algorithm with other hyperparameters, under its own label; may be repeated",
    )
    add(
        "--conf",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "FILE"),
        help="take that algorithm's or variant's entries from your hyperparameter file; may be repeated",
    )
    add("--envs", required=True, metavar="ENV", help="Gymnasium ids", **words)
    add("--env-kwargs", metavar="NAME:VALUE", help="arguments of the envs, in training and evaluation", **words)
    add("--gym-packages", metavar="MODULE", help="modules that register your envs and algorithms", **words)
    add("--seeds", type=int, default=5, metavar="N", help="how many seeds (default: 5)")
    add("--first-seed", type=int, default=0, metavar="SEED", help="where the seeds start (default: 0)")
    add("-n", "--n-timesteps", metavar="N", help="steps a run (default: the entries', if they agree)")
    add("-o", "--output", required=True, metavar="FOLDER", help="where the runs and the report go")
    add = run.add_argument_group("evaluation").add_argument
    add("--evaluations", type=int, default=10, metavar="N", help="points on each curve (default: 10)")
    add("--eval-episodes", type=int, default=20, metavar="N", help="episodes at each point (default: 20)")
    add(
        "--eval-max-steps",
        type=int,
        metavar="N",
        help="cut episodes here (default: the env's limit, else 1000 with Discrete observations, else 10000)",
    )
    add("--stochastic", action="store_true", help="sample actions, rather than take the greedy one")
    add = run.add_argument_group("where to run").add_argument
    add("-j", "--jobs", type=int, metavar="N", help="runs at a time (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, whose workers train in place of this machine")
    add("--device", default="cpu", help="torch device of every run (default: cpu)")
    run.add_argument("--no-progress", dest="progress_bar", action="store_false", help="show no progress bar")

    report = commands.add_parser("report", help="write the report on runs that you have")
    report.set_defaults(command=_report)
    report.add_argument("folders", nargs="+", metavar="FOLDER", help="the zoo's log folders, or those of `compare`")
    report.add_argument(
        "-o", "--output", metavar="FOLDER", help="where the report goes (default: in or beside the first)"
    )
    for command in (run, report):
        command.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="time axis (default: wall)")
        command.add_argument(
            "--reference-scores",
            metavar="FILE",
            help="a CSV file of env,low,high: the returns that count as 0 and 1 across tasks "
            "(default: each task's lowest and highest evaluation)",
        )

    listing = commands.add_parser("list", help="show the algorithms, their spaces and their tuned tasks")
    listing.set_defaults(command=_list)
    listing.add_argument("--gym-packages", metavar="MODULE", help="modules that register your algorithms", **words)
    return parser


def parse_pairs(pairs: Sequence[str]) -> dict[str, Any]:
    """`NAME:VALUE` words. As in the zoo a value is Python, but what is not, such as `8x8` or `lin_1e-3`, is text."""
    words = {"true": True, "false": False, "null": None}
    names = {spell(word): value for word, value in words.items() for spell in (str.lower, str.title, str.upper)}
    parsed = {}
    for pair in pairs:
        name, _, text = pair.partition(":")
        if not name.isidentifier() or not text:
            raise ComparisonError(f"Cannot read {pair!r}. Write NAME:VALUE with no space, such as gamma:0.9.")
        try:
            is_doubtful = DOUBTFUL_NUMBER.match(text)
            value = Unquoted(text) if is_doubtful else eval(text, {"__builtins__": {"dict": dict}, **names})
        except (NameError, SyntaxError):
            value = Unquoted(text)
        except Exception as error:
            raise ComparisonError(f"Cannot read {pair!r}: {error}") from error
        # 1e5 is how people write a count.
        parsed[name] = int(value) if isinstance(value, float) and "e" in text.lower() and value.is_integer() else value
    return parsed


def _budget(text: str | None) -> Any:
    try:
        return text and interpret("-n", parse_pairs([f"n:{text}"])["n"], COUNTS["n_timesteps"])
    except ValueError as error:
        raise ComparisonError(str(error)) from error


def _variants(algos: list[str], variants: list[list[str]], conf: list[tuple[str, str]]) -> list[Variant]:
    requested = [[algo, algo] for algo in dict.fromkeys(algos)] + variants
    if any(len(words) < 2 or ":" in words[1] for words in variants):
        raise ComparisonError("--variant needs a label and an algorithm first: --variant slow npg target_kl:0.001")
    files, labels = dict(conf), [words[0] for words in requested]
    if len(files) < len(conf):
        raise ComparisonError("--conf gives two files for one label. Add a --variant for the second.")
    if unknown := [label for label in files if label not in labels]:
        raise ComparisonError(f"--conf names {unknown[0]!r}, which is not among those compared: {', '.join(labels)}.")
    return [Variant(label, algo, parse_pairs(pairs), files.get(label)) for label, algo, *pairs in requested]


def _compare(algos: list[str], variant: list, conf: list, seeds: int, first_seed: int, **options: Any) -> int:
    variants = _variants(algos, variant, conf)
    if seeds < 1:
        raise ComparisonError(f"--seeds is how many seeds to run, at least 1, not {seeds}.")
    options |= {"n_timesteps": _budget(options["n_timesteps"]), "env_kwargs": parse_pairs(options["env_kwargs"])}
    sys.path.append(os.getcwd())  # As under `python -m rl_zoo3.train`, the user's modules may lie here.
    with warnings.catch_warnings(action="ignore", category=FailedRunsWarning):
        comparison = compare(variants, seeds=range(first_seed, first_seed + seeds), **options)
    _show(comparison.summary, options["output"])
    if comparison.failures:
        print(f"sb3-ac: failed runs: {len(comparison.failures)}. The same command tries them again.", file=sys.stderr)
    return SOME_RUNS_FAILED if comparison.failures else 0


def _report(folders: list[str], output: str | None, **options: Any) -> int:
    _show(write_report(*folders, output=output, **options), output_for(folders[0], output))
    return 0


def _show(summary: str, output: str | Path) -> None:
    print(summary, flush=True)
    print(f"The report is in {Path(output, 'report.html')}", file=sys.stderr)


def _list(gym_packages: list[str]) -> int:
    from sb3_ac_family.compare.planning import catalogue, plan  # These import the zoo, which a report does not need.

    sys.path.append(os.getcwd())
    plan.import_packages(gym_packages)
    width = max(shutil.get_terminal_size().columns, 60)
    for algo in catalogue.algorithms():
        print(f"{algo}: {catalogue.class_name(algo)}")
        facts = {
            "actions": catalogue.space_names(catalogue.action_spaces(algo)),
            "observations": catalogue.space_names(catalogue.observation_spaces(algo)),
            "entries": ", ".join(catalogue.tuned_tasks(algo)) or "none",
        }
        for name, text in facts.items():
            indents: dict[str, Any] = {"initial_indent": f"  {name:<14}", "subsequent_indent": " " * 16}
            print(textwrap.fill(text, width, break_on_hyphens=False, **indents))
        print()
    return 0
