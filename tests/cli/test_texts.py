import csv
import json

import pytest

from sparsecl_kernels.cli.texts import read_texts

TEXTS = ['"Quoted" at its start', "commas, and; semicolons, too", "naïve 電影 review", "plain words here"]
WANTED = [(text,) for text in TEXTS]


def table(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]
)
@pytest.mark.parametrize("above", [[], [["Reviews of May"], []], [["Reviews", "", ""]]])
def test_tables_as_spreadsheets_save_them(tmp_path, name, delimiter, above):
    rows = [[f"r{at}", text, at % 2] for at, text in enumerate([*TEXTS, "two\nlines", TEXTS[0], ""])]
    path = table(
        tmp_path / name, [*above, ["id", "Review ", "label"], *rows, ["", "", ""]], delimiter=delimiter
    )
    assert read_texts(path) == [*WANTED, ("two\nlines",)]
    assert read_texts(path, ["review", "id"])[1] == (TEXTS[1], "r1")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(TEXTS)),
        ("a.tsv", "sentence\tlabel\n" + "".join(f"{text} \t1\n" for text in TEXTS)),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "body": text}) for text in [*TEXTS, None])),
        ("a.jsonl", "\n\n".join(map(json.dumps, TEXTS))),
        ("a.json", json.dumps([{"text": text, "note": text * 2} for text in TEXTS], indent=1)),
    ],
)
def test_other_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name) == WANTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "naïve".encode("cp1252"), "UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), "UTF-8"),
        ("a.txt", b" \n", "no text"),
        ("a.csv", b"text\n", "no text"),
        ("a.csv", b"x,y\n1,2\n", "no column of text"),
        ("a.csv", b"question,answer\nwhy so,just because\n", r"\(question, answer\).*--column"),
        ("a.csv", b"text,label\ngood,1\nbad, very,0\nfine,1\n", "line 3"),
        ("a.csv", b'text,label\ngood,1\n"open,0\nfine,1\n', "line 3"),
        ("a.jsonl", b'{"text": "a"}\n{text: 1}\n', "line 2"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_texts(tmp_path / name)
