"""Models: layers that can train, evaluate, predict and save themselves."""

from cysinga._model.feedforward import FeedForwardNet
from cysinga._model.history import History
from cysinga._model.loading import load
from cysinga._model.model import Model

__all__ = ["FeedForwardNet", "History", "Model", "load"]
