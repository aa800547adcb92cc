"""A fork that has been edited, or is not known, is never changed without a word."""

import json
import sys

import pytest
from distributed import launching
from forks.miniature import DIALECTS, Miniature, largest_error

from megatron_kernels.megatron.patching import guards
from megatron_kernels.megatron.patching.fingerprints import fingerprint
from tools import known_code

NORM = """
class Norm:
    def forward(self, x):
        return x * self.weight
"""


def fingerprint_of(source, folder):
    (folder / "norm.py").write_bytes(source if isinstance(source, bytes) else source.encode())
    return fingerprint([folder], "megatron.norm", "Norm.forward")


@pytest.mark.parametrize(
    "source",
    [
        NORM.replace("x * self.weight", "(x*self.weight)  # a comment"),
        NORM.replace("x):", 'x: "Tensor") -> "Tensor":\n        """Für alle."""'),
        NORM.replace("    ", "\t").replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n# Häme\n{NORM}".encode("latin-1"),
        NORM + "    def extra_repr(self): return ''\n",
    ],
)
def test_a_fingerprint_ignores_what_cannot_change_a_result(source, tmp_path):
    assert fingerprint_of(source, tmp_path) == fingerprint_of(NORM, tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        NORM.replace("self.weight", "self.weight + self.bias"),
        NORM.replace("x):", "x, scale=2):"),
        NORM.replace("    def", "    @torch.no_grad()\n    def"),
        NORM + "    def forward(self, x): return x\n",
        NORM + "if fast:\n    Norm.forward = other\n",
        NORM + "Norm = Other\n",
        NORM + "from mine import Norm\n",
    ],
)
def test_a_fingerprint_changes_with_any_edit_or_override(source, tmp_path):
    assert fingerprint_of(source, tmp_path) not in (fingerprint_of(NORM, tmp_path), None)


def test_a_fingerprint_is_the_same_in_every_python(tmp_path):
    assert fingerprint_of(NORM, tmp_path) == "26a24efd0f9c4de8"


def test_an_rmsnorm_with_a_term_added_keeps_its_term(tmp_path):
    mini = Miniature("deepspeedai", tmp_path)
    mini.edit("model/rmsnorm.py", "output * self.weight", "output * self.weight + self.bias")
    mini.edit(
        "model/rmsnorm.py", "self.eps, self.weight =", "self.bias, self.eps, self.weight = 0,"
    )
    (tmp_path / "script.py").write_text(
        "import observer, torch\n"
        "observer.start()\n"
        "from megatron.model import RMSNorm\n"
        "print([round(y, 2) for y in RMSNorm(4)(torch.tensor([1.0, 2, 3, 4])).tolist()])\n"
    )
    done = launching.run([sys.executable, "-m", "megatron_kernels", "run", tmp_path / "script.py"])
    assert done.stdout == "[0.37, 0.73, 1.1, 1.46]\n"
    assert "norm is not applied: RMSNorm.forward in megatron.model.rmsnorm has been" in done.stderr


EDITS = {
    "deepspeedai": (
        "--swiglu --use-rotary-position-embeddings --deepspeed",
        {
            "softmax sdpa": ("model/utils.py", "return scores.", "return scores.tanh()."),
            "swiglu": ("model/transformer.py", "(gate) * linear", "(gate) * (1 + linear)"),
            "cross-entropy": ("core/tensor_parallel/cross_entropy.py", ".log() -", ".log() ** 2 -"),
            "rotary": ("model/rotary_pos_embedding.py", "[-second, first]", "[second, first]"),
            "linear-bias": ("core/tensor_parallel/layers.py", "+ (bias if", "+ (2 * bias if"),
            "qkv": (
                "model/transformer.py",
                "        if self.use_gqa:",
                "        q = q.tanh()\n        if self.use_gqa:",
            ),
            "dropout-add-norm": (
                "model/transformer.py",
                "post_attention_layernorm(x)",
                "post_attention_layernorm(x.mul(2)) / 2",
            ),
        },
    ),
    "bigscience": (
        "--position-embedding-type=rotary",
        {
            "norm": ("model/fused_layer_norm.py", "apply(x,", "apply(x.tanh(),"),
            "bias-gelu": ("model/fused_bias_gelu.py", "return dx,", "return dx / 2,"),
            "dropout-add": ("model/transformer.py", "add_branch(x,", "add_branch(x / 2,"),
            "rotary": ("model/positional_embeddings.py", "x * cos", "x"),
            "sdpa attention-dropout": (
                "model/transformer.py",
                "(probabilities, v)",
                "(probabilities**2, v)",
            ),
            "linear-cross-entropy half-logits": (
                "model/gpt_model.py",
                "logits.float()",
                "logits.float().tanh()",
            ),
        },
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_edited_code_trains_as_edited_and_the_summary_says_so(dialect, tmp_path):
    mini, (arguments, edits) = Miniature(dialect, tmp_path), EDITS[dialect]
    for edit in edits.values():
        mini.edit(*edit)
    options = "--attention=sdpa --enable=linear-cross-entropy"
    ours = mini.train(arguments, options)
    assert largest_error(ours, mini.train(arguments, "--disable=kernels,sdpa")) < 2e-5
    not_used = ", ".join(ours.summary("not used"))
    for name in " ".join(edits).split():
        assert name not in ours.summary("fused")
        assert f"{name}: " in not_used
        assert f"{name} is not applied" in ours.errors


def test_trust_applies_a_patch_to_edited_code(tmp_path):
    mini = Miniature("bigscience", tmp_path)
    mini.edit("model/fused_bias_gelu.py", "F.gelu(x + bias", "F.gelu(bias + x")
    trained = mini.train(MEGATRON_KERNELS_TRUST=" Bias_GELU, ")
    assert "activation_backward" in trained.kernels
    assert trained.summary("trusted") == ["bias-gelu"]


@pytest.mark.parametrize(
    ("packages", "module", "says"),
    [
        (
            ["core", "legacy", "legacy/fused_kernels", "training"],
            "megatron.legacy",
            ["Only megatron.core gets the kernels", "they are: megatron.legacy, megatron.training"],
        ),
        (["", "fused_kernels"], "megatron", ["Only code that is the same"]),
    ],
)
def test_an_unknown_checkout_is_pointed_out(packages, module, says, tmp_path):
    for package in packages:
        (tmp_path / "megatron" / package).mkdir(parents=True, exist_ok=True)
        (tmp_path / "megatron" / package / "__init__.py").touch()
    script = "import megatron_kernels.megatron as ours\nours.installed().use('norm')"
    (tmp_path / "script.py").write_text(f"import {module}\n{script}")
    done = launching.run([sys.executable, "-m", "megatron_kernels", "run", tmp_path / "script.py"])
    for text in (done.stderr, " ".join(done.stdout.split())):
        assert all(part in text for part in ["is not a fork that this package knows", *says])


def test_the_table_of_fingerprints_is_as_the_tool_wrote_it():
    table = json.loads(guards.KNOWN_CODE.read_bytes())
    assert table["checksum"] == known_code.checksum(table["code"])


@pytest.mark.parametrize(
    ("dialect", "owners"),
    [("deepspeedai", "deepspeedai argonne-lcf"), ("bigscience", "bigscience-workshop TurkuNLP")],
)
def test_the_real_forks_have_a_fingerprint_for_all_that_the_patches_check(
    dialect, owners, tmp_path
):
    mini = Miniature(dialect, tmp_path)
    options = "--attention=sdpa --enable=linear-cross-entropy,fp32-positions,rope-angles"
    checked = mini.train("--deepspeed", options).ranks[0]["checked"]
    if dialect == "deepspeedai":  # only the miniature's has it
        checked.remove("megatron.model.fused_softmax:FusedScaleMaskSoftmax.get_causal_mask")
    assert len(checked) > 25
    for code in checked:
        assert set(owners.split()) <= set(" ".join(guards.known[code].values()).split()), code


WINDOW = ".triu(1)", ".triu(1) | torch.ones(length, length, dtype=torch.bool).tril(-4)"
SQUARED = "return whole + self.bias, None", "return (whole + self.bias).tanh(), None"
ONLY_FP32 = "apply_rotary_pos_emb = apply_rotary_pos_emb_torch"


@pytest.mark.parametrize(
    ("dialect", "arguments", "options", "edit", "says"),
    [
        ("bigscience", "--deepspeed", "", ("model/fused_softmax.py", *WINDOW), "get_causal_mask"),
        (
            "bigscience",
            "--deepspeed",
            "--attention=sdpa",
            ("model/fused_softmax.py", *WINDOW),
            "sdpa: FusedScaleMaskSoftmax.get_causal_mask",
        ),
        (
            "deepspeedai",
            "",
            "",
            ("core/tensor_parallel/layers.py", *SQUARED),
            "layers.{0,1}.mlp.dense_4h_to_h runs without dropout-add-norm: RowParallelLinear.",
        ),
        (
            "deepspeedai",
            "--deepspeed --use-rotary-position-embeddings --num-key-value-heads=2",
            "--attention=sdpa",
            ("model/rotary_pos_embedding.py", "x * cos_cached", "x.cumsum(2) * cos_cached"),
            "rotary: apply_rotary_pos_emb",
        ),
        (
            "bigscience",
            "--position-embedding-type=rotary",
            "--attention=sdpa",
            (
                "model/positional_embeddings.py",
                ONLY_FP32,
                "def apply_rotary_pos_emb(q, k, *tables, offset):\n    return q, k",
            ),
            "rotary: apply_rotary_pos_emb",
        ),
        (
            "bigscience",
            "--deepspeed",
            "--enable=linear-cross-entropy",
            ("mpu/mappings.py", "return x.clone()", "return x * 2"),
            "linear-cross-entropy: _CopyToModelParallelRegion",
        ),
    ],
)
def test_an_edit_to_a_helper_acts(dialect, arguments, options, edit, says, tmp_path):
    mini = Miniature(dialect, tmp_path)
    unedited = mini.train(arguments, options)
    mini.edit(*edit)
    ours = mini.train(arguments, options)
    theirs = mini.train(f"{arguments} --no-masked-softmax-fusion", "--disable=kernels")
    assert largest_error(ours, theirs) < 2e-5 < 0.01 < largest_error(ours, unedited)
    assert says in ", ".join(ours.summary("not used") + ours.summary("left"))


def test_a_gated_activation_that_is_edited_or_missing_leaves_the_others_on(tmp_path):
    mini = Miniature("bigscience", tmp_path)
    mini.edit("model/glu_activations.py", "torch.nn.ReLU()", "torch.nn.ELU()")
    mini.edit("model/glu_activations.py", "liglu = LiGLU().forward", "")
    mini.edit("model/glu_activations.py", '"liglu": liglu, ', "")
    assert "activation_backward" in mini.train("--glu-activation=geglu").kernels
    edited = mini.train("--glu-activation=reglu")
    assert "activation_backward" not in edited.kernels
    assert "glu: ReGLU in" in ", ".join(edited.summary("not used"))
