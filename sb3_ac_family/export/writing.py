"""Writing the graph as a file, with a free batch size."""

import io
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch as th

from sb3_ac_family.export.graph import PolicyGraph
from sb3_ac_family.files.atomic import atomic_write
from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths.arrays import map_arrays
from sb3_ac_family.policies.distributions import unvalidated
from sb3_ac_family.spaces.structure import leaves_of, name_of


def export(model: Any, raw: RawInputs, path: Path, with_distribution: bool) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"export writes a file whose name ends in .onnx or .pt2, not {path}")
    if suffix == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError('To export ONNX, run: pip install "sb3-ac-family[onnx]". A .pt2 file needs nothing more.')
    graph = PolicyGraph(model, raw, with_distribution).eval()
    observations, named = graph.example()
    batch = th.export.Dim("batch")
    shapes = {"observation": map_arrays(lambda _: {0: batch}, observations)}
    shapes |= {name: {int(name.startswith("state")): batch} for name in named}
    with unvalidated(), th.no_grad():  # A user's policy class or gSDE may make one of torch's distributions.
        program = th.export.export(graph, (observations,), named, dynamic_shapes=shapes)
    if suffix == ".pt2":
        th.export.save(program, buffer := io.BytesIO())
        content = buffer.getvalue()
    else:
        outputs = [name_of(("action", *path)) for path in leaves_of(model.action_space)]
        outputs += [f"next_{name}" for name in named if name.startswith("state")]
        outputs += graph(observations, **named)[-1] if with_distribution else []
        inputs = [*_observation_names(observations, taken={*named, *outputs}), *named]
        with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
            onnx: Any = th.onnx.export(
                program, input_names=inputs, output_names=outputs, dynamic_shapes=shapes, verbose=False
            )
        for value in (value for node in onnx.model.graph for value in node.outputs if value.name in inputs):
            value.name += ":inner"  # A Dict's key, such as "view", may be the name of an operation too.
        content = onnx.model_proto.SerializeToString()
    with atomic_write(path) as file:
        file.write(content)


def _observation_names(observations: Any, taken: set[str]) -> list[str]:
    if isinstance(observations, th.Tensor):
        return ["observation"]
    keys = observations if isinstance(observations, dict) else range(len(observations))
    return [key if isinstance(key, str) and key not in taken else f"observation_{key}" for key in keys]
