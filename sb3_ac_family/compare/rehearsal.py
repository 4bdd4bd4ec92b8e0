"""Building each experiment's envs and model once, since only its constructor knows all that an algorithm refuses."""

import io
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

from sb3_ac_family.compare.errors import Problems
from sb3_ac_family.compare.process import describe_error
from sb3_ac_family.compare.settings import Run
from sb3_ac_family.compare.training import RunManager


def check_runs_start(runs: Sequence[Run]) -> None:
    """Raise `ComparisonError` for all the experiments that cannot be built."""
    problems = Problems()
    for run in {id(run.experiment): run for run in runs}.values():
        experiment = run.experiment
        try:
            _rehearse(run)
        except Exception as error:  # Envs, wrappers and algorithms can raise anything.
            culprits = "" if isinstance(error, OSError) else _culprits(run)
            problems.messages.append(
                f"{experiment.label} cannot run on {experiment.task.env}, with {experiment.source}: "
                f"{describe_error(error)}{culprits}"
            )
    problems.raise_any()


def _rehearse(run: Run) -> None:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        manager = RunManager(run, Path(scratch), device="cpu")  # The run's device may exist only on the workers.
        manager.seed = None  # type: ignore[assignment]  # The caller's generators are not ours to seed.
        env = manager.build_model().get_env()
        assert env is not None
        env.close()


def _culprits(run: Run) -> str:
    """An error from deep in a library names no key, so each is left out in turn."""
    hyperparams, found = run.experiment.hyperparams, []
    for name in [name for name in hyperparams if name not in ("policy", "n_timesteps")]:
        without = replace(run.experiment, hyperparams={key: hyperparams[key] for key in hyperparams if key != name})
        with suppress(Exception):
            _rehearse(Run(without, run.seed))
            found.append(f"{name}: {hyperparams[name]!r}")
    return f" (It starts without {', or without '.join(found)}.)" if found else ""
