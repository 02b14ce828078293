"""This module shares slow, pure jobs with helper processes, whatever program it runs in.

`multiprocessing` would import the program's main module again, or fork its threads. A helper is a
fresh interpreter instead. Whatever a helper cannot do, for any reason, is done in this process.
"""

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

Job = tuple[Any, ...]
_SERVE = """
import pickle, sys
given, answers = sys.stdin.buffer, sys.stdout.buffer
sys.stdout, sys.path[:] = sys.stderr, pickle.load(given)
while given.peek(1):
    function, job = pickle.load(given)
    answers.write(pickle.dumps(function(*job)))
    answers.flush()
"""


def shared_out(
    function: Callable[..., Any], jobs: Sequence[Job], helpers: int
) -> Generator[tuple[Job, Any], None, None]:
    """Yield each job with `function(*job)`, in any order.

    This process takes jobs from the front, and the helpers from the back.
    """
    waiting, answers = collections.deque(jobs), queue.SimpleQueue[tuple[Job, list[Any]]]()
    with contextlib.ExitStack() as stack:
        for _ in range(helpers if _can_start_python() else 0):
            with contextlib.suppress(OSError, RuntimeError):  # Processes or threads may be limited.
                stack.callback((process := _started()).kill)
                given = process, function, waiting, answers
                threading.Thread(target=_feed, args=given, daemon=True).start()
        stack.callback(waiting.clear)
        for _ in jobs:
            try:
                job, answer = waiting.popleft(), list[Any]()
            except IndexError:
                job, answer = answers.get()
            yield job, answer[0] if answer else function(*job)


def _can_start_python() -> bool:
    """In a frozen or an embedding program, `sys.executable` may be that program itself."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


def _started() -> Any:
    # In a session of its own, a helper does not see the terminal's Ctrl-C.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL, start_new_session=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )  # fmt: skip


def _feed(process: Any, function: Any, waiting: collections.deque[Job], answers: Any) -> None:
    """Give a helper jobs until none is left. After a failure, hand its job back unanswered."""
    with contextlib.suppress(Exception), process:
        process.stdin.write(pickle.dumps(list(map(str, sys.path))))
        while True:
            job, answer = waiting.pop(), []
            try:
                if pickle.loads(message := pickle.dumps((function, job)))[1] == job:
                    process.stdin.write(message)
                    process.stdin.flush()
                    answer.append(pickle.load(process.stdout))
            finally:
                answers.put((job, answer))
