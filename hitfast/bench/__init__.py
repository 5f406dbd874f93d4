"""`hitfast bench`: hitfast against plain and compiled PyTorch, on the machine at hand."""
