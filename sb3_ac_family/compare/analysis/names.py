"""Which table and which row each stored run belongs to. Runs are pooled only if both names are equal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sb3_ac_family.compare.experiments import fingerprint
from sb3_ac_family.compare.provenance.modules import releases
from sb3_ac_family.compare.store import RunRecord


def name_records(found: list[RunRecord]) -> list[RunRecord]:
    """Each run once, with the names of its `task` and its `algo`. Its `notes` say why it is kept apart from others."""
    for record in found:
        record["settings_id"], record["task_id"] = map(fingerprint, (record["settings"], record["settings"]["task"]))
        # A cluster's worker may have other releases than the machine that planned the run.
        code, used = record["code"], releases(record.get("versions", {}))
        planned = {name: version.partition(" #")[0] for name, version in (code["task"] | code["algo"]).items()}
        unplanned = {name: version for name, version in used.items() if planned.get(name) != version}
        record["used"] = {"task": code["task"], "algo": code["algo"] | unplanned}
    finished = [record for record in found if "error" not in record]
    records = _each_run_once(finished + list(_unresolved_failures(found, finished)))

    titles = task_titles(record["settings"]["task"] for record in records)
    for record in records:
        record["task"], record["algo"] = titles[record["task_id"]], record["settings"]["label"]
    for same_task in _groups(records, lambda record: record["task_id"]):
        _add_code_to_names(same_task, "task")
    for same_label in _groups(records, lambda record: (record["task"], record["algo"])):
        _add_settings_to_names(same_label)
        for same_settings in _groups(same_label, lambda record: record["settings_id"]):
            _add_code_to_names(same_settings, "algo")
    return records


def task_titles(tasks: Iterable[dict[str, Any]]) -> dict[str, str]:
    """By fingerprint, each task's title: the env, the budget, and whatever else tells it from another with the same."""
    titles = {}
    for same in _groups(tasks, _short_title):
        names = _differing(same)
        for task in same:
            titles[fingerprint(task)] = ", ".join([_short_title(task), *(f"{name}={task[name]}" for name in names)])
    return titles


def _short_title(task: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in task["env_kwargs"].items())
    env = f"{task['env']} ({arguments})" if arguments else task["env"]
    return f"{env}, {task['n_timesteps']:,} steps" + (f", {task['curve']}" if "curve" in task else "")


def _differing(mappings: list[dict[str, Any]]) -> list[str]:
    """The keys on which some of `mappings` disagree, or which some lack."""
    names = sorted({name for one in mappings for name in one})
    return [name for name in names if any(one.get(name, ...) != mappings[0].get(name, ...) for one in mappings)]


def _groups(records: Iterable[RunRecord], key: Callable[[RunRecord], Any]) -> list[list[RunRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def _unresolved_failures(found: list[RunRecord], finished: list[RunRecord]) -> Iterator[RunRecord]:
    """The failures that still count, each with the versions of the runs that it counts against."""
    for record in (record for record in found if "error" in record):
        if record["format_version"] == 1:  # It recorded no versions, so it gets those of the nearest finished run.
            older = [other for other in finished if other["format_version"] == 1]
            beside = [other for key in ("settings_id", "task_id") for other in older if other[key] == record[key]]
            record |= {name: beside[0][name] for name in ("code", "used") if beside}
        peers = [other for other in finished if all(other[key] == record[key] for key in ("settings_id", "code"))]
        if peers and all(other["seed"] != record["seed"] for other in peers):
            yield record | {"used": peers[0]["used"]}
        elif not peers and all(fingerprint(record["code"][part]) == now for part, now in record["current"].items()):
            yield record  # Code that never finished a run is shown only while it is the current code.


def _each_run_once(records: list[RunRecord]) -> list[RunRecord]:
    kept: dict[tuple[str, int, str], RunRecord] = {}
    for record in sorted(records, key=lambda record: -record["format_version"]):
        kept.setdefault((record["settings_id"], record["seed"], fingerprint(record["used"])), record)
    return list(kept.values())


def _add_settings_to_names(records: list[RunRecord]) -> None:
    """Runs that share a label but not their settings each get a hash of those."""
    if len({record["settings_id"] for record in records}) == 1:
        return
    settings = [record["settings"] for record in records]
    values = [{"algo": one["algo"], "device": one["device"], **one["hyperparams"]} for one in settings]
    names = _differing(values)
    for record, own in zip(records, values, strict=True):
        # Without the task, so that the aggregate finds one name on every task.
        record["algo"] += f" #{fingerprint(record['settings'] | {'task': None})[:6]}"
        here = ", ".join(f"{name} is {own.get(name, 'not set')}" for name in names)
        record["notes"].append(f"Kept apart from runs with the same label and other settings. Here {here}.")


def _add_code_to_names(records: list[RunRecord], part: str) -> None:
    """Among runs of equal settings, only those of the present code keep the plain name of their task or algorithm."""
    found_codes = {record["current"][part] for record in records if part in record["current"]}
    current = found_codes.pop() if len(found_codes) == 1 else None  # Joined folders may disagree.
    versions = _groups(records, lambda record: fingerprint(record["used"][part]))
    codes = [same[0]["used"][part] for same in versions]
    present = [any(current in (None, fingerprint(one["code"][part])) for one in same) for same in versions]
    for same, code, is_present in zip(versions, codes, present, strict=True):
        if is_present and sum(present) == 1:
            continue
        note = f"Kept apart from runs of another version of the {'env' if part == 'task' else 'algorithm'}'s code."
        here = ", ".join(f"{name} is {code.get(name, 'not recorded')}" for name in _differing(codes))
        for record in same:
            record[part] += f" ({'code' if is_present else 'outdated code'} {fingerprint(code)[:6]})"
            record["notes"].append(f"{note} Here {here}." if here else note)
