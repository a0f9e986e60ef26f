import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from sparsecl_kernels.experiments.data.dataset import Dataset
from sparsecl_kernels.experiments.data.own_data import load_own
from sparsecl_kernels.experiments.data.scenarios import Scenario
from sparsecl_kernels.experiments.public_data import load_public, read_idx

from .files import IDX_NAMES, arrays, idx_bytes, write_idx, write_npz

X, Y, X_TEST, Y_TEST = ARRAYS = arrays()
CPU = torch.device("cpu")


def assert_is_the_toy(dataset):
    for examples, x, y in (dataset.train, X, Y), (dataset.test, X_TEST, Y_TEST):
        normalised = (examples.images.flatten(1).numpy() - dataset.mean) / dataset.deviation
        np.testing.assert_allclose(normalised, (x.reshape(len(x), -1) - X.mean()) / X.std(), atol=1e-4)
        assert examples.labels.tolist() == y.tolist()


@pytest.mark.parametrize(("place", "zipped"), [(".", True), ("mnist", False), ("MNIST/raw", True)])
def test_idx_files_are_found_in_the_usual_places(tmp_path, place, zipped):
    write_idx(tmp_path / "mes données" / place, zipped)
    assert_is_the_toy(load_public("mnist", tmp_path / "mes données"))


def test_mnist_is_never_taken_for_fashion_mnist(tmp_path):
    write_idx(tmp_path / "mnist")
    for path in tmp_path, tmp_path / "mnist":
        with pytest.raises(ValueError, match="found no fashion-mnist"):
            load_public("fashion-mnist", path)
    write_idx(tmp_path / "FashionMNIST" / "raw", classes=3)
    assert len(load_public("fashion-mnist", tmp_path).classes) == 3


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"<html>",
        b"\x1f\x8b\x08",
        idx_bytes(X)[:-1],
        b"\0\0\x08\x03" + b"\xff" * 12,
        b"\0\0\x0d\x01\0\0\0\0",
    ],
    ids=["empty", "a web page", "cut gzip", "cut", "absurd size", "floats"],
)
def test_a_damaged_idx_file_is_named(tmp_path, contents):
    (tmp_path / "digits").write_bytes(contents)
    with pytest.raises(ValueError, match="digits is"):
        read_idx(tmp_path / "digits")


def test_a_missing_idx_file_is_named(tmp_path):
    (write_idx(tmp_path) / f"{IDX_NAMES[3]}.gz").unlink()
    with pytest.raises(ValueError, match=f"lacks {IDX_NAMES[3]}"):
        load_public("mnist", tmp_path)


def test_downloads_are_checked_and_a_failure_points_to_data(tmp_path, monkeypatch):
    origin = write_idx(tmp_path / "origin")

    def retrieve(url, known_hash, name, folder):
        assert url.endswith(name)
        assert known_hash.startswith("md5:")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(origin / name, folder)

    pooch = pytest.importorskip("pooch")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setattr(pooch, "retrieve", retrieve)
    assert_is_the_toy(load_public("mnist", None))
    shutil.rmtree(origin)
    with pytest.raises(OSError, match=f"could not download .*{IDX_NAMES[0]}.*--data"):
        load_public("fashion-mnist", None)


def test_cifar_is_read_packed_or_unpacked(tmp_path):
    folder = tmp_path / "unpacked" / "cifar-100-binary"
    folder.mkdir(parents=True)
    records = np.random.default_rng(0).integers(0, 256, (200, 3074), dtype=np.uint8)
    records[:, 1] = np.arange(200) % 100
    for name in "train.bin", "test.bin":
        records.tofile(folder / name)
    with tarfile.open(tmp_path / "cifar-100-binary.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in tmp_path, folder.parent:
        scenario = Scenario.named("split-cifar100", path, None, 0, CPU, False)
        assert (scenario.tasks, scenario.num_classes, scenario.task(3).classes) == (20, 5, range(15, 20))
        assert scenario.dataset.train.images[7, 1, 0, 2] == records[7, 2 + 1024 + 2]


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (lambda x: x / 255, lambda y: y + 1),
        (lambda x: x.astype(">u2")[..., None], lambda y: np.array(list("abcd"))[y]),
        (lambda x: x.reshape(len(x), -1).astype(np.float16), lambda y: np.eye(4)[y]),
        (lambda x: np.asfortranarray(x[:, None]), lambda y: y[:, None] * 10.0),
    ],
)
def test_an_npz_file_reads_alike_however_it_was_saved(tmp_path, images, labels):
    write_npz(tmp_path / "mine.npz", images(X), labels(Y), images(X_TEST), labels(Y_TEST))
    assert_is_the_toy(load_own(tmp_path))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ((X, Y), "must hold x_train, y_train, x_test, y_test; it has x_train, y_train"),
        ((X, Y[1:], X_TEST, Y_TEST), "240 training images and 239 labels"),
        ((X, Y, X_TEST, Y_TEST + 1), "the test label 4 has no training image"),
        ((X, Y, X_TEST[:, 1:], Y_TEST), r"test images \(7, 8\)"),
        ((X * np.nan, Y, X_TEST, Y_TEST), "must be finite"),
        ((X, Y / 3, X_TEST, Y_TEST), "one class an image"),
        ((X.astype(object), Y, X_TEST, Y_TEST), "plain arrays"),
    ],
)
def test_a_bad_npz_file_is_explained(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        load_own(write_npz(tmp_path / "mine.npz", *contents))


def write_images(folder, x, y):
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.astype(np.uint16) * 257 if index % 3 else pixels)
        image.save(folder / str(label) / f"{index:03}.{'PNG' if index % 2 else 'png'}")


def test_image_folders_ignore_strays_and_keep_their_own_split(tmp_path):
    write_images(tmp_path / "Train", X[:20], Y[:20])
    write_images(tmp_path / "val", X_TEST[:8], Y_TEST[:8])
    for stray in "Thumbs.db", "._000.png":
        (tmp_path / "Train" / "0" / stray).write_text("stray")
    dataset = load_own(tmp_path)
    assert np.array_equal(dataset.train.images[:, 0], X[np.argsort(Y[:20], kind="stable")])
    assert dataset.test.labels.tolist() == sorted(Y_TEST[:8])

    Image.new("RGB", (30, 20)).save(tmp_path / "Train" / "1" / "photo.jpg")
    alone = load_own(tmp_path / "Train")
    assert (alone.train.images.shape, len(alone.test)) == ((17, 3, 8, 8), 4)

    (tmp_path / "val" / "2" / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"cut\.png is not a readable image"):
        load_own(tmp_path)


def scenario(kind, tasks, seed=0):
    return Scenario(kind, Dataset.from_arrays("toy", *ARRAYS), tasks, seed, CPU)


def pixels(view):
    x, labels = next(view.in_order(len(view)))
    return (x[:, 0] * view.dataset.deviation + view.dataset.mean).round().numpy(), labels.numpy()


def test_permuted_tasks_are_views_with_one_permutation_each():
    tasks = scenario("permuted", 2500)
    task = tasks.task(2499)
    assert task.train.examples is tasks.dataset.train
    order = task.train.pixels
    assert sorted(order.tolist()) == list(range(64))
    assert np.array_equal(pixels(task.test)[0].reshape(-1, 64), X_TEST.reshape(-1, 64)[:, order])
    assert not torch.equal(scenario("permuted", 2500, seed=1).task(2498).train.pixels, order)


def test_rotated_tasks_turn_anticlockwise_and_fill_with_black():
    tasks = scenario("rotated", None)
    for number in 0, 9, 18:
        assert np.array_equal(pixels(tasks.task(number).test)[0], np.rot90(X_TEST, number // 9, (1, 2)))
    turned = np.stack([Image.fromarray(image).rotate(40) for image in X_TEST])
    assert np.array_equal(pixels(tasks.task(4).test)[0], turned)


def test_split_tasks_count_their_labels_from_zero_and_draw_each_image_in_turn():
    task = scenario("split", None).task(1)
    x, labels = pixels(task.train)
    assert np.array_equal(x, X[Y >= 2])
    assert np.array_equal(labels, Y[Y >= 2] - 2)
    drawn = torch.cat([x for x, _ in task.train.shuffled(80, 3)])
    assert drawn.unique(dim=0, return_counts=True)[1].tolist() == [2] * 120
    with pytest.raises(ValueError, match="between 1 and 2"):
        scenario("split", 3)


def test_validation_images_are_training_images_that_are_not_trained_on():
    dataset = Dataset.from_arrays("toy", *ARRAYS).for_validation()
    together = torch.cat([dataset.train.images, dataset.test.images])[:, 0]
    assert len(dataset.test) == 40
    assert torch.equal(together.unique(dim=0), torch.from_numpy(X).unique(dim=0))


def test_parts_on_different_scales_are_refused(tmp_path):
    with pytest.raises(ValueError, match="training pixels reach 255 and test pixels 1;"):
        load_own(write_npz(tmp_path / "mine.npz", X, Y, X_TEST / 255, Y_TEST))


def test_folders_of_parts_are_never_taken_for_classes(tmp_path):
    write_images(tmp_path / "training", X[:8], Y[:8])
    write_images(tmp_path / "testing", X_TEST[:4], Y_TEST[:4])
    (tmp_path / "training" / "0" / "up").symlink_to(tmp_path)
    dataset = load_own(tmp_path)
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (list("0123"), 8, 4)
    (tmp_path / "training").rename(tmp_path / "seg_train")
    with pytest.raises(ValueError, match="call the outer ones train and test"):
        load_own(tmp_path)
