"""The rows of the table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks.problems import BINARY, MULTICLASS, RANKING, agaricus, dense, one_hot, real, sparse, untuned, weighted

# Options are under XGBoost's names; peers.py translates them.
COMMON = {"n_estimators": 100, "learning_rate": 0.1, "reg_lambda": 1.0, "min_child_weight": 1.0}
TREES = {
    "depth6": {"grow_policy": "depthwise", "max_depth": 6, "max_leaves": 0},
    "depth10": {"grow_policy": "depthwise", "max_depth": 10, "max_leaves": 0},
    "leaves255": {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 255},
}
N_FOLDS = 5


@dataclass(frozen=True)
class Workload:
    name: str
    problem: Callable  # From a Source.
    changes: dict = field(default_factory=dict)  # To the options. "eval_metric" scores the held-out rows each round.
    is_cv: bool = False
    cluster: tuple[int, int] | None = None  # Workers, and threads in each.
    n_chunks: int | None = None
    variants: dict = field(default_factory=dict)  # Other ways to run daskboost, held against the same peers.

    @property
    def options(self):
        return COMMON | TREES["depth6"] | self.changes


def _dense(n_rows, n_columns, **keywords):
    return partial(dense, n_rows=n_rows, n_columns=n_columns, **keywords)


def _real(name, objective):
    return partial(real, name=name, objective=objective)


SHAPES = {
    "5kx20": _dense(5_000, 20),
    "100kx28": _dense(100_000, 28),
    "2Mx28": _dense(2_000_000, 28),
    "10Mx28": _dense(10_000_000, 28),
    "200kx200": _dense(200_000, 200),
    "20kx2000": _dense(20_000, 2_000),
}
_DEEP_ROUNDS = {"2Mx28": 40, "10Mx28": 20, "200kx200": 30, "20kx2000": 20}  # A hundred would take minutes a peer.
_ESTIMATOR = {"estimator": {"estimator": True}}
_XGBOOST_HESSIAN = {"XGBoost's hessian": {"softmax_hessian": "error"}}
_CHUNKS = {f"{count:,} chunks": {"n_chunks": count} for count in (4, 2000)}
_RUNNERS = {f"{runner} runner": {"runner": runner} for runner in ("threads", "resident", "graph")}
_DENSE_VARIANTS = {"5kx20": _ESTIMATOR}
_MEDIUM = _dense(300_000, 28)
_AS_IN_LIGHTGBM = {"max_leaves": 31, "reg_lambda": 0.0, "min_child_weight": 1e-3}
_EXACT = {"tree_method": "exact", "n_estimators": 30}

WORKLOADS = [
    *(
        Workload(f"dense-{shape}-{tree}", problem, variants=_DENSE_VARIANTS.get(shape, {}))
        if tree == "depth6"
        else Workload(f"dense-{shape}-{tree}", problem, options | {"n_estimators": _DEEP_ROUNDS.get(shape, 100)})
        for shape, problem in SHAPES.items()
        for tree, options in TREES.items()
    ),
    Workload("dense-400x12-depth6", _dense(400, 12)),
    Workload("unpenalised-31-leaves", _MEDIUM, TREES["leaves255"] | _AS_IN_LIGHTGBM),
    Workload("1024-bins", _MEDIUM, {"max_bin": 1024}),
    Workload("real-3M-flights", _real("flights_3m", BINARY)),
    Workload("real-flights", _real("flights", BINARY)),
    Workload("real-adult", _real("adult", BINARY)),
    Workload("real-insurance-poisson", _real("insurance_counts", "count:poisson")),
    Workload("real-insurance-tweedie", _real("insurance_amounts", "reg:tweedie")),
    Workload("real-letter-26-classes", _real("letter", MULTICLASS), variants=_XGBOOST_HESSIAN),
    Workload("chunks-2Mx28", SHAPES["2Mx28"], variants=_ESTIMATOR | _CHUNKS),
    Workload("regression", _dense(300_000, 28, objective="reg:squarederror")),
    Workload("ranking", _dense(200_000, 50, objective=RANKING)),
    Workload("sparse-words", partial(sparse, n_rows=200_000, n_columns=10_000, draws_per_row=50)),
    Workload("sparse-few-words", partial(sparse, n_rows=20_000, n_columns=2_000, draws_per_row=20)),
    Workload("sparse-one-hot", partial(one_hot, n_rows=200_000, n_variables=20, n_levels=50)),
    Workload("sparse-agaricus", agaricus),
    Workload("weights", partial(weighted, n_rows=300_000, n_columns=28)),
    Workload("sampling-rows", _MEDIUM, {"subsample": 0.5}),
    Workload("sampling-rows-and-columns", _MEDIUM, {"subsample": 0.5, "colsample_bytree": 0.5}),
    Workload("constraints-monotone", _MEDIUM, {"monotone_constraints": (1, 0, -1, 0) * 7}),
    Workload("constraints-interaction", _MEDIUM, {"interaction_constraints": [[*range(18)], [*range(10, 28)]]}),
    Workload("eval-set-auc", _MEDIUM, {"eval_metric": "auc"}),
    Workload("cv", SHAPES["100kx28"], is_cv=True),
    Workload("exact-100kx28", SHAPES["100kx28"], _EXACT),
    Workload("exact-1Mx28", _dense(1_000_000, 28), _EXACT | {"n_estimators": 10}),
    Workload("exact-5kx500", _dense(5_000, 500), _EXACT),
    Workload(
        "exact-sparse", partial(sparse, n_rows=100_000, n_columns=2_000, draws_per_row=20), _EXACT | {"missing": 0}
    ),
    Workload("untuned-normal", partial(untuned, n_rows=700_000, n_columns=13, kind="normal"), {"max_depth": 8}),
    Workload("untuned-holes", partial(untuned, n_rows=150_000, n_columns=65, kind="holes"), {"max_depth": 5}),
    Workload("untuned-flags", partial(untuned, n_rows=120_000, n_columns=150, kind="flags"), {"max_depth": 7}),
    Workload(
        "untuned-ratings-7-classes",
        partial(untuned, n_rows=40_000, n_columns=35, kind="ratings", n_classes=7),
        TREES["leaves255"] | {"max_leaves": 31},
    ),
    Workload("cluster-2x1-100kx28", SHAPES["100kx28"], cluster=(2, 1), n_chunks=4, variants=_RUNNERS),
    Workload("cluster-2x1-2Mx28", SHAPES["2Mx28"], cluster=(2, 1), n_chunks=4, variants=_RUNNERS | _ESTIMATOR),
    Workload("cluster-1x2-2Mx28", SHAPES["2Mx28"], cluster=(1, 2), n_chunks=4),
    Workload("cluster-2x1-2Mx28-2000-chunks", SHAPES["2Mx28"], cluster=(2, 1), n_chunks=2000),
]

# The rows of the manual's table.
HEADLINE = [
    *(f"dense-{shape}-depth6" for shape in ("400x12", "5kx20", "100kx28", "200kx200", "2Mx28", "10Mx28")),
    *("dense-100kx28-leaves255", "dense-2Mx28-depth10", "dense-2Mx28-leaves255"),
    *("regression", "unpenalised-31-leaves", "1024-bins", "sampling-rows-and-columns", "eval-set-auc"),
    *("real-adult", "real-flights", "real-3M-flights", "real-letter-26-classes"),
    *("sparse-agaricus", "sparse-few-words", "sparse-one-hot", "exact-100kx28", "untuned-normal", "untuned-flags"),
    "start-up",
]

# For network.py. Continuous columns fill every bin, which is the hardest case for a link.
_NORMAL = partial(untuned, kind="normal")
_TALL = partial(_NORMAL, n_rows=2_000_000, n_columns=26, n_test=200_000)
_LEAVES63 = TREES["leaves255"] | {"max_leaves": 63}
NETWORK_WORKLOADS = [
    Workload("2Mx26-depth6", _TALL),
    Workload("2Mx26-leaves63", _TALL, _LEAVES63),
    Workload("2Mx26-leaves255", _TALL, TREES["leaves255"]),
    Workload("auc-leaves63", _TALL, _LEAVES63 | {"eval_metric": "auc"}),
    Workload("200kx200-depth6", partial(_NORMAL, n_rows=200_000, n_columns=200)),
    Workload("flights-leaves63", _real("flights_3m", BINARY), _LEAVES63),
    Workload("5-classes-depth6", partial(_TALL, n_classes=5), {"n_estimators": 20}),
]
