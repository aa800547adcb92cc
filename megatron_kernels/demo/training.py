"""Trains a small Llama of megatron-core on Python's language reference, a token for each byte."""

import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megatron_kernels import ops
from megatron_kernels.megatron.verify.measure import Meter

_WARM_UP = 3  # steps that are not timed


class Size(NamedTuple):
    layers: int
    hidden: int
    sequence: int
    batch: int
    steps: int
    dtype: torch.dtype


ON_GPU = Size(layers=6, hidden=512, sequence=2048, batch=4, steps=200, dtype=torch.bfloat16)
ON_CPU = Size(layers=2, hidden=64, sequence=64, batch=8, steps=60, dtype=torch.float32)


class Outcome(NamedTuple):
    first_loss: float
    last_loss: float  # the mean of the last tenth of the steps
    step_ms: float
    peak_gib: float
    launches: int  # of our kernels


def train(
    size: Size, device: torch.device, fused: bool, progress: Callable[[int, int], None]
) -> Outcome:
    """Every call starts from the same weights and takes the same batches."""
    model, meter = _model(size, fused).to(device, size.dtype), Meter(_WARM_UP)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / size.hidden, fused=True)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, size.sequence + 1, 1)
    future = torch.ones(1, 1, size.sequence, size.sequence, dtype=torch.bool, device=device).triu(1)
    draws, launched, losses = torch.Generator().manual_seed(0), ops.launch_counts.total(), []

    def step(batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(batch[:, :-1], None, future, labels=batch[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for done in range(1, size.steps + 1):
        batch = windows[torch.randint(len(windows), (size.batch,), generator=draws)]
        losses.append(float(meter.time(partial(step, batch))))
        progress(done, size.steps)
    last = statistics.mean(losses[-max(size.steps // 10, 1) :])
    launches = ops.launch_counts.total() - launched
    return Outcome(losses[0], last, meter.step_ms, meter.peak_gib, launches)


def _model(size: Size, fused: bool) -> Any:
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    fusions = "masked_softmax_fusion", "bias_dropout_fusion", "bias_activation_fusion"
    config = TransformerConfig(
        num_layers=size.layers,
        hidden_size=size.hidden,
        num_attention_heads=max(size.hidden // 64, 2),
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        params_dtype=size.dtype,
        bf16=size.dtype == torch.bfloat16,
        use_cpu_initialization=True,
        transformer_impl="local",
        **dict.fromkeys(fusions, fused),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    return GPTModel(config, layer, 256, size.sequence, position_embedding_type="rope")
