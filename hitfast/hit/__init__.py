"""Hierarchical image-to-image translation (Qiao, Wang, Shan and Chen, Pattern Recognition, 2023)."""
