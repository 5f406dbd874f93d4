import pytest
import torch

from hitfast.metrics.cache import FeatureCache

PIXELS = torch.arange(5, dtype=torch.uint8)[:, None, None, None].expand(5, 4, 4, 3)


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """Asks a new cache for features, and returns which images had to be computed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def ask(rows, network="a", kinds=("mean",)):
        seen = []

        def compute(pixels):
            seen.extend(pixels[:, 0, 0, 0].tolist())
            return {"mean": pixels.float().mean((1, 2)), "all": pixels.float().flatten(1)}

        features = FeatureCache().features(network, kinds, PIXELS[rows], compute)
        assert {kind: values[:, -1].tolist() for kind, values in features.items()} == dict.fromkeys(kinds, rows)
        return seen

    return ask


def test_only_new_images_networks_and_kinds_are_computed(computed):
    assert computed([0, 1, 2]) == [0, 1, 2]
    assert computed([2, 3, 0]) == [3]
    assert computed([0], network="b") == [0]
    assert computed([0], kinds=("mean", "all")) == [0]
    assert computed([0], kinds=("all",)) == []


def test_a_damaged_cache_is_named_and_done_without(computed, caplog):
    computed([0])
    FeatureCache().path.write_bytes(b"not a database" * 100)
    assert computed([0, 1]) == [0, 1]
    assert caplog.text.count("features-1.sqlite cannot be used") == 1
