"""Makes this checkout's code known to the guards, and records what a run built and launched."""

import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_kernels import ops
from megatron_kernels.backends import Backend
from megatron_kernels.megatron.patching import guards

built, loaded, attention_calls = set(), set(), []


def start():
    for key, fingerprint in json.loads(Path(__file__).with_name("known.json").read_text()).items():
        guards.known[key][fingerprint] = "miniature"
    build, load, attend = Backend.build, Backend.load, F.scaled_dot_product_attention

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
        torch.save(results | seen, Path(folder, f"rank{os.environ['RANK']}.pt"))
