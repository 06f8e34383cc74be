"""A limit on the size of files, as `ulimit -f` sets."""

import resource
from contextlib import contextmanager


@contextmanager
def write_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
