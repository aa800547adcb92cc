"""Modules that the forks import and the machine lacks: apex, and the compiled extensions."""

from . import apex, extensions

PATCHES = [*extensions.PATCHES, *apex.PATCHES]
