"""Trains a fork while a researcher meddles: each step has other hooks, wrappers and adapters.

It is copied beside the script that MEDDLED_SCRIPT names, in the miniature or in a real fork. What
it attaches depends only on MEDDLING_SEED, and each step's loss and gradients go to MEDDLING_RECORD.
Give the script a learning rate of zero, so that one step's error does not reach the next.
"""

import contextlib
import functools
import os
import random
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.nn.utils import parametrize


def first(value):
    return first(value[0]) if isinstance(value, tuple | list) else value


def with_first(value, function):
    if isinstance(value, tuple | list):
        return type(value)([with_first(value[0], function), *value[1:]])
    return function(value) if value.is_floating_point() else value


def bend(value):
    """Not linear, so that it matters whether a bias is added before or after."""
    return with_first(value, lambda x: x + x.tanh() * x / 4)


def bent(function):
    return functools.wraps(function)(lambda *args, **kwargs: bend(function(*args, **kwargs)))


class Wrapper(torch.nn.Module):
    """As PEFT's are, it looks like the module inside."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def __getattr__(self, name):
        base = self._modules["base"]
        return base if name == "base" else getattr(base, name)

    def forward(self, *args, **kwargs):
        return bend(self.base(*args, **kwargs))


class Adapter(Wrapper):
    def forward(self, x):
        product, bias = self.base(x)
        return product + x.mean(-1, keepdim=True).tanh() / 4, bias


class Double(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


@contextlib.contextmanager
def in_place_of(model, module, other):
    with contextlib.ExitStack() as undo:
        for parent in list(model.modules()):
            for name in [name for name, child in parent._modules.items() if child is module]:
                undo.enter_context(mock.patch.dict(parent._modules, {name: other}))
            if steps := vars(parent).get("forward_funcs"):
                steps = [other if step is module else step for step in steps]
                undo.enter_context(mock.patch.object(parent, "forward_funcs", steps))
        yield


@contextlib.contextmanager
def as_subclass(module, method):
    cls = type(module)
    module.__class__ = type(cls.__name__, (cls,), {method: bent(getattr(cls, method))})
    yield
    module.__class__ = cls


@contextlib.contextmanager
def parametrized(module):
    parametrize.register_parametrization(module, "weight", Double())
    yield
    parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)


@contextlib.contextmanager
def frozen(weight):
    weight.requires_grad_(False)
    yield
    weight.requires_grad_(True)


@contextlib.contextmanager
def rebound(owner, name):
    """Unlike mock.patch, this keeps a static method static."""
    before = vars(owner).get(name)
    value = bent(getattr(owner, name))
    setattr(owner, name, staticmethod(value) if isinstance(before, staticmethod) else value)
    yield
    delattr(owner, name) if before is None else setattr(owner, name, before)


def shrink_gradient(module, inputs, output):
    if first(output).requires_grad:
        first(output).register_hook(lambda gradient: gradient / 10)


def edit(value, how):
    how(first(value))


def attachments(model, module):
    """By name, each thing that could be done to this module, as a context manager's maker."""
    name, hook = type(module).__name__, module.register_forward_hook
    found = {
        "output hook": lambda: hook(lambda _, inputs, output: bend(output)),
        "gradient hook": lambda: hook(shrink_gradient),
        "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(
            lambda called, inputs, output: bend(output) if called is module else None
        ),
        "subclass": lambda: as_subclass(module, "forward"),
        "own forward": lambda: rebound(module, "forward"),
        "class's forward": lambda: rebound(type(module), "forward"),
    }
    if name == "GPTModelPipe":
        return found | {
            "loss": lambda: mock.patch.object(module, "loss_fn", with_z(module.loss_fn))
        }
    found["input hook"] = lambda: module.register_forward_pre_hook(lambda _, inputs: bend(inputs))
    found["wrapper"] = lambda: in_place_of(model, module, Wrapper(module))
    # The forks themselves crash on these: they free a layer's output, and mask scores in place.
    if not name.startswith(("ParallelTransformerLayer", "FusedScaleMaskSoftmax")):
        found["backward hook"] = lambda: module.register_full_backward_hook(
            lambda _, gradients, __: tuple(
                g / 2 if g is not None and g.is_floating_point() else g for g in gradients
            )
        )
    if name.startswith(("ParallelTransformerLayer", "CoreAttention")):
        found["mul_"] = lambda: hook(lambda *call: edit(call[2], lambda x: x.mul_(0.5)))
    if name.startswith(("ParallelTransformerLayer", "CoreAttention")) or "Norm" in name:
        found["clamp_"] = lambda: hook(
            lambda *call: edit(call[2], lambda x: x.data.clamp_(max=0.1))
        )
    if name == "RowParallelLinear":
        found["input's clamp_"] = lambda: module.register_forward_pre_hook(
            lambda _, inputs: edit(inputs, lambda x: x.data.clamp_(max=0.1))
        )
    if name.endswith("Linear"):
        found["adapter"] = lambda: in_place_of(model, module, Adapter(module))
    if "weight" in module._parameters:
        found["parametrization"] = lambda: parametrized(module)
        found["frozen"] = lambda: frozen(module.weight)
    for helper in ("_norm", "forward_torch_softmax"):
        if hasattr(module, helper):
            found[f"own {helper}"] = functools.partial(rebound, module, helper)
            found[f"subclass's {helper}"] = functools.partial(as_subclass, module, helper)
    if hasattr(module, "mask_func"):
        found["mask_func"] = lambda: mock.patch.object(
            module, "mask_func", capped(module.mask_func)
        )
    if hasattr(module, "activation_func") and not module.bias_gelu_fusion:
        found["activation"] = lambda: rebound(module, "activation_func")
    return found


def capped(mask_func):
    return lambda scores, mask: mask_func(2 * scores.tanh(), mask)


def with_z(loss):
    """A loss with a term from the logits, which must be fp32 once it asks for that."""

    def total(logits, *args):
        assert logits.float().dtype == torch.float32
        kept = logits.float().clone()  # BigScience's loss overwrites its input
        return kept.logsumexp(-1).square().mean() / 10 + loss(logits, *args)

    return total


def replacements():
    """The same for the functions that a script could assign to."""
    found = {}
    for module, names in {
        "model.transformer": "bias_dropout_add_fused_train bias_gelu_impl apply_rotary_pos_emb",
        "model.rotary_pos_embedding": "_rotate_half",
        "model.gpt_model": "parallel_lm_logits CrossEntropy",
        "core.tensor_parallel": "vocab_parallel_cross_entropy",
        "core.tensor_parallel.layers": "linear_with_grad_accumulation_and_async_allreduce",
        "mpu": "vocab_parallel_cross_entropy copy_to_tensor_model_parallel_region",
    }.items():
        owner = sys.modules.get(f"megatron.{module}")
        for name in filter(functools.partial(hasattr, owner), names.split()):
            wrap = with_z if "entropy" in name.lower() else bent
            new = wrap(getattr(owner, name))
            found[f"{module}.{name}"] = functools.partial(mock.patch.object, owner, name, new)
    return found


def everything(model):
    found = replacements()
    for name, module in model.named_modules():
        kind = type(module).__name__
        if not any(word in kind for word in ("Embedding", "Engine", "Module", "Distributed")):
            takes_tokens = kind in ("GPTModel", "TransformerLanguageModel")
            for what, make in ({} if takes_tokens else attachments(model, module)).items():
                found[f"{name}: {what}"] = make
    return found


def meddle(training):
    """One step in eight has nothing attached, and the others have one thing or two."""
    from megatron_kernels import ops
    from megatron_kernels.megatron.verify import gradients, measure

    train_step, steps, waiting = training.train_step, [], []
    draws = random.Random(int(os.environ["MEDDLING_SEED"]))

    def step(*args, **kwargs):
        model, launches = args[2][0], ops.launch_counts.total()
        choices = everything(model)
        if not waiting:
            waiting.extend(draws.sample(sorted(choices), len(choices)))
        chosen = [waiting.pop()] if len(steps) % 8 else []
        if len(steps) % 8 == 1:  # a second, on a module of another class
            chosen += [draws.choice([name for name in sorted(choices) if "output hook" in name])]
        parameters = dict(model.named_parameters())
        with contextlib.ExitStack() as attached, gradients.collected(parameters) as results:
            for name in chosen:
                attached.enter_context(choices[name]())
            outcome = train_step(*args, **kwargs)
        results["loss"] = torch.tensor(measure.loss_of(outcome))
        steps.append((chosen, results, ops.launch_counts.total() - launches))
        if len(steps) == training.get_args().train_iters:
            torch.save(steps, Path(os.environ["MEDDLING_RECORD"]))
        return outcome

    training.train_step = step


if __name__ == "__main__":
    with contextlib.suppress(ImportError):  # only the miniature has it
        import observer

        observer.start()
        observer.start = lambda: None
    from megatron import training

    meddle(training)
    runpy.run_path(os.environ["MEDDLED_SCRIPT"], run_name="__main__")
