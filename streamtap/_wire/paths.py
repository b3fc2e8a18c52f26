"""Which HTTP calls are generations."""

import re

# Only the end of the path is matched, as gateways and cloud hosts put their own prefix before it.
_GENERATION = re.compile(
    r"""(?:
        /completions                # Chat, and the older Completions
      | /responses
      | /v1/messages                # with its version: many other APIs have a /messages
      | /generate                   # vLLM, SGLang, Ollama
      | /completion | /infill       # llama.cpp
      | /api/chat                   # Ollama
      | :generateContent | :streamGenerateContent
      | /anthropic/models/(?!count-tokens:)[^/]+:(?:rawPredict|streamRawPredict)  # Vertex AI
    )/?\Z""",
    re.VERBOSE,
)


def is_generation(method: str, path: str) -> bool:
    return method == "POST" and _GENERATION.search(path) is not None
