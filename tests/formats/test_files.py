"""Decoding the text files that users give Playhead."""

import pytest

from playhead.formats.files import UndecodableTextError, decode_text, guess_code_pages, read_lines

TEXT = "city\nZürich 北京\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_unicode_encoding_reads_the_same(tmp_path, encoding):
    assert decode_text(TEXT.encode(encoding), "file") == TEXT
    path = tmp_path / "file"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert "".join(read_lines(path)) == TEXT


def test_a_byte_order_mark_overrides_a_named_encoding():
    assert decode_text(TEXT.encode("gbk"), "file", "gbk") == TEXT
    assert decode_text(TEXT.encode("utf-8-sig"), "file", "gbk") == TEXT


def test_a_file_that_is_not_unicode_is_refused_with_its_line(tmp_path):
    path = tmp_path / "file"
    path.write_bytes("city\nZürich\n".encode("cp1252"))
    message = "file, line 2 is not UTF-8. Save the file as UTF-8."
    with pytest.raises(UndecodableTextError, match=message):
        list(read_lines(path))
    with pytest.raises(UndecodableTextError, match=message):
        decode_text(path.read_bytes(), "file")


@pytest.mark.parametrize(("text", "encoding"), [("你好", "gb18030"), ("Müller", "cp1252")])
def test_a_code_page_is_guessed_from_one_line_among_many(text, encoding):
    assert guess_code_pages(f"{text}\n".encode(encoding) + b"plain text\n" * 300)[0] == encoding
