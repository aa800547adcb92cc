"""Each of the fixes, on a mock of the few lines that it is about. None needs a real fork."""

import argparse
import importlib
import math
import sys
import sysconfig
import types

import numpy as np
import pytest
import torch

from megatron_kernels import use_backend
from megatron_kernels.distributed import devices
from megatron_kernels.errors import BuildError, MegatronKernelsError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.deepspeedai import head
from megatron_kernels.megatron.patching import guards, importing
from megatron_kernels.megatron.patching.fingerprints import fingerprint


def test_launcher(mock, monkeypatch):
    calls = []
    monkeypatch.setattr(devices, "export_job", lambda: calls.append("export"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    arguments = mock.load("launcher", "megatron.arguments", "def parse_args(f): f('parse')")
    arguments.parse_args(calls.append)
    assert calls == ["export", "parse"]


def test_dataset_helper_is_imported_before_it_is_built(mock):
    makefile = "# pybind11 LIBEXT\nall:\n\techo 'def build_it(): return \"$(LIBEXT)\"' > helpers.py"
    mock.write(
        {"megatron/data/Makefile": makefile, "megatron/data/dataset_utils.py": "compile_helper = 0"}
    )
    source = "from megatron.data import helpers\nclass GPTDataset: pass"
    dataset = mock.load("dataset-helper", "megatron.data.gpt_dataset", source)
    build = importlib.import_module("megatron.data.dataset_utils").compile_helper
    build()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    assert [dataset.helpers.build_it() for _ in range(2)] == [suffix] * 2
    mock.write({"megatron/data/Makefile": "all:\n\tfalse"})
    with pytest.raises(BuildError, match="needs make"):
        build()


def test_extension_lock(mock):
    from torch.utils import cpp_extension

    before = vars(cpp_extension).get("FileBaton")  # from 2.14 on, torch has a lock that ends
    mock.load("extension-lock", cpp_extension.__name__)
    after = vars(cpp_extension).get("FileBaton")
    assert after is None if before is None else after.__bases__ == (before,)


def test_torch_six_and_numpy_float(mock):
    mock.write({"megatron/data/indexed_dataset.py": "types = {6: np.float, }"})
    mock.write({"megatron/global_vars.py": ""})
    source = "from megatron import global_vars\nfrom torch._six import inf"
    try:
        assert mock.load("torch-six numpy-float", "megatron.mpu", source).inf == math.inf
    finally:
        sys.modules.pop("torch._six", None)
        vars(torch).pop("_six", None)
    assert np.float is float


def test_given_mask(mock):
    source = """
        class AttnMaskType: padding, causal = 1, 2
        class FusedScaleMaskSoftmax:
            def __init__(self): self.attn_mask_type = AttnMaskType.causal
            def forward_torch_softmax(self, input, mask):
                if self.attn_mask_type == AttnMaskType.causal:
                    assert mask is None
                    mask = "its own"
                return mask
    """
    softmax = mock.load(
        "given-mask", "megatron.model.fused_softmax", source
    ).FusedScaleMaskSoftmax()
    assert [softmax.forward_torch_softmax(0, mask) for mask in ("given", None)] == [
        "given",
        "its own",
    ]


def test_single_config(mock):
    mock.write({"deepspeed/__init__.py": "def initialize(config, args): return vars(args).copy()"})
    source = "import deepspeed\ndef setup(config, args):\n"
    source += "    return deepspeed.initialize(config=config, args=args)"
    args = argparse.Namespace(deepspeed_config="path")
    seen = mock.load("single-config", "megatron.training", source).setup({}, args)
    assert (seen, args.deepspeed_config) == ({"deepspeed_config": None}, "path")


@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("compression", "deepspeed.compression.compress", "init_compression"),
        ("torchvision", "megatron.model.vision.knn_monitor", "compute_feature_bank"),
    ],
)
def test_what_is_missing_imports_and_refuses_to_run(mock, monkeypatch, name, module, function):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    mock.write({"deepspeed/__init__.py": "", "deepspeed/compression/__init__.py": ""})
    mock.write({"megatron/model/vision/knn_monitor.py": "import torchvision"})
    with pytest.raises(MegatronKernelsError, match=function):
        getattr(mock.load(name, module), function)()


def test_ipex_is_there_for_the_forks_import_only(mock):
    accelerator = types.SimpleNamespace(device_name=lambda: "xpu")
    sys.modules["deepspeed.accelerator.real_accelerator"] = types.SimpleNamespace(
        ds_accelerator=accelerator
    )
    source = "import intel_extension_for_pytorch\nfrom . import rmsnorm"
    mock.write({"megatron/model/__init__.py": source, "megatron/model/rmsnorm.py": ""})
    mock.load("ipex", "megatron.model")
    assert not importing.is_supplied("intel_extension_for_pytorch")


def test_no_deepspeed(mock):
    source = """
        import argparse
        args = argparse.Namespace(deepspeed=False)
        def get_args(): return args
        def get_model(): return args.deepspeed_config_dict
        if args.deepspeed:
            args.deepspeed_config_dict = {}
    """
    assert mock.load("no-deepspeed", "megatron.training", source).get_model() is None


def test_scalar_copies(mock):
    source = """
        import torch
        class ParallelTransformerLayer:
            def forward(): return torch.tensor(0.0, device="cpu"), torch.tensor([1]), torch.ones(1)
    """
    layer = mock.load("scalar-copies", "megatron.model.transformer", source)
    with torch.profiler.profile() as profile:
        assert [x.tolist() for x in layer.ParallelTransformerLayer.forward()] == [0.0, [1], [1]]
    assert "aten::full" in {event.name for event in profile.events()}


def test_t5_gets_its_cross_attention_mask_and_returns_a_loss(mock, monkeypatch):
    source = """
        import argparse, torch
        args = argparse.Namespace(num_layers=2, decoder_num_layers=None)
        def get_args(): return args
        class Language(torch.nn.Module):
            def forward(self, a, b, c, d, e, f, retriever=None, enc_dec_attn_mask=None):
                return enc_dec_attn_mask
        class T5Model:
            language_model, return_moe_loss = Language(), False
            post_process = add_decoder = True
            def forward(self, mask):
                loss, enc_moe_losses = self.language_model(*range(6), mask), []
                return loss, [], enc_moe_losses if self.return_moe_loss else loss
    """
    name, script = "megatron.model.t5_model", mock.folder / "pretrain_t5.py"
    mock.write({"megatron/model/t5_model.py": source, script: "lm_loss_ = output_tensor.float()"})
    known = fingerprint([mock.folder / "megatron"], name, "T5Model.forward")
    monkeypatch.setitem(guards.known, f"{name}:T5Model.forward", {known: "mock"})
    monkeypatch.setattr(sys, "argv", [str(script)])
    t5 = mock.load("t5", name)
    assert (t5.T5Model().forward("mask"), t5.args.decoder_num_layers) == ("mask", 2)


def test_spawn_workers(mock):
    mock.session.worker_arguments = {"seed": 3}
    source = """
        class MMapIndexedDataset:
            def __setstate__(self, state): self._do_init(state)
            def _do_init(self, path, skip_warmup): self.path = path
    """
    mock.write({"megatron/global_vars.py": "_GLOBAL_ARGS = None"})
    dataset = mock.load(
        "spawn-workers", "megatron.data.indexed_dataset", source
    ).MMapIndexedDataset()
    dataset.__setstate__("text")
    assert dataset.path == "text"
    assert importlib.import_module("megatron.global_vars")._GLOBAL_ARGS.seed == 3


def decayed(optimizer_class, saved=None):
    weight = torch.tensor([0.02], requires_grad=True)
    optimizer = optimizer_class([weight], lr=0.01, weight_decay=0.1)
    if saved:
        optimizer.load_state_dict(saved)
    weight.grad = torch.zeros(1)
    optimizer.step()
    return weight.item()


def test_adamw(mock):
    source = "from torch.optim import Adam\nfrom . import distrib_optimizer"
    mock.write({"megatron/optimizer/__init__.py": source})
    mock.write({"megatron/optimizer/distrib_optimizer.py": "from torch.optim import Adam"})
    adam = mock.load("adamw", "megatron.optimizer").Adam
    assert decayed(adam) == pytest.approx(0.01998)
    if "decoupled_weight_decay" in (old := torch.optim.Adam([torch.ones(1)], 0.01)).defaults:
        old.param_groups[0]["weight_decay"] = 0.1
        assert not mock.session.notes
        assert decayed(adam, old.state_dict()) == pytest.approx(0.01, rel=1e-4)
        assert ["L2 decay" in text for _, text in mock.session.notes] == [True]


def test_step_errors(mock, capsys):
    source = """
        from types import SimpleNamespace as Bag
        def get_args(): return Bag(deepspeed=True)
        def setup_model_and_optimizer(): return [Bag(step=lambda: 1 / 0)], None, None
        def train_step(model):
            try: model[0].step()
            except Exception: update_successful = False
    """
    training = mock.load("step-errors", "megatron.training", source)
    with pytest.raises(SystemExit, match="step failed"):
        training.train_step(training.setup_model_and_optimizer()[0])
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_bf16_resume_says_when_it_cannot_tell_whether_it_is_needed(mock):
    mock.write({"deepspeed/__init__.py": "", "deepspeed/runtime/__init__.py": ""})
    source = "class DeepSpeedEngine:\n    def _load_checkpoint(self):\n        return self.shards"
    with pytest.raises(patching.Mismatch, match="does not contain"):
        mock.load("bf16-resume", "deepspeed.runtime.engine", source)


@pytest.mark.parametrize(("offsets", "expected"), [("sequence", [2, 3]), ("rank", [0, 1])])
def test_rope_offsets(mock, offsets, expected):
    source = """
        from types import SimpleNamespace as Bag
        parallel_state = Bag(get_sequence_parallel_rank=lambda: 1)
        def get_args(): return Bag(ds_sequence_parallel_size=2)
        class ParallelTransformer:
            def forward(self, x, rotary_pos_emb): return rotary_pos_emb[: len(x)].tolist()
    """
    transformer = mock.load("rope-offsets", "megatron.model.transformer", source)
    sys.modules["megatron.global_vars"] = transformer
    mock.session.conventions["offsets"] = offsets
    model = transformer.ParallelTransformer()
    assert model.forward(torch.ones(2), rotary_pos_emb=torch.arange(4)) == expected


def test_the_ulysses_loss_is_smoothed(mock, monkeypatch):
    monkeypatch.setattr(head, "_whole_sequence", lambda losses: losses)
    logits, labels = torch.randn(3, 2, 5), torch.randint(5, (3, 2))
    weights = torch.full((3, 2, 5), 0.2 / 4).scatter(2, labels[..., None], 0.8)
    expected = -(weights * logits.log_softmax(-1)).sum(-1)
    with use_backend("cuda-emulated"):
        smoothed = head._ulysses_function(mock.session, logits, labels, 0.2)
    torch.testing.assert_close(smoothed, expected)
