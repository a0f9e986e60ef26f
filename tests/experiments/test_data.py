import shutil
import struct
import tarfile
import zlib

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


def test_cifar_is_read_from_folders_of_images(tmp_path):
    for part in "train", "test":
        for shade, name in enumerate(["apple", "bed"]):
            (folder := tmp_path / "cifar100" / part / name).mkdir(parents=True)
            Image.new("RGB", (32, 32), (9 + shade, 0, 99)).save(folder / "1.png")
    dataset = load_public("cifar100", tmp_path)
    assert (dataset.classes, dataset.test.images[:, 0, 0, 0].tolist()) == (["apple", "bed"], [9, 10])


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


def write_each(folder, convert, names="0123", suffix=".png", **options):
    """The toy images, a class after another, as `convert` makes them."""
    for part, x, y in ("train", X[:16], Y[:16]), ("test", X_TEST[:8], Y_TEST[:8]):
        for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
            (folder / part / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(convert(pixels)).save(
                folder / part / names[label] / f"{index:02}{suffix}", **options
            )
    return folder


def assert_holds(dataset, convert=lambda x: x, atol=0.0):
    for examples, x, y in (dataset.train, X[:16], Y[:16]), (dataset.test, X_TEST[:8], Y_TEST[:8]):
        examples = examples[examples.labels.argsort(stable=True)]
        assert examples.labels.tolist() == sorted(y)
        for channel in examples.images.unbind(1):
            np.testing.assert_allclose(channel, convert(x[np.argsort(y, kind="stable")]), atol=atol)


def drawn_in(ink):
    return lambda x: np.dstack([np.full_like(x, ink)] * 3 + [x])


@pytest.mark.parametrize(
    ("saved", "read", "options"),
    [
        (lambda x: x.astype(np.uint16), lambda x: x, {}),
        (lambda x: x.astype(np.int32), lambda x: x, {"suffix": ".tif"}),
        (lambda x: x.astype(np.uint16) * 4 + 1, lambda x: (x * 4.0 + 1) * 255 / 1023, {}),
        (lambda x: x.astype(np.uint16) * 16 + 5, lambda x: (x * 16.0 + 5) * 255 / 4095, {}),
        (drawn_in(255), lambda x: x, {}),
        (drawn_in(0), lambda x: 255 - x, {}),
        (lambda x: x, lambda x: x, {"suffix": "", "format": "PNG"}),
    ],
    ids=["8 of 16 bits", "8 of 32", "10 bits", "12 bits", "white ink", "black ink", "no suffix"],
)
def test_images_keep_their_levels_however_they_were_saved(tmp_path, saved, read, options):
    assert_holds(load_own(write_each(tmp_path, saved, **options)), read, atol=1e-4)


@pytest.mark.parametrize("suffix", [".jfif", ".avif"])
def test_pillow_says_what_is_an_image(tmp_path, suffix):
    if suffix not in Image.registered_extensions():
        pytest.skip("this Pillow cannot write it")
    assert_holds(load_own(write_each(tmp_path, lambda x: x, suffix=suffix, quality=100)), atol=3)


def test_no_drawing_vanishes_among_those_of_another_ink(tmp_path):
    Image.fromarray(drawn_in(255)(X[0])).save(write_each(tmp_path, drawn_in(0)) / "train" / "0" / "00.png")
    assert np.array_equal(load_own(tmp_path).train.images[:2, 0], [X[0], 255 - X[4]])


def test_dark_16_bit_colour_is_refused(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in X[0])
    parts = (b"IHDR", struct.pack(">IIBBxxx", 8, 8, 16, 2)), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    file = write_each(tmp_path, lambda x: x) / "train" / "0" / "deep.png"
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in parts))
    with pytest.raises(ValueError, match=r"deep\.png .* 16 bits a colour"):
        load_own(tmp_path)


def test_the_notes_name_the_classes_and_what_was_skipped(tmp_path):
    write_each(tmp_path, lambda x: x, ["shot 2", "shot 9", "shot 10", "shot 11"])
    (tmp_path / "test").rename(tmp_path / "eval")
    write_images(tmp_path / "train" / "runs" / "snip-1", X[:1], Y[:1])
    for stray in "train/runs/snip-1/run.json", "train/shot 9/notes.txt", "README":
        (tmp_path / stray).write_text("{}")
    assert_holds(dataset := load_own(tmp_path))
    assert dataset.notes == (
        f"{tmp_path} has 16 training and 8 test examples of 4 classes: shot 2, shot 9, shot 10, shot 11.",
        "The test images are those in eval.",
        "Skipped: README, train/runs, train/shot 9/notes.txt.",
    )


def test_tiny_imagenets_layout_loads(tmp_path):
    names = [f"n0{number}" for number in range(4)]
    write_each(tmp_path, lambda x: x, [f"{name}/images" for name in names])
    (images := tmp_path / "val" / "images").mkdir(parents=True)
    lines = []
    for number, file in enumerate(sorted((tmp_path / "test").rglob("*.png"))):
        lines.append(f"val_{number}.png\t{file.parts[-3]}\t0\t0\t7\t7\n")
        file.rename(images / f"val_{number}.png")
    (tmp_path / "val" / "val_annotations.txt").write_text("".join(reversed(lines)))
    shutil.copytree(images, tmp_path / "test" / "images")
    (tmp_path / "train" / "n00" / "n00_boxes.txt").write_text("00.png\t0\t0\t7\t7\n")
    assert_holds(dataset := load_own(tmp_path))
    assert dataset.classes == names


@pytest.mark.parametrize("names", [[2, 9, 10, 11], ["2", "9", "10", "11"], [b"2", b"9", b"10", b"11"]])
def test_numbered_classes_sort_as_numbers(tmp_path, names):
    names = np.array(names)
    dataset = load_own(write_npz(tmp_path / "mine.npz", X, names[Y], X_TEST, names[Y_TEST]))
    assert_is_the_toy(dataset)
    assert dataset.classes == ["2", "9", "10", "11"]


def test_minus_one_is_a_class_only_beside_plus_one(tmp_path):
    signs = np.array([-1, 1, 1, 1])
    dataset = load_own(write_npz(tmp_path / "mine.npz", X, signs[Y], X_TEST, signs[Y_TEST]))
    assert dataset.train.labels.tolist() == (Y > 0).tolist()
    with pytest.raises(ValueError, match="label -1 may be a class, or may mark examples that have none"):
        load_own(write_npz(tmp_path / "mine.npz", X, Y.astype(int) - 1, X_TEST, Y_TEST.astype(int) - 1))


@pytest.mark.parametrize(("scale", "offset"), [(1e5, 0), (1, 1.7e9), (0, 1e6)])
def test_one_large_column_does_not_hide_the_others(tmp_path, scale, offset):
    table = np.random.default_rng(0).normal(size=(320, 5))
    clean = (table - table[:240].mean(0)) / table[:240].std(0) * [scale > 0, 1, 1, 1, 1]
    table[:, 0] = table[:, 0] * scale + offset
    dataset = load_own(write_npz(tmp_path / "mine.npz", table[:240], Y, table[240:], Y_TEST))
    np.testing.assert_allclose(dataset.test.images.flatten(1), clean[240:], atol=1e-4)
    assert "standardised" in dataset.notes[-1]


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
