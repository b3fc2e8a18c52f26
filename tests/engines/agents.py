"""One agent for each API, written with the official SDK as its manual says. They drop reasoning
from their history unless told to keep it."""

import json
from typing import NamedTuple

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Tells the weather."}


class Said(NamedTuple):
    text: str
    reasoning: str
    calls: list
    """Pairs of a name and its parsed arguments."""


class Agent:
    def __init__(self, url, model, *, stream=True, tools=True, keeps_reasoning=False, **client):
        self.client = self.connect(url, api_key="none", max_retries=0, **client)
        self.model, self.stream, self.tools = model, stream, tools
        self.keeps_reasoning = keeps_reasoning
        self.history, self.call_ids, self.reply = [], [], None

    def say(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return self.turn(**options)

    def answer(self, result, **options):
        self.history += self.results(result)
        return self.turn(**options)

    @staticmethod
    def connect(url, **options):
        return openai.OpenAI(base_url=f"{url}/v1", **options)


class ChatAgent(Agent):
    def turn(self, limit=200, **options):
        options |= {"model": self.model, "messages": self.history, "max_tokens": limit}
        if self.tools:
            options["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        if self.stream:
            with self.client.chat.completions.stream(**options) as stream:
                for event in stream:
                    assert event.type != "chunk" or event.chunk.choices[0]
                self.reply = stream.current_completion_snapshot
        else:
            self.reply = self.client.chat.completions.create(**options)
        message = self.reply.choices[0].message
        reasoning, calls = getattr(message, "reasoning", None) or "", message.tool_calls or []
        echo = {"role": "assistant", "content": message.content or ""}
        if reasoning and self.keeps_reasoning:
            echo["reasoning"] = reasoning
        if calls:
            kept = {"id": True, "type": True, "function": {"name", "arguments"}}
            echo["tool_calls"] = [call.model_dump(include=kept) for call in calls]
        self.history.append(echo)
        self.call_ids = [call.id for call in calls]
        parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Said(message.content or "", reasoning, parsed)

    def results(self, result):
        return [{"role": "tool", "tool_call_id": id, "content": result} for id in self.call_ids]


class MessagesAgent(Agent):
    @staticmethod
    def connect(url, **options):
        return anthropic.Anthropic(base_url=url, **options)

    def turn(self, limit=200, **options):
        options |= {"model": self.model, "messages": self.history, "max_tokens": limit}
        if self.tools:
            options["tools"] = [TOOL | {"input_schema": SCHEMA}]
        if self.stream:
            with self.client.messages.stream(**options) as stream:
                self.reply = stream.get_final_message()
        else:
            self.reply = self.client.messages.create(**options)
        blocks = self.reply.content
        kept = [block for block in blocks if self.keeps_reasoning or block.type != "thinking"]
        self.history.append({"role": "assistant", "content": kept})
        calls = [block for block in blocks if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        return Said(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
        )

    def results(self, result):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": result} for id in self.call_ids
        ]
        return [{"role": "user", "content": blocks}]


class ResponsesAgent(Agent):
    def turn(self, limit=200, **options):
        options |= {"model": self.model, "input": self.history, "max_output_tokens": limit}
        if self.tools:
            options["tools"] = [{"type": "function", "parameters": SCHEMA, "strict": False} | TOOL]
        if self.stream:
            with self.client.responses.stream(**options) as stream:
                *_, last = stream
                self.reply = last.response
        else:
            self.reply = self.client.responses.create(**options)
        items = self.reply.output
        self.history += [item for item in items if self.keeps_reasoning or item.type != "reasoning"]
        calls = [item for item in items if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        thoughts = [part for item in items if item.type == "reasoning" for part in item.content]
        return Said(
            self.reply.output_text,
            "".join(part.text for part in thoughts),
            [(call.name, json.loads(call.arguments)) for call in calls],
        )

    def results(self, result):
        kind = "function_call_output"
        return [{"type": kind, "call_id": id, "output": result} for id in self.call_ids]


AGENTS = [ChatAgent, MessagesAgent, ResponsesAgent]
