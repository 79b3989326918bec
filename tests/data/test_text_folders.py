"""A folder of texts for each class, as desktops leave them."""

from contextlib import suppress

import pytest

from cysinga import data


def test_clutter_is_passed_over_and_the_rest_is_read_or_named(tmp_path):
    for name, encoding in ("bad", "utf-8-sig"), ("good", "utf-16"):
        (folder := tmp_path / name).mkdir()
        (folder / "a.TXT").write_text(f"très {name}\n", encoding, newline="\r\n")
        for other in "Thumbs.db", "desktop.ini", "._a.txt", "b.docx":
            (folder / other).write_bytes(b"\0")
    (folder / "c.txt").touch()
    with suppress(OSError):  # Windows has no such names
        (folder / "Icon\r").touch()
    with pytest.warns(data.DataWarning) as caught:
        found = data.load(tmp_path, preprocessing=data.Tokenizer(definition="", max_length=8))
    assert found.train[0].tolist() == ["très bad\n", "très good\n", ""]
    assert [str(it.message).replace(str(tmp_path), "").replace("\\", "/") for it in caught] == [
        "/bad/b.docx: left out, as it is not plain text, and 1 more; save them as .txt",
        "/good/c.txt: it has no text",
    ]
