"""uvicorn's own stop, after DELAY seconds."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

import uvicorn

Message = dict[str, Any]


async def app(scope: Message, _receive: object, send: Callable[[Message], Awaitable[None]]) -> None:
    path = scope["path"]
    if path == "/slow":
        await asyncio.sleep(6)
    status = 200 if path in ("/", "/slow", "/events") else 404
    kind = b"text/event-stream" if path == "/events" else b"text/plain"
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
    while path == "/events":
        await send({"type": "http.response.body", "body": b"data: tick\n\n", "more_body": True})
        await asyncio.sleep(0.5)
    await send({"type": "http.response.body", "body": b"ok"})


class DelayedServer(uvicorn.Server):
    """uvicorn has no setting for a delay, so this puts off its handler."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        threading.Timer(float(os.environ["DELAY"]), super().handle_exit, (sig, frame)).start()


if __name__ == "__main__":
    config = uvicorn.Config(app, port=int(os.environ["PORT"]), lifespan="off", access_log=False)
    server = uvicorn.Server if os.environ["DELAY"] == "0" else DelayedServer
    server(config).run()
