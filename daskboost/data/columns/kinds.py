"""What each column held in training, which is what it must hold from then on."""

from collections.abc import Mapping
from typing import NamedTuple

from daskboost.data.columns.levels import Level

NUMBER, INSTANT, DURATION, TEXT = "number", "instant", "duration", "text"
EMPTY = "empty"  # The column had no values, so the model cannot have used it.
CODE = "code"  # The column holds XGBoost's category codes, and the file did not say what they stand for.

KIND_NAMES = {
    NUMBER: "numbers",
    INSTANT: "dates",
    DURATION: "durations",
    TEXT: "text",
    EMPTY: "no values",
    CODE: "category codes",
}

# What programs and spreadsheets write in a cell that has no value. A dash is not here, since it also stands for zero.
NULL_WORDS = frozenset(
    {"", "?", ".", "na", "n/a", "n.a.", "n.a", "nan", "nat", "<na>", "none", "null", "\\n"}
    | {"#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"}
)
FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}

# How numbers and dates are written, where there are two ways. Each is named by an example.
DECIMAL_POINT, DECIMAL_COMMA, DAY_FIRST, MONTH_FIRST = "1,234.5", "1.234,5", "31/12/1999", "12/31/1999"
NOTATIONS = {NUMBER: (DECIMAL_POINT, DECIMAL_COMMA), INSTANT: (DAY_FIRST, MONTH_FIRST)}


class ColumnType(NamedTuple):
    """The kind of a column's values, and what is needed to turn them into numbers."""

    kind: str | None  # None if it was not recorded, as in a file of release 0.1.0
    notation: str | None = None  # how training's text was written, if that text showed it
    unit: str = ""  # what stood beside the numbers in training's text, such as "$"
    order: tuple[Level, ...] | None = None  # an ordered column's categories, if it is read as their ranks


class ColumnTypes(NamedTuple):
    """The types of all columns. Only the unusual ones are listed, since there may be millions of columns."""

    usual: ColumnType
    others: Mapping[int, ColumnType]

    def of(self, column: int) -> ColumnType:
        return self.others.get(column, self.usual)


UNRECORDED = ColumnTypes(ColumnType(None), {})


def other_kind(subject: str, expected: str, found: str, example: object) -> ValueError:
    """Return the error for a column that holds another kind of value than it did in training."""
    return ValueError(
        f"{subject} held {KIND_NAMES[expected]} in training, but now holds {KIND_NAMES[found]} such as {example!r}. "
        f"Convert it to {KIND_NAMES[expected]}, or train on the column as it is now."
    )
