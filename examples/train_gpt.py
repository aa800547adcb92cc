#!/usr/bin/env python3
"""Trains a small Megatron-style GPT on English text, with DeepSpeed and the fused kernels.

With no GPU the CUDA kernels run in the emulator, on a tiny model. Any launcher works:
`deepspeed examples/train_gpt.py`, `torchrun --nproc-per-node 8 examples/train_gpt.py`.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megatron_kernels as mk

VOCABULARY = 256  # tokens are bytes
LARGEST_GAP = 0.02  # between the two models' mean losses, as a fraction


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    sequence: int
    batch: int
    steps: int


GPU_SIZE = Size(layers=6, hidden=512, heads=8, sequence=1024, batch=8, steps=200)
CPU_SIZE = Size(layers=2, hidden=64, heads=2, sequence=64, batch=8, steps=60)


class Layer(nn.Module):
    """A transformer layer. As in Megatron, a fused op adds the bias of the linear before it."""

    def __init__(self, size: Size, dropout: float, fused: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.fused = size.heads, dropout, fused
        hidden, self.scale = size.hidden, (size.hidden // size.heads) ** -0.5
        norm = mk.nn.LayerNorm if fused else nn.LayerNorm
        self.attention_norm, self.mlp_norm = norm(hidden), norm(hidden)
        self.qkv, self.projection = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.softmax = mk.nn.FusedScaleMaskSoftmax(self.scale, causal=True, dropout_p=dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        context = (self.attend(q @ k.mT) @ v).transpose(1, 2).flatten(2)
        x = self.add(self.projection, context, x)
        return self.add(self.down, self.expand(self.mlp_norm(x)), x)

    def attend(self, scores: Tensor) -> Tensor:
        if self.fused:
            return self.softmax(scores)
        future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = (scores.float() * self.scale).masked_fill(future, -torch.inf).softmax(-1)
        return F.dropout(weights.to(scores.dtype), self.dropout, self.training)

    def expand(self, x: Tensor) -> Tensor:
        if self.fused:
            return mk.bias_gelu(F.linear(x, self.up.weight), self.up.bias)
        return F.gelu(self.up(x), approximate="tanh")

    def add(self, linear: nn.Linear, x: Tensor, residual: Tensor) -> Tensor:
        if self.fused:
            branch = F.linear(x, linear.weight)
            return mk.bias_dropout_add(branch, linear.bias, residual, self.dropout, self.training)
        return residual + F.dropout(linear(x), self.dropout, self.training)


class GPT(nn.Module):
    def __init__(self, size: Size, dropout: float, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.words = nn.Parameter(0.02 * torch.randn(VOCABULARY, size.hidden))
        self.positions = nn.Parameter(0.02 * torch.randn(size.sequence, size.hidden))
        self.layers = nn.Sequential(*(Layer(size, dropout, fused) for _ in range(size.layers)))
        self.norm = (mk.nn.LayerNorm if fused else nn.LayerNorm)(size.hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each token from those before it."""
        x = F.embedding(tokens[:, :-1], self.words) + self.positions
        logits, target = F.linear(self.norm(self.layers(x)), self.words), tokens[:, 1:]
        if self.fused:
            return mk.vocab_parallel_cross_entropy(logits, target).mean()
        return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def say(text: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(text, flush=True)


def train(text: Tensor, size: Size, dropout: float, device: torch.device, fused: bool) -> Tensor:
    """Trains a new model, and returns the loss at each step, averaged over the ranks."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(0)
    model = GPT(size, dropout, fused).to(device)
    torch.manual_seed(1 + rank)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": size.batch,
        "bf16": {"enabled": device.type != "cpu"},
        "gradient_clipping": 1.0,
        "steps_per_print": sys.maxsize,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / size.hidden, betas=(0.9, 0.95))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    sampler, window = torch.Generator().manual_seed(rank), torch.arange(size.sequence + 1)
    losses, reported, since = [], 0, time.perf_counter()
    for step in range(1, size.steps + 1):
        starts = torch.randint(len(text) - size.sequence, (size.batch, 1), generator=sampler)
        loss = engine(text[starts + window].to(device).long())
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
        if step in (1, size.steps) or step % 10 == 0:  # the first step compiles
            value, now = float(losses[-1]), time.perf_counter()
            rate = (step - reported) * ranks * size.batch * size.sequence / (now - since)
            say(f"step {step:4}  loss {value:.4f}  {rate:9.0f} tokens/s")
            reported, since = step, now
    curve = torch.stack(losses).float()
    torch.distributed.all_reduce(curve)
    return curve.cpu() / ranks


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="the text to train on (default: Python's own manual)",
    )
    parser.add_argument("--backend", help="default: the GPU's, or with none cuda-emulated")
    parser.add_argument("--compare", action="store_true", help="also train the unfused model")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    for name in Size._fields:
        parser.add_argument(f"--{name}", type=positive)
    args = parser.parse_args()

    backend = args.backend or mk.backends.selected()
    on_cpu = (
        backend not in ("auto", "torch") and mk.backends.get_backend(backend).device_type == "cpu"
    )
    # On a CPU, DeepSpeed would first spend a minute compiling an all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    device = mk.distributed.init("gloo" if on_cpu else None)
    if backend == "auto" and device.type == "cpu":
        backend = "cuda-emulated"
    given = {name: getattr(args, name) for name in Size._fields if getattr(args, name)}
    size = (CPU_SIZE if device.type == "cpu" else GPU_SIZE)._replace(**given)
    try:
        data = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(data) <= size.sequence:
        parser.error(
            f"--text has {len(data)} bytes, but needs more than --sequence, {size.sequence}"
        )
    if size.hidden % size.heads or not 0 <= args.dropout < 1:
        parser.error("--heads must divide --hidden, and --dropout must be from 0 to below 1")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    with mk.use_backend(backend):
        say(f"backend {mk.backend_for(device).name} on {device}; {size}; {len(data)} bytes of text")
        fused = train(text, size, args.dropout, device, fused=True)
    say(f"kernel launches: {sum(mk.ops.launch_counts.values())}")
    gap = 0.0
    if args.compare:
        say("the same model, unfused")
        unfused = train(text, size, args.dropout, device, fused=False)
        gap = float((fused - unfused).abs().mean() / unfused.mean())
        verdict = "follows" if gap <= LARGEST_GAP else "DOES NOT FOLLOW"
        say(f"the fused loss {verdict} the unfused one: they differ by {gap:.4%} on average")
    torch.distributed.destroy_process_group()
    return 0 if gap <= LARGEST_GAP else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mk.MegatronKernelsError as error:
        sys.exit(f"error: {error}")
