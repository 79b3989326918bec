"""A Wasserstein GAN with a gradient penalty, which learns a ring of eight clusters of points.

The penalty is a function of the critic's gradient, so training needs the gradient of a gradient.
"""

import argparse
import math
from collections.abc import Callable

import cysinga as cs
from cysinga import autograd, graph, layer, opt, tensor
from cysinga.tensor import Tensor

BATCH_SIZE, WIDTH, NOISE, CLUSTERS, SPREAD = 256, 128, 8, 8, 0.05
CRITIC_STEPS, PENALTY, RATE, BETAS = 5, 0.1, 1e-3, (0.5, 0.9)


def perceptron(inputs: int, outputs: int) -> cs.FeedForwardNet:
    hidden = [layer.Linear(size, WIDTH) for size in (inputs, WIDTH, WIDTH)]
    layers = [part for dense in hidden for part in (dense, layer.LeakyReLU(0.2))]
    return cs.FeedForwardNet([*layers, layer.Linear(WIDTH, outputs)])


def on_the_ring(clusters: Tensor) -> Tensor:
    angles = clusters * (2 * math.pi / CLUSTERS)
    return tensor.stack([angles.cos(), angles.sin()], 1)


def training_step(generator: cs.Model, critic: cs.Model, steps: int) -> Callable[[], Tensor]:
    for_generator = opt.Adam(generator.parameters(), opt.Cosine(RATE, steps=steps), BETAS)
    for_critic = opt.Adam(critic.parameters(), RATE, BETAS)

    @graph.replay
    def step() -> Tensor:
        for _ in range(CRITIC_STEPS):
            real = on_the_ring(tensor.randint(0, CLUSTERS, BATCH_SIZE))
            real = real + SPREAD * tensor.randn(real.shape)
            with autograd.no_grad():
                fake = generator(tensor.randn((BATCH_SIZE, NOISE)))
            between = fake + tensor.rand((BATCH_SIZE, 1)) * (real - fake)
            between.requires_grad = True
            (slope,) = autograd.grad(critic(between).sum(), [between], create_graph=True)
            penalty = ((slope.norm(2, 1) - 1) ** 2).mean()
            distance = critic(real).mean() - critic(fake).mean()
            for_critic.zero_grad()
            (PENALTY * penalty - distance).backward()
            for_critic.step()

        for_generator.zero_grad()
        (-critic(generator(tensor.randn((BATCH_SIZE, NOISE)))).mean()).backward()
        for_generator.step()
        return distance.detach()

    return step


def main(steps: int) -> list[float]:
    """Returns the share of 10,000 generated points that is near each cluster's centre."""
    cs.seed(0)
    generator = perceptron(NOISE, 2)
    step = training_step(generator, perceptron(2, 1), steps)
    for done in range(1, steps + 1):
        distance = step()
        if done % 250 == 0:
            print(f"step {done}  distance {distance:.3f}")
    with autograd.no_grad():
        points = generator(tensor.randn((10_000, NOISE)))
    is_near = tensor.cdist(points, on_the_ring(tensor.arange(CLUSTERS))) < 3 * SPREAD
    shares: list[float] = is_near.mean(0).tolist()
    print("within three deviations of each cluster:", *(f"{share:.1%}" for share in shares))
    return shares


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    main(parser.parse_args().steps)
