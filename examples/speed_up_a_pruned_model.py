"""Prunes a text classifier from unlabelled sentences, distils it, and shows what that cost and gained."""

import argparse
import copy
import random
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparsecl_kernels as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path, help="a file with a sentence on each line; some thousands are enough")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--density", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--out", type=Path, help="a folder to save the result in")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
dense = AutoModelForSequenceClassification.from_pretrained(arguments.model)
texts = sorted(arguments.texts.read_text("utf-8").splitlines(), key=len)  # so that little is padding
batches = [
    tokenizer(texts[at : at + 32], padding=True, truncation=True, return_tensors="pt")
    for at in range(0, len(texts), 32)
]
random.Random(0).shuffle(batches)
held = min(len(batches) // 2, 16)
held_out, training = batches[:held], batches[held:]

by_magnitude = sk.sparsify_(copy.deepcopy(dense), arguments.density)
print("By magnitude:", sk.compare(by_magnitude, dense, held_out))

model = sk.sparsify_(copy.deepcopy(dense), arguments.density, data=training[:24], scope="global")
print("From data:   ", sk.compare(model, dense, held_out))

sk.distill_(model, dense, training, steps=arguments.steps)
print("Distilled:   ", sk.compare(model, dense, held_out))
print(sk.profile(model, **held_out[0]))

if arguments.out:
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
