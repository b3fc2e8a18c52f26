"""Does something at an ASGI server's shutdown, whether or not the app knows of the lifespan."""

from collections.abc import Awaitable, Callable

from .call import logger
from .served import App, Message, Receive, Scope, Send


async def run_lifespan(
    app: App, scope: Scope, receive: Receive, send: Send, at_shutdown: Callable[[], Awaitable[None]]
) -> None:
    """Run the app's own lifespan, and `at_shutdown` before the server hears that it is over."""
    asked: list[str] = []
    answered: list[str] = []

    async def app_receive() -> Message:
        message = await receive()
        asked.append(message["type"])
        return message

    async def app_send(message: Message) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError("The app takes the lifespan for a request")
        if message["type"].startswith("lifespan.shutdown."):
            await at_shutdown()
        answered.append(message["type"].rpartition(".")[0])
        await send(message)
        if message["type"] == "lifespan.startup.failed":
            answered.append("lifespan.shutdown")  # none will come

    try:
        await app(scope, app_receive, app_send)
    except Exception as error:
        if answered:
            if "lifespan.shutdown" not in answered:
                await at_shutdown()
            raise
        # ASGI has an app say that it has no lifespan by raising, and the server then goes on.
        logger.info("The app has no lifespan: it raised %r", error)
    for phase in ("lifespan.startup", "lifespan.shutdown"):
        if phase not in answered:
            if phase not in asked:
                await app_receive()
            await app_send({"type": f"{phase}.complete"})
