"""Feature-parallel and voting-parallel training in one process."""

from dataclasses import dataclass

import numpy as np
import pytest

import daskboost
from daskboost.growth.parallel.feature import share_of
from daskboost.runners.threads import ThreadRunner
from daskboost.shards.step import Rank, StepContext
from tests.boosting.support import VARIANTS, fit, variant
from tests.reference import PLAIN, Learner, coarse_table

ELECTION = {"parallelism": "voting", "n_voters": 3, "top_k": 2}


@pytest.mark.parametrize("name", VARIANTS)
def test_feature_parallel_and_a_full_election_give_the_data_parallel_model(name):
    X, y, options = variant(name)
    expected = fit(X, y, **options).to_bytes()
    assert fit(X, y, **options, parallelism="feature").to_bytes() == expected
    assert fit(X, y, **options, parallelism="voting", n_voters=3, top_k=X.shape[1]).to_bytes() == expected


@pytest.mark.parametrize("name", VARIANTS)
def test_an_election_depends_on_the_voters_alone(name):
    X, y, options = variant(name)
    expected = fit(X, y, **options, **ELECTION, n_jobs=1).to_bytes()
    for execution in [{"runner": "graph", "n_jobs": 2}, {"histogram_pool_size": 2}, {"memory_limit": "100kB"}]:
        assert fit(X, y, **options, **ELECTION, **execution).to_bytes() == expected


@pytest.mark.parametrize("name", VARIANTS)
def test_feature_parallel_survives_repeated_steps_lost_caches_and_changing_participants(name, monkeypatch):
    X, y, options = variant(name)
    expected = fit(X, y, **options).to_bytes()
    rng, caches, n_processes = np.random.default_rng(0), [{} for _ in range(12)], [3]

    def run(runner, step):
        row_ranges = sorted(row_range for row_range in runner.store.shards if row_range.data_set == step.data_set)
        if step.scope != "all":
            return step.run(StepContext(runner.store, row_ranges, runner.context.journal, {}, 1))
        if rng.random() < 0.2:
            n_processes[0] = int(rng.choice([2, 3, 12]))
        results = []
        for process in rng.permutation(n_processes[0]).tolist():
            runner.store.caches = caches[process]
            for _ in range(rng.choice([1, 2], p=[0.8, 0.2])):
                if rng.random() < 0.1:
                    runner.store.caches.clear()
                result = step.run(
                    StepContext(runner.store, row_ranges, runner.context.journal, {}, 1, Rank(process, n_processes[0]))
                )
            results.append(result)
        return step.merge(results)

    monkeypatch.setattr(ThreadRunner, "run", run)
    assert fit(X, y, **options, parallelism="feature").to_bytes() == expected


@pytest.mark.parametrize("name", VARIANTS)
def test_voting_survives_repeated_steps_and_lost_caches(name, monkeypatch):
    X, y, options = variant(name)
    expected = fit(X, y, **options, **ELECTION).to_bytes()
    rng, run_once = np.random.default_rng(0), ThreadRunner.run

    def run(runner, step):
        if rng.random() < 0.3:
            run_once(runner, step)
        if rng.random() < 0.3:
            runner.store.caches.pop(int(rng.integers(3)), None)
        return run_once(runner, step)

    monkeypatch.setattr(ThreadRunner, "run", run)
    assert fit(X, y, **options, **ELECTION).to_bytes() == expected


@pytest.mark.parametrize("name", ["plain", "sparse", "categories"])
def test_feature_parallel_trains_out_of_core_and_as_a_graph(name):
    X, y, options = variant(name)
    expected = fit(X, y, **options).to_bytes()
    assert fit(X, y, **options, parallelism="feature", memory_limit="100kB").to_bytes() == expected
    assert fit(X, y, **options, parallelism="feature", runner="graph").to_bytes() == expected


@dataclass
class VotingLearner(Learner):
    """The last column of X says which voter has each row."""

    n_voters: int = 1
    top_k: int = 1

    def best_split(self, X, g, h):
        X, voters = X[:, :-1], X[:, -1]
        local = Learner(
            min_child_samples=self.min_child_samples // self.n_voters,
            min_child_weight=self.min_child_weight / self.n_voters,
        )
        worth = np.zeros(X.shape[1])
        for rows in (voters == voter for voter in np.unique(voters)):
            gains = np.array([(local.best_split(x[rows, None], g[rows], h[rows]) or [0])[0] for x in X.T])
            nominated = np.argsort(-gains, kind="stable")[: self.top_k]
            worth[nominated] = np.maximum(worth[nominated], gains[nominated] * rows.sum())
        return super().best_split(X[:, np.sort(np.argsort(-worth, kind="stable")[: self.top_k])], g, h)


@pytest.mark.parametrize(("n_voters", "top_k", "min_child_samples"), [(2, 1, 20), (4, 2, 30), (3, 3, 25)])
def test_voting_matches_an_independent_pv_tree(n_voters, top_k, min_child_samples):
    X, y = coarse_table(1, n_rows=600, n_columns=8)
    options = PLAIN | {"max_depth": 3, "min_child_samples": min_child_samples, "n_voters": n_voters, "top_k": top_k}
    model = daskboost.train(X, y, **options, parallelism="voting", n_estimators=3, base_score=0)
    expected = VotingLearner(**options).margins(np.c_[X, np.arange(600) * n_voters // 600], y, 3)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)
    assert np.abs(expected - Learner(max_depth=3, min_child_samples=min_child_samples).margins(X, y, 3)).max() > 0.01


def test_a_column_that_no_voter_can_split_takes_a_spare_place():
    X = np.c_[np.repeat([0.0, 1.0], 50), np.zeros((100, 3))]
    model = fit(X, X[:, 0], n_estimators=1, parallelism="voting", n_voters=2, top_k=1)
    assert model.rounds[0].trees[0].nodes["count"].tolist() == [100, 50, 50]


def test_there_may_be_more_voters_than_rows():
    X, y = coarse_table(0, n_rows=12)
    assert fit(X, y, parallelism="voting", n_voters=40, top_k=5).to_bytes() == fit(X, y).to_bytes()


def test_one_voter_gives_the_data_parallel_model():
    X, y = coarse_table(0)
    assert fit(X, y, parallelism="voting", n_voters=1, top_k=1).to_bytes() == fit(X, y).to_bytes()


@pytest.mark.parametrize("n_processes", [1, 3, 4, 500])
def test_processes_share_the_columns_evenly_and_exactly_once(n_processes):
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(3, 256, 400)])
    columns = np.arange(0, 400, 2)
    shares = [share_of(columns, offsets, Rank(process, n_processes)) for process in range(n_processes)]
    np.testing.assert_array_equal(np.concatenate(shares), columns)
    assert max(map(len, shares)) <= 1.2 * len(columns) / n_processes + 2
