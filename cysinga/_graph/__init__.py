"""Graph mode: record the launches of a step, improve the list, and replay it."""
