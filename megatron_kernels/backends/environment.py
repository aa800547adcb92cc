"""The environment variables through which a compiler's output can be changed.

Each is either in a library's key or hidden from the compiler. Otherwise one shell's `-G` would
stay in a cache that a whole project shares.
"""

import os
from collections.abc import Sequence

from megatron_kernels import settings

# These add options, and are set on purpose. A backend names those that its compiler should get.
NVCC_OPTIONS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
CLANG_OPTIONS = ("CCC_OVERRIDE_OPTIONS",)
ICPX_OPTIONS = (*CLANG_OPTIONS, "ICPXCFG", "__INTEL_PRE_CFLAGS", "__INTEL_POST_CFLAGS")

# Patterns of the names that are hidden. Modules and job scripts set many of these, so they differ
# between a login node and a job, and in a key they would make the job miss what was built for it.
HIDDEN = (
    *NVCC_OPTIONS,
    *ICPX_OPTIONS,
    # Where g++ and clang look for headers, libraries and their own programs
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "GCC_COMPARE_DEBUG"),
    *("CLANG_CONFIG_PATH", "CLANG_NO_DEFAULT_CONFIG", "ICXCFG", "HIP_DEVICE_LIB_PATH"),
    # What nvcc passes on to its stages
    *("NVCC_CCBIN", "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "NV_NVVM_VERSION"),
    "(CUDAFE|NVVM|LLVMC|OCG|PTXAS|NVASM|NVLINK)_FLAGS",
    # The debugging switches of Intel's GPU compiler, which ocloc runs
    *("IGC_.*", "NEOReadDebugKeys"),
)


def values(names: Sequence[str]) -> dict[str, str]:
    """Returns the name and value of each of these environment variables that is set."""
    return {name: os.environ[name].strip() for name in names if settings.text(name)}
