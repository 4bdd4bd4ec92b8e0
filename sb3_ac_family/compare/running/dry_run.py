"""Building each experiment's envs and model once, since only its constructor knows all that an algorithm refuses."""

import io
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import Experiment, Run
from sb3_ac_family.compare.running.process import describe_error
from sb3_ac_family.compare.running.training import RunManager


def check_experiments_start(experiments: Iterable[Experiment]) -> None:
    """Raise `ComparisonError` for all the experiments that cannot be built."""
    problems = []
    for experiment in experiments:
        try:
            _build(experiment)
        except Exception as error:  # Envs, wrappers and algorithms can raise anything.
            hint = "" if isinstance(error, OSError) else _keys_at_fault(experiment)
            problems.append(
                f"{experiment.label} cannot run on {experiment.task.env}, with {experiment.source}: "
                f"{describe_error(error)}{hint}"
            )
    if problems:
        raise ComparisonError("\n".join(problems))


def _build(experiment: Experiment) -> None:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        # The experiment's own device may exist only on a cluster's workers.
        manager = RunManager(Run(experiment, 0), Path(scratch), device="cpu")
        manager.seed = None  # type: ignore[assignment]  # A seed would reset the caller's generators.
        env = manager.build_model().get_env()
        assert env is not None
        env.close()


def _keys_at_fault(experiment: Experiment) -> str:
    """An error from deep in a library names no key, so each is left out in turn."""
    hyperparams, found = experiment.hyperparams, []
    for name in [name for name in hyperparams if name not in ("policy", "n_timesteps")]:
        without = replace(experiment, hyperparams={key: hyperparams[key] for key in hyperparams if key != name})
        with suppress(Exception):
            _build(without)
            found.append(f"{name}: {hyperparams[name]!r}")
    return f" (It starts without {', or without '.join(found)}.)" if found else ""
