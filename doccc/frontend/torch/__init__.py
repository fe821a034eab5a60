"""The PyTorch front end, over `torch.export`."""
