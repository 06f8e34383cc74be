"""Times as people and cameras write them. A date with no zone counts as if it were in UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from drive_leo.errors import DriveLeoError

DAY = 86_400
DATED_NAME = re.compile(
    r"(?<!\d)((?:19|20)?\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_ tT]{0,2}(\d\d)[-_.]?(\d\d)[-_.]?(\d\d)"
)
_DATE = re.compile(r"(\d{1,4})([-/.:])(\d\d?)\2(\d{1,4}),?[ T_]+(\d\d?)(:.*?) ?([AP]M)? ?(UTC|GMT)?")
_WITH_MONTH_NAMES = ("%a %b %d %H:%M:%S GMT%z %Y", "%d %b %Y %H:%M:%S.%f", "%d %b %Y %H:%M:%S")
_UNIX_YEARS = (1e9, 4e9)  # 2001 to 2096
# A comma before exactly three digits could as well mark thousands.
_SECONDS = r"\d+(?:\.\d+|,(?:\d\d?|\d{4,}))?(?:e[+-]?\d+)?"
_CLOCK = r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)"


class Instant(NamedTuple):
    """A Unix time. Unless it is `zoned`, it was read off a clock that may be set to any zone."""

    seconds: float
    zoned: bool


def parse_time(text: str) -> float:
    """Seconds from `83`, `83.5 s`, `1:23` or `0:01:23`."""
    if seconds := re.fullmatch(rf"\+?({_SECONDS})\s*(?:s|secs?|seconds?)?", text, re.IGNORECASE):
        return round(float(seconds[1].replace(",", ".")), 3)
    if clock := re.fullmatch(_CLOCK, text):
        return round(int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", ".")), 3)
    raise DriveLeoError(
        f"the time {text!r} is not clear; write it from the start, as 83, 83.5, 1:23 or 0:01:23."
    )


def unix_seconds(number: float) -> float | None:
    """A Unix time in seconds, from one in seconds, milliseconds, microseconds or nanoseconds."""
    scaled = (number / 1000**power for power in range(4))
    return next((seconds for seconds in scaled if _UNIX_YEARS[0] <= seconds < _UNIX_YEARS[1]), None)


def _instant(moment: datetime) -> Instant:
    return Instant(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), moment.tzinfo is not None)


def parse_date_time(text: str) -> Instant | None:
    """None if the text does not begin with a date."""
    if not (found := _DATE.fullmatch(text.upper())):
        for layout in _WITH_MONTH_NAMES if re.search("[a-z]{2}", text) else ():
            with suppress(ValueError):
                return _instant(datetime.strptime(re.sub(r"-(\w{3})-", r" \1 ", text), layout))
        return None
    year, mark, month, day, hour, rest, half, zone = found.groups()
    hour = int(hour) % 12 + 12 * (half == "PM") if half else hour
    if len(day) == 4:
        year, day = day, year
        if mark != "." and int(month) > 12:
            month, day = day, month
        elif mark != "." and int(day) <= 12 and int(day) != int(month):
            raise DriveLeoError(
                f"the day and month of {text!r} could be either way round; put the year first."
            )
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}{'Z' * bool(zone)}")
    except ValueError:
        raise DriveLeoError(f"the time {text!r} is not clear; write it as 2024-01-05 14:30:00.25.") from None
    return _instant(moment)


def named_time(found: re.Match[str]) -> float | None:
    """The time that a match of `DATED_NAME` stands for, if there is such a time."""
    year, month, day, hour, minute, second = map(int, found.groups())
    try:
        return datetime(year + 2000 * (year < 100), month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except ValueError:
        return None


def date_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6].removesuffix(".000")
