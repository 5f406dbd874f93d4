"""The rows of the table in docs/ablations.md, as config files."""

import re
from pathlib import Path

import pytest
import torch

from tests import tiny

TABLE = re.findall(r"^\| (.+?) \| `(.+)` \|$", (Path(__file__).parents[2] / "docs/ablations.md").read_text(), re.M)


def observe(folder, lines):
    """What an ablation can change: the generator's losses, the sizes, and the levels that targets come from."""
    (folder / "ablation.toml").write_text("\n".join(['recipe = "paper"', *lines]))
    trainer = tiny.trainer(folder / "run", tiny.PAPER, config=folder / "ablation.toml")
    losses = {name.removeprefix("generator/"): loss.item() for name, loss in trainer.step().items()}
    targets = torch.cat([trainer._step.objective.draw_styles(4, 1)[0] for _ in range(40)]).tolist()
    return losses | {
        "style_dim": trainer.model().sample_style("/").shape[1],
        "depths": {len(trainer.tree.nodes[node]) for node in targets},
    }


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("paper"), [])


EFFECTS = {
    "Without the nested loss": lambda new, old: old.keys() - new.keys() == {"divergence", "entropy"},
    "Without the entropy loss": lambda new, old: old.keys() - new.keys() == {"entropy"},
    "Weight of the divergence loss": lambda new, old: new["divergence"] == pytest.approx(10 * old["divergence"]),
    "Threshold α": lambda new, old: new["divergence"] != old["divergence"],  # noqa: RUF001
    "Margin m": lambda new, old: new["divergence"] < old["divergence"],
    "Style size": lambda new, old: (old["style_dim"], new["style_dim"]) == (8, 16),
    "Levels L1 + L2": lambda new, old: (old["depths"], new["depths"]) == ({0, 1, 2, 3}, {0, 1}),
    "Levels L2 + L3": lambda new, old: new["depths"] == {1, 2, 3},
    "Level L2 alone": lambda new, old: new["depths"] == {1},
    "Total variation": lambda new, old: new.keys() - old.keys() == {"total_variation"},
}


@pytest.mark.parametrize("name", EFFECTS)
def test_each_ablation_has_its_effect(tmp_path, paper, name):
    assert EFFECTS[name](observe(tmp_path, dict(TABLE)[name].split("`, `")), paper)
