"""Runs the manual's TRL recipe for two steps, against a server that samples the trainer's model."""

import json
import os
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

import streamtap

TASKS, REPEATS, BATCH = ["Name a bird", "Add 2 and 3", "Say hello", "Count to five"], 3, 6

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(os.environ["STREAMTAP_MODEL_DIR"])
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes))
sampling, arrivals, ends = threading.Lock(), [], []


def logprobs_after(ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def prompt_ids(task):
    return tokenizer.encode(f"User: {task}\nAssistant:")


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        task = request["messages"][0]["content"]
        with sampling:
            arrivals.append(task)
            number = len(arrivals) - 1
        time.sleep(0.4 * (BATCH - number % BATCH))  # the first to ask is the last to be answered
        with sampling:
            ends.append(task)
            status, reply = (400, {"error": {"message": "no"}}) if number == 7 else sample(task)
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


def sample(task):
    prompt, ids, logprobs = prompt_ids(task), [], []
    for _ in range(5):
        scores = logprobs_after(prompt + ids)[-1]
        ids.append(int(torch.multinomial(scores.exp(), 1)))
        logprobs.append({"token": "", "logprob": float(scores[ids[-1]])})
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": tokenizer.decode(ids)},
        "finish_reason": "length",
        "token_ids": ids,
        "logprobs": {"content": logprobs},
        "weight_versions": [{"version": str(trainer.state.global_step), "start": 0, "end": 5}],
    }
    return 200, {
        "id": uuid.uuid4().hex,
        "object": "chat.completion",
        "model": "policy",
        "choices": [choice],
        "prompt_token_ids": prompt,
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": 5},
    }


def recipe(url):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    (code,) = (c for c in re.findall(r"(?ms)^```python\n(.*?)^```", manual) if "rollout_func" in c)
    names = {"streamtap": streamtap}
    exec(code.rpartition("\nassert ")[0].replace("http://127.0.0.1:8000", url), names)
    return names


gaps, idle, weights = [], [], []


def checked_reward(prompts, completion_ids, reward, rollout, **columns):
    """Sees what TRL has paired with each prompt, before the step changes the weights."""
    weights.append(model.lm_head.weight.detach().clone())
    for task, ids, score, episode in zip(prompts, completion_ids, reward, rollout, strict=True):
        (record,) = streamtap.read("trl-runs/", episode)
        if record.status == "error":
            idle.append(score)
            continue
        (choice,) = record.choices
        assert (choice.prompt_token_ids, choice.token_ids) == (prompt_ids(task), ids)
        assert score == -len(tokenizer.decode(ids))
        own = logprobs_after(prompt_ids(task) + ids)[-6:-1][range(5), ids]
        gaps.append(float((own - torch.tensor(list(choice.logprobs))).abs().max()))
    return names["recorded_reward"](reward=reward, **columns)


server = ThreadingHTTPServer(("127.0.0.1", 0), Server)
threading.Thread(target=server.serve_forever, daemon=True).start()
names = recipe(f"http://127.0.0.1:{server.server_port}")
options = GRPOConfig(
    use_cpu=True,
    bf16=False,
    report_to=[],
    save_strategy="no",
    max_steps=2,
    num_generations=REPEATS,
    per_device_train_batch_size=BATCH,
    learning_rate=0.01,
    gradient_checkpointing=False,
)
trainer = GRPOTrainer(
    model,
    reward_funcs=checked_reward,
    rollout_func=names["rollout_func"],
    args=options,
    train_dataset=Dataset.from_dict({"prompt": TASKS}),
    processing_class=tokenizer,
)
trainer.train()

summary = streamtap.audit("trl-runs/")
assert len(ends) == 12 and ends[:BATCH] != arrivals[:BATCH] and ends[BATCH:] != arrivals[BATCH:]
assert summary.episodes == {"finished": 11, "failed": 1} and idle == [None]
assert summary.weight_versions == {"0": 30, "1": 25}
assert not torch.equal(*weights) and not torch.equal(weights[1], model.lm_head.weight)
assert model.lm_head.weight.isfinite().all() and max(gaps) < 1e-4
print(f"Two steps, {len(gaps)} rows paired rightly; logprobs differ by up to {max(gaps):.1e}")
