"""The Python side of each header in csrc/common: its kernels' template arguments and Params.

Fields have their C++ names, and a library whose C++ disagrees with them does not compile. A
library's label has the choices in their order here, and tuning files refer to those labels.
"""
