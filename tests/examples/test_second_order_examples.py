"""The examples that take gradients of gradients learn, and are replayed."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("error::cysinga.graph.EagerWarning")


def test_the_wgan_finds_every_cluster():
    # A ring without clusters would put 4.8% near each.
    assert min(runpy.run_path(str(EXAMPLES / "wgan.py"))["main"](steps=1500)) > 0.06


def test_the_heat_equation_is_solved_to_the_stated_error():
    assert runpy.run_path(str(EXAMPLES / "heat_equation.py"))["main"](steps=1000) < 1e-3
