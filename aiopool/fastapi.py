"""Runs a pool inside a FastAPI or Starlette app: its lifespan, its errors as responses, and clients that leave."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import numbers
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeAlias, TypeVar

from . import JobTimeout, Overloaded, Pool, PoolClosed, WorkerDied, default_pool

_INSTALL_HINT = "Install FastAPI (`pip install fastapi`), or aiopool with its `fastapi` extra."

try:
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, HTTPConnection, Request
    from starlette.responses import JSONResponse, Response
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
    from starlette.websockets import WebSocket
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"aiopool.fastapi needs {missing.name}. {_INSTALL_HINT}", name=missing.name) from missing

__all__ = ["PoolDep", "cancel_on_disconnect", "get_pool", "install"]

R = TypeVar("R")

_SCOPE_KEY = "aiopool.pool"
_READ_AHEAD = 16 << 20  # Bytes of a body that nobody has asked for. Past this, an endless upload has to wait.
# The errors' own texts name functions and processes, which are no business of a client's.
_ANSWERS: dict[type[Exception], tuple[int, str]] = {
    Overloaded: (503, "The server is overloaded."),
    PoolClosed: (503, "The server is shutting down."),
    JobTimeout: (504, "The request took too long."),
    WorkerDied: (500, "Internal Server Error"),
}
_log = logging.getLogger("aiopool")


def install(app: Starlette, pool: Pool | None = None, shutdown_timeout: float | None = 10.0) -> Pool:
    """Open a pool around the app's own lifespan, turn its errors into responses, and return it.

    `Overloaded` and `PoolClosed` become 503 with ``Retry-After``, `JobTimeout` 504 and `WorkerDied` 500, unless the
    app has its own handler for that class. So does a ``TaskGroup``'s group that holds nothing else.

    Args:
        app: A FastAPI or Starlette app that has not started.
        pool: By default, the one behind the module-level functions.
        shutdown_timeout: Seconds for which jobs may go on once the app's lifespan has ended. Then they are cancelled.
            ``None`` waits for them all.
    """
    if not isinstance(app, Starlette):
        raise TypeError(f"app must be a FastAPI or Starlette app, not {app!r}")
    chosen = default_pool() if pool is None else pool
    if not isinstance(chosen, Pool):
        raise TypeError(f"pool must be an aiopool.Pool, not {pool!r}")
    if shutdown_timeout is not None and not isinstance(shutdown_timeout, numbers.Real):
        raise TypeError(f"shutdown_timeout must be a number of seconds or None, not {shutdown_timeout!r}")
    if shutdown_timeout is not None and not float(shutdown_timeout) >= 0:
        raise ValueError(f"shutdown_timeout must be at least 0, not {shutdown_timeout!r}")
    app.add_middleware(_Middleware, pool=chosen)
    for kind in _ANSWERS.keys() - app.exception_handlers.keys():
        app.add_exception_handler(kind, _answer)  # type: ignore[arg-type]
    if ExceptionGroup not in app.exception_handlers:
        app.add_exception_handler(ExceptionGroup, _unwrap)
    own_lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        await chosen.__aenter__()
        try:
            async with own_lifespan(app) as state:
                yield state
        finally:
            await _leave(chosen, shutdown_timeout)

    app.router.lifespan_context = lifespan
    return chosen


async def _leave(pool: Pool, timeout: float | None) -> None:
    try:
        async with asyncio.timeout(timeout):
            await pool.__aexit__(None, None, None)  # Unlike `aclose`, it leaves a pool open for its other users.
    except TimeoutError:
        _log.warning("Pool %r still had jobs after %g s (shutdown_timeout). They were cancelled.", pool.name, timeout)
        await pool.aclose(cancel=True)


async def _answer(connection: HTTPConnection, error: Exception) -> Response | None:
    status, detail = next(answer for kind, answer in _ANSWERS.items() if isinstance(error, kind))
    if status != 503:  # A line for each refusal would add to the overload.
        level = logging.ERROR if status == 500 else logging.WARNING
        _log.log(level, "Answering %r with %d: %s", connection.scope["path"], status, error)
    if isinstance(connection, WebSocket):
        await connection.close(1013 if status == 503 else 1011, detail)  # "Try again later", "internal error".
        return None
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status == 503 else None)


async def _unwrap(connection: HTTPConnection, group: Exception) -> NoReturn:
    """Pass an error from a ``TaskGroup`` on to its own handler, which Starlette looks for again around the router."""
    raise _ours_alone(group) or group


def _ours_alone(error: BaseException | None) -> BaseException | None:
    """Return the error, or the first of a group, if there are only the pool's errors and clients that left."""
    if isinstance(error, ExceptionGroup):
        members = [_ours_alone(member) for member in error.exceptions]
        return members[0] if all(members) else None
    return error if isinstance(error, (*_ANSWERS, _ClientLeft)) else None


class _Middleware:
    """Puts the pool where mounted apps find it too."""

    def __init__(self, app: ASGIApp, pool: Pool) -> None:
        self._app, self._pool = app, pool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SCOPE_KEY] = self._pool
        try:
            await self._app(scope, receive, send)
        except RuntimeError as error:
            # Starlette complains of an HTTPException in mid-stream, as it is too late for a status. Nobody needs one.
            if not isinstance(_ours_alone(error.__cause__), _ClientLeft):
                raise


async def get_pool(connection: HTTPConnection) -> Pool:
    """Return the pool that was given to `install`, or else the default pool.

    It is the dependency behind `PoolDep`, and so the key for ``app.dependency_overrides``.
    """
    pool: Pool = connection.scope.get(_SCOPE_KEY) or default_pool()
    return pool


if TYPE_CHECKING:
    PoolDep: TypeAlias = Annotated[Pool, ...]
    """Annotate a FastAPI handler's parameter with this to be given the pool."""
else:

    def __getattr__(name):
        if name != "PoolDep":  # It is made on first use, so that a Starlette app needs no FastAPI.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from fastapi import Depends
        except ModuleNotFoundError as missing:
            raise ModuleNotFoundError(f"PoolDep needs {missing.name}. {_INSTALL_HINT}", name=missing.name) from missing
        return globals().setdefault(name, Annotated[Pool, Depends(get_pool)])


async def cancel_on_disconnect(request: Request, awaitable: Awaitable[R]) -> R:
    """Return ``await awaitable``, and cancel it if the client leaves first.

    The request's body can be read before, during or after. While 16 MiB of it lie unread, a disconnect goes unseen.

    Raises:
        starlette.requests.ClientDisconnect: the client has left. It is also an ``HTTPException`` with status 499, so
            left alone it ends the request with no traceback.
    """
    if not isinstance(request, Request):
        if asyncio.iscoroutine(awaitable):
            awaitable.close()
        raise TypeError(f"request must be the handler's Request, not {request!r}")
    if not isinstance(listener := request.receive, _Listener):
        listener = request._receive = _Listener(listener, request._stream_consumed)
    # A timeout with no deadline is asyncio's cancel scope: it tells its own cancellation from anybody else's.
    scope = asyncio.timeout(None)
    try:
        async with scope:
            with listener.guarding(scope):
                return await awaitable
    except TimeoutError:
        if not scope.expired():
            raise
    raise listener.failure or _ClientLeft(499, "The client closed the request.")


class _ClientLeft(HTTPException, ClientDisconnect):
    pass


class _Listener:
    """Stands in for a request's ``receive``. A disconnect comes after the body, so it reads ahead and keeps that."""

    def __init__(self, receive: Receive, body_complete: bool) -> None:
        self.failure: BaseException | None = None  # What ``receive`` raised.
        self._receive, self._body_complete = receive, body_complete
        self._unread: deque[Message] = deque()
        self._unread_bytes = 0
        self._reading: asyncio.Future[Message] | None = None
        self._scopes: set[asyncio.Timeout] = set()  # To be cancelled at a disconnect.
        self._gone = self._repeats = False

    async def __call__(self) -> Message:
        while not self._unread and self._reading is not None:
            await asyncio.wait([self._reading])
        if self._unread:
            message = self._unread.popleft()
            self._unread_bytes -= len(message.get("body", b""))
            self._advance()
            return message
        if self.failure is not None:
            raise self.failure
        if self._gone:
            return {"type": "http.disconnect"}
        return self._note(await self._receive())

    @contextlib.contextmanager
    def guarding(self, scope: asyncio.Timeout) -> Iterator[None]:
        self._scopes.add(scope)
        self._advance()
        try:
            yield
        finally:
            self._scopes.discard(scope)
            # A read of the body is left to end by itself. Otherwise: 1. a middleware takes a chunk from the server;
            # 2. we cancel it before it has returned; 3. the chunk is lost.
            if self._reading is not None and self._body_complete and not self._scopes:
                self._reading.cancel()

    def _advance(self) -> None:
        if self._gone:
            while self._scopes:
                self._scopes.pop().reschedule(0)
        elif self._scopes and self._reading is None and self._unread_bytes < _READ_AHEAD and not self._repeats:
            self._reading = asyncio.ensure_future(self._receive())
            self._reading.add_done_callback(self._on_read)

    def _on_read(self, reading: asyncio.Future[Message]) -> None:
        self._reading = None
        if not reading.cancelled():
            if (failure := reading.exception()) is not None:
                self.failure, self._gone = failure, True
            else:
                self._unread.append(message := self._note(reading.result()))
                self._unread_bytes += len(message.get("body", b""))
        self._advance()

    def _note(self, message: Message) -> Message:
        if message["type"] == "http.disconnect":
            self._gone = True
        else:
            self._repeats = self._body_complete  # A middleware that replays a body for ever would have us spin.
            self._body_complete = not message.get("more_body", False)
        return message
