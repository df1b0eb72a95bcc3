import pytest

from passes.errors import TranspileError
from transpiler.demo.text import read_text

TEXT = "Le café est prêt, dit-elle.\n“Déjà?” Il était à peine six heures."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "text").write_bytes(f"{TEXT}\n".replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes"),
        (b" \n" * 100, "has 0 bytes"),
        (b"x" * 32, "has 32 bytes"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
        (None, "Cannot read"),
    ],
)
def test_unusable_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(TranspileError, match=message):
        read_text(tmp_path / "text")
