"""The stored form of a call's conversation."""

from msgspec import Struct


class Conversation(Struct, frozen=True):
    previous_response_id: str | None = None
