import pytest

from passes.errors import TranspileError
from transpiler.demo.text import read_text

TEXT = "Le café est prêt, dit-elle.\n“Déjà?” Il était à peine six heures."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "text").write_bytes(f"{TEXT}\n".replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, capsys, encoding):
    text = f"{TEXT} 你好 😀"
    (path := tmp_path / "text").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(path) == text.encode()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "x" * 40 + "é",
        "Plain words. " * 40_000 + "Café",
        "½ ¾ ± × ÷ § ¶ © ® ™ € † ‡ ‰ Š Œ Ž š œ ž Ÿ",
        "\x1b[1mé\x1b[0m " * 8 + "in a terminal's log",
        f'<?xml version="1.0" encoding="koi8-r"?>{TEXT}',
    ],
    ids=["one accent", "a late accent", "symbols", "control codes", "a false declaration"],
)
def test_texts_that_mislead_statistical_detectors(tmp_path, capsys, text, encoding):
    (path := tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(path) == text.encode()
    assert ("read as windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


def test_a_byte_that_windows_1252_lacks_leaves_the_letters_whole(tmp_path, capsys):
    text = "Le café est prêt.\x81 Il était à peine six heures."
    (path := tmp_path / "text").write_bytes(text.encode("latin-1"))
    assert read_text(path) == text.encode()
    assert "read as latin-1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes"),
        (b"\xef\xbb\xbf", "has 0 bytes"),
        (b" \n" * 100, "has 0 bytes"),
        (b"x" * 32, "has 32 bytes"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
        (("你好" * 40).encode("utf-16")[:-1], "not valid utf-16"),
        (TEXT.encode("utf-32")[:-1], "not valid utf-32"),
        (bytes(range(256)), "NUL bytes"),
        (None, "Cannot read"),
    ],
)
def test_unusable_files_are_refused(tmp_path, capsys, caplog, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(TranspileError, match=message):
        read_text(tmp_path / "text")
    assert capsys.readouterr().err == caplog.text == ""
