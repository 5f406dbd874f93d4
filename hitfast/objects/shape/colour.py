"""The colour network, which paints a filled outline, and its update."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast.gan import losses
from hitfast.objects.critics import Critics, Evidence
from hitfast.objects.generators import Pix2PixHD
from hitfast.objects.shape.config import ShapeConfig
from hitfast.objects.step import Terms, Tools, adam, logged
from hitfast.objects.windows import cutout, stacked
from hitfast.training.devices import placed

GRAIN = 1, 12, 12
"""The shape of the noise that a painter draws an object's markings from."""
_BLURS = 8, 3  # a blur's width goes into the square's side so many times


def dense_drawing(masks: Tensor, grain: Tensor) -> Tensor:
    """[N, 4, S, S]: the filled outline, two blurs that tell how deep inside it a pixel lies, and smooth noise."""
    filled, side = masks.float().contiguous(), masks.shape[-1]
    blurs = [_box_blur(filled, side // parts | 1) for parts in _BLURS]
    noise = F.interpolate(grain, (side, side), mode="bilinear") * filled
    return stacked(*(2 * plane - 1 for plane in (filled, *blurs)), noise).to(masks.dtype)


def _box_blur(x: Tensor, width: int) -> Tensor:
    return F.avg_pool2d(F.avg_pool2d(x, (width, 1), 1, (width // 2, 0)), (1, width), 1, (0, width // 2))


class Painter(nn.Module):
    """Filled outlines [N, 1, S, S] and a grain for each, to cutouts of one class."""

    def __init__(self, config: ShapeConfig) -> None:
        super().__init__()
        depths = {"halvings": config.halvings, "blocks": config.blocks, "local_blocks": config.local_blocks}
        self.network = Pix2PixHD(4, 3, config.width, efficient=True, groups=None, **depths)
        self._strength = float(config.grain)

    def forward(self, masks: Tensor, grain: Tensor) -> Tensor:
        return cutout(self.network(dense_drawing(masks, self._strength * grain)), masks)


class ColourStep:
    """First the critics, then the painters, on real objects cut out by their outlines.

    A cutout carries its mask, so the critics judge colours given the outline, as pix2pixHD's do.
    """

    def __init__(self, painters: nn.ModuleList, config: ShapeConfig, tools: Tools) -> None:
        self._config, self._rng, self._painters = config, tools.rng, list(map(tools.compiler, painters))
        self._critics = placed(Critics(config, len(painters), tools), tools.rng.device)
        self._layers = [tools.compiler(critic.features) for critic in self._critics.pixels]  # type: ignore[arg-type]
        self._adam, self._critic_adam = adam(painters, config), adam(self._critics, config)
        self.state: dict[str, nn.Module] = {
            "critics": self._critics,
            "painter_adam": self._adam,
            "critic_adam": self._critic_adam,
        }

    def __call__(self, cutouts: Tensor, with_r1: bool) -> Terms:
        critics, runs = self._critics, zip(self._painters, cutouts[:, 3:].chunk(len(self._painters)), strict=True)
        painted = torch.cat([paint(masks, self._grain(len(masks))) for paint, masks in runs])
        draws = critics.draws(cutouts)  # feature matching compares each with its own original, place by place
        real, fake = critics.observe(cutouts, draws), critics.observe(painted, draws)
        critics.requires_grad_(True)
        critic_terms = critics.critic_terms(real, fake, with_r1)
        self._critic_adam.minimise(critic_terms)
        critics.requires_grad_(False)
        terms = self._painter_terms(real, fake)
        self._adam.minimise(terms)
        return logged(painter=terms, discriminator=critic_terms)

    def _grain(self, count: int) -> Tensor:
        return torch.randn(count, *GRAIN, generator=self._rng, device=self._rng.device)

    def _painter_terms(self, real: Evidence, fake: Evidence) -> Terms:
        of_fake = self._features(fake)
        terms = self._critics.judged_terms(fake, [layers[-1].float() for layers in of_fake])
        if self._config.matching_weight:
            pairs = zip(of_fake, self._features(real), strict=True)
            gaps = [losses.l1(a, b) for ours, theirs in pairs for a, b in zip(ours[:-1], theirs, strict=False)]
            terms["matching"] = losses.total(gaps) * (self._config.matching_weight / len(of_fake))
        return terms

    def _features(self, seen: Evidence) -> list[list[Tensor]]:
        """For each class and scale, the critic's layers. The last is realness."""
        runs = zip(self._layers, seen.cutouts.chunk(len(self._layers)), strict=True)
        return [layers for features, own in runs for layers in features(own)]
