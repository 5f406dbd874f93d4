import warnings

import pytest
import torch

from hitfast import ops


@pytest.fixture(autouse=True)
def _exact_and_never_quietly_unpatched():
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        warnings.simplefilter("error", ops.FallbackWarning)
        yield
