"""What the columns of a DataFrame hold, and whether their text stands for numbers, dates or categories.

A chunk is reduced to a bounded `Profile` of each column, profiles are merged, and the type is decided from the result.
The merged profile is the same however the rows are divided, so the type is too.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskboost.data.columns.frames import (
    category_order,
    dense,
    factorize,
    is_arrow_text,
    is_categorical_dtype,
    is_plain,
    kinds_in,
)
from daskboost.data.columns.kinds import DURATION, EMPTY, INSTANT, KIND_NAMES, NUMBER, TEXT, ColumnType
from daskboost.data.columns.levels import Level
from daskboost.data.columns.notation import (
    BOUND,
    COMPACT_DATE,
    SPACE,
    WITH_SECONDS,
    as_texts,
    find_notation,
    has_shape,
    is_null_word,
    matches,
    shapes_of,
    split_amounts,
    trimmed,
    values_of,
)

_SAMPLE_SIZE = 256
_MOST_WORDS = 1000  # A column with more distinct words than this is text, whatever else it holds.
_HEAD_ROWS = 4096  # These are looked at first, so that a column of names or identifiers is not read to its end.
# With fewer distinct values of one kind for each other one, the others are not strays. Codes seldom look like dates.
_VALUES_PER_STRAY = {NUMBER: 5, DURATION: 5, INSTANT: 2}
_FEW = 20  # So few distinct values make good categories, whatever they stand for.
_MOST_UNITS = 5
_LEAST_CODES = 3  # So many words like V45 among numbers are not typing errors.


class TextProfile(NamedTuple):
    """The distinct texts of a column. Words are those that look like no number, date or duration."""

    n_rows: int
    words: np.ndarray  # their hashes, up to one more than `_MOST_WORDS`
    hashes: np.ndarray  # the lowest hashes of the other texts, ascending: a sample that the chunks do not affect
    sample: np.ndarray  # the texts that have those hashes
    has_placeholder: bool  # a cell such as "?", which alone makes `read_csv` leave a column as text
    are_words_codes: bool  # whether each word is capitals and then digits

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        if len(column) > _HEAD_ROWS and len((head := cls.of(column.iloc[:_HEAD_ROWS])).words) > _MOST_WORDS:
            return head
        if is_arrow_text(column.dtype):
            texts = trimmed(pc.unique(pa.array(column)).drop_null())
        else:
            texts = as_texts(factorize(column, np.nan, f"Column {column.name!r}").levels)
        is_shaped, is_null = has_shape(texts), is_null_word(texts)
        # `astype(str)` writes the first four for a missing value, so they do not show that the column is numeric.
        placeholders = texts.filter(is_null | matches(texts, r"[-–—*]+"))
        has_placeholder = not matches(placeholders, "nan|NaT|<NA>|None").all()
        words = texts.filter(~is_shaped & ~is_null)
        are_codes, hashes = bool(matches(words, r"[A-Z]+\d[\d.]*").all()), _hash(words.to_numpy(zero_copy_only=False))
        shaped = texts.filter(is_shaped).to_numpy(zero_copy_only=False)
        return cls(int(column.count()), hashes, _hash(shaped), shaped, has_placeholder, are_codes)._bounded()

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        n_rows, words, hashes, sample, has_placeholder, are_codes = zip(*parts, strict=True)
        joined = np.concatenate(words), np.concatenate(hashes), np.concatenate(sample)
        return cls(sum(n_rows), *joined, any(has_placeholder), all(are_codes))._bounded()

    def _bounded(self) -> Self:
        lowest = np.unique(self.hashes, return_index=True)[1][:_SAMPLE_SIZE]
        words = np.unique(self.words)[: _MOST_WORDS + 1].copy()
        return self._replace(words=words, hashes=self.hashes[lowest], sample=self.sample[lowest])

    @property
    def n_shaped(self) -> float:
        """The number of distinct texts that are not words. Beyond the sample's size it is estimated, to about 6%."""
        return len(self.hashes) if len(self.hashes) < _SAMPLE_SIZE else _SAMPLE_SIZE * 2.0**64 / float(self.hashes[-1])

    def decide(self) -> ColumnType:
        """Return the type to read the column as. Reading it then refuses any value that does not fit, by name."""
        if len(self.words) > _MOST_WORDS or self.n_shaped <= len(self.words):
            return ColumnType(TEXT)
        texts = pa.array(self.sample, pa.string())
        shapes = shapes_of(texts)
        kind, count = Counter(shapes.tolist()).most_common(1)[0]
        n_values = self.n_shaped * count / len(texts)
        n_strays = len(self.words) + self.n_shaped - n_values
        if n_values < _VALUES_PER_STRAY[kind] * n_strays:
            return ColumnType(TEXT)
        texts, column = texts.filter(shapes == kind), ColumnType(kind)
        if kind == NUMBER:
            units = Counter(filter(None, split_amounts(texts)[1].to_pylist()))
            if len(units) > _MOST_UNITS:
                return ColumnType(TEXT)
            column = column._replace(unit=units.most_common(1)[0][0] if units else "")
        column = column._replace(notation=find_notation(texts, column))
        is_meant = (
            kind == INSTANT
            or (kind == DURATION and (n_values > _FEW or matches(texts, WITH_SECONDS).all()))
            or (kind == NUMBER and self._are_measurements(texts, column, n_values, n_strays > 0))
        )
        return column if is_meant else ColumnType(TEXT)

    def _are_measurements(self, texts: Any, column: ColumnType, n_values: float, has_strays: bool) -> bool:
        """Return whether numbers measure something, rather than name it as postcodes, versions and sizes do."""
        values, digits, are_many = values_of(texts, column), split_amounts(texts)[0], n_values > _FEW
        if np.isnan(values_of(digits, ColumnType(NUMBER))).mean() > 0.5 and not matches(digits, r"|\d+[.,]\d+").any():
            return False  # Network addresses, section numbers and lists.
        if _are_versions(texts, are_many) or (self.are_words_codes and len(self.words) >= _LEAST_CODES):
            return False
        if has_strays and not are_many and self.n_rows > _FEW * n_values:
            return False  # A short list of choices, such as $5, $10 and "free".
        if are_many and matches(texts, COMPACT_DATE).all():
            return True
        if matches(texts, BOUND).any():
            return are_many
        has_fractions = bool((np.floor(values) < values).any())
        if column.unit.isalpha():
            return are_many and (has_fractions or bool(matches(texts, rf".*\d{SPACE}\D+").any()))
        if column.unit or matches(texts, r"(?i:true|false)").all() or matches(digits, r".*([,'’]|\.\d+\.).*").any():
            return True
        if has_fractions or np.isnan(values).any():
            return are_many or self.has_placeholder or bool(matches(digits, f".*{SPACE}.*").any())
        if matches(digits, r"0\d.*|\d{16,}").any():
            return False
        # What is left is whole numbers. Codes have one width or count upwards, and they are shared by several rows.
        widths, low, high = set(pc.utf8_length(texts).to_pylist()), values.min(), values.max()
        is_spoilt = self.has_placeholder or (has_strays and are_many)
        are_rare = are_many and n_values > self.n_rows / 2
        if len(widths) == 1:
            return is_spoilt and (are_rare or high < 1000 or 1800 <= low <= high <= 2100)
        are_serial = n_values > 0.8 * (high - low)
        is_formatted = bool(matches(digits, f".*{SPACE}.*").any())
        return is_spoilt or is_formatted or (are_many and low < -1) or (are_rare and not are_serial)


def _are_versions(texts: Any, are_many: bool) -> bool:
    """Return whether dotted numbers are versions, as 4.4.2 beside 4.4 shows, or 1.10 beside 1.9 and no 1.09 or 1.75."""
    if not matches(texts, r"\d+(?:\.(?:0|[1-9]\d?)(?:\.\d+)*)?").all():
        return False
    if matches(texts, r"\d+(?:\.\d+){2,}").sum() > are_many:  # One among many is a typing error.
        return True
    has_tenth_release = matches(texts, r"\d+\.10").any() and matches(texts, r"\d+\.[1-9]").any()
    return bool(has_tenth_release and not matches(texts, r"\d+\.[5-9]\d").any())


def _hash(texts: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(texts, categorize=False)


class Profile(NamedTuple):
    """What one column holds in some rows."""

    kinds: frozenset[str]
    is_declared: bool = False  # whether its dtype says that it is categorical
    has_text_dtype: bool = False
    orders: frozenset[tuple[Level, ...]] = frozenset()  # the categories of its ordered dtypes
    text: TextProfile | None = None

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        column = dense(column)
        kinds, is_declared, order = kinds_in(column), is_categorical_dtype(column.dtype), category_order(column)
        has_text_dtype = not kinds and column.dtype != object and pd.api.types.is_string_dtype(column.dtype)
        text = TextProfile.of(column) if TEXT in kinds and not is_declared else None
        return cls(kinds, is_declared, has_text_dtype, frozenset([order] if order else []), text)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        texts = [part.text for part in parts if part.text]
        text = TextProfile.merge(texts) if texts else None
        if text and any(part.kinds and not part.text for part in parts):  # The text must be there by accident.
            text = text._replace(has_placeholder=True)
        return cls(
            frozenset().union(*(part.kinds for part in parts)),
            any(part.is_declared for part in parts),
            any(part.has_text_dtype for part in parts),
            frozenset().union(*(part.orders for part in parts)),
            text,
        )

    def decide(self, is_marked: bool, subject: str) -> tuple[ColumnType, bool]:
        """Return the column's type and whether it is categorical. `is_marked` says that the user named it as such."""
        is_categorical, others = is_marked or self.is_declared, sorted(self.kinds - {TEXT})
        if not self.kinds:
            return ColumnType(EMPTY), is_categorical or self.has_text_dtype
        if is_categorical:
            return ColumnType(min(self.kinds) if len(self.kinds) == 1 else TEXT), True
        if self.text and not (others and not len(self.text.sample) and not len(self.text.words)):
            column = self.text.decide()
            return column, column.kind == TEXT
        if len(others) > 1:
            raise ValueError(
                f"{subject} holds both {KIND_NAMES[others[0]]} and {KIND_NAMES[others[1]]}. Convert it to one of "
                "them, or name it in categorical_features."
            )
        return ColumnType(others[0]), False

    def order(self, subject: str) -> tuple[Level, ...] | None:
        """Return the categories from lowest to highest, if the column is ordered. A chunk may list only some."""
        longest = max(self.orders, key=len, default=None)
        for order in self.orders:
            remaining = iter(longest or ())
            if not all(level in remaining for level in order):
                raise ValueError(
                    f"{subject} has a monotone constraint, but its chunks order their categories differently. "
                    "Give them one dtype with astype(pandas.CategoricalDtype([...], ordered=True))."
                )
        return longest


NUMBERS = Profile(frozenset([NUMBER]))


def profile_frame(frame: pd.DataFrame) -> dict[int, Profile]:
    """Return the profile of each column that is not simply `NUMBERS`."""
    starts_with_value = frame.iloc[:256].notna().to_numpy(bool).any(axis=0)
    doubtful = (j for j, dtype in enumerate(frame.dtypes) if not (is_plain(dtype) and starts_with_value[j]))
    return {j: profile for j in doubtful if (profile := Profile.of(frame.iloc[:, j])) != NUMBERS}
