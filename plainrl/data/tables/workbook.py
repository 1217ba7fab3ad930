"""The cells of an xlsx file's sheets, with errors such as #REF! as text."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from plainrl.errors import optional_package, require

ERROR_CELL = re.compile(rb"""<((?:\w+:)?c) ([^<>]*\bt=["']e["'][^<>]*)(?<!/)>(.*?)</\1>""", re.DOTALL)


def read_sheets(path: Path, only: str | None) -> dict[str, list[list[Any]]]:
    # Called directly, since pandas.read_excel visits every cell in Python, which doubles the time.
    calamine = optional_package("python_calamine", "python-calamine")
    with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
        titles = book.sheet_names
        require(
            only is None or only in titles, f"{path} has no sheet {only}; give --sheet one of: {', '.join(titles)}."
        )
        wanted = [only] if only else titles
        sheets = {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in wanted}
    with zipfile.ZipFile(path) as archive:
        for title, member in sheet_members(archive).items():
            for row, column, error in error_cells(archive, member) if title in sheets else ():
                sheets[title][row][column] = error  # calamine gives these as empty cells.
    return sheets


def sheet_members(archive: zipfile.ZipFile) -> dict[str, str]:
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    members = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        target = next(targets[value] for key, value in sheet.attrib.items() if key.endswith("}id"))
        members[sheet.attrib["name"]] = target[1:] if target.startswith("/") else f"xl/{target}"
    return members


def error_cells(archive: zipfile.ZipFile, member: str) -> Iterator[tuple[int, int, str]]:
    """The row and column, from 0, and the text of each cell that holds an error."""
    with archive.open(member) as file:
        tail = b""
        while part := file.read(2**22):
            text, tail = tail + part, part[-20_000:]  # Longer than any cell with its formula.
            for _, attributes, content in ERROR_CELL.findall(text) if b'"e"' in text or b"'e'" in text else ():
                if place := re.search(rb"""\br=["']([A-Z]+)(\d+)""", attributes):
                    column = sum((letter - 64) * 26**power for power, letter in enumerate(place[1][::-1]))
                    error = re.search(rb"v>(#[^<]*)<", content)
                    yield int(place[2]) - 1, column - 1, error[1].decode() if error else "#VALUE!"
