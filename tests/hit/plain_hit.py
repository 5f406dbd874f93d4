"""The paper's losses, written term by term from its equations, over the plain PyTorch networks."""

import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from hitfast.bench.plain_hit import PlainNetworks


class PlainHIT(PlainNetworks):
    def __init__(self, model, critics):
        super().__init__(model, critics)
        self.nodes = model.tree.nodes
        depth = len(self.nodes[-1])
        leaves = [self.nodes[leaf] for leaf in model.tree.leaves]
        self.levels = [sorted({leaf[:level] for leaf in leaves}) for level in range(1, depth + 1)]

    def judge(self, x):
        """For each scale: realness, and (class, each image's probability of it) for the classes of every level."""
        for realness, logits in super().judge(x):
            by_level = zip(self.levels, logits.split([len(level) for level in self.levels], 1), strict=True)
            yield realness, [pair for level, z in by_level for pair in zip(level, z.softmax(1).T, strict=True)]

    def gaussian(self, node):
        mean, logvar = (self.weights[f"gaussians.{name}"][node] for name in ("mean", "logvar"))
        return Normal(mean, (logvar / 2).exp()) if node else Normal(torch.zeros_like(mean), 1)

    def is_within(self, inner, outer):
        return inner[: len(outer)] == outer

    def cross_entropy(self, classes, nodes):
        """Eq. 7."""
        hits = [p[i] for c, p in classes for i, node in enumerate(nodes) if self.is_within(self.nodes[node], c)]
        return -sum(p.log() for p in hits) / len(nodes)

    def entropy(self, classes, targets):
        """Eq. 4."""
        total = 0
        for category, p in classes:
            for samples, target in zip(p.view(len(targets), -1), targets, strict=True):
                if category != self.nodes[target] and self.is_within(category, self.nodes[target]):
                    total += samples.mean() * samples.mean().log() - (samples * samples.log()).mean()
        return total / len(targets)

    def divergence(self):
        """Eq. 2 and 3."""
        positive, negative = [], []
        for i, inner in enumerate(self.nodes):
            for j, outer in enumerate(self.nodes):
                excess = (kl_divergence(self.gaussian(i), self.gaussian(j)).sum() - 50).relu()
                if i != j:
                    positive.append(excess) if self.is_within(inner, outer) else negative.append((200 - excess).relu())
        return sum(positive) / len(positive) + sum(negative) / len(negative)

    def discriminator_terms(self, real, leaves, fake):
        terms = {"adversarial": 0, "class": 0}
        for (of_real, classes), (of_fake, _) in zip(self.judge(real), self.judge(fake), strict=True):
            terms["adversarial"] += ((of_real - 1) ** 2).mean() + (of_fake**2).mean()
            terms["class"] += self.cross_entropy(classes, leaves)
        return terms

    def generator_terms(self, x, leaves, targets, noise):
        each = len(noise) // len(x)
        nodes = targets.repeat_interleave(each).tolist()
        styles = torch.stack(
            [self.gaussian(n).mean + self.gaussian(n).stddev * z for n, z in zip(nodes, noise, strict=True)]
        )
        content, own = self.content(x), self.style(x)
        contents = content.repeat_interleave(each, 0)
        fake = self.decode(contents, styles)
        distances = [
            ((style - self.gaussian(node).mean) / self.gaussian(node).stddev).square().sum()
            for style, leaf in zip(own, leaves, strict=True)
            for node, category in enumerate(self.nodes)
            if self.is_within(self.nodes[leaf], category)
        ]
        verdicts = list(self.judge(fake))
        return {
            "adversarial": sum(((realness - 1) ** 2).mean() for realness, _ in verdicts),
            "class": sum(self.cross_entropy(classes, nodes) for _, classes in verdicts),
            "entropy": sum(self.entropy(classes, targets) for _, classes in verdicts),
            "image": 10 * F.l1_loss(self.decode(content, own), x),
            "content": F.l1_loss(self.content(fake), contents),
            "style": F.l1_loss(self.style(fake), styles),
            "divergence": self.divergence(),
            "mahalanobis": sum(distances) / 2 / len(x),
        }
