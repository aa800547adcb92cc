"""Plants an error of 3% in one op, for `verify` to find.

As a script it runs the cases in a JSON file, each in a forked process, to import torch only once.
"""

import json
import os
import sys
from pathlib import Path

import torch

import megatron_kernels as mk
from megatron_kernels import megatron
from megatron_kernels.attention import kernels
from megatron_kernels.cli.main import main
from megatron_kernels.megatron.deepspeedai import attention, linear

FACTOR = 1.03
_CHECKERS = ("megatron_kernels.checks", "megatron_kernels.attention")
# Of the fusions that call no op of ours.
_PLACES = {
    "attend": (kernels, "attend"),
    "split": (attention, "_split"),
    "linear": (linear, "_product"),
}


def plant(op, direction):
    owner, name = _PLACES.get(op, (mk, op))
    original = getattr(owner, name)

    def spoil(x):
        if direction == "forward":
            return x * FACTOR
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * FACTOR)
        return x

    def wrong(*args, **kwargs):
        result = original(*args, **kwargs)
        is_self_check = sys._getframe(1).f_globals["__name__"].startswith(_CHECKERS)
        if "kernels" in megatron.installed().options.disabled or is_self_check:
            return result
        return spoil(result) if torch.is_tensor(result) else tuple(map(spoil, result))

    setattr(owner, name, wrong)


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        if (child := os.fork()) == 0:
            if case["op"]:
                plant(case["op"], case["direction"])
            os._exit(main(["verify", "--json", *case["words"]]))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(f"status {status}\f", flush=True)
