"""Reading a zoo hyperparameter file, and finding the entry for a task in it."""

import runpy
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_ac_family.compare.errors import ComparisonError, nearest
from sb3_ac_family.zoo.values import NumberLoader

GENERAL_ENTRIES = ("default", "atari")
Entries = dict[str, dict[str, Any]]


class StrictLoader(NumberLoader):
    """Also refuses a repeated key, of which YAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), []
        for key, _ in node.value:
            if key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return node


def read_entries(path: Path, loader: type[NumberLoader] = NumberLoader) -> Entries:
    """The entries of a YAML or Python hyperparameter file, by env id."""
    try:
        if path.suffix == ".py":
            entries = runpy.run_path(str(path)).get("hyperparams")
        else:
            with path.open("rb") as file:
                entries = yaml.load(file, loader)
    except Exception as error:  # A Python file can raise anything.
        raise ComparisonError(f"Cannot read the hyperparameter file {path}: {error}") from error
    if not isinstance(entries, dict) or not entries:
        raise ComparisonError(f"{path} has no entries. It should map each env id, or 'default', to hyperparameters.")
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise ComparisonError(
                f"In {path}, {name!r} holds {entry!r}, not hyperparameters. "
                "Indent 'name: value' lines under an env id or under 'default'."
            )
    return {str(name): entry for name, entry in entries.items()}


class EntryFile:
    """A hyperparameter file. The user's own is also checked for a repeated key and for a misspelt env id."""

    def __init__(self, path: Path, is_users: bool) -> None:
        self.path, self.is_users = path, is_users
        self.entries = read_entries(path, StrictLoader if is_users else NumberLoader)

    def find(self, env_id: str) -> tuple[str, dict[str, Any]]:
        """The name and a copy of the entry: the env's own, else its latest older version's, else a general one."""
        older = [f"{env_id.rpartition('-v')[0]}-v{number}" for number in reversed(range(gym.spec(env_id).version or 0))]
        general = ["atari", "default"] if ExperimentManager.is_atari(env_id) else ["default"]
        for wanted in [env_id, *older, *general]:
            names = [name for name in self.entries if name.strip().lower() == wanted.lower()]
            if len(names) > 1:
                raise ComparisonError(f"{self.path} has several entries for {wanted}: {', '.join(names)}. Keep one.")
            if names:
                if wanted == "default" and self.is_users:
                    self._refuse_typo(env_id)
                return wanted, deepcopy(self.entries[names[0]])
        known = ", ".join(self.entries)
        raise ComparisonError(f"{self.path} has no entry for {env_id} and no 'default'. Its entries: {known}.")

    def _refuse_typo(self, env_id: str) -> None:
        """A typo in an env id would silently select the `default` entry."""
        known = {name.lower() for name in (*gym.registry, *GENERAL_ENTRIES)}
        if typo := nearest(env_id, [name for name in self.entries if name.lower() not in known], cutoff=0.8):
            raise ComparisonError(f"{self.path} has an entry for {typo!r}, which is no env. Did you mean {env_id}?")
