import json

import pytest

from sparsecl_kernels.benchmarks.engines.contenders import OURS, RIVALS
from sparsecl_kernels.benchmarks.engines.race import Entry, Result
from sparsecl_kernels.benchmarks.engines.subjects import read_texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sentence\tlabel\r\ngood\t1\r\n\r\nso\tso\t0\r\n", (["good", "so\tso"], [1, 0])),
        ("\ufeffgood\t1\nbad\t0", (["good", "bad"], [1, 0])),
        ("one\n2\nthree\t3", (["one", "2", "three\t3"], None)),
    ],
)
def test_texts_are_labelled_only_if_all_are(tmp_path, text, expected):
    (tmp_path / "data").write_bytes(text.encode())
    assert read_texts(tmp_path / "data") == expected


def test_the_speedup_is_over_the_faster_rival_at_each_shape():
    times = {RIVALS[0]: (8, 3), RIVALS[1]: (6, 4), OURS: (2, 2)}
    entries = {each.name: Entry(1, {}, milliseconds={"a": a, "b": b}) for each, (a, b) in times.items()}
    assert Result("", "", "", 0, {}, entries).speedups() == {"a": 3, "b": 1.5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models", "bort"], "must be one of distilbert"),
        (["models", "--data", "."], "for one model"),
        (["models", "minilm", "--model", "."], "has no config.json"),
        (["sparse", "--dense", "x"], "need `bench models`"),
    ],
)
def test_mistakes_are_named(sparsecl, arguments, message):
    status, _, error = sparsecl("bench", *arguments)
    assert status == 1
    assert message in error


@pytest.mark.slow
def test_every_installed_engine_runs_a_model_of_the_users_own(sparsecl, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    config = transformers.DistilBertConfig(vocab_size=8, dim=64, hidden_dim=128, n_layers=1, n_heads=4)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(dense := tmp_path / "tiny")
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(dense)
    (data := tmp_path / "data.tsv").write_text("good film\t1\nbad\t0\n")
    options = (
        "--data",
        data,
        "--cache",
        tmp_path / "cache",
        "--json",
        tmp_path / "out.json",
        "--seconds",
        0.01,
    )
    status, out, _ = sparsecl("bench", "models", "--dense", dense, *options)
    assert status == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["agreement_with_pruned_float32"] == 1
    for name in [each.name for each in (OURS, *RIVALS) if each.is_installed()]:
        assert name in out
        assert list(result["entries"][name]["milliseconds"]) == ["8x128", "1x128", "1x16"]
