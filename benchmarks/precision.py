"""Does `high` train as well as `highest`? AlexNet and a transformer, from three seeds each."""

import argparse
from collections.abc import Callable

import numpy as np

import cysinga as cs
from cysinga import data, layer, loss, metric, opt, zoo
from cysinga.tensor import Tensor

SEEDS, WINDOW, WIDTH = (0, 1, 2), 64, 256


class Transformer(cs.Model):
    use_graph = True

    def __init__(self, characters: int) -> None:
        super().__init__()
        self.characters = layer.Embedding(characters, WIDTH)
        self.positions = layer.Parameter(cs.tensor.randn((WINDOW, WIDTH)))
        options = {"batch_first": True, "norm_first": True}
        self.blocks = [
            layer.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", **options)
            for _ in range(2)
        ]
        self.norm, self.out = layer.LayerNorm(WIDTH), layer.Linear(WIDTH, characters)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.characters(ids) + self.positions
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.out(self.norm(x))


def compare(title: str, train: Callable[[], list[float]]) -> None:
    """Prints each epoch's lowest and highest figure over the seeds."""
    for precision in "highest", "high":
        cs.set_matmul_precision(precision)
        curves = []
        for seed in SEEDS:
            cs.seed(seed)
            curves.append(train())
        cells = [f"{min(epoch):.3f} to {max(epoch):.3f}" for epoch in zip(*curves, strict=True)]
        print(f"| {title} | `{precision}` | {' | '.join(cells)} |", flush=True)


def compare_alexnet(folder: str, epochs: int) -> None:
    images = data.load_images(folder)
    mean = images.train[0].mean(0, dtype=np.float32)
    train, test = ((x - mean, y) for x, y in (images.train, images.test))

    def test_accuracies() -> list[float]:
        sgd = opt.SGD(lr=1e-3, momentum=0.9, weight_decay=0.004)
        net = zoo.alexnet().compile(sgd, loss.SoftmaxCrossEntropy(), metric.Accuracy())
        history = net.fit(*train, epochs=epochs, batch_size=100, validation=test, verbose=False)
        return [record["val_accuracy"] for record in history]

    cs.set_winograd(False)  # which is always float32, and would leave `high` nothing to do
    compare("AlexNet, test accuracy", test_accuracies)


def compare_transformer(path: str, epochs: int) -> None:
    text = data.load_text(path, WINDOW)
    x, y = (part[:2000] for part in text.train)

    def validation_losses() -> list[float]:
        adamw = opt.AdamW(lr=opt.Cosine(2e-3, epochs=epochs))
        net = Transformer(len(text.preprocessing)).compile(adamw, loss.SoftmaxCrossEntropy(axis=-1))
        history = net.fit(x, y, epochs=epochs, batch_size=16, validation=0.1, verbose=False)
        return [record["val_loss"] for record in history]

    compare("Transformer, validation loss", validation_losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="CIFAR-10, as folders of images under train and test")
    parser.add_argument("--text", help="a text file, of which 128,000 characters are used")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    if options.text:
        compare_transformer(options.text, options.epochs)
    if options.images:
        compare_alexnet(options.images, options.epochs)


if __name__ == "__main__":
    main()
