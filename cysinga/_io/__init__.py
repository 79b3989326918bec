"""Saved forms: configurations, tensor files and state dicts."""
