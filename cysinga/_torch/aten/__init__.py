"""ATen's operations in terms of ours. Importing a module adds its rules to the table."""

from cysinga._torch.aten import indexing, layout, losses, networks, pointwise, reductions
from cysinga._torch.aten.table import RULES, Rule

__all__ = ["RULES", "Rule", "indexing", "layout", "losses", "networks", "pointwise", "reductions"]
