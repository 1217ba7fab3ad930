"""Clocks as people write them: dates with the day or the month first, and times of day that pass midnight."""

import re
import warnings

import numpy as np
import pandas as pd

DAY = 86_400
NO_DATE = pd.Timestamp("1900-01-01", tz="UTC")  # Times of day are put on this day, by which they are known again.
ZONES = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4, "BST": 1}
ZONES |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
FORMS = ("ISO8601", "%d %b %Y %I:%M:%S %p", "%d %b %Y %H:%M:%S", "mixed")  # The last reads any, but slowly.
ZONE = r" (?:[A-Z]{2,3}T|UTC)$"
DATE = r"\d{4}-\d\d-\d\d|\d\d?([/.-]\d\d?[/.-]|[- /][a-z]{3,9}[- /])(\d\d|\d{4})"
TIME_OF_DAY = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
DAY_AND_MONTH = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4})"


def readings(text: pd.Series) -> np.ndarray:
    """Seconds [rows, 2], with the month first and with the day first. NaN where that gives no date."""
    text = text.str.upper().str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if text.str.contains("(?:GMT|UTC)[+-]").any():  # pandas would read GMT+2 as two hours behind.
        text = text.str.replace(r"(GMT|UTC)([+-])(\d)(:\d\d)?$", r"\1\g<2>0\3\4", regex=True)
        text = text.str.replace(r"(GMT|UTC)([+-]\d\d)$", r"\1\2:00", regex=True)
        text = text.str.replace(r" ?(GMT|UTC)([+-])", r"\2", regex=True)
    zone = text.str.replace(".* ", "", regex=True).map(ZONES)  # Any other counts as UTC.
    offset = 3600 * zone.astype(float).fillna(0).to_numpy()[:, None]
    text = text.str.replace(ZONE, "", regex=True)
    text = text.str.replace(r"^(\d\d?)[- /]([A-Z]{3,9})[- /](\d\d)( |,|$)", r"\1 \2 ~\3\4", regex=True)
    text = text.str.replace(r"^(\d\d?:\d\d\.\d+)$", r"00:\1", regex=True)  # Minutes and seconds.
    text = text.str.replace(r"^(\d\d?:\d\d)", rf"{NO_DATE.date()} \1", regex=True)
    text = text.str.replace(r"^(\d\d?[/.]\d\d?[/.])(\d\d)( |,|$)", r"\1~\2\3", regex=True).str.replace("~", "20")
    if not text.str.match(DAY_AND_MONTH).any():
        return np.repeat(seconds(text)[:, None], 2, axis=1) - offset
    orders = r"\3-\1-\2", r"\3-\2-\1"
    return np.stack([seconds(text.str.replace(DAY_AND_MONTH, order, regex=True)) for order in orders], axis=1) - offset


def kind_of_times(stamp: str) -> str:
    """Clocks can be compared only if they are of one kind."""
    zone = re.search(ZONE, stamp.upper())
    if zone and zone[0].strip() not in (*ZONES, "UTC", "GMT"):
        return f"times in the unknown zone{zone[0]}"
    has_offset = re.search(r":\d\d\S* ?(gmt|utc)?[+-]\d", stamp)
    is_local = re.search(f"{TIME_OF_DAY}$", stamp) or re.fullmatch(DATE, stamp)
    return "local times" if is_local and not has_offset else "a time zone or Unix times"


def seconds(text: pd.Series) -> np.ndarray:
    text = text.where(text.str.contains(r"\d{4}") & ~text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)-"))
    found = np.full(len(text), np.nan)
    for form in FORMS:
        left = np.isnan(found) & text.notna().to_numpy()
        if left.any():
            with warnings.catch_warnings(action="ignore"):
                dates = pd.to_datetime(text[left], format=form, utc=True, errors="coerce")
            found[left] = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return found


def one_reading(both: np.ndarray, follows: np.ndarray) -> np.ndarray | None:
    """The reading that fits every row, else the one with shorter gaps. None if they order an episode differently."""
    unread = (~np.isfinite(both)).sum(0)
    choice = unread.argmin()
    if unread[0] == unread[1] and not np.array_equal(both[:, 0], both[:, 1], equal_nan=True):
        gaps = np.nan_to_num(np.diff(np.where(np.isfinite(both), both, np.nan), axis=0))
        if (np.sign(gaps[:, 0]) != np.sign(gaps[:, 1]))[follows].any():
            return None
        choice = np.abs(gaps).sum(0).argmin()
    return past_midnight(both[:, choice].copy())


def past_midnight(clock: np.ndarray) -> np.ndarray:
    """A time of day that jumps by over 20 hours has passed midnight."""
    undated = np.flatnonzero((clock >= NO_DATE.timestamp()) & (clock < NO_DATE.timestamp() + DAY))
    gap = np.diff(clock[undated])
    clock[undated[1:]] -= DAY * np.cumsum(np.sign(gap) * (np.abs(gap) > 20 * 3600))
    return clock
