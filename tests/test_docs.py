"""The examples of the README and docs/ run, and their links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import torchreg
from docs import reference
from tests.support import mlp
from torchreg_experiments import config as settings
from torchreg_experiments.training.arms import Arm

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run(examples):
    model = mlp(dtype=torch.float32)
    scope = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "criterion": torch.nn.MSELoss(),
    }
    scope |= {"x": torch.randn(4, 6), "y": torch.randn(4, 3), "__name__": __name__}
    for example in examples:
        exec(example, scope)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(blocks(page, "python"))


def test_the_readme_s_line_runs_as_pasted():
    exec("".join(blocks(ROOT / "README.md", "python")[:3]), scope := {"__name__": __name__})
    assert "overfitted" in scope["handle"].report()
    assert scope["loss"](scope["model"], scope["validation"]) < 0.2  # the noise is 0.09, and |x| has 0.36


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make docs`."


def test_the_reference_explains_every_argument():
    for _, name, item in reference.exported():
        shared = (
            torchreg.Penalty.__doc__ if isinstance(item, type) and issubclass(item, torchreg.Penalty) else ""
        )
        for argument in inspect.signature(item).parameters if item is not torchreg.Handle else ():
            assert argument.startswith("_") or f"    {argument}: " in item.__doc__ + shared, (
                f"{name} does not explain {argument}"
            )


def test_configs(tmp_path):
    (tmp_path / "arms.yaml").write_text(*blocks(ROOT / "docs/compare.md", "yaml"))
    for config in [tmp_path / "arms.yaml", *ROOT.glob("docs/configs/*.yaml")]:
        for name, spec in settings.parse(["--config", str(config)]).arms.items():
            assert (Arm.parse(name, spec, (6,)).callback(mlp()) is None) == (
                name in ("none", "smoothing", "dropout")
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
