"""What each process of `test_two_processes_train_one_run` does."""

import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from hitfast import HITTrainer, InputError
from hitfast.training.distributed import GradientPool
from tests import tiny


def stop(_status):
    raise StopIteration


def main(folder, rank):
    def trainer(name, **options):
        # The second process is as on another machine, where the run folder does not exist.
        return tiny.trainer(folder / ("elsewhere" if rank else "") / name, data=folder / "data", **options)

    whole = trainer("whole")
    whole.fit(steps=5, progress=False)  # with two R1 steps
    state = {name: tensor.contiguous() for name, tensor in whole.state.state_dict().items()}
    save_file(
        state | {"batch": whole.batches._pixels, "rng": whole.rng.get_state()}, folder / f"rank-{rank}.safetensors"
    )

    parts = trainer("parts")
    parts.fit(steps=5, callbacks=[stop], progress=False)
    assert parts.steps == 1
    resumed = trainer("parts", resume=True)
    resumed.fit(steps=5, progress=False)
    torch.testing.assert_close(resumed.state.state_dict(), whole.state.state_dict(), rtol=0, atol=0)

    grown = HITTrainer(out=folder / "grown", resume=True, device="cpu")
    grown.fit(minutes=0.002, progress=False)
    assert grown.world.most(grown.steps, -grown.steps) == [grown.steps, -grown.steps]

    gradient = torch.full((3,), 1.0 + rank)
    assert GradientPool(whole.world).combine([gradient])
    assert gradient.tolist() == [1.5] * 3

    with pytest.raises(InputError, match="already holds a run"):
        trainer("whole")
    with pytest.raises(InputError, match="need the same settings"):
        trainer("unlike", seed=rank)
    assert not (folder / "elsewhere").exists()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
