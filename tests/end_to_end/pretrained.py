"""Holds pretrained models, unmodified, against eager."""

import re

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import gk_backend
from support import compile_strictly, launches, library_ops

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SENTENCES = ["The man went to the city last year.", "It was a good day."]
MUST_BE_FUSED = re.compile(r"norm|gelu|tanh|relu|silu|sigmoid|erf|softmax|embedding|nll_loss")


def load(name):
    """A model without dropout, whose stream need not be eager's, and a padded batch for it."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or "."
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    model = (AutoModelForCausalLM if name == DECODER else AutoModel).from_pretrained(name).eval()
    if name == DECODER:
        model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
        batch |= {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), "use_cache": False}
    return model, batch


def gradients(run, model, batch):
    output = run(**batch)
    if "loss" in output:
        loss = output.loss
    else:
        loss = output.last_hidden_state.sin().mean() + output.pooler_output.square().mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return loss.detach(), dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def assert_fused(report, kinds):
    assert {graph.kind for graph in report.graphs} == kinds
    assert launches(report) > 0
    assert not set(filter(MUST_BE_FUSED.search, library_ops(report)))


def check_inference(name, target):
    model, batch = load(name)
    with torch.no_grad(), gk_backend.record() as report:
        got, want = compile_strictly(model, target=target)(**batch), model(**batch)
    torch.testing.assert_close(dict(got), dict(want), rtol=1e-4, atol=1e-4)
    assert_fused(report, {"inference"})


def check_training_step(name, target):
    model, batch = load(name)
    want_loss, want = gradients(model, model, batch)
    with gk_backend.record() as report:
        got_loss, got = gradients(compile_strictly(model, target=target), model, batch)

    torch.testing.assert_close(got_loss, want_loss, rtol=1e-4, atol=1e-5)
    # Some gradients, such as a key's bias, are zero but for rounding, so they have no scale of their own.
    noise = 1e-6 * max(gradient.norm() for gradient in want.values())
    for parameter, gradient in want.items():
        assert (got[parameter] - gradient).norm() <= 1e-3 * gradient.norm() + noise, parameter
    assert_fused(report, {"forward", "backward"})
