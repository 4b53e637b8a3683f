"""Read the number or date in a cell, however it is spelled, or refuse it if it is ambiguous."""

import contextlib
import math
import re
import unicodedata
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

MISSING = {
    "",
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "nat",
    "null",
    "none",
    "\\n",
    "<na>",
}
AMOUNT = re.compile(
    r"(?P<sign>[-+(]?) ?(?P<before>[A-Z]{0,2}[$€£¥₹₩₽₺]|[A-Z]{3} )? ?(?P<inner>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>[eE][-+]?\d+)? ?"
    r"(?P<after>[^\s\d()+-]{0,8}) ?(?P<end>[-)]?)"
)
# With each decimal mark: plain digits, or groups of three (in India, two) between any other
# separator.
DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}' ])(\d{{2,3}}\2)*\d{{3}})(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
LIKE_A_DATE = re.compile(
    r"([a-z]+,? )?(\d{4}([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4\d{4}"
    r"|\d\d?/\d\d?/\d\d|\d\d([-.])\d\d\5\d\d"
    rf"|\d\d?[a-z.]*[ -]{MONTH},?[ -]\d{{2,4}}|{MONTH} \d\d?[a-z]*,? \d{{4}}"
    r"|\d{4}年\d\d?月\d\d?日)"
    r"([ t,]+\d\d?:[\d:.+ -]+[a-z]{0,4})?",
    re.IGNORECASE,
)


class Ambiguous(ValueError):
    """The message follows the file's name, and says which flag settles it."""


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def readings(cell: str) -> tuple[dict[str, float], str]:
    """The cell's value under each decimal mark that fits it, and its unit."""
    found = AMOUNT.fullmatch(
        unicodedata.normalize("NFKC", cell).translate({0x2212: "-", 0x2013: "-", 0x2019: "'"})
    )
    if not found or ("(" in found[0]) != (found["end"] == ")"):
        return {}, ""
    values = {}
    sign = -1 if {"-", "("} & {found["sign"], found["inner"], found["end"]} else 1
    for mark, pattern in DIGITS.items():
        if pattern.fullmatch(found["digits"]):
            plain = re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(mark, ".")
            if math.isfinite(value := float(plain + (found["power"] or ""))):
                values[mark] = sign * value
    return values, f"{found['before'] or ''}{found['after']}".strip().casefold()


@dataclass
class Spelling:
    """How one file writes its values. `decimal` is None if nothing tells."""

    decimal: str | None = None
    date_formats: tuple[str, ...] = ()

    @classmethod
    def of(cls, cells: Iterable[str], delimiter: str, args: Namespace) -> "Spelling":
        """`cells` are some from its columns of numbers.

        One such as 0,5 tells what 1,250 means there.
        """
        shown = {next(iter(values)) for values, _ in map(readings, cells) if len(values) == 1}
        mark = shown.pop() if len(shown) == 1 else "." if delimiter == "," and not shown else None
        return cls(args.decimal or mark, tuple(args.date_format or ()))

    def number(self, cell: str) -> tuple[float | None, str]:
        values, unit = readings(cell)
        if self.decimal in values or len(set(values.values())) < 2:
            return values.get(self.decimal or "", next(iter(values.values()), None)), unit
        raise Ambiguous(
            f"{cell!r} may be {values['.']:g} or {values[',']:g}. Give --decimal . or --decimal ,"
        )

    def date(self, cell: str) -> datetime | None:
        """As written: a time zone is not applied."""
        for form in self.date_formats:
            with contextlib.suppress(ValueError, re.error):
                return datetime.strptime(cell, form).replace(tzinfo=None)
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(cell.removesuffix("Z")).replace(tzinfo=None)
        if LIKE_A_DATE.fullmatch(cell):
            raise Ambiguous(
                f"{cell!r} looks like a date, but is not ISO 8601. Give its form, such as "
                "--date_format %d/%m/%Y, or give --kinds COLUMN=category in training."
            )
        return None
