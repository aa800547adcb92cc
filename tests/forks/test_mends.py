"""Plain `run` computes the right function in the miniature, and the weights' own after a load."""

import pytest
import torch
from forks.miniature import Miniature

from megatron_kernels.megatron.patching.conventions import ATTRIBUTE

DS, BS = "deepspeedai", "bigscience"
ROPE, POSITIONS = "--use-rotary-position-embeddings", "--position-embedding-type"
PLAIN = {"MEGATRON_KERNELS_BACKEND": "torch"}


def forget(folder):
    """Makes a checkpoint like one of an earlier release, by spoiling the name of its record."""
    for file in folder.rglob("*.pt"):
        file.write_bytes(file.read_bytes().replace(ATTRIBUTE.encode(), b"x" * len(ATTRIBUTE)))


@pytest.mark.parametrize(
    ("dialect", "arguments", "patch"),
    [
        (DS, ROPE, "rope-angles"),
        (
            BS,
            f"{POSITIONS}=alibi --bf16 --deepspeed --seq-length=300 --num-layers=1",
            "fp32-positions",
        ),
    ],
)
def test_the_function_follows_the_weights(tmp_path, dialect, arguments, patch):
    mini, first, second = Miniature(dialect, tmp_path / "fork"), tmp_path / "a", tmp_path / "b"

    def loss(more, options=""):  # with no learning, so that every run has the same weights
        return mini.train(f"{arguments} --lr=0 {more}", options, **PLAIN).tensors["loss"]

    right = loss(f"--save={first}")
    assert loss(f"--load={first}") == right
    with pytest.raises(AssertionError, match=f"`--disable {patch}` asks for .* was trained with"):
        loss(f"--load={first}", f"--disable={patch}")

    forget(first)
    forks = loss(f"--load={first}", f"--disable=conventions,{patch}")
    assert loss(f"--load={first} --save={second}") == forks != right
    assert loss(f"--load={second}") == forks
    assert loss(f"--load={first} --save={second}", f"--enable={patch}") == right
    assert loss(f"--load={second}") == right


def test_weights_of_another_fork_keep_their_order_of_q_k_and_v(tmp_path):
    mini, saved = Miniature(DS, tmp_path / "fork"), tmp_path / "saved"
    expected = mini.train(f"--lr=0 --save={saved}", **PLAIN).tensors["loss"]
    (file,) = saved.rglob("*.pt")
    state = torch.load(file, weights_only=False)
    setattr(state["args"], ATTRIBUTE, getattr(state["args"], ATTRIBUTE).replace("thirds", "heads"))
    for name, x in state["model"].items():
        if "query_key_value" in name:
            state["model"][name] = x.unflatten(0, (3, 4, -1)).transpose(0, 1).flatten(0, 2)
    torch.save(state, file)
    for options in ("", "--disable=kernels"):
        loaded = mini.train(f"--load={saved}", options, **PLAIN)
        torch.testing.assert_close(loaded.tensors["loss"], expected)


def test_what_cannot_be_followed_stops_every_rank(tmp_path):
    mini, saved = Miniature(DS, tmp_path / "fork"), tmp_path / "saved"
    mini.train(f"{ROPE} --save={saved}", "--disable=rope-angles", **PLAIN)
    for arguments, ranks, says in (
        ("--deepspeed", 1, "would overlook the checkpoint .* drop --deepspeed"),
        ("--tensor-model-parallel-size=2", 2, "Give --tensor-model-parallel-size 1"),
        ("--force-ds-sequence-parallel", 1, "needs .* cosines .* the fork has RoPE"),
        ("--force-ds-sequence-parallel --reset-attention-mask --load=", 1, "takes no mask"),
    ):
        with pytest.raises(AssertionError, match=says):
            given = f"{ROPE} --load={saved} --save={tmp_path}/new {arguments}"
            mini.train(given, ranks=ranks, **PLAIN)
    assert not (tmp_path / "new").exists()

    mini.edit("model/rotary_pos_embedding.py", "torch.arange(length)", "torch.arange(0, length)")
    with pytest.raises(AssertionError, match=r"a new model needs RoPE.*--trust rope-angles"):
        mini.train(ROPE, **PLAIN)


def test_a_script_cannot_load_weights_of_another_function_later(tmp_path):
    mini, saved = Miniature(DS, tmp_path / "fork"), tmp_path / "saved"
    mini.train(f"{ROPE} --save={saved}", "--disable=rope-angles", **PLAIN)
    script = mini.folder / "pretrain_gpt.py"
    late = f"    args = get_args()\n    args.load = {str(saved)!r}\n"
    script.write_text(script.read_text().replace("    args = get_args()\n", late))
    with pytest.raises(AssertionError, match="was set up with RoPE"):
        mini.train(ROPE, **PLAIN)


@pytest.mark.parametrize(
    ("dialect", "arguments"),
    [
        (DS, "--deepspeed --checkpoint-activations"),
        (DS, "--use-flash-attn-v2"),
        (BS, "--deepspeed --checkpoint-activations"),
    ],
)
def test_documents_do_not_see_each_other(tmp_path, dialect, arguments):
    mini, masked = Miniature(dialect, tmp_path), "--reset-attention-mask"
    expected = mini.train(masked, "--disable=kernels,sdpa").tensors["loss"]
    ours, left = (
        mini.train(f"{masked} {arguments}", options, **PLAIN).tensors["loss"]
        for options in ("", "--disable=document-masks")
    )
    assert abs(ours - expected) < 1e-5 < 1e-4 < abs(left - expected)


def test_the_triton_flag_drops_attention(tmp_path):
    mini = Miniature(DS, tmp_path)
    triton, other, undropped = (
        mini.train(f"--use-flash-attn-{arguments}", MINI_SAME_MASKS=1, **PLAIN).tensors["loss"]
        for arguments in ("triton --attention-dropout=.5", "v2 --attention-dropout=.5", "triton")
    )
    assert triton == other != undropped


def test_layer_norms_gradient_is_right_for_a_weight_of_zero(tmp_path):
    mini = Miniature(DS, tmp_path)
    script = tmp_path / "megatron/training.py"
    zero = "    model.encoder.final_layernorm.weight.data[:4] = -1  # to which it adds 1\n"
    script.write_text(
        script.read_text().replace("    return [model.to", f"{zero}    return [model.to")
    )
    ours, theirs = (
        mini.train("", options).tensors["encoder.final_layernorm.weight"]
        for options in ("", "--disable=kernels")
    )
    assert theirs[:4].abs().min() > 1e-4
    torch.testing.assert_close(ours, theirs)
