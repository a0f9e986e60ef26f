import gzip
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsecl_kernels.benchmarks.matrices import pattern_cases, read_pattern
from sparsecl_kernels.benchmarks.smtx import read_smtx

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


MARKET = b"%%MatrixMarket matrix coordinate pattern symmetric\n% a comment\n3 3 2\n2 1\n3 3\n"


@pytest.mark.parametrize(
    "data",
    [
        MARKET,
        gzip.compress(MARKET),
        b"\xef\xbb\xbf" + MARKET.replace(b"\n", b"\r\n"),
        MARKET[:-1],
        MARKET + b"\n\n",
    ],
    ids=["clean", "gzipped", "from Windows", "no last line end", "blank lines"],
)
def test_a_symmetric_matrix_market_file_gives_both_triangles(data, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    assert read_pattern(tmp_path / "a.txt").indices().T.tolist() == [[0, 1], [1, 0], [2, 2]]


def test_what_scipy_writes_is_read(tmp_path):
    matrix = scipy.sparse.random(6, 8, 0.25, random_state=0)
    scipy.io.mmwrite(tmp_path / "listed.mtx", matrix)
    scipy.io.mmwrite(tmp_path / "dense.mtx", matrix.toarray())
    for layout in "csr", "csc", "coo":
        scipy.sparse.save_npz(tmp_path / f"{layout}.npz", matrix.asformat(layout))
    for file in tmp_path.iterdir():
        assert read_pattern(file).to_mask().equal(torch.tensor(matrix.toarray() != 0))
    assert len(pattern_cases(tmp_path, "cpu")) == 5


def test_a_damaged_matrix_is_named_with_the_cause(tmp_path):
    np.savez(tmp_path / "arrays.npz", weight=np.ones((2, 2)))
    np.savez(tmp_path / "offsets.npz", format="csr", shape=(2, 2), data=[1.0], indices=[0], indptr=[0, 9, 1])
    causes = {"arrays.npz": "sparse", "offsets.npz": "non-decreasing"}
    for name, data, cause in (
        ("short.mtx", MARKET[:-4], "Truncated"),
        ("outside.mtx", MARKET.replace(b"2 1", b"7 1"), "out of bounds"),
        ("huge.mtx", MARKET.replace(b"3 3 2", b"300000 300000 2"), r"2\^30"),
        ("empty.mtx", b"", "Matrix Market"),
    ):
        (tmp_path / name).write_bytes(data)
        causes[name] = cause
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name} is not a valid.*{cause}"):
            read_pattern(tmp_path / name)
