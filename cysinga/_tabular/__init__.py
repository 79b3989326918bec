"""The default model for tables."""
