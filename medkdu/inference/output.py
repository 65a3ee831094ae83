"""The table that `predict` and `features` give: a row for each scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from medkdu.errors import InputError
from medkdu.files import write_csv
from medkdu.inference.encoding import Reading, flag_summary, require_all, usable, usable_rows
from medkdu.inference.new_scans import Source

NOT_SCORED = "not scored"


@dataclass(frozen=True, eq=False)
class TableWithNotes:
    """What `predict` or `features` returns.

    Attributes:
        table: A row for each scan. An unusable scan's values are NaN.
        notes: What the table's reader should know, a line each.
    """

    table: pd.DataFrame
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join(self.notes)


def require_usable(readings: Sequence[Reading | InputError], skip_bad: bool) -> None:
    """Refuse any unusable scan, or with `skip_bad` a list in which every scan is."""
    if not skip_bad:
        require_all(readings, "Nothing was written. With --skip-bad, their rows are left empty.")
    elif not usable(readings):
        require_all(readings, "Nothing was written, since no scan is usable.")


@dataclass(frozen=True, eq=False)
class ScanTable:
    """The values of some scans, on their way into that table.

    Attributes:
        readings: One for each source.
        kept_names: The headers of each source's kept cells.
        values: A row for each usable scan, in order.
        adapted: Whether the values are those of features that were adapted to their site.
    """

    sources: Sequence[Source]
    readings: Sequence[Reading | InputError]
    kept_names: Sequence[str]
    values: pd.DataFrame
    adapted: bool = False

    def flag_notes(self) -> list[str]:
        """Return a sentence for each flag, which counts and names its scans."""
        flagged = []
        for source, reading in zip(self.sources, self.readings, strict=True):
            flags = reading.flags(self.adapted) if isinstance(reading, Reading) else [NOT_SCORED]
            flagged.append((source.name or "a row without one", flags))
        return list(flag_summary(flagged).values())

    def output(self, notes: Sequence[str], out: Path | None) -> TableWithNotes:
        """Return the table with these notes. With `out`, write it there too, and say so in a last note."""
        table = self._frame()
        if out is None:
            return TableWithNotes(table, list(notes))
        write_csv(out, list(table.columns), self._csv_rows())
        return TableWithNotes(table, [*notes, f"{len(table)} row(s): {out}"])

    def _frame(self) -> pd.DataFrame:
        text_rows = [[source.name, *source.kept] for source in self.sources]
        text = pd.DataFrame(text_rows, columns=["path", *self.kept_names])
        values = self.values.set_axis(usable_rows(self.readings)).reindex(text.index)
        flags = pd.Series([self._flag_cell(reading) for reading in self.readings], name="flag")
        return pd.concat([text, values, flags], axis=1)

    def _csv_rows(self) -> Iterator[list[object]]:
        # NumPy's float32 is written with the fewest digits that give it back, where Python's float would take 17.
        value_rows = iter(self.values.to_numpy())
        empty_row = [""] * len(self.values.columns)
        for source, reading in zip(self.sources, self.readings, strict=True):
            values = next(value_rows) if isinstance(reading, Reading) else empty_row
            cells = ("" if value != value else value for value in values)  # only NaN differs from itself
            yield [source.name, *source.kept, *cells, self._flag_cell(reading)]

    def _flag_cell(self, reading: Reading | InputError) -> str:
        if isinstance(reading, InputError):
            return f"{NOT_SCORED}: {reading}"
        return "; ".join(reading.flags(self.adapted))
