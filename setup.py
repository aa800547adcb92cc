"""Builds a pure-Python wheel that carries csrc/ inside the package. Nothing is compiled here."""

from setuptools import find_namespace_packages, find_packages, setup

CSRC = "megatron_kernels.csrc"

setup(
    packages=[
        *find_packages(include=["megatron_kernels*"]),
        CSRC,
        *(f"{CSRC}.{folder}" for folder in find_namespace_packages("csrc")),
    ],
    package_dir={CSRC: "csrc"},
    package_data={"": ["*.h", "*.cuh", "*.hpp", "*.json", "py.typed"]},
)
