"""Our code for the modules of a fork's model, a file for each.

A function of ours takes the place of one of the fork's that has the same arguments and result. It
skips a child's own code only where plain.py allows that, and otherwise calls the child as the fork
does. "deepspeedai" includes argonne-lcf's fork, and "BigScience" includes TurkuNLP's.
"""

from . import attention, dropout_add, head, layer, linear, loss, mlp, norms, pipeline, rotary

_PARTS = (norms, linear, rotary, loss, mlp, dropout_add, attention, layer, head, pipeline)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
