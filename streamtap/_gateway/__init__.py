"""A proxy between an agent that is not trusted and an engine. It needs the `serve` extra.

    agent -> app -> requests, fields -> a steered call (see `_live.steered`) -> upstream -> engine

app         `Gateway`: its routes.
requests    Which requests are taken: their routes, headers, rollouts and sizes.
fields      What an agent may put in one.
agents      The labels of known agents' calls.
upstream    The way to the engine. It records and steers nothing.
endings     Stops the calls of an episode that has ended.
control     The trainer's routes.
metrics     What `/metrics` says.
answers     The replies that the gateway makes itself.
serving     Runs it under uvicorn, in one process or several.
"""

from .app import Gateway

__all__ = ["Gateway"]
