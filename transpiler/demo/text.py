"""The demo's training text."""

import logging
import re
from pathlib import Path

import click

from passes.errors import TranspileError

CONTEXT = 32  # bytes in a row
_LARGEST = 256 * 2**20
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # the last takes any bytes, so none is guessed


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
    from bs4.dammit import UnicodeDammit  # slow to import

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of an empty text
    decoded = UnicodeDammit(raw, user_encodings=_ENCODINGS)
    declared, used = decoded.detector.sniffed_encoding or "utf-8", decoded.original_encoding
    if declared == "utf-8" and b"\0" in raw:
        raise TranspileError(
            f"{path} has NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8 text."
        )
    if declared not in ("utf-8", used):
        raise TranspileError(f"{path} is not valid {declared}. Save it as UTF-8 text.")
    if used != declared:
        click.echo(f"{path} is not UTF-8; read as {used}.", err=True)
    return decoded.unicode_markup or ""
