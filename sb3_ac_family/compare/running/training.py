"""One run: trained by the zoo's own ExperimentManager, scored on the task's grid, left as a zoo folder."""

import argparse
import platform
import shlex
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import zoo
from sb3_ac_family.adapters.choice import gives_masks, with_masks
from sb3_ac_family.compare.experiments import Run, zoo_program
from sb3_ac_family.compare.provenance.modules import refuse_other_sources, versions_here
from sb3_ac_family.compare.running.evaluation import play_episodes
from sb3_ac_family.compare.running.snapshots import Snapshots
from sb3_ac_family.inputs.wrappers import refuse_unshared_statistics
from sb3_ac_family.mdp import NoExactModelError, exact_return
from sb3_ac_family.mdp.policies import takes_masks
from sb3_ac_family.policies.base import NetworkPolicy
from sb3_ac_family.zoo.agents import has_agents

MAX_EVALUATION_ENVS = 25


class RunManager(ExperimentManager):
    """The zoo's manager, with the entry that the plan chose and the folder that it is given."""

    def __init__(self, run: Run, folder: Path, device: str) -> None:
        self.experiment = experiment = run.experiment
        task = experiment.task
        env_kwargs = {**(experiment.hyperparams.get("env_kwargs") or {}), **task.env_kwargs}
        arguments = argparse.Namespace(  # Saved as args.yml, where `enjoy` looks for the env's arguments.
            algo=experiment.algo,
            env=task.env,
            env_kwargs=env_kwargs or None,
            gym_packages=list(experiment.gym_packages),
            n_timesteps=task.n_timesteps,
            seed=run.zoo_seed,
        )
        super().__init__(
            arguments,
            experiment.algo,
            task.env,
            str(folder),
            n_timesteps=task.n_timesteps,
            eval_freq=-1,
            log_interval=-1,
            env_kwargs=env_kwargs,
            seed=run.zoo_seed,
            verbose=0,
            device=device,
        )
        limit = {"max_episode_steps": task.eval_max_steps} if task.eval_max_steps else {}
        self.eval_env_kwargs = {**task.env_kwargs, **limit}
        self.save_path = str(folder)
        self.params_path = str(folder / self.env_name)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        entry = dict(self.experiment.hyperparams)
        if "env_kwargs" in entry:
            entry["env_kwargs"] = self.env_kwargs
        return deepcopy(entry), OrderedDict(sorted(entry.items()))

    def build_model(self) -> BaseAlgorithm:
        built = self.setup_experiment()
        assert built is not None
        refuse_unshared_statistics(built[0].env)
        return built[0]

    def evaluation_envs(self) -> VecEnv:
        n_envs = min(self.experiment.task.eval_episodes, MAX_EVALUATION_ENVS)
        return with_masks(self.create_envs(n_envs, eval_env=True))

    def exact_score(self, model: BaseAlgorithm) -> float | None:
        """The policy's expected return without sampling noise, where the env's dynamics give it."""
        sees_states = not (
            self.frame_stack or self.vec_env_wrapper or hasattr(model.get_vec_normalize_env(), "obs_rms")
        )
        if self.experiment.optimum is None or not sees_states or hasattr(model.policy, "lstm_actor"):
            return None
        env = self.experiment.spec.make(**self.eval_env_kwargs)
        with closing(self.env_wrapper(env) if self.env_wrapper else env) as wrapped:
            try:
                return exact_return(model, wrapped, deterministic=self.experiment.task.deterministic)
            except NoExactModelError:  # One of the entry's wrappers may change the task.
                return None

    def zoo_command(self) -> str:
        """The stock command that trains with the same settings and seed."""
        words = zoo_program("train", self.experiment.users_module, self.experiment.gym_packages)
        words += ["--algo", self.algo, "--env", self.env_name.gym_id]
        words += ["--seed", str(self.seed), "--device", str(self.device), "--eval-freq", "-1", "-params"]
        words += [f"{name}:{value!r}" for name, value in self.experiment.hyperparams.items()]
        if self.env_kwargs:
            words += ["--env-kwargs", *(f"{name}:{value!r}" for name, value in self.env_kwargs.items())]
        if self.experiment.gym_packages:
            words += ["--gym-packages", *self.experiment.gym_packages]
        return shlex.join(words)


def train(run: Run, folder: Path, on_progress: Callable[[float], None]) -> dict[str, Any]:
    """Train and score `run`, write its zoo folder, and return what was measured."""
    experiment, task = run.experiment, run.experiment.task
    refuse_other_sources(experiment.modules)
    zoo.register()
    for package in experiment.gym_packages:
        import_module(package)
    gym.registry[task.env] = experiment.spec  # An env that a script or a notebook registered is unknown here.
    if experiment.users_class is not None:  # So is such an algorithm.
        ALGOS[experiment.algo] = experiment.users_class
    th.set_num_threads(1)
    set_random_seed(run.zoo_seed)

    manager = RunManager(run, folder, experiment.device)
    model = manager.build_model()
    if isinstance(model.policy, NetworkPolicy):  # Loading or compiling the kernels is no part of the training time.
        model.policy.networks()
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        snapshots = Snapshots(task.grid, Path(scratch), on_progress)
        manager.callbacks.append(snapshots)
        manager.learn(model)
        if len(snapshots.times) < len(task.grid):
            raise RuntimeError(f"Training stopped at step {model.num_timesteps:,} of {task.n_timesteps:,}.")

        scores = []
        with closing(manager.evaluation_envs()) as env:
            env.seed(run.evaluation_seed)
            ignores_masks = not takes_masks(model) and gives_masks(env)
            for point in range(len(task.grid)):
                snapshots.restore(point, env)
                set_random_seed(run.evaluation_seed)
                scores.append(play_episodes(model, env, run, by_totals=manager.is_atari(task.env) or has_agents(env)))
    # The last snapshot is in place, so the model that is saved is the one that was scored.
    manager.save_trained_model(model)
    Path(manager.params_path, "command.txt").write_text(manager.zoo_command(), encoding="utf-8")

    returns, lengths = np.stack(scores, axis=1)
    if not np.isfinite(returns).all():
        raise ValueError("An evaluation episode had a return that is NaN or infinite.")
    np.savez(folder / "evaluations.npz", timesteps=task.grid, results=returns, ep_lengths=lengths.astype(int))
    versions = versions_here(experiment.code["task"] | experiment.code["algo"])
    return {
        "versions": {"python": platform.python_version()} | versions,
        "evaluation_seed": run.evaluation_seed,
        "policy_changed": snapshots.policy_changed,
        "ignores_masks": ignores_masks,
        "exact_return": manager.exact_score(model),
        "evaluations": {
            "timesteps": task.grid,
            "mean_return": returns.mean(axis=1).tolist(),
            "std_return": returns.std(axis=1).tolist(),
            "cut_episodes": (lengths >= (task.eval_max_steps or np.inf)).sum(axis=1).tolist(),
            "train_seconds": [wall for wall, _ in snapshots.times],
            "cpu_seconds": [cpu for _, cpu in snapshots.times],
        },
    }
