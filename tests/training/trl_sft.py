"""Takes `messages` rows, as they are, through a step of TRL's `SFTTrainer`."""

import os
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

import streamtap
from tests.messages.apis import APIS, stored, tool_loop

TEMPLATE = """{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{% for m in messages %}<{{ m.role }}>{{ m.content + "" }}
{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{% endfor %}"""

tokenizer = AutoTokenizer.from_pretrained(os.environ["STREAMTAP_MODEL_DIR"])
tokenizer.chat_template = TEMPLATE
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
loops = [tool_loop(['{"page": 1}'] * n, api, rollout=str(n)) for n, api in enumerate(APIS)]
ledger = stored(Path("runs"), [record for records, _ in loops for record in records])

for kind, file in ("json", "sft.jsonl"), ("parquet", "sft.parquet"):
    streamtap.export(ledger, file, shape="messages")
    rows = load_dataset(kind, data_files=file, split="train", cache_dir="cache")
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes))
    options = SFTConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer)
    texts = [tokenizer.decode(row["input_ids"]) for row in trainer.train_dataset]
    assert [text.count("<tool>") for text in texts] == list(range(len(APIS)))
    assert all("Reads a file." in text and "Find the word." in text for text in texts)
    assert trainer.train().training_loss > 0
