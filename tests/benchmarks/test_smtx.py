import gzip
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsecl_kernels.benchmarks.smtx import pattern_cases, read_smtx

CLEAN = b"3, 5, 4\n0 3 3 4\n0 2 4 1\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        gzip.compress(CLEAN),
        CLEAN.replace(b"\n", b" \t\r\n") + b"\r\n\r\n",
        b"\xef\xbb\xbf" + CLEAN.rstrip(),
        CLEAN.replace(b"0 2 4", b"4 0 2"),
    ],
    ids=["clean", "gzipped", "windows", "byte order mark", "unsorted"],
)
def test_files_as_users_have_them_read_alike(data, tmp_path):
    (tmp_path / "é a.smtx").write_bytes(data)
    pattern = read_smtx(tmp_path / "é a.smtx")
    assert pattern.to_mask().tolist() == [[1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0]]


def test_a_matrix_may_be_empty(tmp_path):
    (tmp_path / "a.smtx").write_text("2, 2, 0\n0 0 0\n\n")
    assert read_smtx(tmp_path / "a.smtx").col.tolist() == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "three lines"),
        (CLEAN[:-3], "4 column indices; got 4 and 3"),
        (gzip.compress(CLEAN)[:-9], "ended before"),
        (CLEAN.replace(b"3, 5", b"3, 500000000000"), r"2\^30"),
        (CLEAN.replace(b"0 3 3 4", b"0 3 2 4"), "offsets must rise"),
        (CLEAN.replace(b"2 4 1", b"2 5 1"), "between 0 and 4"),
        (CLEAN.replace(b"2 4 1", b"2 2 1"), "twice"),
        (CLEAN.replace(b"2 4 1", b"2 4.5 1"), "4.5"),
        (CLEAN.replace(b"2 4 1", b"2 " + b"9" * 30 + b" 1"), "Overflow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_the_cause(data, cause, tmp_path):
    (tmp_path / "a.smtx").write_bytes(data)
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.*{cause}"):
        read_smtx(tmp_path / "a.smtx")


@given(st.integers(0, len(CLEAN) - 1), st.text("0123456789-, \nx", max_size=3))
def test_any_edit_gives_a_valid_matrix_or_an_error(tmp_path, at, edit):
    (tmp_path / "a.smtx").write_bytes(CLEAN[:at] + edit.encode() + CLEAN[at + 1 :])
    try:
        pattern = read_smtx(tmp_path / "a.smtx")
    except ValueError:
        return
    crow, col, shape = pattern.crow.long(), pattern.col.long(), pattern.shape
    matrix = torch.sparse_csr_tensor(crow, col, torch.ones(len(col)), shape, check_invariants=True)
    assert matrix.to_dense().sum() == len(col)


def test_a_folder_gives_its_patterns_and_no_stray_file(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("b.SMTX", "deep/a.smtx.gz", "index.csv", "._b.smtx"):
        (tmp_path / name).write_bytes(CLEAN)
    labels = [case.label for case in pattern_cases(tmp_path, "cpu")]
    assert labels == ["5->3, density 0.27, b", "5->3, density 0.27, deep/a"]
