"""The signals that ask a tool to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

HANG_UP = [signal.SIGHUP] if hasattr(signal, "SIGHUP") else []  # Windows has none.


@contextmanager
def on_signals(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    """Handle these for a while. A hang-up that is ignored, as under nohup, stays so."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if number not in HANG_UP or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
