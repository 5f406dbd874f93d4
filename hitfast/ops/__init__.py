"""Fused ops for GANs. Each has a plain reference that is also its path wherever no kernel applies."""
