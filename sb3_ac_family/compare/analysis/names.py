"""Which table and which row each stored run belongs to. Runs are pooled only if both names are equal."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from sb3_ac_family.compare.experiments import fingerprint
from sb3_ac_family.compare.provenance.modules import releases
from sb3_ac_family.compare.store import RunRecord


def name_records(found: list[RunRecord]) -> list[RunRecord]:
    """Each run once, with the names of its `task` and its `algo`, and the versions that tell it from `other_code`."""
    for record in found:
        record["settings_id"], record["task_id"] = map(fingerprint, (record["settings"], record["settings"]["task"]))
        # A cluster's worker may have other releases than the machine that planned the run.
        code, used = record["code"], releases(record.get("versions", {}))
        planned = {name: version.partition(" #")[0] for name, version in (code["task"] | code["algo"]).items()}
        differing = {name: version for name, version in used.items() if planned.get(name) != version}
        record["used"] = {"task": code["task"], "algo": code["algo"] | differing}
    finished = [record for record in found if "error" not in record]
    records = _each_run_once(finished + list(_unresolved_failures(found, finished)))

    titles = dict(task_titles({record["task_id"]: record["settings"]["task"] for record in records}))
    for record in records:
        record["task"], record["other_code"] = titles[record["task_id"]], {}
    for same in _groups(records, lambda record: record["task_id"]):
        _add_code_to_names(same, "task")
    for same_label in _groups(records, lambda record: (record["task"], record["settings"]["label"])):
        by_settings = _groups(same_label, lambda record: record["settings_id"])
        for record in same_label:
            suffix = fingerprint(record["settings"] | {"task": None})  # The same on every task, for the aggregate.
            record["algo"] = record["settings"]["label"] + f" #{suffix[:6]}" * (len(by_settings) > 1)
        for same in by_settings:
            _add_code_to_names(same, "algo")
    return records


def _groups(records: list[RunRecord], key: Callable[[RunRecord], Any]) -> list[list[RunRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def _unresolved_failures(found: list[RunRecord], finished: list[RunRecord]) -> Iterator[RunRecord]:
    """The failures that still count, each with the versions of the runs that it counts against."""
    for record in (record for record in found if "error" in record):
        if record["format_version"] == 1:  # It has no versions, so those of the runs beside it are taken.
            older = [other for other in finished if other["format_version"] == 1]
            beside = [other for key in ("settings_id", "task_id") for other in older if other[key] == record[key]]
            record |= {name: beside[0][name] for name in ("code", "used") if beside}
        peers = [other for other in finished if all(other[key] == record[key] for key in ("settings_id", "code"))]
        if peers and all(other["seed"] != record["seed"] for other in peers):
            yield record | {"used": peers[0]["used"]}
        elif not peers and all(fingerprint(record["code"][part]) == now for part, now in record["current"].items()):
            yield record  # If no run of some code finished, its failures count only until it is changed.


def _each_run_once(records: list[RunRecord]) -> list[RunRecord]:
    kept: dict[tuple[str, int, str], RunRecord] = {}
    for record in sorted(records, key=lambda record: -record["format_version"]):
        kept.setdefault((record["settings_id"], record["seed"], fingerprint(record["used"])), record)
    return list(kept.values())


def _add_code_to_names(records: list[RunRecord], part: str) -> None:
    """Among runs of equal settings, only those of the present code keep the plain name of their task or algorithm."""
    found_codes = {record["current"][part] for record in records if part in record["current"]}
    current = found_codes.pop() if len(found_codes) == 1 else None  # Joined folders may disagree.
    versions = _groups(records, lambda record: fingerprint(record["used"][part]))
    codes = [same[0]["used"][part] for same in versions]
    differing = sorted({name for one in codes for name in one if any(one[name] != other.get(name) for other in codes)})
    present = [any(current in (None, fingerprint(one["code"][part])) for one in same) for same in versions]
    for same, code, is_present in zip(versions, codes, present, strict=True):
        if is_present and sum(present) == 1:
            continue
        for record in same:
            record[part] += f" ({'code' if is_present else 'outdated code'} {fingerprint(code)[:6]})"
            record["other_code"][part] = {name: code.get(name, "not recorded") for name in differing}


def task_titles(tasks: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """A title for each task: the env and the budget, and whatever else tells it from another with the same."""
    by_title = defaultdict(list)
    for key, task in tasks.items():
        arguments = ", ".join(f"{name}={value!r}" for name, value in task["env_kwargs"].items())
        env = f"{task['env']} ({arguments})" if arguments else task["env"]
        by_title[f"{env}, {task['n_timesteps']:,} steps"].append(key)
    for title, keys in by_title.items():
        differing = [name for name in tasks[keys[0]] if any(tasks[k][name] != tasks[keys[0]][name] for k in keys)]
        for key in keys:
            yield key, ", ".join([title, *(f"{name}={tasks[key][name]}" for name in differing)])
