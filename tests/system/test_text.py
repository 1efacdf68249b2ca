import gzip

import pytest

from erl.errors import InputError
from erl.system import text
from erl.system.text import NamedEncoding, printable, read_text

WESTERN = "question,answer\nWho wrote \u201cFaust\u201d?,Goethe\nWhere is São Paulo?,Brésil\n"


def read(tmp_path, content, name="file.txt"):
    (tmp_path / name).write_bytes(content)
    return read_text(tmp_path / name)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_encoding_and_line_end_gives_the_same_text(tmp_path, encoding, line_end):
    assert read(tmp_path, WESTERN.replace("\n", line_end).encode(encoding)) == WESTERN


@pytest.mark.parametrize(
    ("words", "encoding"),
    [("Столица России?,Москва\nСамая длинная река?,Волга\n", "cp1251"), ("日本の首都はどこですか,東京\n", "cp932")],  # noqa: RUF001
)
def test_other_scripts_are_read_and_the_guess_is_reported(tmp_path, caplog, words, encoding):
    assert read(tmp_path, words.encode(encoding)) == words
    assert f"Read as {encoding}" in caplog.text


def test_a_character_across_two_blocks_is_still_utf8(tmp_path):
    long = "a" * (text._BLOCK - 1) + "é"
    assert read(tmp_path, long.encode()) == long


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_file_may_leave_ascii_far_down(tmp_path, encoding):
    long = "plain,words\n" * 200_000 + WESTERN
    assert read(tmp_path, long.encode(encoding)) == long


@pytest.mark.parametrize(
    "words", ["BMI,âge\n", "MZ,x\n", "1+AGE-2,+AOk-\n", "\x1b[31mred\n", "a,b\n\x1a", '<meta charset="latin1">é', ""]
)
def test_utf8_is_not_taken_for_something_that_it_resembles(tmp_path, caplog, words):
    assert read(tmp_path, words.encode()) == words
    assert not caplog.text


def test_a_few_lines_in_another_script_are_not_outvoted_by_english(tmp_path):
    words = "What is the capital of the country?,London\n" * 50 + "Самая длинная река России?,Волга\n"
    assert read(tmp_path, words.encode("cp1251")) == words


@pytest.mark.parametrize("words", ["Fee?,9 €", "It\u2019s?,x", "Café?,thé", "Angle?,90°", "Größe?,Bär"])
def test_a_few_letters_are_read_where_the_likely_encodings_agree(tmp_path, words):
    assert read(tmp_path, words.encode("cp1252")) == words


@pytest.mark.parametrize(
    ("words", "encoding"),
    [("Town?,Tromsø", "cp1252"), ("City?,Łódź", "cp1250"), ("Hangi şehir büyük?,İstanbul", "cp1254")],
)
def test_a_mere_guess_is_refused_until_the_encoding_is_named(tmp_path, words, encoding):
    (path := tmp_path / "a.csv").write_bytes(words.encode(encoding))
    with pytest.raises(InputError, match=r"only a guess.* UTF-8, or name its encoding in env\.encoding"):
        read_text(path, NamedEncoding("env.encoding", None))
    assert read_text(path, NamedEncoding("env.encoding", encoding)) == words
    with pytest.raises(InputError, match="'windows' is no encoding"):
        read_text(path, NamedEncoding("env.encoding", "windows"))
    path.write_text(words, encoding="utf-8")
    assert read_text(path, NamedEncoding("env.encoding", encoding)) == words


def test_a_named_encoding_holds_when_only_the_last_byte_shows_it(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("Where?,café".encode("cp1252"))
    assert read_text(path, NamedEncoding("env.encoding", "cp1252")) == "Where?,café"
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path, "Where?,café".encode()[:-1])


@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_file_that_mixes_encodings_is_refused(tmp_path, repeats):
    with pytest.raises(InputError, match="mixes encodings"):
        read(tmp_path, WESTERN.encode() * repeats + "café,thé\n".encode("cp1252"))


def test_binary_and_missing_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path, bytes(range(256)) * 4)
    with pytest.raises(InputError, match="No such file"):
        read_text(tmp_path / "absent")


def test_the_size_limit_applies_to_what_a_file_unpacks_to(tmp_path):
    with pytest.raises(InputError, match="more than 16 MiB"):
        read(tmp_path, gzip.compress(b"a" * (17 << 20), 1), "file.gz")


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\n") == "a\\x1b[2J\n"
