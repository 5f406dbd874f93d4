"""`hitfast.patch`: running another codebase's modules on the ops.

A module's own `forward` is run on stand-ins (`sandbox`), which yields a graph of known steps (`tracing`), and a
record of all that the graph assumes (`watch`). Hand-written norms are told by their numbers (`conventions`). The
steps are merged (`fusion`), checked against the original and cached (`plans`), and replayed where that pays (`replay`).
"""

from hitfast.nn.patching.install import patch, unpatch
from hitfast.nn.patching.report import Report

__all__ = ["Report", "patch", "unpatch"]
