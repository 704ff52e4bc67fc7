"""Takes SmolLM2-135M from float, through calibration and QAT, to an NVFP4 checkpoint that passes `fpsim audit`.

    python examples/ship_smollm2.py smollm2-nvfp4

It needs transformers. The text is the language reference that comes with Python; give your own with --text.
"""

import argparse
import copy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastpath.nn

LENGTH, ROWS = 128, 2


def batches_of(text, tokenizer):
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    rows = tokens[: len(tokens) // (ROWS * LENGTH) * ROWS * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].split(ROWS)


@torch.no_grad()
def report(stage, model, batches):
    loss = torch.stack([model(batch, labels=batch).loss for batch in batches]).mean()
    print(f"{stage:<12} perplexity {loss.exp():.2f}", flush=True)


def distil(model, teacher, batches):
    """The quantized layers learn to give the float model's predictions."""
    weights = [layer.weight for layer in model.modules() if isinstance(layer, fastpath.nn.QuantizedLinear)]
    model.requires_grad_(False)
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights], lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        with torch.no_grad():
            wanted = teacher(batch).logits.flatten(0, 1).softmax(-1)
        torch.nn.functional.cross_entropy(model(batch).logits.flatten(0, 1), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="a new folder for the checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to calibrate, train and test on")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if Path(options.out).exists():
        parser.error(f"{options.out} exists")

    text = options.text.read_text(encoding="utf-8-sig") if options.text else " ".join(topics.values())
    batches = batches_of(text, AutoTokenizer.from_pretrained(options.model))
    if len(batches) < 8 + options.steps:
        parser.error(f"the text needs {(8 + options.steps) * ROWS * LENGTH} tokens")
    held_out, calibration, training = batches[:4], batches[4:8], batches[8 : 8 + options.steps]
    teacher = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    report("float", teacher, held_out)

    model = fastpath.nn.convert(copy.deepcopy(teacher), "nvfp4", select=lambda name, _: name != "lm_head")
    fastpath.nn.share_scales(model)  # as a server will, when it fuses q, k and v
    fastpath.nn.calibrate(model, calibration)
    report("calibrated", model, held_out)
    distil(model, teacher, training)
    report("trained", model, held_out)

    print(fastpath.nn.save(model, options.out, dtype=torch.bfloat16))
    report("loaded", fastpath.nn.load(teacher, options.out), held_out)
    return subprocess.call([sys.executable, "-m", "fpsim", "audit", options.out, "--reference", options.model])


if __name__ == "__main__":
    sys.exit(main())
