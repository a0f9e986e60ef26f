import json

import torch

import sparsecl_kernels as sk

from . import FOLDER, GOLDENS

FOLDER.mkdir(exist_ok=True)
for name, golden in GOLDENS.items():
    if not (path := FOLDER / f"{name}.safetensors").exists():
        torch.manual_seed(1)
        with sk.use_backend("reference"):
            golden.use(model := golden.build())
            sk.save(model, path)
            outputs = [float(f"{each:.7g}") for each in golden.outputs(model).tolist()]
        with (FOLDER / "outputs.jsonl").open("a") as file:
            print(json.dumps([name, outputs]), file=file)
        print(f"Wrote {path}")
