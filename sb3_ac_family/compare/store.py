"""The output folder. A run is in it whole or not at all, and is never changed once it is there.

runs/<label>_<env>_<fingerprint>/       an experiment, and a zoo log folder (`enjoy -f`)
    <algo>/<env>_<seed + 1>/            a zoo run (`--exp-id`), with our run.json in it
    failed-<seed>.json                  until that seed succeeds
.current/<fingerprint>                  the version of the code that the last command found for these settings
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import Experiment, Outcome, Run, fingerprint
from sb3_ac_family.compare.provenance.modules import releases
from sb3_ac_family.files.atomic import atomic_write

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
RunRecord = dict[str, Any]


def experiment_folder(output: Path, experiment: Experiment) -> Path:
    """Named for people by label and env, and told apart by the fingerprint of its settings and its code."""
    words = [
        re.sub(r"\W+", "-", text, flags=re.ASCII)[:40].strip("-") for text in (experiment.label, experiment.task.env)
    ]
    identity = {**experiment.settings, "code": experiment.code}
    return output / "runs" / "_".join([*filter(None, words), fingerprint(identity)])


def run_folder(output: Path, run: Run) -> Path:
    """The zoo folder of `run`. The zoo counts its runs from 1."""
    name = f"{run.experiment.task.env.replace('/', '-')}_{run.seed + 1}"
    return experiment_folder(output, run.experiment) / run.experiment.algo / name


def is_stored(output: Path, run: Run) -> bool:
    """Whether `run` has finished before, with the same code."""
    folder = run_folder(output, run)
    if folder.exists() and not (folder / RECORD_FILE).exists():
        raise ComparisonError(f"{folder} has no {RECORD_FILE}. Move that folder away, and the run is trained again.")
    return folder.exists()


def mark_current(output: Path, experiments: Iterable[Experiment]) -> None:
    """Note which code is the present one. The newest runs do not say it, since an edit can be undone."""
    for experiment in experiments:
        for part, path in _markers(output, experiment.settings).items():
            with atomic_write(path) as file:
                file.write(fingerprint(experiment.code[part]).encode())


def _markers(output: Path, settings: dict[str, Any]) -> dict[str, Path]:
    folder = output / ".current"
    return {"task": folder / fingerprint(settings["task"]), "algo": folder / fingerprint(settings)}


@contextmanager
def lock(output: Path, experiments: Iterable[Experiment]) -> Iterator[None]:
    """Keep other commands from training the same experiments. They may train others into the same folder."""
    with ExitStack() as locks:
        for experiment in experiments:
            folder = experiment_folder(output, experiment)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                locks.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout:
                raise ComparisonError(
                    f"Another command is training {experiment.label} on {experiment.task.env} into {output}. "
                    "Wait for it to end."
                ) from None
        yield


def save(output: Path, run: Run, outcome: Outcome) -> None:
    """Store a finished or a failed run. The caller has locked its experiment."""
    experiment = run.experiment
    record = {
        "format_version": FORMAT_VERSION,
        "settings": experiment.settings,
        "code": experiment.code,
        "seed": run.seed,
        "gym_packages": experiment.gym_packages,
        "users_module": experiment.users_module,
        "notes": experiment.notes,
        "optimum": experiment.optimum,
        **outcome.record,
    }
    encoded = json.dumps(record, indent=1).encode()
    parent = experiment_folder(output, experiment)
    failure_file = parent / f"failed-{run.seed}.json"
    if "error" in record:
        with atomic_write(failure_file) as file:
            file.write(encoded)
        return
    draft, folder = parent / ".incoming", run_folder(output, run)
    shutil.rmtree(draft, ignore_errors=True)  # What a killed command left.
    for name, content in {**outcome.files, RECORD_FILE: encoded}.items():
        with atomic_write(draft / name) as file:
            file.write(content)
    folder.parent.mkdir(exist_ok=True)
    draft.rename(folder)
    failure_file.unlink(missing_ok=True)


def read_records(output: Path) -> list[RunRecord]:
    """The records of the finished and the failed runs, each with its `folder` and what its `current` code is."""
    paths = [path for path in output.glob(f"runs/*/*/*/{RECORD_FILE}") if not path.parents[1].name.startswith(".")]
    return [_read_record(output, path) for path in sorted(paths) + sorted(output.glob("runs/*/failed-*.json"))]


def _read_record(output: Path, path: Path) -> RunRecord:
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) <= FORMAT_VERSION:
            record = _from_format_1(record) if version == 1 else record
            markers = _markers(output, record["settings"])
            current = {part: markers[part].read_text() for part in record["code"] if markers[part].exists()}
            return record | {"folder": path.parent.relative_to(output).as_posix(), "current": current}
    except (ValueError, KeyError, TypeError) as error:
        culprit = path.parent if path.name == RECORD_FILE else path
        raise ComparisonError(f"{path} is damaged ({error}). Move {culprit} away to train that run again.") from error
    raise ComparisonError(
        f"{path} has format version {version}, and this sb3-ac-family reads up to {FORMAT_VERSION}. Upgrade it."
    )


def _from_format_1(record: RunRecord) -> RunRecord:
    """Format 1 knows the releases of its packages but no other code, so it matches only runs that use no other."""
    versions, task = releases(record.get("versions", {})), record["settings"]["task"]
    code = {"task": {name: versions[name] for name in ["gymnasium"] if name in versions}, "algo": versions}
    arguments = task["env_kwargs"]
    if task["env"].startswith("FrozenLake") and arguments.get("map_name", "") is None and not arguments.get("desc"):
        record |= {"optimum": None, "exact_return": None}  # They were computed on just one of the random maps.
    return record | {"code": code}
