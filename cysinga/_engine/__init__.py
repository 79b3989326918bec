"""Autograd, dispatch, and the hooks at the launch point. It knows no operations."""
