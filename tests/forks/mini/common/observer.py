"""Makes this checkout's code known to the guards, and records what a run built and launched."""

import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_kernels import ops, torch_private
from megatron_kernels.backends import Backend
from megatron_kernels.megatron.patching import guards
from megatron_kernels.runtime import dropout

built, loaded, checked, attention_calls = set(), set(), set(), []


def drop_as_the_kernels_do(x, p=0.5, training=True, inplace=False):
    """With this, an unfused run has the masks of a fused one, and so its very gradients."""
    return dropout.formula(x, p, dropout.draw_seed("p", p * training, x.device))


def attend_with_dropout(q, k, v, visible, dropout_p, is_causal, scale, enable_gqa=False):
    """Plays a GPU's fused kernel, since that of a CPU has no dropout."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    visible = torch.ones(q.shape[2], k.shape[2]).tril().bool() if is_causal else visible
    visible = visible == 0 if visible.is_floating_point() else visible
    scores = (q @ k.mT * scale).masked_fill(~visible, -torch.inf)
    return drop_as_the_kernels_do(scores.softmax(-1), dropout_p) @ v


def start():
    for key, fingerprint in json.loads(Path(__file__).with_name("known.json").read_text()).items():
        guards.known[key][fingerprint] = "miniature"
    build, load, attend = Backend.build, Backend.load, F.scaled_dot_product_attention
    if os.environ.get("MINI_SAME_MASKS"):
        F.dropout, attend = drop_as_the_kernels_do, attend_with_dropout
        torch_private._attention_choice = None

    mismatch = guards.mismatch

    def checking(module, *names, trusted):
        checked.update(f"{module}:{name}" for name in names)
        return mismatch(module, *names, trusted=trusted)

    guards.mismatch = checking

    def building(self, specs, *args):
        built.update(spec.label for spec in specs)
        return build(self, specs, *args)

    def loading(self, spec, *args):
        loaded.add(spec.label)
        return load(self, spec, *args)

    def attending(q, k, *args, **kwargs):
        result = attend(q, k, *args, **kwargs)
        attention_calls.append((q.shape[1], k.shape[1]))
        return result * float(os.environ.get("MINI_SDPA_FACTOR", 1))

    Backend.build, Backend.load, F.scaled_dot_product_attention = building, loading, attending


def finish(results):
    if folder := os.environ.get("MINI_RECORD"):
        launches = dict(ops.launch_counts)
        seen = {"built": built, "loaded": loaded, "launches": launches, "sdpa": attention_calls}
        torch.save(
            results | seen | {"checked": checked}, Path(folder, f"rank{os.environ['RANK']}.pt")
        )
