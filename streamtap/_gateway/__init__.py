"""A proxy between an agent that is not trusted and an engine. It needs the `serve` extra.

    agent -> app -> admission -> TapMiddleware(ask, supply) -> relay -> engine

app         `Gateway`: its routes.
admission   What an agent may send.
relay       The ASGI app that stands for the engine. It records and steers nothing.
control     `start` and `finish`, for the trainer.
answers     The replies that the gateway makes itself.
serving     Runs it under uvicorn, in one process or several.
"""

from .app import Gateway

__all__ = ["Gateway"]
