"""Grad-CAM: hooks show where a convolutional net looked, to name a digit on a larger canvas.

The net is told only which digit each canvas has, and never where.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import cysinga as cs
from cysinga import data, functional, layer, loss, metric, opt, tensor
from cysinga.tensor import Tensor

SIDE, DIGIT, SHADES = 24, 8, " .:+#@"


def on_canvases(digits: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Each digit at a random place among noise, and a mask of that place."""
    random = np.random.default_rng(0)
    canvases = random.random((len(digits), 1, SIDE, SIDE), "float32") / 4
    masks = np.zeros((len(digits), SIDE, SIDE), bool)
    for canvas, mask, digit in zip(canvases, masks, digits, strict=True):
        top, left = random.integers(0, SIDE - DIGIT + 1, 2)
        mask[top : top + DIGIT, left : left + DIGIT] = True
        canvas[0, mask] += digit.ravel() / 16
    return canvases, masks


def grad_cam(net: cs.Model, watched: layer.Layer, images: Tensor) -> Tensor:
    """What each pixel counts for in the likeliest class, as (images, rows, columns), up to 1."""
    kept = {}

    def keep(_: layer.Layer, inputs: tuple[Tensor, ...], features: Tensor) -> None:
        kept["features"] = features.detach()
        features.register_hook(lambda gradient: kept.update(gradient=gradient))

    with watched.register_forward_hook(keep):
        net.eval()(images).max(1).sum().backward()
    weights = kept["gradient"].mean((2, 3), keepdims=True)
    maps = functional.relu((weights * kept["features"]).sum(1, keepdims=True))
    maps = functional.interpolate(maps, SIDE, mode="bilinear")[:, 0]
    return maps / maps.max((1, 2), keepdims=True).clip(1e-12)


def main(epochs: int) -> float:
    """Returns the share of test images whose map peaks on the digit. By chance it would be 1/9."""
    cs.seed(0)
    digits = data.load_digits()
    body = [
        part
        for channels, stride in ((16, 1), (32, 2), (64, 1))
        for part in (
            layer.Conv2d(channels, 3, stride=stride, padding=1),
            layer.BatchNorm2d(),
            layer.ReLU(),
        )
    ]
    net = cs.FeedForwardNet([*body, layer.GlobalMaxPool2d(), layer.Linear(10)])
    net.compile(opt.Adam(lr=3e-3), loss.SoftmaxCrossEntropy(), metric.Accuracy())
    canvases, masks = on_canvases(digits.test[0])
    training = on_canvases(digits.train[0])[0], digits.train[1]
    net.fit(*training, epochs=epochs, validation=(canvases, digits.test[1]))

    maps = np.asarray(grad_cam(net, body[-1], tensor.from_numpy(canvases)))
    for rows in zip(canvases[0, 0].clip(0, 1), maps[0], strict=True):
        print(*("".join(SHADES[round(5 * value)] for value in row) for row in rows), sep=" | ")
    peaks = maps.reshape(len(maps), -1).argmax(1)
    on_digit = float(masks.reshape(len(maps), -1)[np.arange(len(maps)), peaks].mean())
    print(f"{on_digit:.1%} of the maps peak on the digit")
    return on_digit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    main(parser.parse_args().epochs)
