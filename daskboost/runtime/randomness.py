"""Random numbers as pure functions of a key, so that no draw depends on who makes it or when."""

import numpy as np

from daskboost.runtime.jit import helper, kernel

# What a draw is for. Each purpose has its own stream.
ROW_SAMPLE, TREE_COLUMNS, LEVEL_COLUMNS, NODE_COLUMNS, SOFTMAX, DROPOUT, RANDOM_START, FOLDS, COMPRESSION = range(9)
NOISE_SAMPLE, THRESHOLDS, CONCORDANCE = 9, 10, 11


@helper
def mix(key: int, value: int) -> np.int64:
    """A new key from a key and an integer, by the SplitMix64 finaliser."""
    state = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ (state >> np.uint64(31)))


@helper
def uniform(key: int, value: int) -> float:
    """A number in [0, 1)."""
    return float(np.int64(np.uint64(mix(key, value)) >> np.uint64(11))) * 2.0**-53


@kernel
def stream(seed: int, purpose: int, round_index: int) -> np.int64:
    """The key of one purpose's draws in one round."""
    return mix(mix(mix(0, seed), purpose), round_index)


@kernel
def _fill_uniform(key: int, first: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = uniform(key, first + i)


def uniforms(key: int, first: int, count: int) -> np.ndarray:
    """The draws of `key` for the integers from `first` on, such as global row indices."""
    out = np.empty(count)
    _fill_uniform(key, first, out)
    return out
