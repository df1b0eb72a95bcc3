"""The demo's training text."""

import re
from pathlib import Path

import webencodings

from passes.errors import TranspileError

CONTEXT = 32  # bytes in a row
_LARGEST = 256 * 2**20
_SAVE_AS = "Save it as UTF-8 text."


def python_reference() -> bytes:
    """The topics of Python's `help`, without their indentation and rulers."""
    from pydoc_data.topics import topics

    text = "\n".join(dict.fromkeys(topics.values()))
    return re.sub(r"\s+", " ", re.sub(r"[-=*+|~]{3,}", "", text)).encode()


def read_text(path: Path) -> bytes:
    """The file as UTF-8 with Unix line ends. It is in UTF-8, or has UTF-16's byte-order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST + 1)
    except OSError as error:
        raise TranspileError(f"Cannot read {path}: {error.strerror}. Give a text file.") from None
    if len(raw) > _LARGEST:
        raise TranspileError(f"{path} is over {_LARGEST >> 20} MiB. Give the demo a part of it.")
    try:
        decoded, _ = webencodings.decode(raw, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise TranspileError(f"{path} is not valid {error.encoding}. {_SAVE_AS}") from None
    if "\0" in decoded:
        raise TranspileError(
            f"{path} has NUL bytes, so it is binary or in another encoding. {_SAVE_AS}"
        )
    text: bytes = decoded.replace("\r\n", "\n").replace("\r", "\n").strip().encode()
    if len(text) <= CONTEXT:
        raise TranspileError(
            f"{path} has {len(text)} bytes of text, but one training row takes {CONTEXT + 1}. "
            "Give a longer text; 100 kB or more is best."
        )
    return text
