"""Every option, declared once. `train`, the estimators and the reference page all draw on this."""

import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from dask.utils import parse_bytes

from daskboost.peers.hints import unknown_options

# A smaller number was meant as megabytes or gigabytes, and would page the rows one by one.
LEAST_MEMORY_LIMIT = 100_000
AUTO = "auto"  # As `n_estimators`, until a search has chosen a number.


class Range(NamedTuple):
    """The values that an option accepts, in words and as a test."""

    text: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def integer(low: int, high: int = 2**31 - 1) -> Range:
    text = f"an integer ≥ {low}" if high == 2**31 - 1 else f"an integer from {low} to {high}"
    return Range(text, lambda value: _is_number(value, numbers.Integral) and low <= value <= high)


def interval(text: str) -> Range:
    """Finite numbers in an interval written as in mathematics, such as "(0, 1]"."""
    low, high = (float(end) for end in text[1:-1].split(","))
    open_ends = [end for end, bracket in ((low, text[0]), (high, text[-1])) if bracket in "()"]
    return Range(f"a number in {text}", lambda v: _is_number(v) and low <= v <= high and v not in open_ends)


def one_of(*choices: str) -> Range:
    return Range(" or ".join(map(repr, choices)), lambda value: isinstance(value, str) and value in choices)


def instance(text: str, *kinds: Any) -> Range:
    return Range(text, lambda value: isinstance(value, kinds))


def check_argument(name: str, value: Any, values: Range) -> None:
    if not values.accepts(value):
        raise ValueError(f"{name} must be {values.text}, but is {value!r}.")


def _is_size(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and parse_bytes(value) >= LEAST_MEMORY_LIMIT
    except ValueError, TypeError, AttributeError, OverflowError:
        return False


def _is_callbacks(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(callable, value))


def _is_list_of(value: Any, values: Range) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return is_list and len(value) > 0 and all(map(values.accepts, value))


def _is_quantiles(value: Any) -> bool:
    return _OPEN_UNIT.accepts(value) or (_is_list_of(value, _OPEN_UNIT) and bool((np.diff(value) > 0).all()))


def _is_rate(value: Any) -> bool:
    return POSITIVE.accepts(value) or callable(value) or _is_list_of(value, NON_NEGATIVE)


POSITIVE, NON_NEGATIVE = interval("(0, inf)"), interval("[0, inf)")
FRACTION, UNIT, _OPEN_UNIT = interval("(0, 1]"), interval("[0, 1]"), interval("(0, 1)")
FLAG = instance("True or False", bool, np.bool_)
THREADS = Range("an integer other than 0", lambda value: _is_number(value, numbers.Integral) and 0 < abs(value) < 2**31)
PATH = instance("a path", str, os.PathLike)
LIST = Range("a list", lambda value: np.iterable(value) and not isinstance(value, str | Mapping))


class Needs(NamedTuple):
    """The setting without which an option would be ignored."""

    text: str
    holds: Callable[[Options], bool]


def _when(name: str, *values: Any) -> Needs:
    return Needs(f"{name}={' or '.join(map(repr, values))}", lambda options: getattr(options, name) in values)


HIST, EXACT = _when("tree_method", "hist"), _when("tree_method", "exact")
NDCG, RANKING = _when("objective", "rank:ndcg"), _when("objective", "rank:ndcg", "rank:pairwise", "rank:map")
SURVIVAL, VOTING = _when("objective", "survival:aft"), _when("parallelism", "voting")
BUNDLING, TOLERANT = _when("cat_bundling", "aggregate", "adjacent"), _when("pruning", "tolerant")
SORTED = Needs("cat_split='sorted'", lambda options: options.cat_split != "shrunk")
LINE_SEARCH = Needs("line_search=True or an optimizer that implies it", lambda options: options.searches_line)
FIXED_STEP = Needs("optimizer='gradient' and line_search=False", lambda options: not options.searches_line)


def _asks_for_sampling(options: Options) -> bool:
    return options.subsample is not None or options.sampling_method == "gradient_based"


def option(group: str, default: Any, values: Range, doc: str, needs: Needs | None = None) -> Any:
    """Declare an option. One whose default is None also accepts None."""
    return field(default=default, metadata={"group": group, "range": values, "doc": doc, "needs": needs})


OBJECTIVE, TREES, SAMPLING, BINNING, CATEGORIES = "Objective", "Trees", "Sampling", "Binning", "Categorical splits"
SPLITS, OPTIMIZER, STOPPING = "Split scoring", "Optimiser", "Evaluation and stopping"
PARALLELISM, EXECUTION = "Parallel strategy", "Execution"


@dataclass(kw_only=True, repr=False, eq=False)
class Options:
    """The options of one fit. Creating it checks nothing, as scikit-learn requires; `checked` does."""

    # fmt: off
    objective: Any = option(OBJECTIVE, "reg:squarederror", instance("a name or a function", str, Callable),
        "The loss: one of XGBoost's names, or `f(y_true, margin)` that returns each row's gradient and hessian.")
    base_score: Any = option(OBJECTIVE, None, interval("(-inf, inf)"),
        "The prediction before any tree, as a response. None: estimated from the labels.")
    num_class: Any = option(OBJECTIVE, None, integer(2, 10_000),
        "The number of classes. None: the largest label plus one; one output for a custom objective.",
        Needs("objective='multi:softprob' or a function",
              lambda options: callable(options.objective) or options.objective.startswith("multi:")))
    scale_pos_weight: float = option(OBJECTIVE, 1.0, POSITIVE,
        "A factor on the weight of rows labelled 1.", _when("objective", "binary:logistic"))
    softmax_hessian: str = option(OBJECTIVE, "curvature", one_of("curvature", "error"),
        "A class's hessian: 2p(1 - p), or the size of its gradient, as from XGBoost 3.5 on.",
        _when("objective", "multi:softprob", "multi:softmax"))
    huber_slope: float = option(OBJECTIVE, 1.0, POSITIVE,
        "The residual at which the loss turns from quadratic to linear.", _when("objective", "reg:pseudohubererror"))
    huber_hessian: Any = option(OBJECTIVE, None, one_of("exact", "scaled"),
        "The second derivative, as in XGBoost, or one that follows the size of the residuals. "
        "None: see [defaults](defaults.md).", _when("objective", "reg:pseudohubererror"))
    quantile_alpha: Any = option(OBJECTIVE, 0.5, Range("a number in (0, 1), or a rising list of them", _is_quantiles),
        "The quantile to predict, or [several](quantiles.md).", _when("objective", "reg:quantileerror"))
    tweedie_variance_power: float = option(OBJECTIVE, 1.5, interval("[1, 2]"),
        "The Tweedie index: 1 is Poisson, 2 is gamma.", _when("objective", "reg:tweedie"))
    aft_loss_distribution: str = option(OBJECTIVE, "normal", one_of("normal", "logistic", "extreme"),
        "The distribution of the noise in the logarithm of a [survival time](survival.md).", SURVIVAL)
    aft_loss_distribution_scale: float = option(OBJECTIVE, 1.0, POSITIVE, "The scale of that noise.", SURVIVAL)
    label_gain: Any = option(OBJECTIVE, None, LIST,
        "The gain of each relevance label, at least five. None: 2^label - 1.", NDCG)
    ndcg_truncation: int = option(OBJECTIVE, 100, integer(1),
        "The number of top rows in the ideal DCG that normalises a query.", NDCG)
    use_dcg: bool = option(OBJECTIVE, False, FLAG, "Optimise DCG: do not normalise queries.", NDCG)
    distance_weight: bool = option(OBJECTIVE, False, FLAG,
        "Divide each pair's weight by 0.01 plus the distance between its scores.", RANKING)
    normalize_lambdas: bool = option(OBJECTIVE, False, FLAG,
        "Scale each query's gradients to the logarithm of their total.", RANKING)

    n_estimators: Any = option(TREES, 100,
        Range("an integer ≥ 1, or 'auto'", lambda value: integer(1).accepts(value) or one_of(AUTO).accepts(value)),
        "The number of rounds; each adds one tree per output. "
        "'auto' [chooses it](defaults.md#the-best-model-in-one-call) and the learning rate on held-out rows.")
    defaults: Any = option(TREES, None, one_of("auto", "plain"),
        "Choose the options that are None [from the data](defaults.md), or take XGBoost's. "
        "None: 'auto', but 'plain' for the exact method and for gain='first_order'.",
        Needs("tree_method='hist' and gain='newton'",
              lambda options: options.defaults != "auto" or options.allows_automatic_defaults))
    learning_rate: Any = option(TREES, None, Range("a number in (0, inf), or a function or a list of rates", _is_rate),
        "The factor on each tree's leaves, or `f(round)` that gives it, from round 0 on. "
        "None: see [defaults](defaults.md).", FIXED_STEP)
    num_parallel_tree: int = option(TREES, 1, integer(1, 100_000),
        "The trees that a round averages for each output, each from its own draws: a [forest](forests.md).",
        Needs("optimizer='gradient', and no line_search, dropout_rate, random_start or compress_ensemble",
              lambda options: not (options.searches_line or options.dropout_rate or options.random_start
                                   or options.compress_ensemble)))
    tree_method: str = option(TREES, "hist", one_of("hist", "exact"),
        "Search binned histograms, or every distinct value of data that fits in memory.")
    grow_policy: Any = option(TREES, None, one_of("depthwise", "lossguide"),
        "Split level by level, or always the leaf that gains most. None: see [defaults](defaults.md).")
    max_depth: Any = option(TREES, None, integer(0),
        "The most splits from root to leaf; 0 is no limit. None: see [defaults](defaults.md).")
    max_leaves: Any = option(TREES, None, integer(0),
        "The most leaves in a tree; 0 is no limit. None: see [defaults](defaults.md).")
    min_child_weight: Any = option(TREES, None, NON_NEGATIVE,
        "The least sum of hessians in a leaf. None: see [defaults](defaults.md).")
    min_child_samples: Any = option(TREES, None, integer(0),
        "The fewest rows in a leaf. None: see [defaults](defaults.md).")
    gamma: float = option(TREES, 0.0, NON_NEGATIVE, "The least gain for which a split is kept.")
    reg_lambda: Any = option(TREES, None, NON_NEGATIVE,
        "The L2 penalty on leaf values. None: see [defaults](defaults.md).")
    reg_alpha: float = option(TREES, 0.0, NON_NEGATIVE, "The L1 penalty on leaf values.")
    split_shrinkage: Any = option(TREES, None, NON_NEGATIVE,
        "How much to shorten the steps of splits that barely stand out from noise; 0 is off. "
        "None: see [defaults](defaults.md).", _when("gain", "newton"))
    max_delta_step: Any = option(TREES, None, NON_NEGATIVE,
        "Clip leaf values before the learning rate, in the gain too; 0 is off. None: see [defaults](defaults.md).")
    max_tree_output: Any = option(TREES, None, POSITIVE, "Clip leaf values after the learning rate or line search.")
    monotone_constraints: Any = option(TREES, None,
        Range("a list or a dict", lambda value: np.iterable(value)),
        "1 (rising), -1 (falling) or 0 for each column, or a dict of them by column name or index.")
    interaction_constraints: Any = option(TREES, None, Range("a list of lists", lambda value: np.iterable(value)),
        "Groups of columns, by name or index. The splits on a path from the root stay within one group.")
    allow_empty_trees: bool = option(TREES, True, FLAG,
        "A round that finds no split takes one step for all rows, with a warning at the end. False raises.", HIST)
    default_direction: str = option(TREES, "learn", one_of("learn", "left", "right"),
        "Where missing values go.", EXACT)
    opt_dense_col: float = option(TREES, 1.0, UNIT,
        "In columns at least this dense, missing values go left without a search.", EXACT)

    subsample: Any = option(SAMPLING, None, FRACTION,
        "The share of the rows that a round learns from. None: 1, but less on [large data](defaults.md).")
    sampling_method: Any = option(SAMPLING, None, one_of("uniform", "gradient_based"),
        "Give all rows the same chance, or favour large gradients and weight rows to make up for it. "
        "None: 'uniform' if `subsample` is given; see [defaults](defaults.md).",
        Needs(HIST.text, lambda options: HIST.holds(options) or options.sampling_method == "uniform"))
    subsample_freq: Any = option(SAMPLING, None, integer(1),
        "The number of rounds that share one sample. None: 1 if it is uniform; see [defaults](defaults.md).",
        Needs("tree_method='hist', and subsample or sampling_method='gradient_based'", lambda options:
              options.subsample_freq == 1 or (HIST.holds(options) and _asks_for_sampling(options))))
    colsample_bytree: float = option(SAMPLING, 1.0, FRACTION, "The share of columns that a tree may use.")
    colsample_bylevel: float = option(SAMPLING, 1.0, FRACTION, "The share of the tree's columns that a level may use.")
    colsample_bynode: Any = option(SAMPLING, None, FRACTION,
        "The share of the level's columns that a node may use. None: see [defaults](defaults.md).",
        Needs(HIST.text, lambda options: HIST.holds(options) or options.colsample_bynode == 1))
    feature_weights: Any = option(SAMPLING, None,
        Range("a list or a dict", lambda value: np.iterable(value) and not isinstance(value, str)),
        "Each column's odds in those three draws, or a dict of them by name or index, where others have 1. "
        "A column of weight 0 is never used.")
    max_thresholds: Any = option(SAMPLING, None, integer(0),
        "The most thresholds that a node tries in a numeric column, drawn at random; 0 tries all, and 1 gives "
        "extremely randomised trees. None: see [defaults](defaults.md).", HIST)
    random_state: Any = option(SAMPLING, None, integer(0, 2**63 - 1), "The seed of every random draw. None: 0.")

    max_bin: int = option(BINNING, 256, integer(2, 65_535),
        "The most bins in a numeric column. At 256, one of them is kept for missing values.", HIST)
    missing: float = option(BINNING, math.nan, Range("a number", _is_number), "A value that means missing, beside NaN.")
    missing_labels: str = option(BINNING, "error", one_of("error", "drop"),
        "Refuse rows whose label is NaN or null, or leave them out while reading, in evaluation sets and scores too. "
        "A row with some of several targets then serves those.")
    feature_names: Any = option(BINNING, None, LIST, "A name for each column of an array.")
    categorical_features: Any = option(BINNING, None, LIST,
        "Names or indices of numeric columns that hold categories. String and category columns always do.")
    max_categories: int = option(BINNING, 16_384, integer(1, 65_534),
        "The most levels kept for a column; rarer ones are treated as unseen.")

    cat_split: Any = option(CATEGORIES, None, one_of("shrunk", "sorted"),
        "Allow for the noise in each category's mean, or sort by the means as they are, as FastTree does. "
        "None: 'sorted' if any of its options is given, else 'shrunk'.")
    max_cat_threshold: Any = option(CATEGORIES, None, integer(1),
        "The most categories that one split sends right. None: 64.", SORTED)
    max_cat_to_onehot: Any = option(CATEGORIES, None, integer(1),
        "Columns with fewer levels than this are split one level against the rest. None: 4.", SORTED)
    max_cat_groups: Any = option(CATEGORIES, None, integer(1),
        "Try about this many splits, evenly spaced by rows, of the ordered categories. None: 64.",
        Needs("cat_split='sorted' and cat_bundling='none'",
              lambda options: SORTED.holds(options) and not BUNDLING.holds(options)))
    cat_bias: Any = option(CATEGORIES, None, NON_NEGATIVE,
        "Added to each category's hessian when ordering them, which draws rare ones to the middle. None: 0.", SORTED)
    cat_bundling: Any = option(CATEGORIES, None, one_of("none", "aggregate", "adjacent"),
        "Move small categories one by one, all as one, or in runs of neighbouring codes. None: 'none'.", SORTED)
    min_cat_samples: int = option(CATEGORIES, 100, integer(0),
        "A category with fewer rows in the node is small.", BUNDLING)
    min_cat_fraction: float = option(CATEGORIES, 0.001, UNIT,
        "A category with a lower share of the node's rows is small.", BUNDLING)

    gain: str = option(SPLITS, "newton", one_of("newton", "first_order"),
        "Score splits by hessians, or by row weights as FastTree does. Leaves take Newton steps either way.", HIST)
    entropy_coefficient: float = option(SPLITS, 0.0, UNIT, "A bonus for splits that divide the rows evenly.", HIST)
    feature_first_use_penalty: float = option(SPLITS, 0.0, NON_NEGATIVE,
        "Taken from the gain of a column that no split has used yet.", HIST)
    feature_reuse_penalty: float = option(SPLITS, 0.0, NON_NEGATIVE,
        "Times ln(uses + 1), taken from the gain of a column that has been used.", HIST)
    softmax_temperature: float = option(SPLITS, 0.0, NON_NEGATIVE,
        "Draw each split's column with odds exp(gain / temperature); 0 takes the best.", HIST)
    gain_confidence_level: float = option(SPLITS, 0.0, interval("[0, 1)"),
        "Keep only splits whose gain is significant at this level.", HIST)
    filter_zero_gradients: bool = option(SPLITS, False, FLAG,
        "Leave rows whose gradient is exactly zero out of sums and counts.", HIST)

    optimizer: str = option(OPTIMIZER, "gradient", one_of("gradient", "accelerated", "conjugate"),
        "Plain, Nesterov or Polak-Ribière descent. The last two imply line search.")
    line_search: bool = option(OPTIMIZER, False, FLAG,
        "Choose each round's step by the training loss, in place of the learning rate.")
    line_search_steps: int = option(OPTIMIZER, 0, integer(0), "Golden-section steps after bracketing.", LINE_SEARCH)
    min_step_size: float = option(OPTIMIZER, 0.0, NON_NEGATIVE, "The least step that line search returns.", LINE_SEARCH)
    smoothing: float = option(OPTIMIZER, 0.0, UNIT, "Blend each leaf with its ancestors; 1 makes trees constant.")
    dropout_rate: float = option(OPTIMIZER, 0.0, UNIT,
        "DART: the chance that an earlier round is left out while a new one is fitted.", _when("optimizer", "gradient"))
    random_start: bool = option(OPTIMIZER, False, FLAG,
        "Add noise from [0, 10) to the margins that the first round sees, to break ties in ranking.")

    eval_metric: Any = option(STOPPING, None,
        instance("a name, a function or a list of them", str, Callable, list, tuple),
        "What to measure on `eval_set`; the last one decides stopping. None: the objective's own loss.")
    early_stopping_rounds: Any = option(STOPPING, None, integer(1),
        "Stop after this many rounds without a better value on the last evaluation set.")
    early_stopping_min_delta: float = option(STOPPING, 0.0, NON_NEGATIVE,
        "A value counts as better only if it beats the best by more than this.",
        Needs("early_stopping_rounds, and no stopping_rule",
              lambda options: bool(options.early_stopping_rounds) and options.stopping_rule is None))
    stopping_rule: Any = option(STOPPING, None,
        Range("a stopping rule, such as daskboost.Tolerant()", lambda value: hasattr(type(value), "needs_training")),
        "One of FastTree's rules, such as `daskboost.GeneralityLoss()`.")
    pruning: Any = option(STOPPING, None, one_of("best", "tolerant"),
        "After training, drop the rounds past the best validation value, or past the first that comes near it.")
    pruning_window: int = option(STOPPING, 5, integer(1), "The rounds over which the metric is averaged.", TOLERANT)
    pruning_threshold: float = option(STOPPING, 0.004, NON_NEGATIVE,
        "How near to the best average is near enough, as a fraction.", TOLERANT)
    keep_last_ensemble: bool = option(STOPPING, False, FLAG, "Keep and predict with all rounds, past the best one.")
    compress_ensemble: bool = option(STOPPING, False, FLAG,
        "After training, reweight the trees by a lasso and drop those it does not need.",
        _when("keep_last_ensemble", False))
    max_compressed_trees: Any = option(STOPPING, None, integer(1),
        "The most trees per output that compression keeps.", _when("compress_ensemble", True))

    parallelism: str = option(PARALLELISM, "data", one_of("data", "feature", "voting"),
        "Workers exchange whole histograms, best splits of their own columns, or votes and then a few histograms.",
        HIST)
    top_k: int = option(PARALLELISM, 20, integer(1), "The columns nominated and elected for each node.", VOTING)
    n_voters: Any = option(PARALLELISM, None, integer(1, 1024),
        "The number of row ranges that vote. None: the number of workers at the start.", VOTING)

    runner: str = option(EXECUTION, "auto", one_of("auto", "threads", "worker", "resident", "graph"),
        "Where steps run: in this process, on one worker, on all workers by direct calls, or as Dask tasks.", HIST)
    client: Any = option(EXECUTION, None, Range("a distributed.Client", lambda value: hasattr(value, "scheduler_info")),
        "The cluster to use. None: the active client, if any.")
    n_jobs: Any = option(EXECUTION, None,
        THREADS,
        "Threads in each process. None or -1: a worker's own threads, one inside a task, else every core, "
        "up to OMP_NUM_THREADS. -2 is one fewer, and so on. A small [budget](out-of-core.md#the-budget) allows fewer.")
    memory_limit: Any = option(EXECUTION, None, Range("a size such as '2GB', or bytes, from 100 kB", _is_size),
        "What training may hold in each process. None: a share of the worker's or the machine's limit.")
    cache_dir: Any = option(EXECUTION, None, PATH,
        "Where rows past the limit are paged. "
        "None: the worker's local directory or a temporary one, if it is not in RAM.", HIST)
    histogram_pool_size: Any = option(EXECUTION, None, integer(2),
        "The most node histograms kept for subtraction. None: what the memory limit allows.", HIST)
    checkpoint_dir: Any = option(EXECUTION, None, PATH, "Save progress here, and resume from what is here.")
    storage_options: Any = option(EXECUTION, None, Range("a dict", lambda value: True),  # `locate` checks it, unseen.
        "Passed to fsspec for a `checkpoint_dir` or `init_model` that is a URL. It is never saved or shown.")
    worker_timeout: float = option(EXECUTION, 120.0, POSITIVE,
        "Seconds to wait for a silent worker, or for any worker when none is left.")
    callbacks: Any = option(EXECUTION, None, Range("a list of functions", _is_callbacks),
        "Each is called as `f(progress)` after every round; returning True stops training.")
    verbose: Any = option(EXECUTION, None, Range("True, False or an integer ≥ 0", lambda value:
        FLAG.accepts(value) or integer(0).accepts(value)),
        "None: a progress bar on long, interactive fits. False: silence. True or n: log metrics every n rounds.")
    # fmt: on

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """Read keyword arguments, refusing unknown names, bad values and settings that would be ignored."""
        declared = {declaration.name: declaration for declaration in fields(cls)}
        if unknown := [name for name in given if name not in declared]:
            raise unknown_options(unknown, declared)
        for name, value in given.items():
            if not (value is None and declared[name].default is None):
                check_argument(name, value, declared[name].metadata["range"])
        options = cls(**{name: v.item() if isinstance(v, np.generic) else v for name, v in given.items()})
        for name, value in given.items():
            needs = declared[name].metadata["needs"]
            if needs and not is_default(name, value) and not needs.holds(options):
                raise ValueError(f"{name}={value!r} would be ignored: it needs {needs.text}.")
        options._check_combinations()
        return options

    def _check_combinations(self) -> None:
        if self.max_leaves == 1:
            raise ValueError("max_leaves must be at least 2, or 0 for no limit, but is 1.")
        if self.n_estimators == AUTO and self.schedules_rate:
            raise ValueError("n_estimators='auto' needs one learning_rate for all rounds. Give a number for either.")
        if self.smoothing and self.monotone_constraints is not None:
            raise ValueError("smoothing could break monotone_constraints. Use one or the other.")
        if self.tree_method == "exact":
            for name, unusable in [
                ("max_leaves", self.max_leaves),
                ("grow_policy", self.grow_policy == "lossguide"),
                ("max_depth", self.max_depth == 0),
            ]:
                if unusable:
                    raise ValueError(
                        f"{name}={getattr(self, name)!r} needs tree_method='hist': "
                        "the exact method grows level by level, to a positive max_depth."
                    )
        if self.histogram_pool_size and (self.max_leaves or 0) > 2 and self.histogram_pool_size >= self.max_leaves:
            raise ValueError(
                f"histogram_pool_size must be below max_leaves ({self.max_leaves}), but is {self.histogram_pool_size}."
            )

    def learning_options(self, n_columns: int) -> dict[str, Any]:
        """Return the options that shape the model, as JSON values. Those that the schema records are left out."""
        # Only an election that leaves some columns out gives another model than data-parallel training.
        elects = self.parallelism == "voting" and self.top_k < n_columns and self.n_voters != 1
        return {
            option.name: _plain(getattr(self, option.name))
            for option in fields(self)
            if option.name
            not in ("missing", "missing_labels", "feature_names", "categorical_features", "max_categories")
            and option.metadata["group"] != EXECUTION
            and (elects or option.metadata["group"] != PARALLELISM)
            and (option.metadata["needs"] is None or option.metadata["needs"].holds(self))
        }

    def for_driver(self) -> Self:
        """Return these options without those that only the caller acts on, which may not survive pickling."""
        return replace(
            self,
            client=None,
            callbacks=None,
            stopping_rule=None,
            eval_metric=None,
            checkpoint_dir=None,
            storage_options=None,
        )

    @property
    def allows_automatic_defaults(self) -> bool:
        return self.tree_method == "hist" and self.gain == "newton"

    @property
    def searches_line(self) -> bool:
        return self.line_search or self.optimizer != "gradient"

    @property
    def schedules_rate(self) -> bool:
        return self.learning_rate is not None and not _is_number(self.learning_rate)

    @property
    def seed(self) -> int:
        return self.random_state or 0


class ResolvedOptions(Options):
    """Options whose defaults have been chosen for one fit's data. Boosting and growth take only these.

    The options below are never None. Constraints are lists by column index, or None if there are none.
    """

    n_estimators: int
    learning_rate: Any  # A number, or a list with one for each round, those of an initial model first.
    grow_policy: str
    max_depth: int
    max_leaves: int
    min_child_weight: float
    min_child_samples: int
    reg_lambda: float
    split_shrinkage: float
    max_delta_step: float
    subsample: float
    sampling_method: str
    subsample_freq: int
    colsample_bynode: float
    cat_split: str

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        if unset := [name for name in ResolvedOptions.__annotations__ if getattr(self, name) is None]:
            raise TypeError(f"These options have not been resolved: {', '.join(unset)}.")

    def for_search(self, n_columns: int) -> dict[str, Any]:
        """Return the few arguments from which a worker rebuilds the options that its split search reads."""
        resolved = {name: getattr(self, name) for name in ResolvedOptions.__annotations__}
        learning = self.learning_options(n_columns)
        del learning["monotone_constraints"]  # A search's criteria hold them.
        given = {name: value for name, value in learning.items() if not is_default(name, value)}
        return resolved | given | {"learning_rate": 1.0}  # No search reads it, and a schedule is long.


def _plain(value: Any) -> Any:
    """Return a number as the same JSON whatever its type, and a function or a rule as its name."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(float(value)) if -(2**53) < float(value) < 2**53 and value % 1 == 0 else np.asarray(value).item()
    if is_dataclass(value):
        return {"name": type(value).__name__} | {name: _plain(item) for name, item in vars(value).items()}
    if np.iterable(value):
        return [_plain(item) for item in value]
    return getattr(value, "__name__", type(value).__name__)


def is_default(name: str, value: Any) -> bool:
    default = getattr(Options, name)
    return value is default or (np.isscalar(value) and (value == default or (value != value and default != default)))


def shows_options[Function: Callable](function: Function) -> Function:
    """List every option in place of `**options`, in the signature and the docstring that `help` and notebooks show."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    listed = [inspect.Parameter(o.name, inspect.Parameter.KEYWORD_ONLY, default=o.default) for o in fields(Options)]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *listed])
    entries = (f"{o.name} : {o.metadata['range'].text}\n    {describe_option(o)}\n" for o in fields(Options))
    function.__doc__ = f"{function.__doc__}\nOther Parameters\n----------------\n{''.join(entries)}"
    return function


def describe_option(option: Field) -> str:
    needs = option.metadata["needs"]
    return option.metadata["doc"] + (f" Needs {needs.text}." if needs else "")
