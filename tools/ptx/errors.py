"""Why a launch may not finish."""

from __future__ import annotations


class PtxError(Exception):
    pass


class Unsupported(PtxError):
    """The PTX may well be right, but this executor cannot run it."""


class Fault(PtxError):
    """What a GPU would report as an error, or leave undefined."""


class DeviceAssertion(PtxError):
    """A thread called `__assertfail`."""
