import gc

import pytest
import torch

from hitfast.nn import capturing
from tests.training.recorded_graph import pretend_cuda


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_work_is_captured_as_it_was_rehearsed(monkeypatch, mode):
    """Leaving inference mode also switches on gradients and autograd's threads."""
    pretend_cuda(monkeypatch)

    def work():
        return torch.cuda.current_stream(), torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()

    def disturbances():
        return torch.is_inference_mode_enabled(), gc.isenabled(), torch.backends.cudnn.benchmark

    with mode(), capturing.cudnn_search(True):
        with capturing.on_first_lane():
            rehearsed = work()
        assert capturing.capture(work)[1] == rehearsed == (capturing.lanes()[0], mode is torch.enable_grad, False)
        assert not any(capturing.capture(disturbances)[1])
    assert gc.isenabled()


@pytest.mark.gpu
def test_a_graph_outlives_another_that_shared_its_workspace():
    a, b = torch.randn(8, 2**18, device="cuda"), torch.randn(2**18, 8, device="cuda")  # summed in parts
    with capturing.on_first_lane():
        expected = a @ b
    (graph, product), other = (capturing.capture(lambda: a @ b) for _ in range(2))
    del other
    torch.cuda.empty_cache()
    graph.replay()
    torch.testing.assert_close(product, expected)
