#!/usr/bin/env python3
"""Compile a pretrained sentence encoder and a graph network, and print what was fused and what it gained."""

from __future__ import annotations

import sys

import torch
from torch_geometric.nn import GraphSAGE
from transformers import AutoModel, AutoTokenizer

import gk_backend
from measure import keep_freed_memory
from race import race, speedup
from workloads import Size, Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "A fused kernel reads its inputs once, and stores nothing that only it needs. "


def sentence_encoder(size: Size):
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer([TEXT * 10] * size.n(8), truncation=True, max_length=128, return_tensors="pt")
    return AutoModel.from_pretrained(ENCODER).to(size.device).eval(), (tokens.input_ids.to(size.device),)


def graph_network(size: Size):
    nodes = size.n(20_000)
    model = GraphSAGE(64, 64, num_layers=2, out_channels=16).to(size.device).eval()
    return model, (size.randn(nodes, 64), size.ids(nodes, 2, size.n(300_000)))


def show(title: str, build, size: Size) -> str:
    """Print a model's fusion report, and return a line about its speed."""
    model, args = build(size)
    print(f"\n==== {title} ====\n", flush=True)
    with torch.no_grad():
        print(gk_backend.explain(model, *args), flush=True)
    rows = race(Workload("demo", lambda _: (model, args), train=False), size, ["eager", "graphkernel"])
    eager, ours = rows["eager"], rows["graphkernel"]
    if "failed" in ours:
        sys.exit(f"{title}: {ours['failed']}")
    return (
        f"{title}: {speedup({title: rows}, 'graphkernel', ['eager']):.2f}x as fast as eager "
        f"({eager['ms']:.1f} -> {ours['ms']:.1f} ms, {eager['peak_mb']:.0f} -> {ours['peak_mb']:.0f} MB at peak)"
    )


def main() -> None:
    size = Size(16, "cuda") if torch.cuda.is_available() else Size(1)
    keep_freed_memory()
    lines = [show(ENCODER, sentence_encoder, size), show("GraphSAGE from PyTorch Geometric", graph_network, size)]
    print(f"\nInference on {size.device}, with results checked against eager:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
