"""The precision of rotary positions. bigscience/attention.py has that of ALiBi.

A fork computes them in the dtype of a buffer, and bf16 cannot tell 2044 from 2047.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.legacy.layer import current_job
from megatron_kernels.megatron.patching import Function, Job, Patch, Plan, Session

NAME = "fp32-positions"
MODULES = ("megatron.model.positional_embeddings", "megatron.model.rotary_pos_embedding")


def _construct(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    theirs(self, *args, **kwargs)
    self.exact_inv_freq = self.inv_freq.clone()  # not a buffer, so it is never cast or loaded


def _frequencies(self: Any, precision: str) -> torch.Tensor:
    given = self.inv_freq
    if precision == "rounded":
        return given.to(current_job().args.params_dtype)
    # Frequencies that the user has changed, as for a longer context, are taken as they are.
    exact = self.exact_inv_freq.to(given.device)
    is_rounded = torch.isclose(given.float(), exact, rtol=2**-7, atol=2**-24)
    return exact.where(is_rounded, given.float())


def _tables(session: Session, theirs: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    given, state, precision = self.inv_freq, vars(self), session.conventions.get("positions")
    if precision is None:
        return theirs(self, *args, **kwargs)
    source, version, twin = state.get("twin", (None, None, None))
    if source is not given or version != given._version:
        twin = patching.variant(self, inv_freq=_frequencies(self, precision), twin=None)
        state["twin"] = given, given._version, twin
    tables = theirs(twin, *args, **kwargs)
    if dtype := state.get("precision"):  # BigScience's rounds its tables only for bf16
        return tuple(table.to(dtype) for table in tables)
    return tables


def kind(job: Job) -> str | None:
    """Returns the job's kind of position embedding, such as "rotary" or "alibi", if it says."""
    if job.option("use_rotary_position_embeddings"):
        return "rotary"
    return getattr(job.option("position_embedding_type"), "name", None)


def are_outside(job: Job) -> bool:
    """Says whether the angles are computed once, outside the model, as for a pipeline model."""
    return bool(job.option("deepspeed") and not job.option("no_pipeline_parallel", True))


def _registers_buffer(module: ModuleType | None) -> bool:
    return module is not None and patching.contains(module.RotaryEmbedding, "register_buffer(")


def has_buffer() -> bool:
    return any(_registers_buffer(sys.modules.get(name)) for name in MODULES)


def casts_buffers(job: Job) -> bool:
    """Says whether buffers are cast to 16 bits with the weights. A newer DeepSpeed keeps them."""
    constants = sys.modules.get("deepspeed.runtime.constants")
    return not (job.option("deepspeed") and hasattr(constants, "BUFFER_DTYPE"))


def has_tables() -> bool:
    """Says whether the embedding gives cosines and sines, though its user expects angles."""
    module = sys.modules.get(MODULES[1])
    return bool(module and patching.contains(module, "[base.cos(), base.sin()]", "freqs_.cos()"))


def _plan_rotary(plan: Plan, module: ModuleType) -> None:
    if _registers_buffer(module):
        plan.expect_known(module, "RotaryEmbedding.forward")
        plan.wrap(module.RotaryEmbedding, "__init__", _construct)
        plan.forward(module.RotaryEmbedding, "forward", _tables)


PATCHES = tuple(Patch(NAME, module, _plan_rotary) for module in MODULES)
