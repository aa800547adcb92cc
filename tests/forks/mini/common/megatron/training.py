from itertools import cycle
from pydoc_data.topics import topics

import torch
from deepspeed.runtime.pipe.engine import PipelineEngine

from . import parallel as mpu
from .checkpointing import load_checkpoint, save_checkpoint
from .global_vars import get_args
from .initialize import initialize_megatron


def batches():
    """Tokens and labels are [batch, sequence]. True in the mask hides a key."""
    args = get_args()
    length, batch = args.seq_length, args.micro_batch_size
    text = torch.tensor(list(topics["class"].encode("ascii", "ignore")))
    for number, window in enumerate(cycle(text.unfold(0, length + 1, 7).split(batch)[:-1])):
        positions = torch.arange(length)
        mask = (positions > positions[:, None]).repeat(batch, 1, 1, 1)
        if args.reset_attention_mask and number % 2 == 0:  # the others have one document
            mask[0, :, length // 2 :, : length // 2] = True
        if args.prefix_lm:
            mask[0, ..., : length // 2] = False
        tokens = window[:, : 1 + (args.curriculum_seqlen or length)]  # the mask stays whole
        yield tokens[:, :-1], tokens[:, 1:].contiguous(), mask


def get_model(model_provider):
    model = model_provider()
    with torch.no_grad():
        for parameter in model.parameters():  # or biases of 0 and weights of 1 would hide faults
            noise = torch.randn(get_args().tensor_model_parallel_size, *parameter.shape)
            is_split = hasattr(parameter, "tensor_model_parallel")
            parameter.add_(0.1 * noise[mpu.get_tensor_model_parallel_rank() * is_split])
    return [model.to(get_args().params_dtype)]


class GradientDescent:
    """torch's optimizers take seconds to import."""

    def __init__(self, parameters):
        self.parameters = [each for each in parameters if each.requires_grad]

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None

    def step(self):
        trained = [parameter for parameter in self.parameters if parameter.grad is not None]
        for parameter in trained:
            parameter.data -= get_args().lr * parameter.grad
        return torch.stack([parameter.grad.float().norm() for parameter in trained]).norm()


def setup_model_and_optimizer(model_provider):
    model = get_model(model_provider)
    if hasattr(model[0], "forward_funcs"):
        model = [PipelineEngine(model[0])]
    if get_args().load:
        load_checkpoint(model, None, None)
    return model, GradientDescent(model[0].parameters()), None


def train_step(forward_step_func, data_iterator, model, optimizer, scheduler):
    optimizer.zero_grad()
    loss = forward_step_func(data_iterator, model[0])
    loss.backward()
    norm = optimizer.step()
    return {"lm loss": loss.detach()}, 0, norm, None


def pretrain(model_provider, forward_step_func):
    initialize_megatron()
    args, data = get_args(), batches()
    model, optimizer, scheduler = setup_model_and_optimizer(model_provider)
    for _ in range(args.train_iters):
        losses = train_step(forward_step_func, data, model, optimizer, scheduler)[0]
    if args.save:
        save_checkpoint(model)
    results = {name: p.grad for name, p in model[0].named_parameters() if p.requires_grad}
    results["loss"] = losses["lm loss"]
    model[0].eval()
    with torch.no_grad():
        results["evaluation"] = forward_step_func(data, model[0])
        if args.generate:
            tokens, _, mask = next(data)
            results["whole"], results["cached"] = model[0].generate(tokens, mask, args.generate)
    return {"results": results}
