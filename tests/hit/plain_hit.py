"""The paper's networks and losses in nothing but torch.nn.functional, on the product's own weights."""

import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence


class PlainHIT:
    def __init__(self, model, critics):
        self.weights = dict(model.named_parameters()) | dict(critics.named_parameters())
        self.nodes = model.tree.nodes
        depth = len(self.nodes[-1])
        leaves = [self.nodes[leaf] for leaf in model.tree.leaves]
        self.levels = [sorted({leaf[:level] for leaf in leaves}) for level in range(1, depth + 1)]

    def conv(self, x, name, stride=1):
        weight = self.weights[f"{name}.weight"]
        x = F.pad(x, [(weight.shape[-1] - 1) // 2] * 4, "reflect")
        return F.conv2d(x, weight, self.weights[f"{name}.bias"], stride)

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def blocks(self, x, name, gammas, betas):
        def layer(h, i):
            return F.instance_norm(self.conv(h, f"{name}.convs.{i}")) * gammas[i] + betas[i]

        for i in (0, 2, 4):
            x = x + layer(layer(x, i).relu(), i + 1)
        return x

    def content(self, x):
        for i in range(3):
            x = F.instance_norm(self.conv(x, f"generator.content.convs.{i}", 2 if i else 1)).relu()
        return self.blocks(x, "generator.content.blocks", [1] * 6, [0] * 6)

    def style(self, x):
        for i in range(5):
            x = self.conv(x, f"generator.style.convs.{i}", 2 if i else 1).relu()
        return self.linear(x.mean((2, 3)), "generator.style.head")

    def decode(self, x, style):
        name = "generator.decoder"
        for i in range(2):
            style = self.linear(style, f"{name}.mapping.hidden.{i}").relu()
        modulation = self.linear(style, f"{name}.mapping.out")[..., None, None].chunk(12, 1)
        x = self.blocks(x, f"{name}.blocks", modulation[:6], modulation[6:])
        for i in range(2):
            x = self.conv(F.interpolate(x, scale_factor=2), f"{name}.ups.{i}")
            x = (x - x.mean((1, 2, 3), True)) / (x.std((1, 2, 3), keepdim=True) + 1e-5)
            scale, shift = (self.weights[f"{name}.{kind}.{i}"].view(-1, 1, 1) for kind in ("scales", "shifts"))
            x = (x * scale + shift).relu()
        return self.conv(x, f"{name}.to_rgb").tanh()

    def judge(self, x):
        """For each scale: realness, and for each image the probabilities of (class, probability) on every level."""
        for scale in range(3):
            h = x
            for i in range(4):
                h = F.leaky_relu(self.conv(h, f"pixels.trunks.{scale}.{i}", 2), 0.2)
            h = self.linear(h.flatten(2).mT, f"pixels.heads.{scale}")
            logits = h[..., 1:].mean(1).split([len(level) for level in self.levels], 1)
            by_level = zip(self.levels, logits, strict=True)
            yield h[..., 0], [pair for level, z in by_level for pair in zip(level, z.softmax(1).T, strict=True)]
            x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)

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
