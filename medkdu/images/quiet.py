"""Keeps what decoders print off the console. What stops a file from being read reaches the user as an error."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock

from medkdu.console import on_a_copy_of_stderr


class _SharedSetting:
    """A setting of the whole process, which threads may enter at once. The first in sets, and the last out resets."""

    def __init__(self, setting: Callable[[], AbstractContextManager[None]]) -> None:
        self._setting = setting
        self._lock = Lock()
        self._users = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@contextmanager
def _without_warnings() -> Iterator[None]:
    logger = logging.getLogger("nibabel.global")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(pydicom|nibabel|PIL)\b")
            yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def _without_stderr() -> Iterator[None]:
    with on_a_copy_of_stderr() as copy:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 2)
        os.close(null)
        try:
            yield
        finally:
            os.dup2(copy, 2)


no_warnings = _SharedSetting(_without_warnings)
# ITK and its JPEG decoders write straight to the file descriptor.
no_native_output = _SharedSetting(_without_stderr)
