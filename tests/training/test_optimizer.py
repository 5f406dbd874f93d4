import copy

import torch
from torch import nn

from hitfast.training.optimizer import Adam, Average


def test_adam_equals_torchs_under_a_changing_rate():
    ours = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    theirs, x = copy.deepcopy(ours), torch.randn(2, 3, 5, 5)
    adam = Adam(ours, {"": 0.1}, (0.5, 0.99), weight_decay=0.01)
    plain = torch.optim.Adam(theirs.parameters(), 0.1, (0.5, 0.99), weight_decay=0.01)
    for scale in (1, 1, 0.5, 0.25):
        adam.scale_rates(scale)
        adam.minimise({"a": ours(x).square().mean(), "b": ours(x).mean()})
        plain.param_groups[0]["lr"] = 0.1 * scale
        (theirs(x).square().mean() + theirs(x).mean()).backward()
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_average_follows_closely_at_first_and_then_at_its_rate():
    average, expected = Average(nn.ParameterList([torch.zeros(())]), rate=0.25), 0.0
    for step in range(1, 100):
        average.follow([torch.tensor(float(step))])
        expected += max(1 / (1 + 0.05 * step), 0.25) * (step - expected)
    torch.testing.assert_close(average.model[0].item(), expected, rtol=1e-5, atol=0)
