"""A scratch copy of a Megatron checkout, with data ready to train on.

A copy, because the forks build their dataset helper in place. Nothing is downloaded: the text is
Python's language reference, and the vocabulary has one word for each ASCII character. Megatron-LM
makes up data of its own.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

_PARAGRAPHS_A_DOCUMENT = 2  # short, so that most sequences hold the end of a document


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @classmethod
    def create(
        cls, checkout: Path, folder: Path, environment: Mapping[str, str] | None = None
    ) -> "Workspace":
        if not (checkout / "pretrain_gpt.py").is_file():
            raise FileNotFoundError(f"{checkout} has no pretrain_gpt.py; name a fork's checkout")
        built = shutil.ignore_patterns("__pycache__", "*.so", "build")
        for name in ("megatron", "tools"):
            shutil.copytree(checkout / name, folder / name, ignore=built)
        for script in checkout.glob("*.py"):
            shutil.copy(script, folder)
        workspace = cls(folder)
        if not workspace.is_megatron_lm:
            workspace._write_data(environment)
        return workspace

    @property
    def is_megatron_lm(self) -> bool:
        return (self.folder / "megatron/training").is_dir()

    @property
    def data_arguments(self) -> list[str]:
        if self.is_megatron_lm:
            return ["--mock-data", "--tokenizer-type=NullTokenizer", "--vocab-size=127"]
        return [*self._tokenizer_arguments, "--data-path=text_text_document", "--data-impl=mmap"]

    @property
    def _tokenizer_arguments(self) -> list[str]:
        return [
            "--tokenizer-type=GPT2BPETokenizer",
            "--vocab-file=vocab.json",
            "--merge-file=merges",
        ]

    def _write_data(self, environment: Mapping[str, str] | None) -> None:
        # GPT-2's tokenizer spells the characters up to the space as U+0100 onwards.
        words = [chr(code if code > 32 else 256 + code) for code in range(127)] + ["<|endoftext|>"]
        (self.folder / "vocab.json").write_text(json.dumps({w: i for i, w in enumerate(words)}))
        (self.folder / "merges").write_text("#version: 0.2\n")
        text = "\n\n".join(topics.values()).encode("ascii", "ignore").decode()
        paragraphs = [" ".join(each.split()) for each in text.split("\n\n") if each.strip()]
        with (self.folder / "text.jsonl").open("w") as file:
            for start in range(0, len(paragraphs), _PARAGRAPHS_A_DOCUMENT):
                document = "\n".join(paragraphs[start : start + _PARAGRAPHS_A_DOCUMENT])
                print(json.dumps({"text": document}), file=file)
        command = [sys.executable, "-m", "megatron_kernels", "run", "tools/preprocess_data.py"]
        command += ["--input=text.jsonl", "--output-prefix=text", "--dataset-impl=mmap"]
        command += ["--append-eod", "--workers=1", *self._tokenizer_arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=600
        )
        if done.returncode:
            raise RuntimeError(f"the fork could not prepare the text:\n{done.stderr[-3000:]}")
