"""The optimizer's kernels that apex and Transformer Engine both have, in plain torch."""

import torch


@torch.no_grad()
def multi_tensor_l2norm(chunk, flag, lists, per_tensor=False):
    squares = torch.tensor([x.double().square().sum() for x in lists[0]])
    return squares.sum().sqrt().float().reshape(1), squares.sqrt().float()


@torch.no_grad()
def multi_tensor_scale(chunk, flag, lists, scale):
    for source, destination in zip(*lists, strict=True):
        destination.copy_(source.float() * scale)


@torch.no_grad()
def multi_tensor_adam(chunk, flag, lists, lr, beta1, beta2, eps, step, decoupled, corrects, decay):
    assert decoupled
    assert corrects
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(gradient.float(), 1 - beta1)
        square.lerp_(gradient.float().square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight -= lr * (update + decay * weight)
