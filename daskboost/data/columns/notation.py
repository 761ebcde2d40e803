"""Numbers, dates and durations that are written as text. Imported on demand, since pandas is slow to load.

Each value is read on its own, so the result never depends on which other rows are in the same chunk. The patterns are
RE2's, and the functions take Arrow string arrays.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskboost.data.columns.kinds import (
    DAY_FIRST,
    DECIMAL_POINT,
    DURATION,
    FLAG_WORDS,
    INSTANT,
    KIND_NAMES,
    NOTATIONS,
    NULL_WORDS,
    NUMBER,
    TEXT,
    ColumnType,
)

# These classes are spelled out, since Unicode's own take milliseconds to compile, and Arrow compiles at every call.
_SPACES = r" \x{a0}\x{2009}\x{202f}"
SPACE = f"[{_SPACES}]"
_CURRENCY = r"[$¢-¥฿₠-\x{20c0}]"
_CURRENCY_WORD = r"Rs\.?|Rp\.?|RM|kr\.?|Fr\.|R |USD|EUR|GBP"  # Other letters before digits make a code, such as E11.9.
_LETTER = r"[A-Za-z°µÀ-ӿ℃℉一-鿿가-힣]"
_GROUP = f"'’{_SPACES}"  # What separates thousands in either notation.
_INFINITY = r"[-+]?(?i:inf|infinity)"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_PLAIN_NUMBER = rf"[-+]?(?:\d+\.?\d*|\.\d+){_EXPONENT}|{_INFINITY}"
BOUND = r"[<>≤≥~≈]=? ?[-+]?[\d.,]+"  # A measurement beyond an instrument's range, which has no one value.
_UNIT = rf"{_CURRENCY}|%|[ck]?m[23]|kr\.|(?:sq |/)?{_LETTER}(?:{_LETTER}|[/²³])*"
_AMOUNT = (
    rf"(?:(?P<sign>[-+−(]){SPACE}?)?"
    rf"(?:(?P<before>[A-Z]{{0,3}}{_CURRENCY}|[A-Z]{{3}}{SPACE}|{_CURRENCY_WORD}){SPACE}*)?(?P<inner>[-−(]?)"
    rf"(?P<digits>[.,]?\d(?:[.,]?\d|[{_GROUP}]\d\d\d)*\.?{_EXPONENT})"
    rf"{SPACE}?(?P<after>{_UNIT})?(?P<end>[-)]?)"
)

_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"(?:1[6-9]|2[0-2])\d\d"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
COMPACT_DATE = rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_CLOCK = r"(?:(?:[T:]|,? +(?:at )?)\d\d?:\d\d.*)?"
_ISO_DATE = rf"\d{{4}}-\d\d-\d\d{_CLOCK}"
_PLAIN_DATE = (  # These have one meaning.
    rf"(?i:\d{{4}}[-/.]{_MONTH}[-/.]{_DAY}{_CLOCK}|{_YEAR}-(?:0[1-9]|1[0-2])|{_MONTH_NAME}[ -]\d{{4}}"
    rf"|{_YEAR}(?:[ /-]{_MONTH_NAME}[ /-]{_DAY}|年{_MONTH}月{_DAY}日){_CLOCK}|{COMPACT_DATE}[T ]\d\d:?\d\d:?\d\dZ?"
    rf"|[a-z]{{3}} {_MONTH_NAME} +{_DAY} \d\d:\d\d:\d\d (?:UTC |GMT |[-+]\d{{4}} )?{_YEAR}"
    rf"|(?:[a-z]+day,? |[a-z]{{3}},? )?(?:{_DAY}(?:st|nd|rd|th|\.)?[ /-]?{_MONTH_NAME}"
    rf"|{_MONTH_NAME}[ /-]{_DAY}(?:st|nd|rd|th)?),?[ /-]?\d{{4}}{_CLOCK})"
)
_DAY_AND_MONTH = rf"(?:{_DAY}[-/.] ?{_MONTH}|{_MONTH}[-/.]{_DAY})"
_SHORT_YEAR_DATE = (  # The century is a guess, and so is the place of the year.
    rf"(?i:(?:{_DAY}/{_DAY}/|[0-3]\d\.[01]\d\.|[0-3]\d-[0-3]\d-|{_DAY}[ /-]{_MONTH_NAME}[ /-]|{_MONTH_NAME} {_DAY}, )"
    rf"\d\d{_CLOCK})"
)
_ODD_DATE = (  # These are evidently dates, so they are refused rather than taken for categories.
    rf"{_YEAR}\. {_MONTH}\. {_DAY}\.?{_CLOCK}|{_DAY} {_DAY} {_YEAR}{_CLOCK}"
    rf"|{_YEAR}-\d\d-\d\d[T _][0-2]\d(?:[-._]?[0-5]\d){{0,2}}|\d\d?:\d\d\S* {_DAY_AND_MONTH}[-/.]{_YEAR}"
)
WITH_SECONDS = r"(?:-?\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_TIME_OF_DAY = r"(?:[01]\d|2[0-3]):[0-5]\d"

# What a value of each kind looks like, whether or not it can be read. The first that matches counts.
_SHAPES = {
    INSTANT: rf"{_PLAIN_DATE}|{_ISO_DATE}|{_DAY_AND_MONTH}[-/.] ?{_YEAR}{_CLOCK}|{_SHORT_YEAR_DATE}|{_ODD_DATE}",
    DURATION: rf"{WITH_SECONDS}|\d\d?:[0-5]\d(?::[0-5]\d)?(?i: ?[ap]m)?",
    NUMBER: rf"{_AMOUNT}|{BOUND}|(?i:true|false)|{_INFINITY}",
}
_ANY_SHAPE = "|".join(_SHAPES.values())
_DATE_REWRITES = (  # What pandas is given in place of these.
    (r"(:\d\d\.\d{6})\d+", r"\1"),  # Nanoseconds would narrow the range of years for all the other values.
    (r"(\d{4}):(\d\d?:)", r"\1 \2"),
    (r"年(\d+)月(\d+)日", r"-\1-\2"),
)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def as_texts(values: Iterable[Any]) -> Any:
    """Return values as text without padding. An exponent keeps a float such as 1.234 from having two meanings."""
    spelled = (f"{value!r}e0" if type(value) is float and "." in repr(value)[-4:-3] else str(value) for value in values)
    return trimmed(pa.array([text.encode(errors="replace") for text in spelled], pa.binary()).cast(pa.string()))


def trimmed(texts: Any) -> Any:
    """Return texts without padding, or the quotes that a spreadsheet or a space after a CSV's comma leaves on them."""
    texts = pc.utf8_trim_whitespace(texts)
    if not any(pc.any(pc.starts_with(texts, mark)).as_py() for mark in "\"'="):
        return texts
    return pc.replace_substring_regex(texts, r"""^(?:=?"([^"]*\d[^"]*)"|'([^']*\d[^']*)'?)$""", r"\1\2")


def matches(texts: Any, pattern: str) -> np.ndarray:
    """Return whether the whole of each text matches."""
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def is_null_word(texts: Any) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(texts), pa.array(NULL_WORDS, texts.type)).to_numpy(zero_copy_only=False)


def has_shape(texts: Any) -> np.ndarray:
    """Return whether each text looks like a number, a date or a duration."""
    is_possible = matches(texts, rf"(?s:.*\d.*)|(?i:true|false)|{_INFINITY}")
    return matches(texts, _ANY_SHAPE) if is_possible.any() else is_possible


def shapes_of(texts: Any) -> np.ndarray:
    """Return the kind of value that each text looks like."""
    return np.select([matches(texts, shape) for shape in _SHAPES.values()], list(_SHAPES), TEXT)


def split_amounts(texts: Any) -> tuple[Any, Any, np.ndarray]:
    """Return each amount's digits, unit and sign. Other text has no digits, and an unclear sign is NaN."""
    parts = pc.extract_regex(texts.cast(pa.string()), f"^{_AMOUNT}$").flatten()
    sign, before, inner, digits, after, end = (part.fill_null("") for part in parts)
    marks = pc.binary_join_element_wise(sign, inner, end, "")
    signs = np.select([matches(marks, r"\+?"), matches(marks, r"[-−]|\(\)")], [1.0, -1.0], np.nan)
    return digits, trimmed(pc.binary_join_element_wise(before, after, "")), signs


def read_texts(texts: Any, column: ColumnType, subject: str) -> np.ndarray:
    """Return the value of each text, in seconds for dates and durations, and NaN for a word that means missing."""
    values = values_of(texts, column)
    unread = texts.filter(np.isnan(values))
    if len(unread := unread.filter(~is_null_word(unread))):
        raise _unreadable(unread[:1], column, subject)
    return values


def values_of(texts: Any, column: ColumnType) -> np.ndarray:
    """Return what `read_texts` does, but with NaN in place of an error for text that has no meaning or two."""
    if column.kind == DURATION:
        return _read_durations(texts)
    if column.notation is not None:
        return _readings(texts, column, [column.notation])[0]
    first, second = _readings(texts, column, NOTATIONS[column.kind or NUMBER])
    return np.where(np.isnan(first), second, np.where(np.isnan(second) | (first == second), first, np.nan))


def find_notation(texts: Any, column: ColumnType) -> str | None:
    """Return the notation in which more of the texts can be read, or None if they do not show one."""
    if column.kind not in NOTATIONS:
        return None
    notations = NOTATIONS[column.kind]
    first, second = (np.isnan(values).sum() for values in _readings(texts, column, notations))
    return None if first == second else notations[int(second < first)]


def _readings(texts: Any, column: ColumnType, notations: Sequence[str]) -> list[np.ndarray]:
    """Return the texts' values in each of the notations, with NaN where one cannot be read."""
    if column.kind == INSTANT:
        plain = _read_dates(texts, is_plain := matches(texts, _PLAIN_DATE))
        if is_plain.all():
            return [plain for _ in notations]
        return [np.fmax(plain, _read_local_dates(texts, notation)) for notation in notations]
    is_plain = matches(texts, _PLAIN_NUMBER) & ~matches(texts, r"[-+]?[1-9]\d?\d?\.\d\d\d")
    plain = _spread(pc.utf8_ltrim(texts.filter(is_plain), "+").cast(pa.float64()).to_numpy(), is_plain)
    has_point = pc.match_substring(texts, ".").to_numpy(zero_copy_only=False)
    readings = [np.where(has_point & (notation != DECIMAL_POINT), np.nan, plain) for notation in notations]
    if not is_plain.all():
        amounts = _read_amounts(texts.filter(~is_plain), column.unit, notations)
        for values, others in zip(readings, amounts, strict=True):
            values[~is_plain] = others
    return readings


def _read_amounts(texts: Any, unit: str, notations: Sequence[str]) -> list[np.ndarray]:
    """Read flags, and numbers that have separators, units or unusual signs, in each of the notations."""
    digits, units, signs = split_amounts(texts)
    has_unit = ~matches(units, "")
    signs[has_unit & ~pc.equal(units, unit).to_numpy(zero_copy_only=False)] = np.nan
    words = pc.index_in(pc.utf8_lower(texts), pa.array(FLAG_WORDS, texts.type)).fill_null(-1).to_numpy()
    flags = np.array([*FLAG_WORDS.values(), np.nan])[words]
    divisors = np.where(has_unit & (unit == "%"), 100, 1)
    return [np.fmax(flags, signs * _read_digits(digits, notation) / divisors) for notation in notations]


def _read_digits(digits: Any, notation: str) -> np.ndarray:
    group, point = ",." if notation == DECIMAL_POINT else ".,"
    separator = f"[{group}{_GROUP}]"
    whole = rf"\d+|[1-9]\d?\d?(?:{separator}\d\d\d)+"
    if notation == DECIMAL_POINT:
        whole += r"|[1-9]\d?(?:,\d\d)+,\d\d\d"  # Lakhs and crores.
    is_valid = matches(digits, rf"(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+){_EXPONENT}")
    plain = pc.replace_substring(pc.replace_substring_regex(digits.filter(is_valid), separator, ""), point, ".")
    return _spread(plain.cast(pa.float64()).to_numpy(), is_valid)


def _read_local_dates(texts: Any, notation: str) -> np.ndarray:
    """Read dates that end in the year. They are put in ISO order first, or pandas would swap day and month at will."""
    first, second, order = (_DAY, _MONTH, r"\3-\2-\1") if notation == DAY_FIRST else (_MONTH, _DAY, r"\3-\1-\2")
    date = rf"({first})[-/.] ?({second})[-/.] ?(\d{{4}})"
    is_valid = matches(texts, date + _CLOCK)
    return _read_dates(pc.replace_substring_regex(texts, f"^{date}", order) if is_valid.any() else texts, is_valid)


def _read_dates(texts: Any, is_valid: np.ndarray) -> np.ndarray:
    if not is_valid.any():
        return np.full(len(texts), np.nan)
    chosen = texts.filter(is_valid)
    for pattern, replacement in _DATE_REWRITES:
        chosen = pc.replace_substring_regex(chosen, pattern, replacement)
    stamps = pd.to_datetime(chosen.to_numpy(zero_copy_only=False), format="mixed", errors="coerce", utc=True)
    return _spread(seconds(pa.array(stamps)), is_valid)


def _read_durations(texts: Any) -> np.ndarray:
    whole = pc.replace_substring_regex(texts, f"^{_TIME_OF_DAY}$", r"\0:00")
    is_valid = matches(whole, WITH_SECONDS)
    spans = pd.to_timedelta(whole.filter(is_valid).to_numpy(zero_copy_only=False), errors="coerce")
    return _spread(seconds(pa.array(spans)), is_valid)


def _spread(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return an array with `values` in the valid places, and NaN in the others."""
    spread = np.full(len(is_valid), np.nan)
    spread[is_valid] = values
    return spread


def seconds(array: Any) -> np.ndarray:
    """Return Arrow times in seconds. Whole seconds and the fraction are converted apart, so all units agree."""
    per_second = _TICKS_PER_SECOND[array.type.unit]
    whole, ticks = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
    return np.where(array.is_null().to_numpy(zero_copy_only=False), np.nan, whole + ticks / per_second)


def _unreadable(text: Any, column: ColumnType, subject: str) -> ValueError:
    """Return the error for `text`, an array of one value that cannot be read."""
    kind, value = column.kind or NUMBER, text[0].as_py()
    readings = _readings(text, column, NOTATIONS[kind]) if kind in NOTATIONS else []
    if np.isnan(readings).all():
        has_short_year = kind == INSTANT and matches(text, _SHORT_YEAR_DATE)[0]
        cause = "whose year has only two digits" if has_short_year else "which cannot be read as such"
    elif column.notation is not None:
        cause = f"although its values in training were written like {column.notation}"
    else:
        cause = "which has one meaning if they are written like {} and another if like {}".format(*NOTATIONS[kind])
    must, tools = {
        NUMBER: ("be numeric", "pandas.to_numeric, or read_csv's decimal=, thousands= and na_values="),
        INSTANT: ("hold dates", "pandas.to_datetime(column, format=...)"),
        DURATION: ("hold durations", "pandas.to_timedelta"),
    }[kind]
    return ValueError(
        f"{subject} must {must}, but holds the text {value!r}, {cause}. Correct that value, or convert the column to "
        f"{KIND_NAMES[kind]} with {tools}. If it holds categories, name it in categorical_features when you train."
    )
