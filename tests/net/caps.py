"""Caps that turn a runaway allocation or loop into a failure."""

import contextlib
import signal

import pytest


@contextlib.contextmanager
def capped(spare):
    """Allow `spare` more bytes of address space."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextlib.contextmanager
def deadline(seconds):
    """Allow this much processor time, which other work on the machine does not use up."""
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it ran for {seconds} s"))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
