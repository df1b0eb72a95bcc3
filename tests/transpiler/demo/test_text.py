import pytest

from passes.errors import TranspileError
from transpiler.demo.text import read_text

TEXT = "Le café est prêt, dit-elle.\n“Déjà?” Il était à peine six heures."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "text").write_bytes(f"{TEXT}\n".replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, capsys, encoding):
    text = f"{TEXT} 你好 😀"
    (path := tmp_path / "text").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(path) == text.encode()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes"),
        (b"\xef\xbb\xbf", "has 0 bytes"),
        (b" \n" * 100, "has 0 bytes"),
        (b"x" * 32, "has 32 bytes"),
        (("x" * 40).encode("utf-16-le"), "NUL bytes"),
        (TEXT.encode("cp1252"), "not valid utf-8"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
        (("你好" * 40).encode("utf-16")[:-1], "not valid utf-16"),
        (TEXT.encode("utf-32"), "another encoding"),
        (bytes(range(256)), "not valid utf-8"),
        (None, "Cannot read"),
    ],
)
def test_unusable_files_are_refused(tmp_path, capsys, caplog, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(TranspileError, match=message):
        read_text(tmp_path / "text")
    assert capsys.readouterr().err == caplog.text == ""
