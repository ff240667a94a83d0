"""The kit's own exceptions."""


class UnsupportedError(RuntimeError):
    """The policy is "kit", and no kit kernel takes the call. The message says why."""


class FallbackWarning(RuntimeWarning):
    """Under "auto", a kernel failed its first-use check, and calls step down to another layer."""
