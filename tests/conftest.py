import os
from pathlib import Path

import pandas as pd
import pytest

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"

# The peers' threads would spin while they wait, which makes their fits many times slower beside another busy process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def eager_threads(monkeypatch):
    """Give every thread a shard and a place in the engine, however small the data and the budget."""
    monkeypatch.setattr("daskboost.runtime.memory._BUDGET_PER_THREAD", 1)
    monkeypatch.setattr("daskboost.runners.context._LEAST_SHARD_BYTES", 1)
    monkeypatch.setattr("daskboost.runners.context._LEAST_SPARSE_SHARD_BYTES", 1)
    monkeypatch.setattr("daskboost.growth.engine._WORK_PER_THREAD", 1)


@pytest.fixture
def lockstep(monkeypatch):
    """Keep a driver on a worker from running ahead of the callbacks, so that what they do happens in their round."""
    monkeypatch.setattr("daskboost.runners.cluster.caller._LEAD_ROUND_TRIPS", 0)


@pytest.fixture
def reads_twice(monkeypatch):
    """Keep no raw chunks, as with data that is too large for that, so that binning reads the source again."""
    monkeypatch.setattr("daskboost.data.inputs.keeping.KeptChunks.want", lambda *_: None)


@pytest.fixture(scope="session")
def real_data_dir():
    if not REAL_DATA.is_dir():
        pytest.skip("the real data sets are absent")
    return REAL_DATA


@pytest.fixture(scope="session")
def real_data(real_data_dir):
    """Read one real set by name, as (features, labels)."""

    def read(name):
        frame = pd.read_parquet(real_data_dir / f"{name}.parquet")
        return frame.drop(columns="target"), frame["target"]

    return read
