"""Data-parallel training on several ranks, over torch.distributed."""
