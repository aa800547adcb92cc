"""The package's own errors. Each message names the cause and the remedy."""


class MegatronKernelsError(RuntimeError):
    """Base of the errors below; the command line prints these without a traceback."""


class BuildError(MegatronKernelsError):
    """A kernel could not be compiled, stored or loaded."""


class SettingError(MegatronKernelsError, ValueError):
    """An environment variable or option has a value that cannot be used."""


class LaunchError(MegatronKernelsError):
    """The GPU runtime refused to run a kernel."""
