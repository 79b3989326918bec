"""The hand-written loop and the GAN learn, and are replayed."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from cysinga import data

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("error::cysinga.graph.EagerWarning")


def main_of(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_the_hand_written_loop():
    assert main_of("hand_written_loop.py")(epochs=5) > 0.93


def test_the_gan_draws_the_digits_that_it_is_asked_for():
    drawings = np.asarray(main_of("gan.py")(steps=2500)).reshape(20, 10, 64)
    images, labels = data.load_digits().test
    real = images.reshape(-1, 64) / 16
    nearest = np.linalg.norm(drawings[:, :, None] - real, axis=-1).argmin(-1)
    assert (labels[nearest] == np.arange(10)).mean() > 0.8
    real_variety = np.mean([real[labels == digit].std(0) for digit in range(10)])
    assert drawings.std(0).mean() > real_variety / 2


def test_grad_cam_points_at_the_digit():
    assert main_of("grad_cam.py")(epochs=4) > 0.9
