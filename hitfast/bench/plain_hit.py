"""The baseline for training and translating: the `paper` recipe in ordinary PyTorch, on a hitfast model's weights."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.bench import plain_ops
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics


class PlainNetworks:
    def __init__(self, model: HIT, critics: Critics, norm: plain_ops.Norm = plain_ops.builtin_norm) -> None:
        self.weights = dict(model.named_parameters()) | dict(critics.named_parameters())
        self.norm, self.mode = norm, model.config.padding

    def layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def conv(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.layer(name)
        return plain_ops.conv(x, weight, bias, self.mode, stride=2 if weight.shape[-1] == 4 else 1)

    def blocks(self, x: Tensor, name: str, modulation: Sequence[Tensor | None]) -> Tensor:
        for i in (0, 2, 4):
            hidden = self.norm(self.conv(x, f"{name}.convs.{i}"), modulation[i], modulation[6 + i]).relu()
            x = x + self.norm(self.conv(hidden, f"{name}.convs.{i + 1}"), modulation[i + 1], modulation[7 + i])
        return x

    def content(self, x: Tensor) -> Tensor:
        for i in range(3):
            x = self.norm(self.conv(x, f"generator.content.convs.{i}"), None, None).relu()
        return self.blocks(x, "generator.content.blocks", [None] * 12)

    def style(self, x: Tensor) -> Tensor:
        for i in range(5):
            x = self.conv(x, f"generator.style.convs.{i}").relu()
        return plain_ops.wide(F.linear(x.mean((2, 3)), *self.layer("generator.style.head")))

    def decode(self, x: Tensor, style: Tensor) -> Tensor:
        name = "generator.decoder"
        for i in range(2):
            style = F.linear(style, *self.layer(f"{name}.mapping.hidden.{i}")).relu()
        x = self.blocks(x, f"{name}.blocks", F.linear(style, *self.layer(f"{name}.mapping.out")).chunk(12, 1))
        for i in range(2):
            x = plain_ops.upsample_conv(x, *self.layer(f"{name}.ups.{i}"), self.mode)
            deviation, mean = torch.std_mean(plain_ops.wide(x), (1, 2, 3), keepdim=True)
            scale, shift = (self.weights[f"{name}.{kind}.{i}"].view(-1, 1, 1) for kind in ("scales", "shifts"))
            x = ((x - mean) * (scale / (deviation + plain_ops.EPS)) + shift).to(x.dtype).relu()
        return self.conv(x, f"{name}.to_rgb").tanh()

    def judge(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Realness and class logits, at each scale."""
        for scale in range(3):
            if scale:
                x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
            h = x
            for i in range(4):
                h = F.leaky_relu(self.conv(h, f"pixels.trunks.{scale}.{i}"), 0.2)
            h = plain_ops.wide(F.linear(h.permute(0, 2, 3, 1), *self.layer(f"pixels.heads.{scale}")))
            yield h[..., 0], h[..., 1:].mean((1, 2))


class PlainLosses:
    """The two totals. Each takes images, their leaves, a target for each, and the noise for the targets' styles."""

    def __init__(self, networks: PlainNetworks, tree: Hierarchy) -> None:
        self.nets, self.tree = networks, tree
        self.mean, self.logvar = networks.weights["gaussians.mean"], networks.weights["gaussians.logvar"]

    def styles(self, nodes: Tensor, noise: Tensor) -> Tensor:
        return self.mean[nodes] + (self.logvar[nodes] / 2).exp() * noise

    def discriminator(self, x: Tensor, leaves: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        with torch.no_grad():
            fake = self.nets.decode(self.nets.content(x), self.styles(targets, noise))
        total, n = x.new_zeros(()), len(x)
        for realness, logits in self.nets.judge(torch.cat([x, fake.to(x.dtype)])):
            total = total + (realness[:n] - 1).square().mean() + realness[n:].square().mean()
            total = total + self.tree.classification_loss(logits[:n], leaves)
        return total

    def generator(self, x: Tensor, leaves: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        nets, tree, each = self.nets, self.tree, len(noise) // len(x)
        content, own, nodes = nets.content(x), nets.style(x), targets.repeat_interleave(each)
        contents, styles = content.repeat_interleave(each, 0), self.styles(nodes, noise)
        fake = nets.decode(contents, styles)
        total = 10 * F.l1_loss(plain_ops.wide(nets.decode(content, own)), x) + F.l1_loss(nets.style(fake), styles)
        total = total + F.l1_loss(plain_ops.wide(nets.content(fake)), plain_ops.wide(contents))
        total = total + plain_ops.divergence(self.mean, self.logvar, tree.nested)
        distances = ((own[:, None] - self.mean).square() / self.logvar.exp()).sum(2)
        total = total + (distances * tree.paths[leaves]).sum(1).mean() / 2
        for realness, logits in nets.judge(fake):
            total = total + (realness - 1).square().mean() + tree.classification_loss(logits, nodes)
            by_source = logits.unflatten(0, (-1, each))
            total = total + plain_ops.entropy(by_source, tree.classes_below[targets], tree.level_sizes)
        return total


def plain_step(model: HIT, critics: Critics, tree: Hierarchy, *, bf16: bool, compiled: bool) -> Callable[[], None]:
    """One update of each network on a fixed batch, ready for graph capture."""
    config, device = model.config, model.device
    norm = plain_ops.moments_norm if compiled else plain_ops.builtin_norm
    losses, n = PlainLosses(PlainNetworks(model, critics, norm), tree), config.batch_size
    x = torch.rand(n, config.size, config.size, 3, device=device).permute(0, 3, 1, 2) * 2 - 1
    leaves = tree.members[-1:].repeat(n)
    updates = []
    for network, loss, each in (critics, losses.discriminator, 1), (model, losses.generator, config.styles_per_source):
        betas, capturable = (config.beta1, config.beta2), device.type == "cuda"
        adam = torch.optim.Adam(
            network.parameters(), config.lr, betas, weight_decay=config.weight_decay, fused=True, capturable=capturable
        )
        updates.append((network, adam, torch.compile(loss, fullgraph=True) if compiled else loss, each))

    def step() -> None:
        for network, adam, loss, each in updates:
            critics.requires_grad_(network is critics)
            targets = torch.randint(len(tree.nested), (n,), device=device)
            noise = torch.randn(n * each, config.style_dim, device=device)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
                total = loss(x, leaves, targets, noise)
            total.backward()
            adam.step()
            adam.zero_grad()

    return step
