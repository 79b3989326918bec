"""A physics-informed net: it learns a solution of the heat equation from the equation alone.

u_t = k u_xx for x and t from 0 to 1, with u = 0 at both ends, and sin(pi x) + sin(3 pi x) / 2 at
first. Adam gets near, and L-BFGS finishes. The error is under 0.1% of the exact solution's norm.
"""

import argparse
import math
from collections.abc import Callable

import cysinga as cs
from cysinga import autograd, graph, layer, opt, tensor
from cysinga.tensor import Tensor

DIFFUSIVITY, WIDTH, POINTS, RATE = 0.05, 32, 1024, 5e-3


def exact(x: Tensor, t: Tensor) -> Tensor:
    first, third = (
        tensor.exp(-DIFFUSIVITY * (n * math.pi) ** 2 * t) * tensor.sin(n * math.pi * x)
        for n in (1, 3)
    )
    return first + third / 2


class Solution(cs.Model):
    """The conditions at the start and at the ends hold whatever the weights are."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layer.Linear(size, WIDTH) for size in (2, WIDTH, WIDTH)]
        layers = [part for dense in hidden for part in (dense, layer.Tanh())]
        self.net = cs.FeedForwardNet([*layers, layer.Linear(WIDTH, 1)])

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        start = tensor.sin(math.pi * x) + tensor.sin(3 * math.pi * x) / 2
        free = self.net(tensor.stack([x, t], 1) * 4 - 2)[:, 0]
        return start + 4 * t * x * (1 - x) * free


def residual_and_gradient(solution: Solution) -> Callable[[], Tensor]:
    """A function that gives the mean square of u_t - k u_xx, and sets the weights' gradients."""
    places, times = tensor.rand(POINTS), tensor.rand(POINTS)

    @graph.replay
    def closure() -> Tensor:
        x, t = places.detach(), times.detach()
        x.requires_grad = t.requires_grad = True
        u_x, u_t = autograd.grad(solution(x, t).sum(), [x, t], create_graph=True)
        (u_xx,) = autograd.grad(u_x.sum(), [x], create_graph=True)
        residual = ((u_t - DIFFUSIVITY * u_xx) ** 2).mean()
        solution.zero_grad()
        residual.backward()
        return residual.detach()

    return closure


def main(steps: int) -> float:
    """Returns the relative error on a grid of 101 x 101 points."""
    cs.seed(0)
    solution = Solution()
    closure = residual_and_gradient(solution)
    adam = opt.Adam(solution.parameters(), RATE)
    for _ in range(steps):
        residual = closure()
        adam.step()
    print(f"after Adam    residual {residual:.1e}")
    opt.LBFGS(solution.parameters(), max_iter=steps, line_search_fn="strong_wolfe").step(closure)
    print(f"after L-BFGS  residual {closure():.1e}")

    line = tensor.linspace(0, 1, 101)
    x, t = (axis.flatten() for axis in tensor.meshgrid(line, line))
    with autograd.no_grad():
        error: float = ((solution(x, t) - exact(x, t)).norm() / exact(x, t).norm()).item()
    print(f"relative error {error:.1e}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    main(parser.parse_args().steps)
