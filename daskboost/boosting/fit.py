"""A whole fit: from data sets to a runner and a booster, through the rounds, to the final model."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskboost.boosting.booster import Booster, Plan, Record
from daskboost.boosting.checkpoints import Checkpoint
from daskboost.boosting.compression import compress
from daskboost.boosting.defaults import awaits_weights, fill_defaults
from daskboost.boosting.driver import Driver
from daskboost.boosting.evaluation import Evaluation
from daskboost.boosting.optimizers import make_optimizer
from daskboost.boosting.progress import Display
from daskboost.boosting.remote import RemoteBooster
from daskboost.boosting.rounds import run_rounds
from daskboost.boosting.sampling import sample_gradients
from daskboost.data.columns.schema import Schema
from daskboost.data.dataset import Dataset
from daskboost.losses.catalog import make_objective
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective
from daskboost.model.model import Model
from daskboost.model.report import Report
from daskboost.model.tree import has_split
from daskboost.options import NON_NEGATIVE, Options, check_argument, integer
from daskboost.runners.base import RemoteRunner
from daskboost.runners.selection import open_runner
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.runtime.spilling import ScratchError
from daskboost.shards.shard import FitConfig

_MOST_SCHEDULED_ROUNDS = 1_000_000

logger = logging.getLogger("daskboost")


def fit(
    datasets: Sequence[Dataset],
    options: Options,
    checkpoint: Checkpoint | None,
    client: Any,
    initial: Model | None,
    display: Display,
    set_names: Sequence[str],
    is_trial: bool = False,
) -> Model:
    """Train on the first data set and evaluate on the others, under `set_names`. A search's trial reports nothing."""
    objective, options = prepare(datasets, options, initial)
    if checkpoint:
        checkpoint.check_options(options)
    with_voters = checkpoint.with_recorded_voters(options) if checkpoint else options
    phase = "Loading" if options.tree_method == "exact" else "Binning"
    display.begin(phase, "row", sum(data.n_rows for data in datasets))
    evaluation = Evaluation.of_fit(options, objective, set_names)
    if checkpoint:
        checkpoint.check_set_names(evaluation.sets)
    plan = Plan(with_voters, evaluation, initial, checkpoint.records if checkpoint else [])
    model = None
    try:
        with open_booster(datasets, objective, plan, client, display) as booster:
            if checkpoint and awaits_weights(options):  # It has to record the values that the weights have given.
                checkpoint.check_options(replace(booster.options, n_voters=options.n_voters))
            try:
                best = _boost(booster, checkpoint, display)
                if is_trial:
                    return booster.model(best_round=best)
                model = _final_model(booster, best)
            except BaseException as error:
                if isinstance(error, TrainingInterrupted) and booster.records and not is_trial:
                    error.model = model = booster.model()
                if checkpoint:
                    with contextlib.suppress(OSError):  # The first error says more.
                        checkpoint.save(booster)
                raise
    finally:
        if model is not None:
            model.report = final_report(booster, display)
    return model


def final_report(booster: Booster, display: Display) -> Report:
    """Return and log what the fit of a closed booster did."""
    display.end_phase()
    report = replace(booster.runner.report, seconds=display.seconds)
    logger.info("Trained %d rounds with %s.", len(booster.records), report)
    return report


def prepare(datasets: Sequence[Dataset], options: Options, initial: Model | None) -> tuple[Objective, Options]:
    """Check that the data and the initial model suit the options. Return the objective and the filled-in options."""
    if initial and "num_class" in initial.objective and options.num_class is None:
        options = replace(options, num_class=initial.n_outputs)
    objective = make_objective(options, datasets[0].summary)
    make_metrics(options.eval_metric, objective)
    for position, data in enumerate(datasets):
        objective.check_labels(data.summary, f"eval_set[{position - 1}]'s y" if position else "y")
        _check_same_targets(datasets[0].schema, data.schema, f"eval_set[{position - 1}]")
        if data.summary.base_margin_outputs not in (0, objective.n_outputs):
            raise ValueError(
                f"base_margin has {data.summary.base_margin_outputs} values for each row, "
                f"but the objective has {objective.n_outputs}."
            )
        if datasets[0].summary.base_margin_outputs and not data.summary.base_margin_outputs:
            raise ValueError(
                f"The training rows have a base_margin, but eval_set[{position - 1}] has none, so its metrics would "
                "mislead. Pass base_margin_eval_set, with zeros if that is what is meant."
            )
    if initial:
        _check_continues(initial, objective, options)
        _check_same_targets(datasets[0].schema, initial.schema, "init_model")
    if options.schedules_rate:
        options = replace(options, learning_rate=_listed_rates(options, initial.n_rounds if initial else 0))
    options = fill_defaults(options, datasets[0], objective)
    return make_objective(options, datasets[0].summary), options  # The objective reads some of the defaults.


def _check_same_targets(training: Schema, other: Schema, argument: str) -> None:
    if training.target_names and other.target_names not in (None, training.target_names):
        raise ValueError(
            f"{argument} has the targets {other.target_names!r:.200}, but the training rows have "
            f"{training.target_names!r:.200}. Give the same ones, in the same order."
        )


def _listed_rates(options: Options, n_earlier: int) -> list[float]:
    """Return the rate of each round. A function is called here, so it need not reach the workers or a checkpoint."""
    schedule, n_rounds = options.learning_rate, n_earlier + options.n_estimators
    check_argument("With a rate for each round, n_estimators", n_rounds, integer(1, _MOST_SCHEDULED_ROUNDS))
    rates = list(map(schedule, range(n_rounds))) if callable(schedule) else list(schedule)[:n_rounds]
    if len(rates) < n_rounds:
        raise ValueError(f"learning_rate lists {len(rates)} rates, but the model will have {n_rounds} rounds.")
    for number, rate in enumerate(rates):
        check_argument(f"learning_rate({number})", rate, NON_NEGATIVE)
    return list(map(float, rates))


def _check_continues(initial: Model, objective: Objective, options: Options) -> None:
    names = initial.objective["name"], objective.name
    if initial.n_outputs != objective.n_outputs or (names[0] != names[1] and "custom" not in names):
        raise ValueError(
            f"init_model has objective {names[0]!r} with {initial.n_outputs} output(s), "
            f"but this fit has {names[1]!r} with {objective.n_outputs}. Pass the same objective."
        )
    if options.base_score not in (None, initial.options.get("base_score")):
        raise ValueError("base_score would be ignored: init_model has its own.")


@contextlib.contextmanager
def open_booster(
    datasets: Sequence[Dataset], objective: Objective, plan: Plan, client: Any, display: Display
) -> Iterator[Booster]:
    """Lend a booster whose shards are loaded, and free them on leaving."""
    options, data, seed = plan.options, datasets[0], plan.options.seed
    if plan.initial and plan.initial.rounds:
        # Draws are keyed on the round within a fit, so under one seed each continuation would repeat them.
        seed = np.random.SeedSequence([seed, plan.initial.n_rounds]).generate_state(1).item()
    config = FitConfig(
        data.binning.layout,
        data.is_sparse,
        objective,
        make_optimizer(options, objective).margin_update,
        seed,
        float(options.subsample),
        options.filter_zero_gradients,
        data.schema.padding,
        sample_gradients(options, objective, data.n_rows),
        options.sampling_method == "gradient_based" and options.subsample < 1,
    )
    is_exact = options.tree_method == "exact"  # Its rows have been gathered, and the cluster has no further part.
    with open_runner(datasets, config, options, None if is_exact else client, display.advance) as runner:
        if options.parallelism == "voting":
            plan = plan._replace(options=replace(options, n_voters=runner.context.n_voters))
        yield RemoteBooster(runner, plan) if isinstance(runner, RemoteRunner) else Driver(runner, plan)


def _boost(booster: Booster, checkpoint: Checkpoint | None, display: Display) -> int | None:
    """Add the rounds that remain. Returns the best one, if anything asks for it."""

    def boost() -> Record:
        try:
            record = booster.boost()
        except ScratchError as error:  # A sample is paged when it is drawn.
            raise TrainingInterrupted(str(error)) from error
        if checkpoint:
            checkpoint.save(booster, only_if_due=True)
        return record

    best = run_rounds(boost, booster, display, booster.model_after)
    if checkpoint:
        checkpoint.save(booster)
    return best


def _final_model(booster: Booster, best: int | None) -> Model:
    options = booster.options
    n_unsplit = sum(not has_split(record.round.trees) for record in booster.records)
    if n_unsplit and options.tree_method == "hist":
        message = f"{n_unsplit} of {len(booster.records)} rounds found no split, and moved all predictions alike."
        warnings.warn(message, stacklevel=4)
    model = booster.model(None if best is None or options.keep_last_ensemble else best + 1, best)
    return compress(model, booster) if options.compress_ensemble else model
