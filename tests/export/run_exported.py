"""Runs each exported file in a folder on the inputs beside it, in a process that has none of this package."""

import pickle
import sys
from pathlib import Path

import onnxruntime
import torch
from torch.utils._pytree import tree_map

results = {}
for path in Path(sys.argv[1]).glob("*.inputs"):
    module = torch.export.load(path.with_suffix(".pt2")).module()
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"))
    for size, (observation, named, flat) in pickle.loads(path.read_bytes()).items():
        tensors, keywords = tree_map(torch.as_tensor, (observation, named))
        outputs = module(tensors, **keywords)
        results[path.stem, "pt2", size] = [
            part.detach().numpy() for part in (outputs if isinstance(outputs, tuple) else [outputs])
        ]
        results[path.stem, "onnx", size] = session.run(None, flat | named)
assert "sb3_ac_family" not in sys.modules
Path(sys.argv[1], "results").write_bytes(pickle.dumps(results))
