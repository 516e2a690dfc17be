import pytest

from calibrant.core.encodings import text_encoding
from calibrant.core.errors import InputError
from calibrant.data.corpus import open_corpus
from calibrant.data.formats.conll import read_conll
from calibrant.data.formats.objects import load_json
from calibrant.data.formats.opening import TextFile
from tests.data.reading import rows_of

CZECH = "Příliš žluťoučký kůň"
SAMPLES = {
    "cp1250": CZECH,
    "ISO-8859-2": CZECH,
    "cp852": CZECH,
    "windows-1252": "It’s “fine” at €20",
    "koi8-r": "Очень хороший фильм",
    "cp1253": "Πολύ καλή ταινία",
    "cp1254": "Çok güzel değil",
    "cp932": "この映画はとても面白かったです",
    "big5": "這部電影很好看",
    "mac_roman": "Très bien",
}


@pytest.mark.parametrize(("encoding", "text"), SAMPLES.items())
def test_a_code_page_is_refused_until_it_is_named(save, encoding, text):
    path = save(("text,label\n" + "plain words,neutral\r\n" * 9000 + f"{text},neutral\n").encode(encoding))
    with pytest.raises(InputError, match=r"rows\.csv, line 9002: the byte 0x.. is not UTF-8.*--encoding"):
        rows_of(path)
    with text_encoding(encoding):
        assert rows_of(path).texts[-1] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_named_encoding_leaves_the_runs_unicode_files_as_they_are(save, encoding):
    with text_encoding("cp1250"), text_encoding(None):
        assert rows_of(save(f"text,label\n{CZECH},neutral\n".encode(encoding))).texts == [CZECH]
        assert load_json(save(f'["{CZECH}"]'.encode(encoding), "a.json")) == [CZECH]
        assert load_json(save(f'["{CZECH}"]'.encode("cp1250"), "a.json")) == [CZECH]


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be", "iso-2022-jp"])
def test_encodings_whose_bytes_pass_for_utf8(save, encoding):
    path = save("text,label\nあい,neutral\n".encode(encoding))
    with text_encoding(encoding):
        assert rows_of(path).texts == ["あい"]


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be", "utf-32"])
def test_wide_characters_are_not_read_one_byte_at_a_time(save, encoding):
    with pytest.raises(InputError, match=r"line 1: the byte 0x00.*--encoding"):
        rows_of(save("text,label\nfine,neutral\n".encode(encoding)))


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused_at_once(name):
    with pytest.raises(InputError, match="is unknown"), text_encoding(name):
        pytest.fail("The block ran.")


def test_every_kind_of_text_file_obeys(save):
    path = save("kůň\tO\n".encode("cp1250"), "a.txt")
    for read in (read_conll, load_json, lambda path: list(open_corpus(path).passages())):
        with pytest.raises(InputError, match="--encoding"):
            read(path)
    with text_encoding("cp1250"):
        assert list(open_corpus(path).passages()) == [("kůň\tO\n", True)]
        key = open_corpus(path).identity()
    with text_encoding("cp1252"):
        assert open_corpus(path).identity() != key


@pytest.mark.parametrize("block", [1, 2, 3, 7])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_do_not_depend_on_where_blocks_end(save, monkeypatch, block, encoding):
    monkeypatch.setattr("calibrant.data.formats.opening._BLOCK_BYTES", block)
    lines = ["é😂\r\n", "\r", "a\u2028b\x0c\r\n", "\n", "c\r", "last"]
    assert list(TextFile.at(save("".join(lines).encode(encoding))).lines()) == lines
