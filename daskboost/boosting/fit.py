"""A whole fit: from data sets to a runner and a booster, through the rounds, to the final model."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskboost.boosting.booster import Booster
from daskboost.boosting.checkpoints import Checkpoint
from daskboost.boosting.compression import compress
from daskboost.boosting.defaults import awaits_weights, fill_defaults, resolve
from daskboost.boosting.evaluation import Measured, reducer
from daskboost.boosting.optimizers import make_optimizer
from daskboost.boosting.progress import Display
from daskboost.boosting.rounds import run_rounds
from daskboost.data.dataset import Dataset
from daskboost.growth.exact.builder import ExactBuilder
from daskboost.growth.grower import Grower
from daskboost.losses.metrics import make_metrics
from daskboost.losses.objectives import Objective, make_objective
from daskboost.model.model import Model
from daskboost.model.tree import has_split
from daskboost.options import Options
from daskboost.runners.selection import open_runner
from daskboost.runtime.errors import TrainingInterrupted
from daskboost.shards.row_state import TRAINING_SET
from daskboost.shards.shard import FitConfig


def fit(
    datasets: Sequence[Dataset],
    options: Options,
    named: Collection[str],
    client: Any,
    initial: Model | None,
    display: Display,
) -> Model:
    """Train on the first data set and evaluate on the others. `named` are the options that the user has passed."""
    checkpoint = Checkpoint(datasets, options, initial) if options.checkpoint_dir else None
    if checkpoint:
        objective, _ = prepare(datasets, options, initial)
        options = checkpoint.with_recorded_defaults(options, named, objective)
    objective, options = prepare(datasets, options, initial)
    if checkpoint:
        checkpoint.check_options(options)
    with_voters = checkpoint.with_recorded_voters(options) if checkpoint else options
    phase = "Loading" if options.tree_method == "exact" else "Binning"
    display.begin(phase, "row", sum(data.n_rows for data in datasets))
    with open_booster(datasets, objective, with_voters, client, initial, display) as booster:
        if checkpoint and awaits_weights(options):  # It has to record the values that the weights have given.
            checkpoint.check_options(replace(booster.options, n_voters=options.n_voters))
        for record in checkpoint.records if checkpoint else ():
            booster.restore(record)
        try:
            return _final_model(booster, _boost(booster, checkpoint, display))
        except BaseException as error:
            if isinstance(error, TrainingInterrupted) and booster.records:
                error.model = booster.model()
            if checkpoint:
                with contextlib.suppress(OSError):  # The first error says more.
                    checkpoint.save(booster)
            raise


def prepare(datasets: Sequence[Dataset], options: Options, initial: Model | None) -> tuple[Objective, Options]:
    """Check that the data and the initial model suit the options. Return the objective and the filled-in options."""
    if initial and initial.n_outputs > 1 and options.num_class is None:
        options = replace(options, num_class=initial.n_outputs)
    objective = make_objective(options, datasets[0].summary)
    make_metrics(options.eval_metric, objective)
    for position, data in enumerate(datasets):
        objective.check_labels(data.summary, f"eval_set[{position - 1}]'s y" if position else "y")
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
    options = fill_defaults(options, datasets[0], objective)
    return make_objective(options, datasets[0].summary), options  # The objective reads some of the defaults.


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
    datasets: Sequence[Dataset],
    objective: Objective,
    options: Options,
    client: Any,
    initial: Model | None,
    display: Display,
) -> Iterator[Booster]:
    """Lend a booster whose shards are loaded, and free them on leaving."""
    earlier, users_seed = initial.rounds if initial else [], options.random_state
    if earlier:  # Draws are keyed on the round within a fit, so under one seed each continuation would repeat them.
        seed = np.random.SeedSequence([options.seed, len(earlier)]).generate_state(1).item()
        options = replace(options, random_state=seed)
    optimizer, data = make_optimizer(options, objective), datasets[0]
    config = FitConfig(
        data.binning.layout,
        data.is_sparse,
        objective,
        optimizer.margin_update,
        options.seed,
        float(options.subsample),
        options.filter_zero_gradients,
        data.schema.padding,
    )
    is_exact = options.tree_method == "exact"  # Its rows have been gathered, and the cluster has no further part.
    with open_runner(datasets, config, options, None if is_exact else client, display.advance) as runner:
        context, resolved = runner.context, resolve(options, reducer(runner, TRAINING_SET))
        if options.parallelism == "voting":
            resolved = replace(resolved, n_voters=context.n_voters)
        builder = ExactBuilder(context, runner, resolved) if is_exact else Grower(context, runner, resolved, earlier)
        yield Booster(context, runner, builder, optimizer, replace(resolved, random_state=users_seed), initial)


def _boost(booster: Booster, checkpoint: Checkpoint | None, display: Display) -> int | None:
    """Add the rounds that remain. Returns the best one, if anything asks for it."""

    def boost() -> Measured:
        measured = booster.boost()
        if checkpoint:
            checkpoint.save(booster, only_if_due=True)
        return measured

    best = run_rounds(boost, booster.evaluation, booster.options, display, booster.measured)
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
