import subprocess
import sys

import pytest
import yaml

CLEAN = "lr: 0.01\nlabel_noise: 0.1\narms:\n  l2: {penalty: {class_path: L2, init_args: {strength: 0.001}}}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.01", "1e-2").replace("0.001", "1e-3").replace("label_noise", "label-noise"),
    ],
    ids=["windows", "utf-16", "spellings"],
)
def test_a_config_as_people_save_it_is_the_same_comparison(compare, saved):
    assert compare(config=CLEAN) == compare(config=saved)


def test_a_stored_config_repeats_its_comparison(compare):
    first = compare("--only=[l1,lipschitz]")
    assert compare(config=yaml.safe_dump(first["config"], sort_keys=False), out="again") == first


def test_flags_override_the_config_which_overrides_the_preset(compare):
    config = compare("--lr", "0.02", config=CLEAN)["config"]
    assert (config["lr"], config["label_noise"], config["train_size"]) == (0.02, 0.1, 300)
    assert list(config["arms"]) == ["l2"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("epohcs: 3", "epohcs"),
        ("lr: fast", "fast"),
        ("lr: .nan", "lr is nan"),
        ("label_noise: 20", "from 0 to 1"),
        ("train_size: 5000", "too few examples"),
        ("- a list", "key: value"),
        ("arms:\n\tl2: {}", "not valid YAML"),
        ("arms: {a: {}, a: {}}", "appears twice"),
        ("arms: {a: {}, A: {}}", "differ only in case"),
        ("arms: {../up: {}}", "../up"),
        ("arms: {/abs: {}}", "/abs"),
        ("arms: {results.json: {}}", "results.json"),
        ("arms: {a: {penatly: L2}}", "penatly"),
        ("arms: {a: {penalty: L3}}", "L3"),
        ("arms: {a: {mode: proximal}}", "penalty"),
        ("arms: {a: {penalty: L2, mode: prox}}", "prox"),
        ("arms: {a: {penalty: {class_path: L2, init_args: {strenght: 1}}}}", "strenght"),
        ("arms: {a: {penalty: {class_path: L2, init_args: {strength: -1}}}}", "strength"),
        ("arms: {a: {penalty: {class_path: L2, init_args: {include: nothing}}}}", "nothing"),
        ("arms: {a: {penalty: Nuclear, bound: 1}}", "Budget"),
        ("trainer: {acelerator: cpu}", "acelerator"),
        ("trainer: {logger: false}", "logger"),
        ("trainer: {strategy: ddp_spawn, devices: 2}", "strategy=ddp"),
        ("model: resnet19", "resnet19"),
        ("model: mine.Missing", "mine.Missing"),
        ("model_args: {widht: 3}", "widht"),
        ("model_args: {width: -3}", "width"),
        ("{data: diabetes, model: cnn}", "needs images"),
        ("{data: diabetes, label_noise: 0.1}", "needs classification"),
        ("data: no/such/folder", "no/such/folder"),
        pytest.param("# " + "x" * (1 << 20), "over 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named_before_training(refusal, config, named):
    assert named in refusal(config=config)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchreg_experiments", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--tune" in done.stdout
    assert " torch\n" not in done.stderr
