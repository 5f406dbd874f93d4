"""What is known about the run that a model came from."""

from pathlib import Path

from hitfast.data.catalog import data_paths
from hitfast.training import storage
from hitfast.training.run_folder import RunFolder


def run_around(path: Path) -> RunFolder | None:
    """The run with this folder, or with this as its model or its best model."""
    run = RunFolder(path if path.is_dir() else path.parent)
    return run if path in (run.path, run.model, run.best) and run.config.is_file() else None


def data_of_run(path: Path) -> list[Path]:
    """The folders and manifests that `run_around(path)` trained on. Empty if it was a dataset, or there is no run."""
    run = run_around(path.expanduser())
    return data_paths(storage.read_json(run.config, "run").get("data") or []) if run else []
