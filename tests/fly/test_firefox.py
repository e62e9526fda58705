"""The lab, the showcase and the simulations' dashboard in a stock Firefox.

Playwright needs its own patched Firefox, so this test speaks WebDriver BiDi directly.
"""

import asyncio
import re
import subprocess

from aiohttp import ClientSession

from tests.fly.lab_fixtures import find_browser

pytest_plugins = ["tests.fly.lab_fixtures"]

TIMEOUT_S = 120
HAS_ARRIVED = "document.querySelector('.ending')?.textContent.startsWith('Goal reached')"


class FirefoxTab:
    def __init__(self, websocket):
        self.websocket = websocket
        self.errors = []

    async def send_command(self, method, **parameters):
        await self.websocket.send_json({"id": 1, "method": method, "params": parameters})
        while True:
            message = await self.websocket.receive_json(timeout=TIMEOUT_S)
            assert message["type"] != "error", message
            if message["type"] == "success":
                return message["result"]
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])

    async def start_session(self):
        await self.send_command("session.new", capabilities={})
        await self.send_command("session.subscribe", events=["log.entryAdded"])
        self.context = (await self.send_command("browsingContext.create", type="tab"))["context"]

    async def send_context_command(self, name, **parameters):
        await self.send_command(f"browsingContext.{name}", context=self.context, **parameters)

    async def evaluate_script(self, expression):
        target = {"context": self.context}
        response = await self.send_command(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert response["type"] == "success", response
        return response["result"].get("value")

    async def wait_until(self, expression):
        async with asyncio.timeout(TIMEOUT_S):
            while not await self.evaluate_script(expression):
                await asyncio.sleep(0.2)

    async def wait_for_task(self, task):
        """Wait until the dashboard's list and its visible panel both name `task`."""
        await self.wait_until(f"document.querySelector('#task').value === {task!r}")
        panel_task = "document.querySelector('.method:not([hidden])').dataset.task"
        await self.wait_until(f"{panel_task} === {task!r}")


async def visit_pages(endpoint, walk_urls, dashboard_url):
    """Return the errors that the pages logged."""
    async with ClientSession() as session, session.ws_connect(f"{endpoint}/session") as websocket:
        tab = FirefoxTab(websocket)
        await tab.start_session()
        for url in walk_urls:
            await tab.send_context_command("navigate", url=url, wait="complete")
            await tab.evaluate_script("document.querySelector('#speed').value = 8")
            await tab.wait_until(HAS_ARRIVED)

        await tab.send_context_command("navigate", url=dashboard_url, wait="complete")
        first_task = await tab.evaluate_script("document.querySelector('#task').value")
        second_task = await tab.evaluate_script("""{
          const select = document.querySelector('#task');
          select.selectedIndex = 1;
          select.dispatchEvent(new Event('change', { bubbles: true }));
          select.value;
        }""")
        assert second_task != first_task
        await tab.send_context_command("reload", wait="complete")
        await tab.wait_for_task(second_task)
        await tab.send_context_command("traverseHistory", delta=-1)
        await tab.wait_for_task(first_task)
        return tab.errors


def test_firefox_opens_lab_showcase_and_dashboard(lab_server, run_script, workspace, tmp_path):
    firefox_path = find_browser("firefox-esr")
    flags = ("--versions", "v4", "--split", "development", "--count", 1, "--tag", "firefox")
    run_script("create_showcase", *flags)
    run_script("create_simulation_dashboard", "--no-gifs", DECISION_LAB_WORKSPACE=str(tmp_path))
    showcase_url = (workspace / "outputs/online/showcase-firefox/index.html").as_uri()
    dashboard_url = (tmp_path / "outputs/simulations/simulation_dashboard.html").as_uri()
    walk_urls = [f"{lab_server.url}#goal=-18,-47,3", showcase_url]

    (profile := tmp_path / "profile").mkdir()
    argv = [firefox_path, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"ws://\S+", line) for line in process.stderr)
            endpoint = next(filter(None, matches))[0]
            assert asyncio.run(visit_pages(endpoint, walk_urls, dashboard_url)) == []
        finally:
            process.terminate()
