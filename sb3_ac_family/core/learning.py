"""The one `learn` loop: collect a rollout, train on it, and go on until the budget is spent."""

from contextlib import nullcontext

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ac_family import checks
from sb3_ac_family.adapters.evaluations import evaluations_adapted
from sb3_ac_family.core import distributed, resuming
from sb3_ac_family.core.self_play import playing_itself
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.experience.locals import Locals
from sb3_ac_family.maths import ranks


def learn(
    model: Model,
    total_timesteps: float | None,
    callback: MaybeCallback,
    log_interval: int | None,
    name: str,
    resets: bool,
    progress_bar: bool,
) -> None:
    if (env := model.env) is None:
        raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
    model.collector.attach(env)
    is_continuing = not resets and model.collector.is_under_way
    budget = model._default_budget() if total_timesteps is None else total_timesteps
    # A checkpoint at a budget's last step has only its update left.
    only_finishes = budget == 0 and is_continuing and model._steps_into_rollout() > 0
    budget = 0 if only_finishes else checks.or_infinite(checks.positive_int)("total_timesteps", budget)
    model._log_interval = checks.optional(checks.positive_int)("log_interval", log_interval)
    model._check_combination()
    model._n_learn_calls += 1
    model._horizon = model._horizon.continued(
        model.num_timesteps, model._total_timesteps, budget, resets, model._default_budget()
    )
    if model.rank:
        callback, progress_bar = distributed.without_writers(callback), False
    try:
        with distributed.together(model, budget), resuming.global_generators_resumed(model, is_continuing):
            with resuming.noise_kept(model) if is_continuing else nullcontext():
                budget, started = model._setup_learn(budget, callback, resets, name, progress_bar)
            seen = Locals(self=model, total_timesteps=budget, callback=started, env=env, iteration=0)
            seen.update(log_interval=model._log_interval, tb_log_name=name, reset_num_timesteps=resets)
            _run(model, started, seen, only_finishes)
    except BaseException:
        # The env may have moved on without us, so the next call must reset it.
        model._last_obs = model.collector.pending = None
        raise
    model._read_normalizer()
    if model.rank == 0:
        model._diagnosis.warn(model)


def _run(model: Model, callback: BaseCallback, seen: Locals, must_finish: bool) -> None:
    model._iteration, model.collector.locals = 0, seen
    model._n_dumps = model._log_clock() // (model._log_interval or 1)
    model.collector.reset_if_due(model, seen["env"])
    model.collector.record_pending(model)
    model._update_progress()
    model._read_normalizer(has_learned=True)
    with evaluations_adapted(callback, seen["env"]), playing_itself(model):
        callback.on_training_start(seen, globals())
        with model._learning(callback):
            _alternate(model, callback, must_finish)
        callback.on_training_end()


def _alternate(model: Model, callback: BaseCallback, must_finish: bool) -> None:
    n_changes = model._n_changes
    while must_finish or model._has_budget():
        must_finish = False
        model._update_progress()
        if not distributed.agree(model, model._collect_rollout(callback)):
            model._on_stop()
            return
        model._iteration += 1
        model._log_if_due()
        if n_changes != (n_changes := model._n_changes):
            model._check_combination()
        model._diagnosis.observe(model)
        with ranks.pooling(True) if model.n_ranks > 1 else nullcontext():
            model._train_on_rollout()
    model._on_budget_spent(callback)
