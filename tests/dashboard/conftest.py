import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import ClientSession
from playwright.async_api import async_playwright, expect

from semel.dashboard.access import Access
from semel.dashboard.monitor import Monitor
from semel.dashboard.server import application
from semel.processes.serving import Address, listening
from semel.runtime.services import Services
from tests.operations.shop import Shop
from tests.servers import Chromium
from tests.servers.ports import LOOPBACK

expect.set_options(timeout=30_000)


class Dashboard:
    """`get` and `post` check the status, and return the JSON."""

    def __init__(self, url, client):
        self.url = url
        self.client = client

    async def get(self, name, status=200, **query):
        return await _json(self.client.get(f"/api/{name}", params=query), status)

    async def post(self, name, status=200, **body):
        return await _json(self.client.post(f"/api/{name}", json=body), status)

    async def overview_if(self, condition):
        return condition(seen := await self.get("overview")) and seen


async def _json(request, status):
    async with request as response:
        assert response.status == status, await response.text()
        return await response.json()


@pytest.fixture
def shop(make_trial):
    return Shop(make_trial())


@pytest.fixture
async def serve(monkeypatch):
    """`await serve(trial, token=, names=)` starts that app's dashboard on loopback."""
    monkeypatch.setattr("semel.dashboard.monitor.INTERVAL", 0.2)
    async with AsyncExitStack() as stack:

        async def start(trial, **access):
            services = await stack.enter_async_context(Services(trial.services.definition))
            monitor = Monitor(services)
            await monitor.start()
            looking = asyncio.create_task(monitor.run())
            stack.push_async_callback(asyncio.wait, [looking])
            stack.callback(looking.cancel)
            app = application(services, monitor, Access(LOOPBACK, **access))
            url = f"http://{await stack.enter_async_context(listening(app, Address(LOOPBACK, 0)))}"
            return Dashboard(url, await stack.enter_async_context(ClientSession(url)))

        yield start


@pytest.fixture
async def page(private_server):
    """Fails the test if a script fails, or tries what the policy forbids."""
    chromium, faults = private_server(Chromium()), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium.program(), args=chromium.flags
        )
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: is_fault(line) and faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []


def is_fault(line):
    return line.type == "error" and "Failed to load" not in line.text  # as for a wrong token
