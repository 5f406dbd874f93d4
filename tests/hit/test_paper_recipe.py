import pytest
import torch

from hitfast.bench.plain_hit import PlainLosses, PlainNetworks
from hitfast.bench.plain_ops import moments_norm
from hitfast.data.tree import CategoryTree
from hitfast.hit.config import configure
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics, Objective
from hitfast.training.compiling import Compiler
from tests import tiny
from tests.hit.plain_hit import PlainHIT

THREE_BY_FOUR = [f"{branch}/{leaf}" for branch in "abc" for leaf in "wxyz"]


def networks(settings, leaves):
    config, tree = configure(settings, "cuda"), CategoryTree(leaves)
    hierarchy = Hierarchy(tree)
    return HIT(config, tree), Critics(config, hierarchy, None), hierarchy


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def test_parameter_counts():
    model, critics, _ = networks({"recipe": "paper"}, THREE_BY_FOUR)
    assert count(model) == 12_402_955
    assert count(model, critics) == 20_697_211
    assert round(count(networks({}, THREE_BY_FOUR)[0]) / 1e6, 1) == 12.9


def assert_same_losses(actual, expected, module):
    assert actual.keys() == expected.keys()
    for name, loss in actual.items():
        assert expected[name] != 0
        torch.testing.assert_close(loss, expected[name], msg=lambda text, name=name: f"{name}: {text}")
    parameters = list(module.parameters())
    gradients = [
        torch.autograd.grad(sum(terms.values()), parameters, materialize_grads=True) for terms in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("leaves", "targets"),
    [(THREE_BY_FOUR, ["/", "b", "c/x"]), (tiny.RAGGED, ["/", "dog", "bird"]), (["a", "b"], ["/", "a", "b"])],
    ids=["3x4", "ragged", "flat"],
)
def test_losses_and_gradients_equal_the_plain_formulation(leaves, targets):
    torch.manual_seed(0)
    model, critics, hierarchy = (module.double() for module in networks(tiny.PAPER, leaves))
    with torch.no_grad():
        model.gaussians.mean *= 4  # so that pairs lie on each side of both thresholds
        for parameter in [*model.parameters(), *critics.parameters()]:
            parameter += 0.05 * torch.randn_like(parameter)  # so that no bias is zero
        model.gaussians.mean[0] = model.gaussians.logvar[0] = 0
    objective = Objective(model, critics, hierarchy, None, torch.Generator(), Compiler())
    plain = PlainHIT(model, critics)
    real = torch.rand(3, 3, 64, 64, dtype=torch.float64) * 2 - 1
    own = torch.tensor([model.tree.leaves[i] for i in (0, -1, 1)])
    targets = torch.tensor([model.tree.find(target) for target in targets])
    noise = torch.randn(6, 8, dtype=torch.float64)

    made = objective.generate(real, targets, model.gaussians.styles(targets.repeat_interleave(2), noise))
    actual = objective.judged_terms(made, objective.observe(made.translations, targets))
    actual |= objective.own_terms(made, own)
    assert_same_losses(actual, plain.generator_terms(real, own, targets, noise), model)
    baseline = PlainLosses(PlainNetworks(model, critics, moments_norm), hierarchy)  # what `hitfast bench` times
    torch.testing.assert_close(baseline.generator(real, own, targets, noise), sum(actual.values()))

    fake = plain.decode(plain.content(real), model.gaussians.styles(targets, noise[:3])).detach()
    actual = objective.critic_terms(objective.observe(real, own), objective.observe(fake, targets), with_r1=False)
    assert_same_losses(actual, plain.discriminator_terms(real, own, fake), critics)
    torch.testing.assert_close(baseline.discriminator(real, own, targets, noise[:3]), sum(actual.values()))


def test_targets_are_one_level_a_batch_and_uniform_within_it():
    tree, rng = CategoryTree(tiny.RAGGED), torch.Generator().manual_seed(0)
    hierarchy = Hierarchy(tree)
    batches = [hierarchy.draw_targets(600, False, rng) for _ in range(40)]
    assert {frozenset(batch.tolist()) for batch in batches} == set(map(frozenset, [[0], *tree.levels]))
    counts = hierarchy.draw_targets(6000, True, rng).bincount()[tree.leaves]
    assert counts.sum() == 6000
    assert counts.min() > 900


def test_the_root_stays_standard_while_the_other_gaussians_learn(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.PAPER)
    before = trainer.model().gaussians
    after = trainer.fit(steps=2, progress=False).gaussians
    assert not after.mean[0].any()
    assert not after.logvar[0].any()
    assert (after.mean[1:] != before.mean[1:]).all()
