"""Recognising a known level in another spelling. Only text with a digit needs pandas, which is slow to load."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from daskboost.data.columns.kinds import DURATION, FLAG_WORDS, INSTANT, NULL_WORDS, NUMBER, TEXT, ColumnType, other_kind
from daskboost.data.columns.levels import UNSEEN, Level, level_of

_FLAGS = FLAG_WORDS | {"t": 1, "f": 0, "y": 1, "n": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
_DIGIT = re.compile("[0-9]")
_RARE = 10  # A spelling is taken for a typing error if another of the same word is this many times as frequent.

Meaning = tuple[str, Any]  # A kind and a value. A date that cannot be read, or has two readings, keeps its text.


def distinct_levels(counts: Mapping[Level, int], kind: str, is_verbatim: bool) -> list[Level]:
    """Return the levels that need a code of their own, in the order given. `Respellings` maps the others to them.

    Equal values keep their shortest spelling. Unless `is_verbatim`, blanks and rare respellings are dropped too.
    """
    levels = list(counts)
    keys = list(map(str, levels)) if kind == TEXT and is_verbatim else _identities(levels, kind)
    totals = {_shortest(group): sum(map(counts.__getitem__, group)) for group in _grouped(levels, keys)}
    if kind != TEXT or is_verbatim:
        return list(totals)
    dropped: set[Level] = {level for level in totals if isinstance(level, str) and level.isspace()}
    for group in _grouped(totals, map(_folded, totals)):
        if len(group) > 1:
            usual, *others = sorted(group, key=totals.__getitem__, reverse=True)
            if _folded(usual) in FLAG_WORDS or totals[usual] >= _RARE * max(totals[others[0]], 1):
                dropped.update(others)
    return [level for level in totals if level not in dropped]


def _grouped(levels: Iterable[Level], keys: Iterable[Hashable]) -> Iterable[list[Level]]:
    groups: dict[Hashable, list[Level]] = {}
    for key, level in zip(keys, levels, strict=True):
        groups.setdefault(key, []).append(level)
    return groups.values()


def _shortest(spellings: list[Level]) -> Level:
    return spellings[0] if len(spellings) == 1 else min(spellings, key=lambda level: (len(ascii(level)), ascii(level)))


class Respellings:
    """The levels of one column, indexed by their values and by what they evidently mean."""

    def __init__(self, levels: Sequence[Level], kind: str) -> None:
        self._kind, self._example = kind, levels[0]
        self._notation = _date_notation(levels)
        self._are_flags = all(word in _FLAGS or word in NULL_WORDS for word in map(_folded, levels))
        meanings = self._meanings(levels)
        self._by_identity = _index(_identities(levels, kind))
        self._by_meaning = _index(meanings)
        self._kinds = {kind for kind, value in meanings if value not in NULL_WORDS}
        self._has_unread_dates = any(kind == INSTANT and isinstance(value, str) for kind, value in meanings)

    def find(self, levels: Sequence[Level], is_text: bool, subject: str) -> list[float]:
        """Return the position of the one known level that each of `levels` stands for, else `UNSEEN`; NaN is missing.

        `is_text` says that they arrived as text. A level that could never have been among the known ones is refused.
        """
        are_words = is_text and self._kinds == {TEXT}
        meanings = [(TEXT, _folded(level)) for level in levels] if are_words else self._meanings(levels)
        positions: list[float] = []
        for level, identity, meaning in zip(levels, _identities(levels, self._kind), meanings, strict=True):
            position: float | None = self._by_identity.get(identity, self._by_meaning.get(meaning))
            if position is None and meaning[1] in NULL_WORDS:
                position = math.nan
            elif position is None and not (are_words and self._kind == TEXT):
                self._check_new(level, meaning, is_text, subject)
            positions.append(UNSEEN if position is None else position)
        return positions

    def _check_new(self, level: Level, meaning: Meaning, is_text: bool, subject: str) -> None:
        """Refuse an unknown level that is of another kind than the known ones, or a date that might be one of them."""
        kind, value = meaning
        if kind not in self._kinds and self._kinds and not (is_text and self._kind == TEXT):
            if is_text or kind != self._kind:
                raise other_kind(subject, self._kind, TEXT if is_text else kind, level)
        elif kind == INSTANT and INSTANT in self._kinds:
            is_unread = isinstance(value, str) and not self._has_unread_dates
            if is_unread or (self._has_unread_dates and not is_text):
                raise ValueError(
                    f"{subject} held categories such as {self._example!r} in training, and it is not clear which of "
                    f"them {level!r} is. Write the dates as in training, or convert both with pandas.to_datetime."
                )

    def _meanings(self, levels: Sequence[Level]) -> list[Meaning]:
        meanings = [(kind, _rounded(value)) for kind, value in _read(levels, self._notation)]
        if self._are_flags:
            return [(NUMBER, _FLAGS[value]) if value in _FLAGS else (kind, value) for kind, value in meanings]
        return meanings


def _index(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    """Map each key to its position. A key that several levels share maps to `UNSEEN`."""
    counts = Counter(listed := list(keys))
    return {key: position if counts[key] == 1 else UNSEEN for position, key in enumerate(listed)}


def _identities(levels: Sequence[Level], kind: str) -> Sequence[Hashable]:
    """Return keys that are equal for equal values: padded text, and dates or numbers in any zone, scale or width."""
    if kind == TEXT:
        return [unicodedata.normalize("NFC", str(level).strip()) for level in levels]
    return [(found, _widened(value) if found == NUMBER else value) for found, value in _read(levels, None)]


def _with_digits(levels: Sequence[Level]) -> list[int]:
    """Return the places of the texts that may spell a number, a date or a duration."""
    return [place for place, level in enumerate(levels) if isinstance(level, str) and _DIGIT.search(level)]


def _date_notation(levels: Sequence[Level]) -> str | None:
    if not (places := _with_digits(levels)):
        return None
    from daskboost.data.columns.notation import as_texts, find_notation

    return find_notation(as_texts(levels[place] for place in places), ColumnType(INSTANT))


def _read(levels: Sequence[Level], date_notation: str | None) -> list[Meaning]:
    """Return the meaning of each level, reading it as a number, a date or a duration where that is possible."""
    meanings: list[Meaning] = [
        (TEXT, _folded(level)) if isinstance(level, str) else (NUMBER, level) for level in levels
    ]
    if not (places := _with_digits(levels)):
        return meanings
    from daskboost.data.columns.notation import as_texts, matches, shapes_of, values_of

    texts = as_texts(levels[place] for place in places)
    shapes, values = shapes_of(texts), np.full(len(texts), np.nan)
    for column in (ColumnType(INSTANT, date_notation), ColumnType(DURATION)):
        if (is_chosen := shapes == column.kind).any():
            values[is_chosen] = values_of(texts.filter(is_chosen), column)
    is_number = matches(texts, r"[-+]?\d{1,20}(?:\.\d*(?:[eE][-+]?\d+)?|[eE][-+]\d+)?")
    for place, text, shape, value, is_plain in zip(
        places, texts.to_pylist(), shapes.tolist(), values.tolist(), is_number, strict=True
    ):
        if is_plain:  # Integers are not read as floats, which would merge long identifiers.
            meanings[place] = NUMBER, int(text) if text.lstrip("+-").isdigit() else level_of(float(text))
        elif math.isnan(value):
            meanings[place] = INSTANT if shape == INSTANT else TEXT, _folded(text)
        else:
            meanings[place] = shape, round(value * 1e6)
    return meanings


def _folded(level: Level) -> str:
    """Return text without its case, padding, width, quotes or closing full stop, and an interval without ".0"."""
    text = " ".join(unicodedata.normalize("NFKC", str(level)).casefold().split()).rstrip(".\0")
    text = text[1:-1] if text.startswith('"') and text.endswith('"') and len(text) > 2 else text
    return re.sub(r"\.0(?=[,)\]])", "", text) if text.endswith(("]", ")")) else text


def _rounded(value: Any) -> Any:
    """Round a fraction to float32. One that shows the rounding error of float16 loses that first."""
    if type(value) is not float or abs(value) >= 2**24:
        return value
    is_half = abs(value) < 2**10 and float(np.float16(value)) == value and round(value, 4) != value
    return float(np.float32(str(np.float16(value)) if is_half else value))


def _widened(value: Any) -> Any:
    """Return the decimal fraction that a float32 stands for: 0.1 for 0.10000000149."""
    is_float32 = type(value) is float and abs(value) < 2**24 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_float32 else value
