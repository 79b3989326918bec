"""Time a step of the examples that take second derivatives, against the same step in PyTorch."""

import math
import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from contest import medians
from torch import nn

import cysinga as cs

Steps = dict[str, Callable[[], object]]


def example(name: str) -> Any:
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


def perceptron(inputs: int, width: int, outputs: int, activation: nn.Module) -> nn.Module:
    hidden = [nn.Linear(size, width) for size in (inputs, width, width)]
    layers = [part for dense in hidden for part in (dense, activation)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def wgan() -> Steps:
    it = example("wgan.py")
    generator = perceptron(it.NOISE, it.WIDTH, 2, nn.LeakyReLU(0.2))
    critic = perceptron(2, it.WIDTH, 1, nn.LeakyReLU(0.2))
    for_generator, for_critic = (
        torch.optim.Adam(net.parameters(), it.RATE, it.BETAS, fused=True)
        for net in (generator, critic)
    )

    def twin() -> None:
        for _ in range(it.CRITIC_STEPS):
            angles = torch.randint(it.CLUSTERS, (it.BATCH_SIZE,)) * (2 * math.pi / it.CLUSTERS)
            real = torch.stack([angles.cos(), angles.sin()], 1)
            real = real + it.SPREAD * torch.randn_like(real)
            with torch.no_grad():
                fake = generator(torch.randn(it.BATCH_SIZE, it.NOISE))
            between = (fake + torch.rand(it.BATCH_SIZE, 1) * (real - fake)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            penalty = ((slope.norm(2, 1) - 1) ** 2).mean()
            distance = critic(real).mean() - critic(fake).mean()
            for_critic.zero_grad()
            (it.PENALTY * penalty - distance).backward()
            for_critic.step()
        for_generator.zero_grad()
        (-critic(generator(torch.randn(it.BATCH_SIZE, it.NOISE))).mean()).backward()
        for_generator.step()

    def ours() -> Any:
        return it.training_step(it.perceptron(it.NOISE, 2), it.perceptron(2, 1), 10_000)

    return {"replayed": ours(), "eager": ours().__wrapped__, "PyTorch": twin}


def heat_equation() -> Steps:
    it = example("heat_equation.py")
    net, points = perceptron(2, it.WIDTH, 1, nn.Tanh()), torch.rand(2, it.POINTS)
    adam = torch.optim.Adam(net.parameters(), it.RATE, fused=True)

    def twin() -> None:
        x, t = (axis.detach().requires_grad_() for axis in points)
        start = torch.sin(math.pi * x) + torch.sin(3 * math.pi * x) / 2
        u = start + 4 * t * x * (1 - x) * net(torch.stack([x, t], 1) * 4 - 2)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), [x, t], create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        adam.zero_grad()
        ((u_t - it.DIFFUSIVITY * u_xx) ** 2).mean().backward()
        adam.step()

    def ours(replayed: bool) -> Callable[[], object]:
        solution = it.Solution()
        closure = it.residual_and_gradient(solution)
        closure = closure if replayed else closure.__wrapped__
        optimizer = cs.opt.Adam(solution.parameters(), it.RATE)
        return lambda: (closure(), optimizer.step())

    return {"replayed": ours(True), "eager": ours(False), "PyTorch": twin}


if __name__ == "__main__":
    for make in (wgan, heat_equation):
        times = medians(make())
        cells = (
            f"{name} {s * 1e3:.2f} ms ({s / times['PyTorch']:.2f})" for name, s in times.items()
        )
        print(f"{make.__name__:15}", *cells, sep="   ")
