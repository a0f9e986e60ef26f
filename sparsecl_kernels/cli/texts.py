"""Reads a file of unlabelled texts: plain, CSV, TSV or JSON Lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

Example = tuple[str, ...]  # a text, or a pair of them
Row = tuple[int, list[str]]  # with the number of its line

_USUAL_NAMES = ("text", "sentence")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"', re.S)
_LONGEST_FIELD = (1 << 31) - 1


def read_texts(path: Path, columns: Sequence[str] = ()) -> list[Example]:
    """The distinct examples, in order. The suffix gives the format; a plain file has a text a line."""
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in content:
        raise ValueError(f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = _chosen(path, _table(path, content), columns)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = _chosen(path, _records(path, content), columns)
    elif columns:
        raise ValueError(f"--column needs a .csv, .tsv or .jsonl file; got {path}")
    else:
        rows = [[line] for line in content.split("\n")]
    examples = dict.fromkeys(tuple(text.strip() for text in row) for row in rows)
    if not (found := [example for example in examples if all(example)]):
        raise ValueError(f"{path} holds no text")
    return found


def _chosen(path: Path, records: list[dict[str, Any]], columns: Sequence[str]) -> list[list[str]]:
    names = list(dict.fromkeys(name for record in records for name in record))
    texts = {
        name: [each if isinstance(each := record.get(name), str) else "" for record in records]
        for name in names
    }
    by_key = {name.strip().casefold(): name for name in names}
    for column in columns:
        if column.strip().casefold() not in by_key:
            raise ValueError(f"--column must be one of {path}'s ({', '.join(names)}); got {column!r}")
    chosen = [by_key[column.strip().casefold()] for column in columns]
    if records and not chosen:
        chosen = [by_key[name] for name in _USUAL_NAMES if name in by_key][:1] or [_longest(path, texts)]
    return [list(row) for row in zip(*(texts[name] for name in chosen), strict=True)]


def _longest(path: Path, texts: dict[str, list[str]]) -> str:
    """The column with far more letters than any other."""
    letters = {
        name: fmean(sum(map(str.isalpha, text)) for text in each[:1000]) for name, each in texts.items()
    }
    if not any(letters.values()):
        raise ValueError(f"{path} has no column of text; it has {', '.join(texts)}")
    if len(rivals := [name for name in letters if 3 * letters[name] > max(letters.values())]) > 1:
        raise ValueError(f"{path} has several columns of text ({', '.join(rivals)}); choose with --column")
    return rivals[0]


def _records(path: Path, content: str) -> list[dict[str, Any]]:
    """JSON values that follow one another, on a line each or not. An array stands for its members."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    values, at = [], 0
    while (at := space.match(content, at).end()) < len(content):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(content, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
        values += value if isinstance(value, list) else [value]
    return [each if isinstance(each, dict) else {"text": each} for each in values]


def _table(path: Path, content: str) -> list[dict[str, Any]]:
    """The rows under the header, which is the first row that is no title or comment."""
    csv.field_size_limit(_LONGEST_FIELD)
    own = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = max((own, ";", "\t", ","), key=lambda each: _regularity(content[:100_000], each))
    rows = _rows(path, content, delimiter)
    if not rows:
        return []
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    start = next(
        place for place, count in enumerate(filled) if count >= min(usual, 2) and not _is_comment(rows[place])
    )
    header = [name.strip() for name in rows[start][1]]
    names = [
        name if name and name not in header[:at] else f"column {at + 1}" for at, name in enumerate(header)
    ]
    for line, cells in rows[start:]:
        if any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"{path}, line {line}: it has {len(cells)} fields and the header has {len(names)}; "
                f"put quotes round a text that holds {delimiter!r}"
            )
    body = (cells for _, cells in rows[start:] if [cell.strip() for cell in cells] != header)
    return [dict(zip(names, cells, strict=False)) for cells in body]


def _is_comment(row: Row) -> bool:
    return row[0] <= 20 and row[1][0].startswith(("# ", "sep="))


def _regularity(start: str, delimiter: str) -> int:
    """How many rows it cuts into the commonest number of fields, if that is several."""
    widths = Counter(map(len, filter(None, csv.reader(io.StringIO(start), delimiter=delimiter))))
    return sum(count for width, count in widths.most_common(1) if width > 1)


def _rows(path: Path, content: str, delimiter: str) -> list[Row]:
    if delimiter == "\t":
        # Most TSV files have no quoting, and a text in one may open a quote that it never closes.
        lines = [
            (number, line.split("\t")) for number, line in enumerate(content.split("\n"), 1) if line.strip()
        ]
        if len({len(cells) for _, cells in lines}) == 1:
            return [(number, [*map(_unquoted, cells)]) for number, cells in lines]
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: a quote is out of place ({error})") from None
    return rows


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell
