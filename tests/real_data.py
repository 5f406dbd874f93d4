"""Real photographs, for the tests that can have them."""

import os
from pathlib import Path

import pytest


def real_data(name):
    if not (root := os.environ.get("HITFAST_TEST_DATA")):
        pytest.skip("HITFAST_TEST_DATA is not set")
    return Path(root, name)
