"""PyTorch's side of tests/suite/pytorch.rs.

record FILE: runs each layer, loss and optimiser, and saves what went in and what came out.
verify FILE: loads the weights that tilegrad saved, strictly, and compares the outputs.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

Call = Callable[[Any, Tensor], Tensor]
Tensors = dict[str, Tensor]
STEPS = 20


def plain(layer: nn.Module, x: Tensor) -> Tensor:
    result: Tensor = layer(x)
    return result


def packed_lstm(layer: nn.LSTM, x: Tensor) -> Tensor:
    """Sequences of three lengths, from a given state; the outputs and the last state, joined."""
    start = torch.linspace(-1, 1, 36).reshape(4, 3, 3)
    packed = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
    outputs, (hidden, cell) = layer(packed, (start, -start))
    return torch.cat([part.flatten() for part in (pad_packed_sequence(outputs, batch_first=True)[0], hidden, cell)])


def attention(causal: bool, padded: bool) -> Call:
    def call(layer: nn.MultiheadAttention, x: Tensor) -> Tensor:
        future = torch.ones(4, 4, dtype=torch.bool).triu(1) if causal else None
        padding = torch.arange(4) >= torch.tensor([[4], [2]]) if padded else None
        result: Tensor = layer(x, x, x, attn_mask=future, key_padding_mask=padding)[0]
        return result

    return call


def layers() -> dict[str, tuple[nn.Module, list[int], Call]]:
    def heads() -> nn.Module:
        return nn.MultiheadAttention(6, 2, batch_first=True)

    cnn = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )
    return {
        "linear": (nn.Linear(4, 3), [2, 3, 4], plain),
        "linear_vector": (nn.Linear(4, 3, bias=False), [4], plain),
        "conv1d": (nn.Conv1d(4, 2, 3, stride=2, padding=1, groups=2), [2, 4, 7], plain),
        "conv2d": (nn.Conv2d(2, 3, (3, 2), padding=1, dilation=2), [2, 2, 5, 4], plain),
        "conv_transpose2d": (nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), [1, 4, 3, 2], plain),
        "embedding": (nn.Embedding(5, 3), [2, 4], lambda layer, x: plain(layer, (x.abs() * 3).clamp(0, 4).long())),
        "layer_norm": (nn.LayerNorm(5), [2, 3, 5], plain),
        "rms_norm": (nn.RMSNorm(5), [2, 3, 5], plain),
        "batch_norm1d": (nn.BatchNorm1d(3, eps=1e-2, momentum=0.3), [5, 3], plain),
        "batch_norm2d": (nn.BatchNorm2d(3), [2, 3, 2, 3], plain),
        "group_norm": (nn.GroupNorm(2, 4), [2, 4, 3, 2], plain),
        "lstm": (nn.LSTM(2, 3, batch_first=True), [2, 4, 2], lambda layer, x: layer(x)[0]),
        "lstm_packed": (nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True), [3, 4, 2], packed_lstm),
        "attention": (heads(), [2, 4, 6], attention(False, False)),
        "attention_causal": (heads(), [2, 4, 6], attention(True, False)),
        "attention_padded": (heads(), [2, 4, 6], attention(True, True)),
        "cnn": (cnn, [3, 1, 6, 6], plain),
        "conv_transpose1d": (nn.ConvTranspose1d(4, 2, 3, 2, 1, output_padding=1, groups=2), [2, 4, 3], plain),
        "enlarged": (nn.Upsample((7, 2), mode="bilinear"), [2, 2, 3, 5], plain),
        "enlarged_by_corners": (nn.Upsample((7, 2), mode="bilinear", align_corners=True), [2, 2, 3, 5], plain),
        "normalize": (nn.Identity(), [2, 3, 4], lambda _, x: functional.normalize(x, dim=1)),
        "scatter": (nn.Identity(), [3, 4], lambda _, x: x.scatter(1, torch.tensor([[3, 0], [1, 2]]), x[1:, :2].exp())),
    }


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def record_layer(layer: nn.Module, shape: list[int], call: Call) -> Tensors:
    for parameter in layer.parameters():
        # Scales of 1 and shifts of 0 would hide a mix-up.
        parameter.data += 0.2 * torch.randn_like(parameter)
    weights = under("weights", layer.state_dict())
    x = torch.randn(shape, requires_grad=True)
    y = call(layer, x)
    dy = torch.randn_like(y)
    torch.autograd.backward(y, dy)
    inputs = {"input": x, **dict(layer.named_parameters())}
    gradients = under("gradients", {name: value.grad for name, value in inputs.items() if value.grad is not None})
    after = under("buffers", dict(layer.named_buffers()))
    return weights | gradients | after | {"x": x, "y": y, "dy": dy, "evaluated": call(layer.eval(), x)}


def record_losses() -> Tensors:
    labels = torch.tensor([2, -100, 0, 2])
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "mse": functional.mse_loss,
        "huber": lambda x, targets: functional.huber_loss(x, targets, delta=0.7),
        "binary": lambda x, targets: functional.binary_cross_entropy(x.sigmoid(), targets),
        "binary_with_logits": lambda x, targets: functional.binary_cross_entropy_with_logits(x * 30, targets),
        "soft": functional.cross_entropy,
        "kl": lambda x, targets: functional.kl_div(x, (targets - 0.3).relu(), reduction="batchmean"),
        "weighted": lambda x, targets: functional.cross_entropy(x, labels, targets[0]),
        "weighted_smooth": lambda x, targets: functional.cross_entropy(x, labels, targets[0], label_smoothing=0.2),
    }
    x, targets = torch.randn(4, 3, requires_grad=True), torch.rand(4, 3)
    result = {"x": x, "targets": targets}
    for name, loss in losses.items():
        value = loss(x, targets)
        result |= {name: value, f"{name}/gradient": torch.autograd.grad(value, x)[0]}
    return result


def record_optimisers() -> Tensors:
    def grouped(params: list[Tensor]) -> optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": params[::2]},
            {"params": params[1::2], "lr": 0.01, "weight_decay": 0},
        ]
        return optim.AdamW(groups, 0.02, weight_decay=0.3)

    optimisers: dict[str, Callable[[list[Tensor]], optim.Optimizer]] = {
        "sgd": lambda params: optim.SGD(params, 0.1),
        "momentum": lambda params: optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.01),
        "nesterov": lambda params: optim.SGD(params, 0.1, momentum=0.9, nesterov=True),
        "adam": lambda params: optim.Adam(params, 0.02),
        "adam_tuned": lambda params: optim.Adam(params, 0.02, (0.8, 0.9), 1e-3, weight_decay=0.1),
        "adamw": lambda params: optim.AdamW(params, 0.02),
        "grouped_clipped_cosine": grouped,
    }
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    start = {name: value.clone() for name, value in model.state_dict().items()}
    x, labels = torch.randn(16, 4), torch.randint(3, [16])
    result = under("start", start) | {"x": x, "labels": labels}
    for name, make in optimisers.items():
        model.load_state_dict(start)
        optimiser = make(list(model.parameters()))
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
        for _ in range(STEPS):
            optimiser.zero_grad()
            torch.autograd.backward(functional.cross_entropy(model(x), labels))
            if make is grouped:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimiser.step()
            if make is grouped:
                schedule.step()
        result |= under(name, model.state_dict())
    return result


def record(path: str) -> None:
    torch.manual_seed(0)
    tensors = under("losses", record_losses()) | under("optimisers", record_optimisers())
    for name, case in layers().items():
        tensors |= under(name, record_layer(*case))
    save_file(tensors, path)


def verify(path: str) -> None:
    tensors = load_file(path)
    for name, (layer, _, call) in layers().items():
        prefix = f"{name}/weights/"
        weights = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        layer.load_state_dict(weights, strict=True)
        ours, theirs = call(layer.eval(), tensors[f"{name}/x"]), tensors[f"{name}/evaluated"]
        print(f"{name}: the outputs differ by {(ours - theirs).abs().max().item():.1e}")
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


if __name__ == "__main__":
    {"record": record, "verify": verify}[sys.argv[1]](sys.argv[2])
