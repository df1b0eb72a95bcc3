"""The demo's training text."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

import click

from passes.errors import TranspileError

CONTEXT = 32  # bytes in a row
_LARGEST = 256 * 2**20
_MARKS = {  # UTF-32's mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def python_reference() -> bytes:
    """The topics of Python's `help`, without their indentation and rulers."""
    from pydoc_data.topics import topics

    text = "\n".join(dict.fromkeys(topics.values()))
    return re.sub(r"\s+", " ", re.sub(r"[-=*+|~]{3,}", "", text)).encode()


def read_text(path: Path) -> bytes:
    """The file as UTF-8 with Unix line ends, however it was saved."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST + 1)
    except OSError as error:
        raise TranspileError(f"Cannot read {path}: {error.strerror}. Give a text file.") from None
    if len(raw) > _LARGEST:
        raise TranspileError(f"{path} is over {_LARGEST >> 20} MiB. Give the demo a part of it.")
    text = _decode(raw, path).replace("\r\n", "\n").replace("\r", "\n").strip().encode()
    if len(text) <= CONTEXT:
        raise TranspileError(
            f"{path} has {len(text)} bytes of text, but one training row takes {CONTEXT + 1}. "
            "Give a longer text; 100 kB or more is best."
        )
    return text


def _decode(raw: bytes, path: Path) -> str:
    marked = next((name for name, marks in _MARKS.items() if raw.startswith(marks)), None)
    if not marked and b"\0" in raw:
        raise TranspileError(
            f"{path} has NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8 text."
        )
    try:
        return raw.decode(marked or "utf-8-sig")
    except UnicodeDecodeError as error:
        if marked:
            raise TranspileError(
                f"{path} is not valid {marked} at byte {error.start}. Save it as UTF-8 text."
            ) from None
        click.echo(f"{path} is not UTF-8 at byte {error.start}; read as Windows-1252.", err=True)
        return raw.decode("cp1252", errors="replace")
