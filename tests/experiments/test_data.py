import gzip
import struct
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from torchreg_experiments.data.folder import read_image


def write_images(root):
    generator = np.random.default_rng(0)
    for label, name in enumerate(["cats", "dogs & más"]):
        (root / name).mkdir(parents=True)
        for index, (mode, suffix) in enumerate(
            [("RGB", "JPG"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif")] * 4
        ):
            pixels = generator.integers(60, size=(20 + index, 40 - index, 3), dtype=np.uint8) + 180 * label
            Image.fromarray(pixels).convert(mode).save(root / name / f"{index}.{suffix}")
        for stray in (".DS_Store", "._0.JPG", "Thumbs.db"):
            (root / name / stray).write_text("not an image")
    (root / ".ipynb_checkpoints").mkdir()


def test_an_image_folder_as_people_keep_it(compare, capsys):
    write_images(Path("photos"))
    results = compare("--data", "photos", "--model", "cnn", "--only=[spectral]", "--epochs", "5")
    assert results["runs"][0]["test_accuracy"] == 1
    assert sum(results["examples"][split] for split in ("train", "val", "test")) == 32
    assert "Left out 2 files" in capsys.readouterr().out


def test_a_folder_with_its_own_split(compare):
    for split in ("train", "Test"):
        write_images(Path("photos", split))
    assert compare("--data", "photos", "--only=[none]")["examples"]["test"] == 32


def test_a_bad_image_an_empty_class_and_changed_files_are_named(compare, refusal):
    write_images(Path("photos"))
    flags = "--data", "photos", "--only=[none]"
    compare(*flags)
    Path("photos/birds").mkdir()
    assert "birds has no images" in refusal(*flags)
    whole = Path("photos/cats/0.JPG").read_bytes()
    Path("photos/birds/cut.jpg").write_bytes(whole[:-40])
    assert "cut.jpg" in refusal(*flags)
    Path("photos/birds/cut.jpg").write_bytes(whole)
    assert "other settings (examples)" in refusal(*flags)


def test_one_picture_in_any_encoding_gives_one_tensor():
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    turned = Image.Exif()
    turned[0x0112] = 3
    Image.fromarray(grey).save("plain.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey).convert("RGBA").save("alpha.png")
    Image.fromarray(grey).rotate(180).save("turned.png", exif=turned)
    for name in ("plain", "deep", "alpha", "turned"):
        assert torch.equal(
            read_image(Path(f"{name}.png"), 8), (torch.tensor(grey) / 127.5 - 1).expand(3, 8, 8)
        )


def test_archives_in_the_data_dir_are_read_and_left_alone(compare):
    Path("files").mkdir()
    for prefix, count in (("train", 60), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        for name, array in (
            ("images-idx3", np.tile(25 * labels[:, None, None], (28, 28))),
            ("labels-idx1", labels),
        ):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            Path(f"files/{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    flags = "--data=fashion-mnist", "--data-dir=files", "--train-size=40", "--val-size=20", "--only=[none]"
    assert compare(*flags)["examples"]["test"] == 20
    assert len(list(Path("files").iterdir())) == 4


@pytest.mark.parametrize(("name", "file"), [("mnist", "t10k-images"), ("cifar10", "cifar-10-python.tar.gz")])
def test_offline_says_where_to_put_the_files(refusal, monkeypatch, name, file):
    def offline(*args, **kwargs):
        raise URLError("no route")

    for module in (torchvision.datasets.mnist, torchvision.datasets.cifar):
        monkeypatch.setattr(module, "download_and_extract_archive", offline)
    message = refusal("--data", name)
    assert file in message
    assert str(Path("data").resolve()) in message


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.slow
def test_the_users_own_model_and_datamodule(compare, regression):
    own = (
        "--model=mine.Net",
        "--model-args.hidden=8",
        "--data=mine.Data",
        f"--data-args.regression={regression}",
    )
    results = compare(*own, "--epochs", "5")
    assert results["config"]["task"] == ("regression" if regression else "classification")
    assert results["examples"].items() >= {"train": 64, "val": 21, "test": 37}.items()
    assert len(results["runs"]) == 8
    assert results["runs"][0]["test_loss"] < results["runs"][0]["history"]["loss/test"][0]


def test_a_default_arm_that_does_not_suit_the_model_is_left_out_with_a_note(compare, refusal, capsys):
    assert "product of two" in refusal("--model=mine.Gated", "--only=[lipschitz]")
    assert "lipschitz" not in compare("--model=mine.Gated")["config"]["arms"]
    assert "The lipschitz arm is left out" in capsys.readouterr().out


def test_regression_on_diabetes_beats_the_mean(compare):
    (run,) = compare("--data=diabetes", "--only=[l2]", "--epochs", "5")["runs"]
    assert run["test_accuracy"] is None
    assert run["train_loss"] < 0.6


@pytest.mark.slow
def test_a_torchvision_model_takes_small_grey_images(compare):
    write_images(Path("photos"))
    flags = "--model=squeezenet1_1", "--only=[l2]", "--epochs=1", "--train-size=8", "--val-size=8"
    for out, data in (("colour", "photos"), ("grey", "digits")):
        assert compare(*flags, f"--data={data}", out=out)["runs"][0]["status"] == "finished"


@pytest.mark.parametrize(
    "names", [("Training", "Testing"), ("train", "test", "unlabeled"), ("seg_train", "Val Set")]
)
def test_splits_are_not_taken_for_classes(compare, capsys, names):
    for name in names:
        write_images(Path("photos", name))
    compare("--data=photos", "--only=[none]", "--epochs=1")
    assert "Classes: 'cats'," in capsys.readouterr().out


def test_unclear_splits_are_refused(refusal):
    for name in ("val", "test"):
        write_images(Path("photos", name))
    assert "seems to hold splits" in refusal("--data=photos")


def write_grey(levels, dtype):
    for name, level in zip(("train", "bus"), levels, strict=True):  # a train can be a class too
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for index in range(10):
            Image.fromarray(np.full((8, 8), level, dtype)).save(f"photos/{name}/{index}.tif")


def test_deep_grey_is_learnt_or_refused(compare, refusal):
    write_grey((3.0, 200.0), np.float32)
    assert "must lie from 0 to 1" in refusal("--data=photos")
    write_grey((3, 200), np.int32)
    assert "all blank" in refusal("--data=photos")
    write_grey((0.1, 0.9), np.float32)
    assert compare("--data=photos", "--only=[none]")["runs"][0]["test_accuracy"] == 1


def test_images_behind_a_link_are_read_once(compare):
    write_grey((0.1, 0.9), np.float32)
    Path("photos/bus").rename("elsewhere")
    Path("photos/bus").mkdir()
    Path("photos/bus/more").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/loop").symlink_to(Path("photos").resolve())
    sizes = compare("--data=photos", "--only=[none]")["examples"]
    assert sizes["train"] + sizes["val"] + sizes["test"] == 20
