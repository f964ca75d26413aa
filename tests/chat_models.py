"""A tiny Hugging Face folder that can chat, and transformers' own answers for it."""

import copy
import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from seqx.cli import execute
from seqx.runtime.generation import GenerationSession

SPECIAL = ["<s>", "<|turn|>", "<|end|>"]
MARKS = ["<think>", "</think>"]
TEXT = "the quick brown fox jumps over the lazy dog, and then the other foxes rest there.\nuser system assistant 42 é"

PLAIN = """\
{{ bos_token }}{% for message in messages %}
  {% if message.role == 'assistant' %}
<|turn|>assistant
{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
  {% else %}
{{ '<|' + 'turn|>' + message.role }}
{{ message.content }}{{ eos_token }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
# It moves the system prompt to the latest message, shortens earlier replies, and opens a thought in the last one only.
REWRITING = """\
{% set found = namespace(system='') %}
{% for message in messages %}
  {% if message.role == 'system' %}{% set found.system = message.content %}{% continue %}{% endif %}
<|turn|>{{ found.system if loop.last }}{{ message.content.split('</think>')[-1] | trim }}<|end|>
{% endfor %}
<|turn|>{{ '<think>' if thinking is not defined or thinking }}"""
# Each turn changes the very start.
COUNTING = "{{ messages | length }}{% for m in messages %}<|turn|>{{ m | tojson }}<|end|>{% endfor %}<|turn|>"
TEMPLATES = {"plain": PLAIN, "rewriting": REWRITING, "counting": COUNTING}

_SCRATCH = tempfile.TemporaryDirectory()


def byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=300, show_progress=False, **settings))
    tokenizer.add_tokens(MARKS)
    return tokenizer


def wrapped(tokenizer, template=PLAIN):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|end|>", chat_template=template
    )


@functools.cache
def original():
    torch.manual_seed(0)
    sizes = {"vocab_size": byte_level().get_vocab_size(), "hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}
    config = transformers.MambaConfig(**sizes, eos_token_id=2, initializer_range=0.5, tie_word_embeddings=False)
    model = transformers.MambaForCausalLM(config).eval()
    model.backbone.layers[0].mixer.A_log.data -= 4  # so that it remembers the whole conversation
    model.backbone.layers[0].mixer.dt_proj.bias.data.zero_()
    return model


@functools.cache
def exported():
    folder, path = Path(_SCRATCH.name, "folder"), Path(_SCRATCH.name, "model.onnx")
    original().generation_config.repetition_penalty = 1.3
    original().save_pretrained(folder)
    wrapped(byte_level()).save_pretrained(folder)
    assert execute(["export", str(folder), "-o", str(path)]) == 0
    return path


@functools.cache
def _session():
    return GenerationSession(exported(), threads=1)


def session(template=PLAIN, **changes):
    """On the one exported file, as if its manifest held these."""
    twin = object.__new__(GenerationSession)
    vars(twin).update(vars(_session()))
    twin.manifest = replace(twin.manifest, chat=replace(twin.manifest.chat, template=template), **changes)
    return twin


def replies(turns, template=PLAIN, system=None, max_tokens=8, **options):
    """From transformers, which renders and runs the whole conversation again for each turn."""
    tokenizer, answers = wrapped(byte_level(), template), []
    messages = [] if system is None else [{"role": "system", "content": system}]
    settings = copy.copy(original().generation_config)
    settings.update(**{"max_new_tokens": max_tokens, "repetition_penalty": 1.3} | options)
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
        made = original().generate(ids, settings, attention_mask=torch.ones_like(ids))[0, ids.shape[1] :]
        made = [token for token in made.tolist() if token not in options.get("eos_token_id", ())]
        answers.append(tokenizer.decode(made, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}"))
        messages.append({"role": "assistant", "content": answers[-1]})
    return answers
