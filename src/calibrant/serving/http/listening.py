"""The socket, and the server's life from start to signal."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import uvicorn

from calibrant.core.errors import InputError

log = logging.getLogger("calibrant")
_LAST_PORT = 65535


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """A socket that takes no connection yet, so that a wrong address is reported before the model loads."""
    if port > _LAST_PORT:
        raise InputError(f"port is {port}. Give one of at most {_LAST_PORT}.")
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            opened = stack.enter_context(socket.socket(family, kind, protocol))
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            opened.bind(address)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(
                f"Cannot listen on port {port} of {host!r}: {reason}. Choose another --port or --host."
            ) from error
        yield opened


def listen(app: Any, opened: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until every request that has begun is answered."""
    # No access log: an address may hold a text.
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Once it has finished, uvicorn passes the signal on, and the default would kill the process.
            usual = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            stack.callback(signal.signal, signal.SIGTERM, usual)
        opened.listen(server.config.backlog)
        host, port, *_ = opened.getsockname()
        log.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Its routes are at /docs.")
        server.run([opened])
