"""The engine that trains every model: loop, graph capture, averaging, checkpoints and logs."""
