"""Binned rows: what the data layer hands to training."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# In every column code 0 means missing. Numeric values take codes 1, 2, ... in ascending order.
# In a categorical column code 1 is any level that the schema does not list, and level i has code i + 2.
MISSING_CODE, UNLISTED_CODE, FIRST_LEVEL_CODE = 0, 1, 2

MAX_BLOCK_ROWS = 2**18  # Only a single longer query makes a longer block.


class BinLayout(NamedTuple):
    """Where each column's codes lie in a histogram: code c of column j is bin ``offsets[j] + c``."""

    offsets: np.ndarray  # int64 (n_columns + 1,)
    is_categorical: np.ndarray  # bool (n_columns,)
    absent_codes: np.ndarray  # int64 (n_columns,): the code of zero, which an absent sparse entry stands for


class SparseCodes(NamedTuple):
    """Codes in CSR form. No entry holds its column's absent code."""

    starts: np.ndarray  # int64 (n_rows + 1,), from 0
    bins: np.ndarray  # uint32 (n_entries,): offset plus code, ascending within a row


@dataclass(frozen=True)
class Block:
    """Consecutive rows, ending on a query boundary. Arrays are C-contiguous and never written to."""

    first_row: int
    codes: np.ndarray | SparseCodes  # dense: uint8 or uint16 (n_rows, n_columns), the same in all blocks of a dataset
    labels: np.ndarray  # float64 (n_rows,)
    weights: np.ndarray | None  # float64 (n_rows,)
    base_margin: np.ndarray | None  # float64 (n_outputs, n_rows)
    query_starts: np.ndarray | None  # int64 (n_queries + 1,), from 0 to n_rows

    @property
    def n_rows(self) -> int:
        return len(self.labels)
