"""The agent that `grpo.py` trains. It knows a base URL, and nothing of tokens or episodes."""

import json
import os
from urllib.request import Request, urlopen


def call(path, body=None):
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(os.environ["OPENAI_BASE_URL"] + path, data, headers)) as response:
        return json.load(response)


model = call("/models")["data"][0]["id"]
messages = [{"role": "system", "content": "Be brief."}]
for question in ("How many days are in a week?", "And one more than that?"):
    messages.append({"role": "user", "content": question})
    reply = call("/chat/completions", {"model": model, "messages": messages})
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
print(json.dumps(messages))
