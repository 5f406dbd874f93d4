import pytest
import torch

import hitfast
from hitfast import InputError
from hitfast.data.tree import CategoryTree
from hitfast.hit.extension import HITExtender
from hitfast.hit.hierarchy import Hierarchy
from tests import tiny
from tests.conftest import ON_GPU

OLD = ["bird", "cat/persian", "cat/siamese", "dog"]
NEW = ["ant", "bird", "cat/bengal", "cat/persian", "cat/siamese", "dog/hound/basset", "dog/hound/beagle", "dog/pug"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = tiny.write_tree(folder / "data", OLD)
    tiny.write_backbone(folder / "backbone")
    tiny.trainer(folder / "fast", data=data, backbone=folder / "backbone").fit(steps=2, progress=False)
    tiny.trainer(folder / "paper", tiny.PAPER, data).fit(steps=1, progress=False)
    return folder


def extender(run, out, data=None, **options):
    return HITExtender(run, data or tiny.dataset(NEW), out, **{"device": "cpu", **options})


def gaussian(model, path):
    return torch.cat([moment[model.tree.find(path)] for moment in model.gaussians.moments()]).cpu()


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_at_the_start_old_categories_are_drawn_and_judged_as_before(runs, tmp_path, recipe):
    before, after = hitfast.HITTrainer(out=runs / recipe, resume=True, device="cpu"), extender(runs / recipe, tmp_path)
    assert after.added == ["ant", "cat/bengal", "dog/hound/basset", "dog/hound/beagle", "dog/pug"]
    photo, images = tiny.picture(), torch.rand(1, 3, before.config.size, before.config.size)

    def verdicts(trainer, leaf):
        tree, critics = trainer.tree, trainer.state["critics"].eval()
        paths, levels = Hierarchy(tree).paths[[tree.find(leaf)]], [node for level in tree.levels for node in level]
        pixels = critics.pixels(images, paths)[0]
        deepest = len(levels) - 1 - levels[::-1].index(tree.find(leaf))
        features = paths @ critics.features.embeddings if critics.features else None
        return pixels.realness, pixels.logits[:, deepest], features

    for leaf in ("bird", "siamese"):
        assert after.model().translate(photo, leaf, seed=0) == before.model().translate(photo, leaf, seed=0)
        torch.testing.assert_close(verdicts(after, leaf), verdicts(before, leaf))


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize(("recipe", "seen"), [("fast", False), ("paper", False), ("paper", True)])
def test_only_the_new_gaussians_move_and_their_ancestors_if_unseen(runs, tmp_path, recipe, seen, device):
    old, trainer = hitfast.load(runs / recipe, "cpu"), extender(runs / recipe, tmp_path, seen=seen, device=device)
    placed = trainer.model()
    new = trainer.fit(steps=2 if device == "cpu" else 8, progress=False)
    moved = {path for path in ("cat", *OLD) if not torch.equal(gaussian(old, path), gaussian(new, path))}
    assert moved == (set() if seen else {"cat", "dog"})
    assert torch.equal(gaussian(placed, "pug"), gaussian(new, "pug")) == (recipe == "fast")
    kl, (basset, beagle, hound) = (
        hitfast.ops.pairwise_kl(*new.gaussians.moments()),
        map(new.tree.find, ("basset", "beagle", "hound")),
    )
    assert kl[basset, hound] < 60
    assert min(kl[basset, beagle], kl[beagle, basset]) > 200
    assert hitfast.load(tmp_path).tree == CategoryTree(NEW)


def test_a_lone_new_leaf_among_many_is_drawn_more_often(tmp_path):
    leaves = [f"old{i}" for i in range(16)]
    tiny.trainer(tmp_path / "run", data=tiny.dataset(leaves)).fit(steps=1, progress=False)
    trainer = extender(tmp_path / "run", tmp_path / "out", tiny.dataset([*leaves, "new"]))
    targets = Hierarchy(trainer.tree, trainer._emphasis()).draw_targets(4000, True, torch.Generator().manual_seed(0))
    assert (targets == trainer.tree.find("new")).float().mean() == pytest.approx(0.2, abs=0.02)


def test_new_categories_alone_join_the_runs_data_and_the_result_resumes(runs, tmp_path):
    checkpoint = (runs / "fast/checkpoint.safetensors").read_bytes()
    data = tiny.write_tree(tmp_path / "new", ["cat/bengal"])
    whole = extender(runs / "fast", tmp_path / "whole", data, seed=3).fit(steps=2, progress=False)
    extender(runs / "fast", tmp_path / "parts", data, seed=3).fit(steps=1, progress=False)
    parts = HITExtender(out=tmp_path / "parts", resume=True, device="cpu").fit(steps=2, progress=False)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert hitfast.HITTrainer(out=tmp_path / "whole", resume=True).tree == CategoryTree([*OLD, "cat/bengal"])
    assert (runs / "fast/checkpoint.safetensors").read_bytes() == checkpoint


def test_seen_photographs_under_finer_labels_replace_the_runs_data(runs, tmp_path):
    finer = [f"{leaf}/{part}" for leaf in OLD for part in "ab"]
    trainer = extender(runs / "fast", tmp_path / "out", tiny.write_tree(tmp_path / "finer", finer), seen=True)
    assert trainer.added == finer


def test_photographs_that_lay_loose_in_a_folder_may_all_be_sorted_into_new_leaves(tmp_path):
    data = tiny.write_tree(tmp_path / "data", ["dog", "dog/pug", "cat"], each=8)
    assert "dog/other" in tiny.trainer(tmp_path / "run", data=data).fit(steps=1, progress=False).tree.leaf_paths
    (data / "dog/samoyed").mkdir()
    for file in data.glob("dog/*.png"):
        file.rename(data / "dog/samoyed" / file.name)
    with pytest.raises(InputError, match=r"lacks dog/other; .* pass --seen"):
        extender(tmp_path / "run", tmp_path / "out", data)
    model = extender(tmp_path / "run", tmp_path / "out", data, seen=True).fit(steps=1, progress=False)
    assert model.tree.leaf_paths == ["cat", "dog/pug", "dog/samoyed"]
    with pytest.raises(InputError, match=r"lacks dog/other$"):
        extender(tmp_path / "run", tmp_path / "gone", tiny.dataset(["ant", "cat", "dog/pug"]), seen=True)


def test_a_resumed_extension_remembers_that_the_photographs_were_seen(runs, tmp_path):
    extender(runs / "paper", tmp_path, seen=True).fit(steps=1, progress=False)
    model = extender(runs / "paper", tmp_path, resume=True).fit(steps=2, progress=False)
    assert torch.equal(gaussian(model, "dog"), gaussian(hitfast.load(runs / "paper"), "dog"))


def test_settings_may_add_or_drop_state_and_the_rates_go_on_where_they_were(tmp_path):
    old = tiny.trainer(tmp_path / "run", data=tiny.dataset(OLD), ema_rate=1, fidelity=0, lr=1e-3, lr_halving_steps=1)
    before = old.fit(steps=3, progress=False)
    trainer = extender(tmp_path / "run", tmp_path / "more", ema_rate=0.1, fidelity=0.5)
    assert trainer.config.lr == 1e-3 / 4
    torch.testing.assert_close(trainer.model().generator.state_dict(), before.generator.state_dict())
    trainer.fit(steps=1, progress=False)
    extender(tmp_path / "more", tmp_path / "most", tiny.dataset([*NEW, "fox"]), ema_rate=1, fidelity=0).step()


def test_the_default_time_is_a_quarter_of_the_first_runs_and_at_least_a_minute(runs, tmp_path):
    assert extender(runs / "fast", tmp_path / "short").default_minutes == 1
    long = tiny.trainer(tmp_path / "run", data=tiny.dataset(OLD))
    long.seconds = 40 * 60
    long.save()
    extender(tmp_path / "run", tmp_path / "more").save()
    assert extender(None, tmp_path / "more", resume=True).default_minutes == 10
    assert extender(tmp_path / "more", tmp_path / "most", tiny.dataset([*NEW, "fox"])).default_minutes == 10


def test_what_cannot_be_extended(runs, tmp_path):
    for arguments, options, message in [
        ((runs / "fast/model.safetensors", tmp_path), {}, "needs the discriminators"),
        ((runs / "fast", runs / "fast"), {"overwrite": True}, "a folder of its own"),
        ((runs / "fast", tmp_path, tiny.dataset(NEW[2:])), {}, "lacks bird"),
        ((runs / "fast", tmp_path, runs / "data"), {}, "no category that"),
        ((runs / "fast", tmp_path), {"backbone": "none"}, "keeps its backbone"),
        ((runs / "fast", tmp_path), {"width": 16}, "one of width changes"),
        ((None, runs / "fast"), {"resume": True}, "not an extension"),
    ]:
        with pytest.raises(InputError, match=message):
            extender(*arguments, **options)
    assert not list(tmp_path.iterdir())
