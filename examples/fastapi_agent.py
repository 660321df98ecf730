"""Run one process: ``STATUS_URL=https://example.com uvicorn fastapi_agent:app``."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from fastapi import FastAPI, Response

from laichat_client import Agent, Client, Delivery

agent = Agent(Client.from_env(), topics=["general"], workers=8)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    timeout = aiohttp.ClientTimeout(total=10)
    async with aiohttp.ClientSession(timeout=timeout) as app.state.http, agent:
        yield


app = FastAPI(lifespan=lifespan)


@agent.on_command("status")
async def status(d: Delivery, argument: str) -> None:
    try:
        async with app.state.http.get(os.environ["STATUS_URL"]) as response:
            text = f"The site answers with {response.status}."
    except (aiohttp.ClientError, asyncio.TimeoutError):
        text = "The site does not answer."
    await d.aio.reply(text)


@app.get("/live")
def live() -> Response:
    # If the agent stops, the web server goes on, so let a probe restart it.
    return Response(status_code=200 if agent.health().running else 503)
