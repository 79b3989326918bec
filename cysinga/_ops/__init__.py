"""The operations: each checks its arguments, launches kernels and declares its gradient."""
