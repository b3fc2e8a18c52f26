"""Carries a plan out. What to send is decided in `_engines`.

A steered call is one generator, from its first look-up to its last byte. It does no I/O itself: it
yields orders, and between them the reply. So every host waits, retries and stores alike.

    host -> driver -> SteeredCall -> plan
              '-> the host's `Upstream`

choosing    Whether a call is steered at all.
call        The generator.
output      What it records, and when it serves.
orders      What it yields, and what a host has to bring.
needs       How it meets a plan's needs.
patience    Which troubles pass, and for how long each is waited out.
drivers     Follow its orders, on a thread or on an event loop.
responding  Serves its reply over ASGI.
own_app, httpx_calls, aiohttp_calls  Each host's `Upstream`, and its caller's response.
"""
