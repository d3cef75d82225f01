"""A spreadsheet's cells as lines of text, so that its table is found as a CSV file's is."""

import csv
import io
import zipfile
from datetime import datetime
from functools import partial
from pathlib import Path

from rtlr._util.checks import check_choice

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SEPARATOR = "\t"


def text_of(path: Path, sheet: str | None, size_limit: int) -> str:
    """A line for each of the sheet's rows."""
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > size_limit:
                raise ValueError(f"it unpacks to more than the limit of {size_limit:,} bytes")
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet_of = partial(book.get_sheet_by_name, load_merged_cells=False)
            filled = [name for name in book.sheet_names if sheet_of(name).height]
            if sheet is None and len(filled) != 1:
                raise ValueError(f"it has cells in the sheets {filled}. Say which with sheet=")
            check_choice("sheet", sheet or filled[0], book.sheet_names)
            rows = sheet_of(sheet or filled[0]).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ValueError(f"it is damaged, locked, or not a workbook ({error})") from None
    first = min((i for row in rows for i, cell in enumerate(row) if cell != ""), default=0)
    text = io.StringIO()
    lines = ([_written(cell) for cell in row[first:]] for row in rows)
    csv.writer(text, delimiter=SEPARATOR, lineterminator="\n").writerows(lines)
    return text.getvalue()


def _written(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return cell.isoformat(" ") if isinstance(cell, datetime) else " ".join(str(cell).splitlines())
