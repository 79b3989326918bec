"""Published models: reading their checkpoints, and the families in the library's own layers."""
