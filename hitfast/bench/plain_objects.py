"""The object methods' baseline: the `paper` recipe's step in ordinary PyTorch, on a hitfast trainer's weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast.bench import plain_ops
from hitfast.objects.inpainting import practice_holes, spread_inwards, with_fringe
from hitfast.objects.trainer import ObjectTrainer
from hitfast.objects.windows import Crops, cutout


class PlainObjectLosses:
    def __init__(self, state: Any, config: Any, norm: plain_ops.Norm) -> None:
        self.state, self.config, self._norm = state, config, norm

    def norm(self, x: Tensor) -> Tensor:
        return self._norm(x, None, None)

    def branch(self, blocks: Any, x: Tensor) -> Tensor:
        if isinstance(blocks, nn.Sequential):
            for block in blocks:
                weights: Any = block.parameters()
                x = plain_ops.bottlenext(x, *weights, norm=self._norm)
            return x
        for first, second in zip(blocks.convs[::2], blocks.convs[1::2], strict=True):
            no_style: Any = [None] * 4
            x = plain_ops.resblock(x, first.weight, second.weight, *no_style, norm=self._norm)
        return x

    def generate(self, target: int, x: Tensor) -> Tensor:
        network, maps = self.state["model"].generators[target].network, []
        for down in network.pyramid.downs:
            x = self.norm(_conv(down, x)).relu()
            maps.append(x)
        x, *finer = [self.branch(blocks, maps[-1 - i]) for i, blocks in enumerate(network.pyramid.branches)]
        for i, up in enumerate(network.pyramid.ups):
            x = self.norm(F.conv_transpose2d(x, up.weight, None, 2, 1, 1)).relu()
            x = x + finer[i] if i < len(finer) else x
        x = _conv(network.head, x).tanh()
        return cutout(x[:, :3], (x[:, 3:] + 1) / 2)

    def judge(self, critic: Any, x: Tensor) -> list[Tensor]:
        scores = []
        for scale, trunk in enumerate(critic.trunks):
            h = x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) if scale else x
            for i, conv in enumerate(list(trunk)[:-1]):
                h = F.leaky_relu(self.norm(_conv(conv, h)) if i and critic.published else _conv(conv, h), 0.2)
            scores.append(plain_ops.wide(_conv(trunk[-1], h)))
        return scores

    def inpaint(self, label: int, smooth: Tensor, unknown: Tensor) -> Tensor:
        network, x, skips = self.state["model"].inpainters[label], torch.cat([smooth, unknown], 1), []
        for conv in (*network.downs, *network.middle):
            x = F.leaky_relu(_conv(conv, x), 0.2)
            skips.append(x)
        for up, skip in zip(network.ups, (skips[1], skips[0]), strict=True):
            x = F.leaky_relu(plain_ops.upsample_conv(x, up.weight, up.bias) + skip, 0.2)
        by_colour = _conv(network.head, x).unflatten(1, (4, 3)).transpose(1, 2).flatten(1, 2)
        return smooth + F.pixel_shuffle(by_colour, 2) * unknown

    def draw(self, crops: Crops, holes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The translations, the completed backgrounds, where those were filled, and the losses that need no critic."""
        config, real, hidden = self.config, crops.cutouts(), with_fringe(crops.hidden)
        (same_a, fake_a), (fake_b, same_b) = self.generate(0, real).chunk(2), self.generate(1, real).chunk(2)
        back = torch.cat([self.generate(0, fake_b), self.generate(1, fake_a)])
        total = config.identity_weight * F.l1_loss(torch.cat([same_a, same_b]).float(), real)
        total = total + config.cycle_weight * F.l1_loss(back.float(), real)
        holes = holes * (1 - hidden)
        unknown = hidden + holes
        halves = zip(spread_inwards(crops.colours, unknown).chunk(2), unknown.chunk(2), strict=True)
        completed = torch.cat([self.inpaint(label, *half) for label, half in enumerate(halves)])
        error = ((completed - crops.colours) * holes).abs().sum() / 3 / holes.sum().clamp_min(1)
        return torch.cat([fake_a, fake_b]), completed, unknown, total + config.inpainting_weight * error

    def backgrounds(self, completed: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
        critics = self.state["background_critics"]
        realness = torch.cat([self.judge(critics[i], half)[0] for i, half in enumerate(completed.chunk(2))])
        return realness, F.avg_pool2d(unknown, 8)

    def critics(self, real: Tensor, fake: Tensor, completed: Tensor, unknown: Tensor) -> Tensor:
        pairs = zip(self.state["critics"].pixels, real.chunk(2), fake.chunk(2), strict=True)
        maps = [scores.chunk(2) for critic, a, b in pairs for scores in self.judge(critic, torch.cat([a, b]))]
        realness, filled = self.backgrounds(completed, unknown)
        total = torch.stack([(a - 1).square().mean() + b.square().mean() for a, b in maps]).mean()
        return total + (realness - 1 + filled).square().mean()

    def fooling(self, fake: Tensor, completed: Tensor, unknown: Tensor) -> Tensor:
        pairs = zip(self.state["critics"].pixels, fake.chunk(2), strict=True)
        costs = [(scores - 1).square().mean() for critic, own in pairs for scores in self.judge(critic, own)]
        realness, filled = self.backgrounds(completed, unknown)
        return torch.stack(costs).mean() + self.config.background_weight * ((realness - 1).square() * filled).mean()


def _conv(layer: Any, x: Tensor) -> Tensor:
    return plain_ops.conv(x, layer.weight, layer.bias, layer.padding_mode, layer.stride[0])


def plain_object_step(trainer: ObjectTrainer, *, bf16: bool, compiled: bool) -> Callable[[], None]:
    """One update of every network on a fixed batch, ready for graph capture."""
    config, device, state = trainer.config, trainer.device, trainer.state
    losses = PlainObjectLosses(state, config, plain_ops.moments_norm if compiled else plain_ops.builtin_norm)
    parts: Any = losses.draw, losses.critics, losses.fooling
    draw, critic_loss, fooling = map(torch.compile, parts) if compiled else parts
    trainer.batches.load(0)
    crops = trainer.batches.current(trainer.rng, torch.float32)
    critics = nn.ModuleList([state["critics"], state["background_critics"]]).requires_grad_(True)
    options: dict[str, Any] = {"fused": True, "capturable": device.type == "cuda"}
    adam, critic_adam = (
        torch.optim.Adam(network.parameters(), config.lr, (config.beta1, config.beta2), **options)
        for network in (state["model"], critics)
    )
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)

    def update(optimizer: torch.optim.Adam, loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def step() -> None:
        critics.requires_grad_(True)
        with autocast:
            fake, completed, unknown, own = draw(crops, practice_holes(crops.masks, None))
            loss = critic_loss(crops.cutouts(), fake.detach(), completed.detach(), unknown)
        update(critic_adam, loss)
        critics.requires_grad_(False)
        with autocast:
            loss = own + fooling(fake, completed, unknown)
        update(adam, loss)

    return step
