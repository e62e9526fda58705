"""The lab's server, through a plain client."""

import asyncio
import base64
import json
import math
from contextlib import AsyncExitStack
from http.client import HTTPConnection

import pytest
from aiohttp import ClientSession, WSCloseCode, WSServerHandshakeError

from common.fly.splits import load_split
from scripts.benchmark import time_lab_walks
from scripts.serve_lab import MAX_CLIENTS, MAX_MESSAGE_BYTES
from tests.fly.lab_fixtures import start_lab_process, start_server

pytest_plugins = ["tests.fly.lab_fixtures"]

T_SPAWN = [-12.5, -45, 3]
SUICIDE = [-9.5, -30, 1.5]
B_SITE = [-44, 36, 0]
LAST_FRAME_INDEX = 1_200
WALK_REQUEST = {"type": "walk", "versions": ["v1"], "start": T_SPAWN, "heading": 0, "goal": B_SITE}


class Client:
    def __init__(self, websocket):
        self.websocket = websocket

    async def send(self, message_type, **fields):
        await self.websocket.send_json({"type": message_type, **fields})

    async def receive(self, expected_type):
        message = await self.websocket.receive_json(timeout=120)
        assert message["type"] == expected_type, message
        return message

    async def start_walk(self, versions, goal, start=T_SPAWN, heading=math.pi / 2):
        await self.send("walk", versions=versions, start=start, heading=heading, goal=goal)
        self.walk_id = (await self.receive("walk"))["walk"]
        self.tracks = [[frame] for frame in (await self.receive("frames"))["frames"]]

    async def advance_to(self, frame_index=LAST_FRAME_INDEX):
        await self.send("advance", walk=self.walk_id, until=frame_index)
        while any(len(track) <= frame_index and not track[-1]["ending"] for track in self.tracks):
            frames = (await self.receive("frames"))["frames"]
            for track, frame in zip(self.tracks, frames, strict=True):
                track += [frame] if frame else []
        return self.tracks


def run_client(url, scenario):
    """Connect a `Client`, and return the result of the coroutine function `scenario`."""

    async def connect_and_run():
        async with ClientSession() as session, session.ws_connect(f"{url}walks") as websocket:
            client = Client(websocket)
            await client.receive("hello")
            return await scenario(client)

    return asyncio.run(connect_and_run())


def get_status(server, path="/", body=None, method="GET", **headers):
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request(method, path, body, headers)
    status = connection.getresponse().status
    connection.close()
    return status


def test_serve_lab_matches_run_online_without_torch(run_script, workspace, replica, tmp_path):
    run_script("run_online", "--version", "v7", "--count", 1, "--tag", "lab-reference")
    run = json.loads((workspace / "outputs/online/run-lab-reference.json").read_text())
    cases = load_split(replica, "held-out").cases

    async def walk_first_case(client):
        start = cases.positions.xyz[0].tolist()
        await client.start_walk(["v7", "v4"], cases.goals.xyz[0].tolist(), start, cases.headings[0])
        return await client.advance_to()

    for module_name in ("torch", "triton", "moderngl"):
        (tmp_path / f"{module_name}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    with start_lab_process(environment={"PYTHONPATH": str(tmp_path)}) as url:
        frames, other_frames = run_client(url, walk_first_case)

    assert url.startswith("http://127.0.0.1:")
    path = [frame["pose"] for frame in frames]
    assert len(path) > 20
    assert path == run["episodes"][0]["path"]
    assert path != [frame["pose"] for frame in other_frames]
    terminal = frames[-1]
    assert [frame["ending"] for frame in frames] == [None] * (len(frames) - 1) + ["success"]
    assert (terminal["cue"], terminal["turn"], terminal["speed"]) == (None, 0, 0)
    assert terminal["rates"] == frames[-2]["rates"]


def test_change_without_frame_applies_to_next_frame(lab_server):
    async def change_walk(client):
        await client.start_walk(["v4"], B_SITE)
        await client.advance_to(5)
        await client.send("goal", goal=[500, 500, 0])
        assert "off the mesh" in (await client.receive("refused"))["message"]
        await client.advance_to(10)
        await client.send("silence", silence=["PFL2"])
        await client.send("goal", goal=SUICIDE)
        await client.receive("goal")
        return await client.advance_to()

    [frames] = run_client(lab_server.url, change_walk)
    conditions = [(frame["goal"], frame["silenced"]) for frame in frames[10:12]]
    assert conditions == [(B_SITE, []), (SUICIDE, ["PFL2"])]
    assert frames[-1]["ending"] == "success"
    assert math.dist(frames[-1]["pose"][:2], SUICIDE[:2]) <= 2


def test_gif_request_returns_one_gif_for_each_version(lab_server):
    async def request_gifs(client):
        await client.start_walk(["v1", "v4"], B_SITE)
        await client.send("gif")
        return [await client.receive("gif") for _ in range(2)]

    messages = run_client(lab_server.url, request_gifs)
    headers = [(message["version"], base64.b64decode(message["gif"])[:3]) for message in messages]
    assert headers == [("v1", b"GIF"), ("v4", b"GIF")]


def test_server_computes_only_requested_frames(lab_server):
    async def send_stale_requests(client):
        await client.start_walk(["v4"], B_SITE)
        await client.start_walk(["v4"], B_SITE)
        await client.send("advance", walk=client.walk_id - 1, until=50)
        await client.advance_to(3)
        await client.send("stop")
        await client.receive("stopped")
        await client.send("advance", walk=client.walk_id, until=50)
        for _ in range(3):  # any frames would arrive between these responses
            await client.send("ping")
            await client.receive("pong")
        return client.tracks

    assert len(run_client(lab_server.url, send_stale_requests)[0]) == 4


def test_server_stops_computing_when_client_disconnects(default_context):
    async def disconnect_early(client):
        await client.start_walk(["v1"], B_SITE)  # which it never reaches
        await client.send("advance", walk=client.walk_id, until=LAST_FRAME_INDEX)
        await client.receive("frames")

    async def run_other_walk(client):
        await client.start_walk(["v1"], B_SITE)
        await client.advance_to(100)

    with start_server(default_context) as server:
        run_client(server.url, disconnect_early)
        job_count = server.executor.job_count
        run_client(server.url, run_other_walk)  # a live stream would get every other job
        assert server.executor.job_count - job_count < 130
    assert job_count < LAST_FRAME_INDEX / 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "unknown or incomplete"),
        (json.dumps(WALK_REQUEST | {"heading": math.nan}), "unknown or incomplete"),
        (json.dumps(WALK_REQUEST | {"goal": [1, 2]}), "unknown or incomplete"),
        (json.dumps(WALK_REQUEST | {"versions": ["v9"]}), "choose up to 2 versions"),
        (json.dumps(WALK_REQUEST | {"versions": ["v1"] * 3}), "choose up to 2 versions"),
        (json.dumps(WALK_REQUEST | {"silence": "EPG"}), "list of cell types"),
        (json.dumps(WALK_REQUEST | {"silence": ["Kenyon"]}), "Kenyon"),
        (json.dumps(WALK_REQUEST | {"start": [0, 0, 99]}), "the start (0.00, 0.00, 99.00) is off"),
        ('{"type": "gif"}', "no walk yet"),
    ],
)
def test_invalid_request_is_refused_and_connection_survives(lab_server, text, message):
    async def send_invalid_request(client):
        await client.websocket.send_str(text)
        assert message in (await client.receive("refused"))["message"]
        await client.start_walk(["v1"], B_SITE)

    run_client(lab_server.url, send_invalid_request)


def test_server_rejects_oversized_and_malformed_bodies(lab_server):
    async def send_large_message(client):
        await client.send("silence", silence=["x" * MAX_MESSAGE_BYTES])
        return (await client.websocket.receive()).data

    assert run_client(lab_server.url, send_large_message) == WSCloseCode.MESSAGE_TOO_BIG
    assert get_status(lab_server, body="an upload") == 413
    for body in ("{", "[]", '{"frames": [{}]}'):
        assert get_status(lab_server, "/gif", body, "POST") == 400


def test_server_limits_client_count(lab_server):
    async def connect_too_many():
        async with ClientSession() as session, AsyncExitStack() as stack:
            for _ in range(MAX_CLIENTS + 1):
                connection = session.ws_connect(f"{lab_server.url}walks")
                response = await (await stack.enter_async_context(connection)).receive()
            return response

    assert "Close another one" in asyncio.run(connect_too_many()).extra


def test_server_rejects_foreign_hosts_and_origins(lab_server):
    port = lab_server.port
    assert get_status(lab_server, Host=f"localhost:{port}") == 200
    assert get_status(lab_server, Origin=lab_server.url.rstrip("/")) == 200
    assert get_status(lab_server, Host=f"example.test:{port}") == 403
    for origin in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}"):
        assert get_status(lab_server, Origin=origin) == 403
        assert get_status(lab_server, "/gif", "{}", "POST", Origin=origin) == 403

    async def connect_with_foreign_origin():
        async with ClientSession() as session:
            await session.ws_connect(f"{lab_server.url}walks", origin="http://example.test")

    with pytest.raises(WSServerHandshakeError, match="403"):
        asyncio.run(connect_with_foreign_origin())


def test_server_serves_only_viewer_files(lab_server):
    assert get_status(lab_server, "/static/lab.js") == 200
    for path in ("/pyproject.toml", "/static/", "/static/../templates/lab.html"):
        assert get_status(lab_server, path) in (403, 404)
        assert get_status(lab_server, path.replace("..", "%2e%2e")) in (403, 404)


def test_serve_lab_names_port_in_use(run_script, lab_server):
    stderr = run_script("serve_lab", "--port", lab_server.port, status=2).stderr
    assert f"port {lab_server.port} is in use" in stderr


def test_lab_benchmark_times_whole_walk(lab_server):
    async def walk_to_goal(client):
        await client.start_walk(["v4"], SUICIDE, heading=0)
        return await client.advance_to()

    [frames] = run_client(lab_server.url, walk_to_goal)
    request = WALK_REQUEST | {"versions": ["v4"], "goal": SUICIDE}
    rows = asyncio.run(time_lab_walks(lab_server.url, [request, request]))
    assert [row["simulated_s"] for row in rows] == [frames[-1]["time"]] * 2
