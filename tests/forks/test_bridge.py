"""From Hugging Face's weights through Megatron Bridge to Megatron-LM, and back: hugging-face.md."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import launching
from forks.megatron_lm import LLAMA
from forks.test_pretrained import CONFIG, loss_of, save_llama, transformers  # noqa: F401
from forks.test_real_packages import folders

from megatron_kernels.megatron.core import bridge
from megatron_kernels.megatron.patching import conventions

# ruff: noqa: F811
PAGE = launching.ROOT / "docs/hugging-face.md"
# Nothing is Megatron-LM's default, so that whatever gets lost changes the loss.
LLAMA_3 = {
    **{"num_key_value_heads": 2, "vocab_size": 160, "max_position_embeddings": 16384},
    **{"rope_theta": 20000.0, "rms_norm_eps": 1e-3, "torch_dtype": "float32"},
    "rope_scaling": {
        **{"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192},
        **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
}
MODEL = (
    f"{LLAMA} --ffn-hidden-size=96 --padded-vocab-size=160 --rotary-base=20000 --norm-epsilon=1e-3 "
    "--use-rope-scaling --rope-scaling-factor=32 --seq-length=128 --max-position-embeddings=128"
)


def save_original(transformers, folder, is_tied):
    """The config is written as published models have it, which every transformers reads."""
    from tokenizers import Tokenizer, models

    config = LLAMA_3 | {"tie_word_embeddings": is_tied}
    save_llama(transformers, folder, **json.loads(json.dumps(config)))
    config["architectures"] = ["LlamaForCausalLM"]
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    letters = models.BPE({chr(code): code for code in range(126)}, merges=[])
    Tokenizer(letters).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": chr(0)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.fork
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("source", "converter", "is_tied", "ranks", "beside"),
    [
        ("Megatron-LM", "Megatron-Bridge", False, 2, "te"),
        ("Megatron-LM-0.16", "Megatron-Bridge-0.3", True, 1, ""),
    ],
)
def test_a_llama_is_imported_tuned_resumed_and_exported(
    lm, transformers, source, converter, is_tied, ranks, beside, tmp_path
):
    """`converter` is a folder beside the forks, with the packages of the page's first step."""
    paths = ":".join(map(str, (*folders(f"{converter} te built"), lm(source).folder)))
    importing, probing, exporting = re.findall(r"<<'EOF'\n(.*?)EOF\n", PAGE.read_text(), re.DOTALL)

    def follow(*programs):
        command = [sys.executable, Path(__file__).with_name("with_bridge.py"), *programs]
        return launching.run(command, tmp_path, PYTHONPATH=paths, MASTER_ADDR="127.0.0.1")

    save_original(transformers, tmp_path / "smol", is_tied)
    (tmp_path / "README.md").write_text(PAGE.read_text())
    expected = float(follow(importing, probing).stdout.split()[-1])

    job = f"{MODEL} --data-path={tmp_path}/probe"
    job += f" --pretrained-checkpoint={tmp_path}/imported --load={tmp_path}/tuned"
    job += f" --save={tmp_path}/tuned --save-interval=4"
    job += "" if is_tied else " --untie-embeddings-and-output-weights"
    refused = lm(source).train(f"{job} --rotary-base=10000", status=2)
    assert re.search(r"rotary_base is 20000\S* there and 10000 here", refused.errors)

    job += f" --tensor-model-parallel-size={ranks}"
    how = {"options": "--attention=auto", "steps": 8, "ranks": ranks}
    how["beside"] = [*folders(beside)] if beside else ()
    first = lm(source).train(f"{job} --exit-interval=4", **how)
    assert float(first.losses[0]) == pytest.approx(expected, abs=1e-5)
    assert {"activation_backward", "cross_entropy_backward"} <= first.kernels
    last = lm(source).train(job, **how)
    assert len(last.losses) == 4 and last.validation_loss < expected - 0.3
    assert "scaling by 32, as the checkpoint records" in ", ".join(last.summary("model"))

    follow(exporting)
    sample = torch.from_numpy(np.fromfile(tmp_path / "probe.bin", np.int32, 129)).long()
    exported = loss_of(transformers, tmp_path / "exported", [{"text": sample[None]}])
    assert last.validation_loss == pytest.approx(exported, abs=1e-5)


@pytest.mark.parametrize(
    ("saved", "built", "flag"),
    [
        ({"rotary_base": 1e5, "window_size": [4, 0]}, {"window_size": (4, 0)}, None),
        ({"rotary_base": 1e5}, {"rotary_base": 10000}, "--rotary-base"),
        ({"window_size": [4, 0]}, {"window_size": None}, "--window-size"),
        ({"qk_layernorm": True}, {"qk_layernorm": False}, "--qk-layernorm"),
        ({"vocab_size": 151936}, {"vocab_size": 151680}, "--padded-vocab-size"),
        ({"vocab_size": 100, "should_pad_vocab": True}, {"vocab_size": 128}, None),
        ({"add_qkv_bias": True, "add_bias_linear": True}, {"add_qkv_bias": False}, None),
        ({"moe_router_topk": 8}, {"moe_router_topk": 2}, None),
        ({"moe_router_topk": 8, "num_moe_experts": 9}, {"moe_router_topk": 2}, "--moe-router-topk"),
    ],
)
def test_a_setting_that_would_give_another_model_is_named_with_its_flag(saved, built, flag):
    found = [each.rpartition(" ")[2] for each in bridge.differences(saved, built)]
    assert found == ([f"({flag})"] if flag else [])


@pytest.mark.parametrize(
    ("model", "record"),
    [
        ({"rope_scaling": False, "rope_scaling_factor": 8.0}, {}),
        ({"rope_scaling": True, "rope_scaling_factor": 32.0}, {"rope-factor": 32}),
        ({"rope_scaling": False, "scale_factor": 32.0}, {"rope-factor": 32}),
        ({"seq_len_interpolation_factor": 2.0}, {"interpolation": 2}),
        ({"transformer": {"activation_func_clamp_value": 7.0}}, {"clamp": 7}),
    ],
)
def test_bridges_description_is_the_checkpoints_record(model, record, tmp_path):
    assert bridge.read_model(tmp_path) == {}
    (tmp_path / "iter_0000000").mkdir()
    (tmp_path / "iter_0000000/run_config.yaml").write_text(json.dumps({"model": model}))
    saved = conventions.Saved("", bridge.as_record(bridge.read_model(tmp_path)))
    assert conventions.read(saved) == {"rope-factor": 1, "interpolation": 1, "clamp": 0} | record
