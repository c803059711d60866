#!/usr/bin/env python3
"""Decode token by token with a pretrained language model and its key-value cache, beside eager and Inductor.

    decoding.py                                     SmolLM2-135M, in float32 and bfloat16
    decoding.py distilbert/distilgpt2 --batch 4     weights that are stored as [in, out]
    decoding.py --cache static --layers 4

The prompt runs in eager and `forward` is compiled for the later tokens, as `generate` does on a GPU. Every contender
is fed eager's greedy tokens, and must choose them too. Each token reads all the weights once, so their bytes per second
stand beside those of a plain sum over as much memory.
"""

from __future__ import annotations

import argparse
import inspect
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache
from transformers.utils import logging

from checkout import use_this_checkout
from contender import front
from measure import keep_freed_memory, seconds
from referee import WrongValues

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "The history of the city begins with a small village on the river, where",
    "To bake a good loaf of bread at home, the first thing that you need is",
    "A compiler turns a program into machine code in several steps. The first of them",
    "When the expedition finally reached the top of the mountain, they found that the weather",
)
#: Two tokens tie if eager's scores for them differ by no more than this many roundings of the largest score.
TIE_ROUNDINGS = {torch.float32: 256, torch.bfloat16: 4}


class Decoded(NamedTuple):
    scores: torch.Tensor  # step, sequence, token
    seconds: list[float]  # of each step


class Decoder(NamedTuple):
    model: Any
    prompt: torch.Tensor
    steps: int
    static_cache: bool

    @torch.no_grad()
    def decode(self, forward: Callable[..., Any], follow: Decoded | None = None) -> Decoded:
        """Feeds back its own greedy tokens, or those of another run."""
        config, length = self.model.config, self.prompt.shape[1] + self.steps
        cache = StaticCache(config, max_cache_len=length) if self.static_cache else DynamicCache(config=config)
        given = {"cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values": cache}
        tokens = self.model(self.prompt, **given).logits[:, -1].argmax(-1, keepdim=True)
        scores, times = [], []
        for step in range(self.steps):
            start = time.perf_counter()
            scores.append(forward(tokens, **given).logits[:, -1])
            times.append(time.perf_counter() - start)
            tokens = (follow.scores[step] if follow else scores[-1]).argmax(-1, keepdim=True)
        return Decoded(torch.stack(scores), times)


def same_tokens(got: torch.Tensor, want: torch.Tensor) -> int:
    """How many of the greedy tokens are eager's. Raises if any other is not tied with eager's."""
    best, chosen = want.amax(-1).float(), want.gather(-1, got.argmax(-1, keepdim=True))[..., 0].float()
    margin = TIE_ROUNDINGS[want.dtype] * torch.finfo(want.dtype).eps * want.abs().amax(-1).float()
    if not (got.isfinite().all() and (best - chosen <= margin).all()):
        raise WrongValues("a greedy token differs from eager's")
    return int((got.argmax(-1) == want.argmax(-1)).sum())


def weight_bytes(model: torch.nn.Module) -> int:
    """Those that each token reads. Of an embedding it reads one row, unless the last product shares the table."""
    read = {weight for m in model.modules() if not isinstance(m, torch.nn.Embedding) for weight in m.parameters(False)}
    return sum(weight.nbytes for weight in read)


def race(decoder: Decoder, backends: Sequence[str], rounds: int) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    model, nbytes = decoder.model, weight_bytes(decoder.model)
    forwards = {name: model.forward if name == "eager" else front(name)(model.forward) for name in backends}
    want, rows = decoder.decode(model.forward), {}
    for name, forward in forwards.items():
        got = decoder.decode(forward, want)
        same = f"{same_tokens(got.scores, want.scores)} of {want.scores[..., 0].numel()}"
        rows[name] = {"eager's tokens": same, "first run, s": sum(got.seconds)}
    memory, times = torch.ones(nbytes // 4), {name: [] for name in (*backends, "plain sum")}
    for _ in range(rounds):  # in turns, so that a drifting machine slows all alike
        for name, forward in forwards.items():
            times[name] += decoder.decode(forward, want).seconds
        times["plain sum"] += [seconds(memory.sum, "cpu") for _ in range(5)]
    medians = {name: statistics.median(each) for name, each in times.items()}
    return {name: {"ms a step": 1e3 * s, "GB/s": nbytes / s / 1e9, **rows.get(name, {})} for name, s in medians.items()}


def load(name: str, dtype: torch.dtype, layers: int | None, batch: int) -> tuple[Any, torch.Tensor]:
    """The model, and prompts of one length."""
    config = AutoConfig.from_pretrained(name)
    config.num_hidden_layers = layers or config.num_hidden_layers
    model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype).eval()
    prompts = AutoTokenizer.from_pretrained(name)([PROMPTS[row % len(PROMPTS)] for row in range(batch)])["input_ids"]
    return model, torch.tensor([prompt[: min(map(len, prompts))] for prompt in prompts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="its name on the hub, or a folder")
    parser.add_argument("--backends", default="eager,inductor,graphkernel")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], choices=["float32", "bfloat16"])
    parser.add_argument("--cache", default="dynamic", choices=["dynamic", "static"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    use_this_checkout()
    keep_freed_memory()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for dtype in options.dtypes:
        model, prompt = load(options.model, getattr(torch, dtype), options.layers, options.batch)
        decoder = Decoder(model, prompt, options.tokens, options.cache == "static")
        rows = race(decoder, options.backends.split(","), options.rounds)
        print(f"\n{options.model}, {dtype}: {weight_bytes(model) / 1e6:.0f} MB of weights")
        print(tabulate([{"": name, **row} for name, row in rows.items()], "keys", floatfmt=".1f"), flush=True)


if __name__ == "__main__":
    main()
