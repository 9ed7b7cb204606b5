"""Work that goes on in a thread for the length of a `with` block."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Self


class Background(ABC):
    """What the thread raises is raised when the block ends, so a dead observer cannot pass for a content one."""

    def __enter__(self) -> Self:
        self._stopping = False
        pool = ThreadPoolExecutor(1)
        self._work = pool.submit(self._run)
        pool.shutdown(wait=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        try:
            self._work.result()
        finally:
            self._close()

    @abstractmethod
    def _turn(self) -> None:
        """Called again and again. It must return within a tenth of a second or so."""

    def _close(self) -> None:  # noqa: B027 (only those with something to close have one)
        pass

    def _run(self) -> None:
        while not self._stopping:
            self._turn()
