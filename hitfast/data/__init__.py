"""Finding files, the category tree, decoding, and batches for training."""
