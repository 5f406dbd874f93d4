"""The networks on the GPU kernels, against the same networks on the references in float64."""

import copy

import pytest
import torch

from hitfast import ops
from hitfast.hit.config import configure
from hitfast.hit.discriminators import MultiScaleDiscriminator, ProjectionDiscriminator
from hitfast.hit.generators import Generator
from hitfast.ops.selfcheck import relative_error
from hitfast.training.devices import placed


def assert_same_on_kernels(network, loss, size, device):
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # so that no bias is zero
    images = torch.randn(1, 3, size, size).contiguous(memory_format=torch.channels_last)

    def gradients(network, images):
        found = torch.autograd.grad(loss(network, images.requires_grad_()), network.parameters(), allow_unused=True)
        return torch.cat([gradient.flatten() for gradient in found if gradient is not None])

    with ops.reference_only():
        exact = gradients(copy.deepcopy(network).double(), images.double())
    with ops.record_paths() as taken, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = gradients(placed(network, device), images.to(device))
    assert {"bias_act", "bias_act backward"} <= {step.op for step in taken}
    assert relative_error(found, exact) < 1e-3


@pytest.mark.parametrize("settings", [{"recipe": "paper", "size": 64}, {"size": 32, "content_size": 8}], ids=str)
def test_generators(kernel_device, settings):
    def loss(generator, images):
        return generator.decoder(generator.content(images), generator.style(images)).square().mean()

    torch.manual_seed(0)
    assert_same_on_kernels(Generator(configure(settings | {"width": 8}, "cuda")), loss, 32, kernel_device)


def test_the_papers_networks_compile_whole(kernel_device):
    torch.manual_seed(0)
    torch.compiler.reset()
    generator = placed(Generator(configure({"recipe": "paper", "width": 8}, "cuda")), kernel_device)
    critic = placed(MultiScaleDiscriminator(4, 2, "reflect"), kernel_device)
    images = torch.randn(1, 64, 64, 3, device=kernel_device).permute(0, 3, 1, 2)

    def judged(images):
        content = images.new_ones(1, 16, 16, 32).cumsum(1).permute(0, 3, 1, 2)
        return critic(generator.decoder(content, generator.style(images)), images.new_ones(1, 2))[0].logits

    with torch.no_grad():
        torch.testing.assert_close(torch.compile(judged, fullgraph=True, backend="eager")(images), judged(images))


def test_the_papers_discriminator(kernel_device):
    def loss(critic, images):
        return sum(verdict.realness.square().mean() for verdict in critic(images, images.new_ones(1, 2)))

    torch.manual_seed(0)
    assert_same_on_kernels(MultiScaleDiscriminator(4, 2, "reflect"), loss, 64, kernel_device)


def test_r1_through_the_projection_discriminator(kernel_device):
    def loss(critic, images):
        realness = critic(images, images.new_ones(1, 2))[0].realness.sum()
        return torch.autograd.grad(realness.square(), images, create_graph=True)[0].square().sum()

    torch.manual_seed(0)
    assert_same_on_kernels(ProjectionDiscriminator(8, 32, 2, 2), loss, 32, kernel_device)
