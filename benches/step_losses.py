"""Prints the losses that the training-step benchmarks are checked against: PyTorch's, in float64."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

WARM_UP_RUNS = 5
WORD = 2**32

Shape = tuple[int, ...]
Forward = Callable[[list[Tensor], Tensor], Tensor]


def noise(seed: int, shape: Shape) -> Tensor:
    """The benchmarks' values in [-1, 1)."""
    bits = (torch.arange(math.prod(shape)) + seed * 0x9E3779B9) % WORD
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        bits = (bits ^ (bits >> shift)) * factor % WORD
    return ((bits >> 8).double() / 2**23 - 1).reshape(shape)


def mlp(weights: list[Tensor], x: Tensor) -> Tensor:
    return F.linear(F.linear(x.flatten(1), *weights[:2]).relu(), *weights[2:])


def cnn(weights: list[Tensor], x: Tensor) -> Tensor:
    for filters, bias in [weights[:2], weights[2:4]]:
        x = F.max_pool2d(F.conv2d(x, filters, bias, padding=1).relu(), 2)
    return F.linear(x.flatten(1), *weights[4:])


def gpt(weights: list[Tensor], tokens: Tensor) -> Tensor:
    """The first 34 weights are drawn; the layer norms' follow."""
    drawn, norms = iter(weights[2:]), iter(weights[34:])

    def project(x: Tensor) -> Tensor:
        return x @ next(drawn) + next(drawn)

    def normalise(x: Tensor) -> Tensor:
        return F.layer_norm(x, [128], next(norms), next(norms))

    x = weights[0][tokens] + weights[1]
    for _ in range(4):
        queries, keys, values = project(normalise(x)).unflatten(2, (12, 32)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + project(attended.transpose(1, 2).flatten(2))
        x = x + project(F.gelu(project(normalise(x)), approximate="tanh"))
    return (normalise(x) @ weights[0].T).flatten(0, 1)


def draw(shapes: list[Shape]) -> list[Tensor]:
    scales = [0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5 for shape in shapes]
    return [noise(10 + place, shape) * scales[place] for place, shape in enumerate(shapes)]


def last_loss(forward: Forward, weights: list[Tensor], inputs: Tensor, labels: Tensor, decay: float) -> float:
    optimizer = torch.optim.AdamW([weight.requires_grad_() for weight in weights], 1e-3, weight_decay=decay)
    for _ in range(WARM_UP_RUNS):
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(weights, inputs), labels)
        torch.autograd.backward(loss)
        optimizer.step()
    return float(loss.item())


def main() -> None:
    classifiers: list[tuple[Forward, list[Shape], int]] = [
        (mlp, [(256, 784), (256,), (10, 256), (10,)], 128),
        (cnn, [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (10, 1568), (10,)], 64),
    ]
    for forward, shapes, batch in classifiers:
        loss = last_loss(forward, draw(shapes), noise(1, (batch, 1, 28, 28)), torch.arange(batch) % 10, 0.0)
        print(f"{forward.__name__} {loss:.5f}")

    block: list[Shape] = [(128, 384), (384,), (128, 128), (128,), (128, 512), (512,), (512, 128), (128,)]
    norms = [torch.full([128], value, dtype=torch.float64) for value in [1.0, 0.0] * 9]
    text = ((noise(1, (8 * 64 + 1,)) + 1) * 128).long()
    loss = last_loss(gpt, draw([(256, 128), (64, 128), *block * 4]) + norms, text[:-1].view(8, 64), text[1:], 0.01)
    print(f"gpt {loss:.5f}")


if __name__ == "__main__":
    main()
