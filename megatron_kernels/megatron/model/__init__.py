"""Our code for the modules of a fork's model, a file for each.

A function of ours takes the place of one of the fork's that has the same arguments and result. It
skips a child's own code only where plain.py allows that, and otherwise calls the child as the fork
does. "deepspeedai" includes argonne-lcf's fork, and "BigScience" includes TurkuNLP's.
"""
