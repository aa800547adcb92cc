"""A scratch copy of a Megatron checkout, with data ready to train on.

A copy, because the forks build their dataset helper in place. Nothing is downloaded: the text is
Python's language reference, and the vocabulary has one word for each ASCII character.
"""

import json
import shutil
import struct
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_PARAGRAPHS_A_DOCUMENT = 2  # short, so that most sequences hold the end of a document
_UINT8 = 1  # as an index names the type of its tokens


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
        if workspace.is_megatron_lm:
            workspace._write_tokens()
        else:
            workspace._write_data(environment)
        return workspace

    @property
    def is_megatron_lm(self) -> bool:
        return (self.folder / "megatron/training").is_dir()

    @property
    def data_arguments(self) -> list[str]:
        if self.is_megatron_lm:
            return ["--data-path=text", "--tokenizer-type=NullTokenizer", "--vocab-size=127"]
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
        lines = (json.dumps({"text": document}) + "\n" for document in _documents())
        (self.folder / "text.jsonl").write_text("".join(lines))
        command = [sys.executable, "-m", "megatron_kernels", "run", "tools/preprocess_data.py"]
        command += ["--input=text.jsonl", "--output-prefix=text", "--dataset-impl=mmap"]
        command += ["--append-eod", "--workers=1", *self._tokenizer_arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=600
        )
        if done.returncode:
            raise RuntimeError(f"the fork could not prepare the text:\n{done.stderr[-3000:]}")

    def _write_tokens(self) -> None:
        """Writes Megatron-LM's indexed dataset. Its own tool for that needs a GPU's packages."""
        # Its NullTokenizer ends a document with 127, or in later versions with 126.
        documents = [document.encode() + bytes([126, 127]) for document in _documents()]
        (self.folder / "text.bin").write_bytes(b"".join(documents))
        lengths, count = np.array([*map(len, documents)], np.int32), len(documents)
        starts = lengths.cumsum(dtype=np.int64) - lengths
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _UINT8, count, count + 1)
        tables = lengths, starts, np.arange(count + 1, dtype=np.int64)
        (self.folder / "text.idx").write_bytes(header + b"".join(each.tobytes() for each in tables))


def _documents() -> list[str]:
    text = "\n\n".join(topics.values()).encode("ascii", "ignore").decode()
    paragraphs = [" ".join(each.split()) for each in text.split("\n\n") if each.strip()]
    starts = range(0, len(paragraphs), _PARAGRAPHS_A_DOCUMENT)
    return ["\n".join(paragraphs[start : start + _PARAGRAPHS_A_DOCUMENT]) for start in starts]
