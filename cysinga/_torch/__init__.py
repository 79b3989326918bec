"""The back end for ``torch.compile``. Nothing else imports PyTorch."""
