"""What the dialects with a `choices` list share: chat, completions and vLLM's generate."""
