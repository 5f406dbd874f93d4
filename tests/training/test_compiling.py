import torch

from tests import tiny


def test_compiled_networks_are_whole_graphs_and_give_the_same_losses(tmp_path, monkeypatch):
    """Traces forward and backward. Generating code for them would take minutes."""
    tiny.write_backbone(tmp_path / "net")
    compile_, wrapped = torch.compile, []

    def traced(function, **options):
        wrapped.append(function)
        return compile_(function, backend="aot_eager", fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", traced)
    for name, recipe in {"fast": tiny.FAST | {"backbone": tmp_path / "net"}, "paper": tiny.PAPER}.items():
        eager, compiled = (tiny.trainer(tmp_path / f"{name}{on}", recipe, compile=on).step() for on in (False, True))
        torch.testing.assert_close(compiled, eager, rtol=1e-2, atol=1e-3)
        torch.compiler.reset()
    assert sum(isinstance(function, torch.nn.Module) for function in wrapped) == 6 + 4
