"""A causal language model with LoRA adapters, and its loss on lines of text."""

from functools import cache

import torch
from flwr.app import ArrayRecord
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


@cache
def load(name):
    """Every machine loads the frozen base for itself, so only the adapters travel."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def adapters(model):
    return ArrayRecord({name: p for name, p in model.named_parameters() if p.requires_grad})


def load_adapters(model, arrays):
    model.load_state_dict(arrays.to_torch_state_dict(), strict=False)


def loss_on(model, tokenizer, lines):
    lines = [line + tokenizer.eos_token for line in lines]
    batch = tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model(**batch.to(model.device)).loss
