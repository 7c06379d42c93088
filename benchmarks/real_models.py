"""`probe` and `initialize` on nn.TransformerEncoder, and on GPT-2 and ResNet-50 fresh from their configs.

Needs `pip install transformers`. No weights are downloaded. Inputs are random, and each model's last
measurement is checked against the model's own output.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from torch import nn

import meanfield as mf


def encoder(norm_first):
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True, norm_first=norm_first)
    model, tokens = nn.TransformerEncoder(layer, 24, enable_nested_tensor=False), torch.randn(8, 32, 256)
    return model, tokens, lambda: model.eval()(tokens)


def gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    ids = torch.randint(model.config.vocab_size, (4, 64))

    def last_block():
        model.transformer.ln_f = nn.Identity()
        return model.eval().transformer(ids).last_hidden_state

    return model, {"input_ids": ids}, last_block


def resnet(zero_last_scales):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    if zero_last_scales:
        for stage in model.resnet.encoder.stages:
            for block in stage.layers:
                nn.init.zeros_(block.layer[-1].normalization.weight)
    images = torch.randn(8, 3, 128, 128)
    return model, images, lambda: model.train().resnet(images).last_hidden_state


MODELS = {
    "TransformerEncoder, post-norm": partial(encoder, norm_first=False),
    "TransformerEncoder, pre-norm": partial(encoder, norm_first=True),
    "GPT-2": gpt2,
    "ResNet-50": partial(resnet, zero_last_scales=False),
    "ResNet-50, zero last scales": partial(resnet, zero_last_scales=True),
}


def row(title, probe):
    token_c = "-" if probe.token_c is None else f"{probe.token_c[-1]:.4f}"
    findings = ", ".join(finding.kind for finding in probe.findings)
    cells = [
        title,
        len(probe.names),
        f"{probe.q[-1] / probe.q[0]:.3g}",
        f"{probe.c[-1]:.2f}",
        token_c,
        f"{probe.grad_gain[0] / probe.grad_gain[-1]:.3g}",
        f"{probe.risk}: {findings}" if findings else probe.risk,
    ]
    return f"| {' | '.join(map(str, cells))} |"


def draw(probes, path):
    titles = [
        "TransformerEncoder, post-norm",
        "TransformerEncoder, post-norm, after initialize",
        "GPT-2",
        "ResNet-50",
    ]
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    for title, ax in zip(titles, figure.subplots(2, 2).flat, strict=True):
        probes[title].plot(ax).set_title(f"{title}\n{probes[title].risk} risk", fontsize=10)
    figure.axes[1].set_ylim(figure.axes[0].get_ylim())
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, help="where to save a picture of four of the probes")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the inputs")
    options, probes = parser.parse_args(), {}
    for title, build in MODELS.items():
        torch.manual_seed(options.seed)
        model, batch, last_block = build()
        start = time.process_time()
        probes[title] = last = mf.probe(model, batch)
        middle = time.process_time()
        result = mf.initialize(model, batch)
        print(
            f"{title}: probe {middle - start:.1f} CPU s, initialize {time.process_time() - middle:.1f} CPU s"
        )
        print(last, result, "", sep="\n")
        if result.changed:
            probes[f"{title}, after initialize"] = last = mf.probe(model, batch)
        with torch.no_grad():
            torch.testing.assert_close(last.q[-1], last_block().square().mean().item(), rtol=1e-3, atol=0)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Model | Blocks | q, last over first | Last c | Last token_c | Gradient gain | Risk |")
    print("|---" * 7 + "|")
    print(*(row(title, probe) for title, probe in probes.items()), sep="\n")
    if options.figure:
        draw(probes, options.figure)


if __name__ == "__main__":
    main()
