import pytest

from hitfast import pretrained


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("resnet18.tv_in1k", "timm/resnet18.tv_in1k"),
        ("unknown", "timm/unknown"),
        ("someone/resnet18", "someone/resnet18"),
    ],
)
def test_a_name_finds_its_repository(monkeypatch, tmp_path, name, repository):
    (tmp_path / repository).mkdir(parents=True)
    (tmp_path / repository / "config.json").write_text("{}")
    monkeypatch.setattr(pretrained, "_fetched", tmp_path.joinpath)
    assert pretrained.locate(name) == ({}, tmp_path / repository / "model.safetensors")
