"""What Python declares of a kernel is held to the C++."""

import dataclasses
from typing import NamedTuple

import pytest
import torch

import megatron_kernels as mk
from megatron_kernels.backends import get_backend
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS
from megatron_kernels.kernels import norm
from megatron_kernels.runtime import kernel
from megatron_kernels.runtime.structs import Pointer, UInt32

BACKEND = get_backend("cuda-emulated")
TARGET = BACKEND.target(torch.device("cpu"))


class SwappedMatrix(NamedTuple):
    row_stride: int
    data: Pointer


class SwappedSource(NamedTuple):
    x: SwappedMatrix


FIELDS = norm.ForwardParams.__annotations__


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({**FIELDS, "eps": UInt32}, "packs params.eps as uint32_t"),
        ({**FIELDS, "source": SwappedSource}, "packs params.source.x.data as a pointer at byte 64"),
        ({name: hint for name, hint in FIELDS.items() if name != "eps"}, "packs 120 bytes"),
    ],
    ids=["a float as an integer", "a pointer and a stride swapped", "a field left out"],
)
def test_fields_that_differ_from_the_header_do_not_compile(fields, message, monkeypatch):
    monkeypatch.setattr(kernel, "kernels", {})
    wrong = dataclasses.replace(norm.FORWARD, params=NamedTuple("Params", fields.items()))
    choices = norm.ForwardChoices(*[torch.bfloat16] * 3, rms=False)
    request, _ = kernel.Problem(wrong, "norm", choices, 0, 128, 8, False).resolve(BACKEND, TARGET)
    with pytest.raises(mk.BuildError, match=message):
        BACKEND.build([request.spec], TARGET)


def test_a_problem_is_one_word_and_back():
    every = cases.every_kernel(WORKLOADS.values(), [torch.bfloat16], TARGET, [37, 40000])
    for request in cases.record(every, BACKEND, TARGET).requests:
        assert kernel.Problem.parse(request.spec.problem).resolve(BACKEND, TARGET)[0] == request


@pytest.mark.parametrize(
    "word",
    [
        "",
        "nothing:norm:bf16:0:128:8:false",
        "norm_forward:nothing:bf16,bf16,bf16,false:0:128:8:false",
        "norm_forward:norm:bf16,bf16,bf16:0:128:8:false",
        "norm_forward:norm:bf16,bf16,int,false:0:128:8:false",
        "activation_forward:one_input:Silu>;,true,bf16,bf16:0:128:8:false",
    ],
)
def test_other_words_are_not_problems(word):
    with pytest.raises(ValueError, match="does not name"):
        kernel.Problem.parse(word)
