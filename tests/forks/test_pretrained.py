"""From Hugging Face's weights to the same loss in a real fork, and back: docs/fine-tuning.md."""

from argparse import Namespace

import pytest
import torch
from forks.test_life import DEEPSPEEDAI

from megatron_kernels.megatron.deepspeedai import llama_config

CONVERTER = "tools/hf2megads_weight_converter.py"
UNTIED = "--untie-embeddings-and-output-weights"
LLAMA = (
    "--ffn-hidden-size=96 --swiglu --normalization=rmsnorm --layernorm-epsilon=1e-6 "
    "--disable-bias-linear --use-rotary-position-embeddings --rotary-position-embeddings-theta=500 "
    "--no-query-key-layer-scaling --make-vocab-size-divisible-by=64"
)
CONFIG = {
    **{"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 500.0},
    **{"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": False},
}
ARGUMENTS = {
    **{"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 96, "kv_channels": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "padded_vocab_size": 128},
    **{"normalization": "rmsnorm", "layernorm_epsilon": 1e-6, "rope_theta": 500},
    **{"rotary_percent": 1.0, "seq_length": 48, "tensor_model_parallel_size": 1, "zero_stage": 0},
    **dict.fromkeys(("deepspeed", "swiglu", "use_rotary_position_embeddings"), True),
    **dict.fromkeys(("no_pipeline_parallel", "add_bias_linear", "apply_layernorm_1p"), False),
    "apply_residual_connection_post_layernorm": False,
    "untie_embeddings_and_output_weights": True,
}


@pytest.mark.parametrize(
    ("config", "arguments", "says"),
    [
        ({}, {}, None),
        ({"tie_word_embeddings": True}, {"untie_embeddings_and_output_weights": False}, None),
        ({"rope_theta": None, "rope_parameters": {"rope_theta": 500}}, {}, None),
        ({"rope_parameters": {"rope_theta": 1e5}}, {}, "--rotary-position-embeddings-theta 100000"),
        ({"rms_norm_eps": 1e-5}, {"swiglu": False}, "--layernorm-epsilon 1e-05 --swiglu"),
        ({}, {"untie_embeddings_and_output_weights": False}, UNTIED),
        ({"vocab_size": 256}, {"tensor_model_parallel_size": 2}, "divisible-by 128"),
        ({"model_type": "gpt2"}, {}, "is a gpt2"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "scales its rotary embedding"),
        ({"attention_bias": True}, {}, "has biases"),
        ({"sliding_window": 32}, {}, "--seq-length 32"),
        ({}, {"tensor_model_parallel_size": 3}, "4 K and V heads"),
        ({}, {"no_pipeline_parallel": True}, "needs the pipeline model"),
    ],
)
def test_arguments_for_another_model_are_refused_with_the_remedy(config, arguments, says):
    found = llama_config.obstacle(Namespace(**CONFIG | config), Namespace(**ARGUMENTS | arguments))
    assert says in found if says else found is None


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def save_llama(transformers, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIG | changes, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def loss_of(transformers, folder, batches):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.cat([batch["text"] for batch in batches]).cpu()
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss)


@pytest.mark.fork
@pytest.mark.parametrize(
    ("groups", "is_tied", "arguments", "job"),
    [
        (4, False, UNTIED, {}),
        (4, True, f"{UNTIED} --tensor-model-parallel-size=2", {"ranks": 2}),
        (2, True, "--pipeline-model-parallel-size=2", {"ranks": 2}),
        (2, False, UNTIED, {"dtype": "bf16", "zero": 1}),
    ],
)
def test_a_llama_is_converted_tuned_resumed_and_converted_back(
    fork, transformers, groups, is_tied, arguments, job, tmp_path
):
    original, converted, tuned, back = (tmp_path / name for name in "abcd")
    save_llama(transformers, original, num_key_value_heads=groups, tie_word_embeddings=is_tied)
    job = {"dtype": "fp32", **job, "RECORDED_TOKENS": tmp_path / "tokens.pt"}
    tolerance = 1e-5 if job["dtype"] == "fp32" else torch.finfo(torch.bfloat16).eps

    def run(more, script="recording.py", **options):
        given = f"{LLAMA} {arguments} --num-key-value-heads={groups} --save-interval=4 {more}"
        options.update(script=script, RECORDED_SCRIPT="pretrain_gpt.py")
        return fork(DEEPSPEEDAI).train(given, **job, **options)

    def batches():
        return torch.load(job["RECORDED_TOKENS"], weights_only=False)

    hugging_face = f"--hf-ckpt-dir={original} --load-mode=auto"
    run(f"{hugging_face} --save={converted}", CONVERTER)
    first = run(f"--load={converted} --finetune --save={tuned} --exit-interval=4")
    expected = loss_of(transformers, original, batches()[:2])
    assert float(first.losses[0]) == pytest.approx(expected, rel=tolerance)
    assert "rotary" in first.kernels

    last = run(f"--load={tuned} --save={tuned}")
    assert len(last.losses) == 4 and last.validation_loss < expected - 0.3
    validation = batches()[-2:]
    run(f"{hugging_face} --to-hf-ckpt --load={tuned} --save={back}", CONVERTER)
    expected = loss_of(transformers, back / "release", validation)
    assert last.validation_loss == pytest.approx(expected, rel=tolerance)


@pytest.mark.fork
def test_a_gpt2_is_refused(fork, transformers, tmp_path):
    transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4).save_pretrained(tmp_path)
    arguments = f"--hf-ckpt-dir={tmp_path} --load-mode=auto"
    refused = fork(DEEPSPEEDAI).train(arguments, script=CONVERTER, status=1)
    assert "it is a gpt2, and the converter knows only llama" in refused.errors


@pytest.mark.fork
def test_a_checkpoint_that_would_become_another_model_is_refused(fork, transformers, tmp_path):
    deepspeedai, model = fork(DEEPSPEEDAI), f"{LLAMA} {UNTIED} --tensor-model-parallel-size=2"
    other = f"{model} --layernorm-epsilon=1e-3 --save={tmp_path} --save-interval=1"
    deepspeedai.train(other, steps=1, ranks=2)
    save_llama(transformers, tmp_path / "hf")
    back = f"{LLAMA} {UNTIED} --hf-ckpt-dir={tmp_path}/hf --to-hf-ckpt --load={tmp_path}"
    assert (
        "trained without --layernorm-eps"
        in deepspeedai.train(back, script=CONVERTER, status=1).errors
    )
    folders = f"--input_folder={tmp_path}/global_step1", f"--output_folder={tmp_path}/one"
    with pytest.raises(AssertionError, match=r"would scramble the gated MLP's .* --target_tp 2"):
        deepspeedai.tool("tools/convert_checkpoint/deepspeed_to_megatron.py", *folders)


@pytest.mark.fork
def test_an_untied_pipeline_checkpoint_becomes_a_flat_one(fork, tmp_path):
    deepspeedai, model = fork(DEEPSPEEDAI), f"{LLAMA} {UNTIED}"
    job = {"dtype": "fp32"}
    trained = deepspeedai.train(f"{model} --save={tmp_path} --save-interval=8", **job)
    folders = f"--input_folder={tmp_path}/global_step8", f"--output_folder={tmp_path}/one"
    deepspeedai.tool("tools/convert_checkpoint/deepspeed_to_megatron.py", *folders)
    loading = f"{model} --load={tmp_path}/one --no-load-optim --no-load-rng --skip-train"
    evaluated = deepspeedai.train(loading, deepspeed=False, **job)
    assert evaluated.validation_loss == pytest.approx(trained.validation_loss, rel=1e-5)


@pytest.mark.fork
@pytest.mark.parametrize("options", ["", "--disable=rope-angles"])
def test_rotary_embedding_trains_under_a_curriculum(fork, options):
    schedule = {"total_curriculum_step": 4, "difficulty_step": 8}
    lengths = {
        **{"min_difficulty": 16, "max_difficulty": 48, "difficulty_type": "value"},
        **{"schedule_type": "fixed_linear", "schedule_config": schedule},
        **dict.fromkeys(("index_to_sample_path", "index_to_metric_path"), "unused"),
        "clustering_type": "single_cluster",
    }
    curriculum = {"enabled": True, "data_cluster_path": "clusters"}
    curriculum["curriculum_metrics"] = {"seqlen_truncate": lengths}
    sampling = {"enabled": True, "num_workers": 0, "curriculum_learning": curriculum}
    config = {"data_efficiency": {"enabled": True, "data_sampling": sampling}}
    arguments = f"{LLAMA} --no-pipeline-parallel --data-efficiency-curriculum-learning"
    result = fork(DEEPSPEEDAI).train(arguments, options=options, config=config, dtype="fp32")
    assert "curriculum seqlen:    24" in result.output and "rotary" in result.kernels
    assert result.losses[-1] < result.losses[0] - 0.3
