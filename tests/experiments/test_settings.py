import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from torchreg_experiments import config as settings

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
        ("model_args: {width: 0}", "width is 0"),
        ("model_args: {width: 100000}", "limit of 500,000,000"),
        ("model_args: {depth: 100000000}", "limit of 1,000"),
        ("trainer: {accumulate_grad_batches: 0}", "accumulate_grad_batches is 0"),
        ("lr: 1e38", "over the limit"),
        ("image_size: 100000", "limit of 2048"),
        ("only: []", "only is empty"),
        ("monitor: f1", "val_accuracy"),
        ("target: y", "CSV"),
        ("arms: &a {a: *a}", "contains itself"),
        pytest.param("arms: " + "[" * 5000, "limit of 32 levels", id="deep"),
        pytest.param(
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            "limit of 20,000 values",
            id="aliases",
        ),
        ("data: no/such/folder", "no/such/folder"),
        pytest.param("# " + "x" * (1 << 20), "limit of 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named_before_training(refusal, config, named):
    message = refusal(config=config)
    assert named in message and message.count("\n") == 1


def test_a_quoted_number_stays_text():
    Path("config.yaml").write_text("model_args: {code: '007', flag: 'true', rate: 1e-3, width: 3}")
    parsed = settings.parse(["--config=config.yaml", "--model-args.width=4"])
    assert parsed.model_args == {"code": "007", "flag": "true", "rate": 0.001, "width": 4}


@pytest.mark.parametrize("damage", [lambda text: text[:300], lambda text: text.replace('"trials"', '"x"')])
def test_damaged_results_are_named(compare, refusal, damage):
    compare("--only=[none]")
    Path("out/results.json").write_text(damage(Path("out/results.json").read_text()))
    assert "is cut off" in refusal("--only=[none]")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchreg_experiments", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--tune" in done.stdout
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("name", "mode"), [("val/MulticlassF1Score", "max"), ("val_dice_loss", "min"), ("valAUC", "max")]
)
def test_a_usual_monitor_needs_no_direction(name, mode):
    assert settings.parse([f"--monitor={name}"]).monitor_mode == mode


@pytest.mark.parametrize("name", ["val_mcc", "val_jaccard_distance"])
def test_any_other_monitor_needs_one(refusal, name):
    assert "--monitor-mode" in refusal(f"--monitor={name}")
