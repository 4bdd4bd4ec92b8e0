"""`distributed=True`: what keeps the ranks of a run in step between updates. `maths.ranks` serves within those."""

import atexit
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch as th
import torch.distributed as dist
from stable_baselines3.common.callbacks import CallbackList, CheckpointCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.logger import Logger

from sb3_ac_family.core.diagnosis import Diagnosis
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.inputs.wrappers import refuse_gymnasiums_normalizer
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import map_arrays, to_numpy

LONGEST_WAIT = timedelta(minutes=10)
WRITERS = (EvalCallback, CheckpointCallback)
"""The callbacks that run on rank 0 alone."""


@contextmanager
def together(model: Model, budget: float) -> Iterator[None]:
    """For a call of `learn`."""
    if model.n_ranks == 1:
        yield
        return
    if not dist.is_initialized():
        with _threads_that_wait_their_turn():
            dist.init_process_group("cpu:gloo,cuda:nccl" if th.cuda.is_available() else "gloo", timeout=LONGEST_WAIT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    try:
        _require_alike(model, budget)
        _take_first_weights(model)
        if model.rank:
            model.set_logger(Logger(None, []))
        model._unshared = []
        yield
        agree(model, goes_on=True)
        model._diagnosis = Diagnosis.joined(ranks.gathered(model._diagnosis))
    except BaseException as error:
        ranks.fail(error)
        raise
    finally:
        model._unshared = None


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads that start within the block get Linux's batch policy, so that waking up preempts no other.

    With a rank on every core, gloo's threads otherwise hold each other up, and a collective takes five times as long.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # A sandbox may forbid it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _require_alike(model: Model, budget: float) -> None:
    own = {name: value for name in model.settings if isinstance(value := getattr(model, name), int | float)}
    own |= {"n_envs": model.n_envs, "total_timesteps": budget, "num_timesteps": model.num_timesteps}
    first, *others = ranks.gathered(own)  # Before any refusal, which would cut off a rank that is still connecting.
    if model.get_vec_normalize_env():
        raise ValueError("With distributed=True each rank's VecNormalize would differ. Standard units replace it.")
    refuse_gymnasiums_normalizer(model.env, "whose statistics would differ from rank to rank.")
    for name in sorted(first.keys() - {"seed", "verbose"}):
        if len(values := {first[name], *(other.get(name) for other in others)}) > 1:
            raise ValueError(f"All ranks must have the same {name}, but they have {values}")


def _take_first_weights(model: Model) -> None:
    def portable(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, th.Tensor) else value

    seen_masks = getattr(model.policy, "seen_masks", None)
    model.set_parameters(ranks.from_first(None if model.rank else map_arrays(portable, model.get_parameters())))
    if seen_masks:  # They go with the weights, and are of this rank's own env.
        model.policy.seen_masks = seen_masks


def agree(model: Model, goes_on: bool) -> bool:
    """After a rollout: count all ranks' episodes, and stop if any rank's callback has."""
    if model._unshared is None:
        return goes_on
    tensors, checksum = chain(model.policy.parameters(), model.policy.buffers()), 0
    for tensor in tensors:
        checksum = zlib.crc32(np.ascontiguousarray(to_numpy(tensor)), checksum)  # type: ignore[arg-type]
    news = (goes_on, model.num_timesteps, checksum, model._unshared)
    all_go_on, steps, checksums, episodes = zip(*ranks.gathered(news), strict=True)
    if all(all_go_on) and len(set(steps)) > 1:
        raise ValueError(
            f"The ranks' rollouts end at the steps {steps}. Evaluate on another env than the training one."
        )
    model._unshared = None
    for count, infos in filter(None, chain(*zip_longest(*episodes))):  # In turns, so that the latest are of all ranks.
        model._count_episodes(count, infos)
    model._unshared = []
    if len(set(checksums)) > 1:  # A batch norm has seen other rows, or another kind of CPU has rounded otherwise.
        _take_first_weights(model)
    if not all(all_go_on):  # The others have gone further, so no rank can finish this rollout later.
        model.num_timesteps, model._last_obs, model.collector.pending = min(steps), None, None
    return all(all_go_on)


def without_writers(callback: Any) -> Any:
    """The user's callbacks are left as they are."""
    if isinstance(callback, list) or type(callback) is CallbackList:
        kept = map(without_writers, callback if isinstance(callback, list) else callback.callbacks)
        return [own if not isinstance(own, list) else CallbackList(own) for own in kept if own]
    inner = callback.callback if isinstance(callback, EveryNTimesteps) else callback
    return None if isinstance(inner, WRITERS) else callback
