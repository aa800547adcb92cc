"""A fork that has been edited, or is not known, is never changed without a word."""

import sys

import pytest
from distributed import launching
from forks.miniature import DIALECTS, SOURCES, Miniature, largest_error

from megatron_kernels.megatron.fusions import FUSIONS
from megatron_kernels.megatron.patching.fingerprints import fingerprint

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
            "swiglu": ("model/transformer.py", "* x[..., inner:]", "* (1 + x[..., inner:])"),
            "cross-entropy": ("core/tensor_parallel/cross_entropy.py", "(-1) -", "(-1) ** 2 -"),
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
            ["has megatron/legacy/fused_kernels", "they are: megatron.legacy, megatron.training"],
        ),
        (["", "fused_kernels"], "megatron", ["Only code that is the same"]),
    ],
)
def test_an_unknown_checkout_is_pointed_out(packages, module, says, tmp_path):
    for package in packages:
        (tmp_path / "megatron" / package).mkdir(parents=True, exist_ok=True)
        (tmp_path / "megatron" / package / "__init__.py").touch()
    script = f"import {module}\nfrom megatron_kernels.megatron import startup\n"
    (tmp_path / "script.py").write_text(script + "print(startup.summary(None))")
    done = launching.run([sys.executable, "-m", "megatron_kernels", "run", tmp_path / "script.py"])
    for text in (done.stderr, " ".join(done.stdout.split())):
        assert all(part in text for part in ["is not a fork that this package knows", *says])


def test_every_module_that_a_fusion_patches_in_a_fork_is_in_the_miniature():
    """Or in megatron-core, whose test then runs the same plan."""
    files = {
        ".".join(path.relative_to(SOURCES).with_suffix("").parts[1:])
        for path in SOURCES.rglob("*.py")
    }
    for fusion in FUSIONS:
        in_core = fusion.core_plans.items()
        assert [
            m for m, plan in fusion.plans.items() if m not in files and (m, plan) not in in_core
        ] == []
