"""Runs Megatron-LM's pretrain_gpt.py for each job in JOBS, each in a fork of this process.

A job is its arguments, and those that its first forward pass should obey, or None. After each come
a line of JSON and a form feed.
"""

import json
import os
import runpy
import socket
import sys
import traceback

import gpt_formula
import megatron.core.tokenizers.text  # which each job would import anew
import megatron.training
import torch
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.models.gpt import GPTModel


def shorten_documents():
    whole = MockGPTLowLevelDataset.__getitem__

    def document(self, index):
        tokens = whole(self, index) % 100
        tokens[::11] = self.eod_token if hasattr(self, "eod_token") else self.tokenizer.eod
        return tokens

    MockGPTLowLevelDataset.__getitem__ = document


def pretend_to_offload():
    """To core's hybrid optimizer, every weight is on a GPU but the copy that it has just made."""

    def is_cuda(_):
        caller = sys._getframe(1)
        is_hybrid = caller.f_globals["__name__"].endswith("hybrid_optimizer")
        is_copy = caller.f_locals.get("cpu_copy") if is_hybrid else None
        return is_hybrid and not is_copy

    if not torch.accelerator.is_available():
        torch.Tensor.is_cuda = property(is_cuda)


def compare_first_pass(obeyed, seen):
    """Notes how far the losses are from the formula's, and how far the options move those."""

    def first_forward(model, tokens, *args, labels, **kwargs):
        GPTModel.forward = forward
        hook = model.decoder.final_layernorm.register_forward_pre_hook(
            lambda _, inputs: seen.update(residual=str(inputs[0].dtype))
        )
        with hook:
            losses = forward(model, tokens, *args, labels=labels, **kwargs)
        data = tokens, labels, megatron.training.get_tokenizer().eod
        right, plain = (
            gpt_formula.losses(model.named_parameters(), *data, x) for x in (obeyed, "")
        )
        seen.update(error=losses.dist(right).item(), effect=plain.dist(right).item())
        return losses

    forward, GPTModel.forward = GPTModel.forward, first_forward


def run(arguments, obeyed):
    seen = {"status": 0}
    sys.argv += arguments.split()
    with socket.create_server(("127.0.0.1", 0)) as probe:  # another test may have the last job's
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
    if obeyed is not None:
        compare_first_pass(obeyed, seen)
    try:
        runpy.run_path("pretrain_gpt.py", run_name="__main__")
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        seen["status"] = code if isinstance(code, int) else int(bool(code))
        traceback.print_exc()
    print(f"\n{json.dumps(seen)}", end="\f", flush=True)
    print(end="\f", file=sys.stderr, flush=True)


shorten_documents()
if "--optimizer-cpu-offload" in sys.argv:
    pretend_to_offload()
sys.stdout.flush()
for job in json.loads(os.environ["JOBS"]):
    if (child := os.fork()) == 0:
        run(*job)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
