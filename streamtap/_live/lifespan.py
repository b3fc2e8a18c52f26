"""Does something at an ASGI server's shutdown, whether or not the app knows of the lifespan."""

from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from .._core.errors import Error
from .._ledger import Intake, Ledger
from .asgi import App, Message, Receive, Scope, Send
from .call import LiveCall, logger
from .findings import STREAM_INTERRUPTED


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


async def store_everything(ledger: Ledger, running: WeakValueDictionary[str, LiveCall]) -> None:
    """uvicorn raises SIGTERM again after the shutdown, so neither `with` nor `atexit` will run.

    The ledger stays open, and so do its other calls: it may be shared, or the app run again.
    """
    calls = [call for reference in running.valuerefs() if (call := reference())]
    for call in calls:
        call.end(STREAM_INTERRUPTED.fault("The server shut down"))
    for each in {ledger, *(call.ledger for call in calls if call.ledger)}:
        try:
            await Intake(each).flush().wait_stored_async()
        except Error as error:
            logger.error("At shutdown: %s", error)
