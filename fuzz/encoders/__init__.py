"""Write a generation as each engine would. Nothing here imports streamtap."""

from . import blocks, gemini, llamacpp, sglang, vllm

WIRES = {w.name: w for family in (vllm, sglang, llamacpp, blocks, gemini) for w in family.WIRES}
