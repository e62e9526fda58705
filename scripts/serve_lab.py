"""Serve the lab: click a goal in the browser, and watch the fly's brain steer there.

    python scripts/serve_lab.py --open

It listens on 127.0.0.1 only, and runs until Ctrl-C. The browser saves recordings and GIFs.
docs/lab.md describes the page and the WebSocket messages.
"""

import argparse
import asyncio
import base64
import json
import math
import socket
import sys
import time
import webbrowser
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.errors import InputError
from common.fly import config
from common.fly.calibration import load_or_prepare_brain
from common.fly.lab import Lab, LiveWalk
from common.fly.viewer import STATIC_DIRECTORY

from aiohttp import WSCloseCode, web
from aiohttp.typedefs import Handler
from threadpoolctl import threadpool_limits

ADDRESS = "127.0.0.1"
MAX_CLIENTS = 4  # each has one walk at a time
MAX_TRACKS = 2
MAX_MESSAGE_BYTES = 4_096
MAX_GIF_REQUEST_BYTES = 64 * 2**20  # about 20 minutes of frames
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class LabServer:
    """The HTTP routes. `executor` has the one thread on which `lab` was created."""

    def __init__(self, lab: Lab, executor: Executor, gif_executor: Executor, port: int) -> None:
        self.lab = lab
        self._executor = executor
        self._gif_executor = gif_executor
        self._hosts = [f"{name}:{port}".removesuffix(":80") for name in (ADDRESS, "localhost")]
        self._websockets: set[web.WebSocketResponse] = set()

    def create_app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._check_request], client_max_size=MAX_GIF_REQUEST_BYTES
        )
        app.router.add_get("/", self._handle_page)
        app.router.add_get("/walks", self._handle_websocket)
        app.router.add_post("/gif", self._handle_gif)
        app.router.add_static("/static", STATIC_DIRECTORY)
        app.on_shutdown.append(self._close_websockets)
        return app

    async def run_in_lab_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    async def render_gif(self, track: Any) -> bytes:
        """Drawing takes seconds, so it has its own thread and does not delay any walk."""
        return await asyncio.wrap_future(self._gif_executor.submit(self.lab.render_gif, track))

    @web.middleware
    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Reject other sites, whose pages can send requests to 127.0.0.1 too."""
        host = request.headers.get("Host")
        own_origin = f"http://{host}"
        if host not in self._hosts or request.headers.get("Origin", own_origin) != own_origin:
            raise web.HTTPForbidden(text=f"open the lab at http://{self._hosts[0]}/")
        if request.body_exists and request.path != "/gif":
            raise web.HTTPRequestEntityTooLarge(0, text="only /gif takes a request body")
        response = await handler(request)
        if not response.prepared:
            response.headers.update(SECURITY_HEADERS)
        return response

    async def _handle_page(self, request: web.Request) -> web.Response:
        await self.run_in_lab_thread(self.lab.reload_policies)  # finds newly trained weights
        html = await self.run_in_lab_thread(self.lab.render_page)
        return web.Response(text=html, content_type="text/html")

    async def _handle_gif(self, request: web.Request) -> web.Response:
        try:
            gif = await self.render_gif(await request.json())
        except (InputError, LookupError, TypeError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"the track cannot be drawn: {error!r}") from error
        return web.Response(body=gif, content_type="image/gif")

    async def _handle_websocket(self, request: web.Request) -> web.WebSocketResponse:
        websocket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        await websocket.prepare(request)
        if len(self._websockets) >= MAX_CLIENTS:
            reason = f"The lab serves {MAX_CLIENTS} pages at once. Close another one."
            await websocket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason.encode())
            return websocket
        self._websockets.add(websocket)
        try:
            await ClientConnection(websocket, self).serve_requests()
        finally:
            self._websockets.remove(websocket)
        return websocket

    async def _close_websockets(self, app: web.Application) -> None:
        for websocket in list(self._websockets):
            await websocket.close(code=WSCloseCode.GOING_AWAY)


class ClientConnection:
    """One client's walk. Frames are computed on request, so a paused page costs nothing."""

    def __init__(self, websocket: web.WebSocketResponse, server: LabServer) -> None:
        self._websocket = websocket
        self._server = server
        self._walk: LiveWalk | None = None
        self._walk_id = 0
        self._requested_frame_index = 0
        self._is_stopped = False
        self._stream_task: asyncio.Task[None] | None = None

    async def serve_requests(self) -> None:
        """Answer requests until the client disconnects."""
        try:
            with suppress(ConnectionError):
                await self._send_message("hello", **self._server.lab.context.fingerprint)
                async for message in self._websocket:
                    try:
                        await self._handle_request(parse_request(message.data))
                    except InputError as error:
                        await self._send_message("refused", message=str(error))
        finally:
            self._cancel_stream()

    async def _handle_request(self, request: Any) -> None:
        match request:
            case {
                "type": "walk",
                "versions": list(versions),
                "start": [float(), float(), float()] as start,
                "heading": float(heading),
                "goal": [float(), float(), float()] as goal,
            }:
                check_versions(versions)
                case = (start, heading, goal, parse_selectors(request))
                with_somata = request.get("somata") is True
                await self._start_walk(
                    await self._server.run_in_lab_thread(
                        LiveWalk, self._server.lab, versions, *case, with_somata
                    )
                )
            case {"type": "advance", "walk": float(walk_id), "until": float(frame_index)}:
                if walk_id == self._walk_id:  # otherwise it was sent during an earlier walk
                    self._stream_until(int(frame_index))
            case {"type": "goal", "goal": [float(), float(), float()] as goal}:
                await self._change_walk(self._get_walk().set_goal, goal, request)
                await self._send_message("goal", goal=goal)
            case {"type": "silence"}:
                walk = self._get_walk()
                await self._change_walk(walk.set_lesions, parse_selectors(request), request)
            case {"type": "stop"}:
                self._is_stopped = True
                self._cancel_stream()
                await self._send_message("stopped")
            case {"type": "gif"}:
                await self._send_gifs()
            case {"type": "ping"}:
                await self._server.run_in_lab_thread(time.monotonic)  # no pong if that thread hangs
                await self._send_message("pong")
            case _:
                raise InputError("unknown or incomplete request; see docs/lab.md")

    def _get_walk(self) -> LiveWalk:
        if self._walk is None:
            raise InputError("there is no walk yet; choose a goal first")
        return self._walk

    async def _start_walk(self, walk: LiveWalk) -> None:
        self._cancel_stream()
        self._walk = walk
        self._walk_id += 1
        self._is_stopped = False
        await self._send_message("walk", walk=self._walk_id, recording=walk.build_recording())
        await self._send_step(walk)

    async def _change_walk(
        self, setter: Callable[[Any, int | None], None], value: Any, request: dict[str, Any]
    ) -> None:
        """Call `setter`. If the request names a frame, rewind to it and send it again."""
        match request.get("frame"):
            case None:
                await self._server.run_in_lab_thread(setter, value, None)
            case float(frame_index):
                # The stream ends after the step in progress, so that no computed frame is lost.
                self._requested_frame_index = -1
                if self._stream_task:
                    await self._stream_task
                await self._server.run_in_lab_thread(setter, value, int(frame_index))
                await self._send_step(self._get_walk(), rewound=True)
            case other:
                raise InputError(f"`frame` must be a frame's index, not {other!r}")

    def _stream_until(self, frame_index: int) -> None:
        self._requested_frame_index = frame_index
        if not self._is_stopped and (self._stream_task is None or self._stream_task.done()):
            self._stream_task = asyncio.create_task(self._stream_frames(self._get_walk()))

    def _cancel_stream(self) -> None:
        if self._stream_task:
            self._stream_task.cancel()
            self._stream_task = None

    async def _stream_frames(self, walk: LiveWalk) -> None:
        with suppress(ConnectionError):
            while walk.frame_count <= self._requested_frame_index and not walk.has_ended:
                await self._send_step(walk)

    async def _send_step(self, walk: LiveWalk, rewound: bool = False) -> None:
        start_time = time.perf_counter()
        step = await self._server.run_in_lab_thread(walk.step)
        seconds = time.perf_counter() - start_time
        if step.soma_levels:
            await self._websocket.send_bytes(step.soma_levels)
        await self._send_message(
            "frames", index=step.frame_index, frames=step.frames, seconds=seconds, rewound=rewound
        )

    async def _send_gifs(self) -> None:
        recording = await self._server.run_in_lab_thread(self._get_walk().build_recording)
        for track in recording["lanes"]:
            gif = base64.b64encode(await self._server.render_gif(track)).decode()
            await self._send_message("gif", version=track["policy"]["version"], gif=gif)

    async def _send_message(self, message_type: str, **fields: Any) -> None:
        await self._websocket.send_json({"type": message_type, **fields})


def parse_request(text: Any) -> Any:
    """Parse JSON with every number as a float. Return None if it is invalid or not finite."""

    def parse_number(token: str) -> float:
        if not math.isfinite(float(token)):
            raise ValueError(token)
        return float(token)

    try:
        return json.loads(
            text, parse_int=parse_number, parse_float=parse_number, parse_constant=parse_number
        )
    except ValueError, TypeError, RecursionError:
        return None


def check_versions(versions: list[Any]) -> None:
    is_known = all(version in config.VERSIONS for version in versions)
    if not (is_known and 1 <= len(versions) <= MAX_TRACKS):
        raise InputError(f"choose up to {MAX_TRACKS} versions from {', '.join(config.VERSIONS)}")


def parse_selectors(request: dict[str, Any]) -> tuple[str, ...]:
    selectors = request.get("silence", [])
    if not (isinstance(selectors, list) and all(isinstance(item, str) for item in selectors)):
        raise InputError(f"`silence` must be a list of cell types, not {selectors!r}")
    return tuple(selectors)


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    config.add_context_flags(parser)
    parser.add_argument(
        "--port",
        type=cli.make_int_parser(0, 65_535),
        default=8765,
        help="0 selects a free one (default: 8765)",
    )
    parser.add_argument(
        "--open", action=argparse.BooleanOptionalAction, help="open the browser once it is ready"
    )
    return parser.parse_args()


def open_listening_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((ADDRESS, port))
    except OSError as error:
        raise InputError(
            f"port {port} is in use or reserved; free it, or choose another with --port"
        ) from error


def main() -> None:
    args = parse_args()
    listening_socket = open_listening_socket(args.port)
    port = listening_socket.getsockname()[1]
    url = f"http://{ADDRESS}:{port}/"
    print("loading the map and the brain", flush=True)
    context = config.load_context(args)
    # Preparing a new brain is slow, and Ctrl-C can interrupt only the main thread.
    prepared = load_or_prepare_brain(context.connectome, context.device).require_steering()

    def announce_url(_: str) -> None:
        print(f"the lab is at {url} (Ctrl-C stops it)", flush=True)
        if args.open:  # some browsers do not return until they are closed
            Thread(target=webbrowser.open, args=[url], daemon=True).start()

    with (
        threadpool_limits(1, "blas"),  # its threads spin between actions, and slow the brain's
        ThreadPoolExecutor(1) as executor,
        ThreadPoolExecutor(1) as gif_executor,
    ):
        lab = executor.submit(Lab, context, prepared).result()
        executor.submit(lab.warm_up).result()
        app = LabServer(lab, executor, gif_executor, port).create_app()
        web.run_app(app, sock=listening_socket, print=announce_url, shutdown_timeout=1)


if __name__ == "__main__":
    cli.run_main(main)
