"""An event loop beside the engine's thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """Runs calls and tasks in the order in which they are handed over, and drops those after `close`.

    Handing over takes no lock and keeps no record, so Ctrl-C cannot leave it half done.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()
        # A script that never closes its engine keeps its saves too.
        # `atexit` would not do: it runs after thread pools have stopped.
        threading._register_atexit(self.wait_for_tasks)  # type: ignore[attr-defined]

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *arguments)

    def start_task(self, function: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        def start() -> None:
            task = self._loop.create_task(function(*arguments))
            self._tasks.add(task)
            task.add_done_callback(self._end_task)

        self.call(start)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def wait_for_tasks(self) -> None:
        async def wait() -> None:
            if self._tasks:
                await asyncio.wait(self._tasks)

        if self._thread.is_alive():  # It is not once closed, nor in a fork.
            self.run(wait())

    def close(self) -> None:
        """Cancel whatever still runs on the loop, and end the thread."""

        async def cancel_others() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.run(cancel_others())
        self.call(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _end_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.result()  # The loop logs what this raises.
