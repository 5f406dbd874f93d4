"""Fast unpaired image-to-image translation."""
