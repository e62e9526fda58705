"""A generated steering circuit with the fly's cell types. No synapse in it was measured.

The rules are those of published models of the central complex. EPG holds the heading as a bump,
and Delta7 turns the bump into sinusoidal inhibition. Each PFL3 cell adds that heading signal to
the FC2 goal signal of its column. Its preferred heading is shifted against its preferred goal, in
opposite directions for the cells that reach the left and the right DNa02, so the two groups differ
by about sin(goal - heading). PFL2 is shifted by 180 degrees. The synapse counts were chosen.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .connectome_formats import Tables
from .connectome_tables import compute_column_degrees, compute_glomerulus_degrees

MODEL_CIRCUIT_LABEL = "model circuit"
PFL3_SHIFT_DEGREES = 67.5
GLOMERULI = [f"{side}{number}" for side in "LR" for number in range(1, 9)]
COLUMNS = range(1, 10)


class ModelNeuron(NamedTuple):
    type: str
    instance: str
    heading: float = 0.0  # preferred heading in degrees, from its glomerulus
    goal: float = 0.0  # preferred goal in degrees, from its fan-shaped body column
    side: str = ""  # of the DNa02 that it is or reaches


def _compute_tuning(degrees: float, concentration: float) -> float:
    """Return a von Mises tuning curve whose peak is 1 at 0 degrees."""
    return float(np.exp(concentration * (np.cos(np.radians(degrees)) - 1)))


# Synapse counts from a presynaptic onto a postsynaptic neuron, by the prefixes of their types.
SYNAPSE_RULES: dict[tuple[str, str], Callable[[ModelNeuron, ModelNeuron], float]] = {
    ("EPG", "Delta7"): lambda pre, post: 13 * _compute_tuning(pre.heading - post.heading + 180, 2),
    ("Delta7", "EPG"): lambda pre, post: 5 * _compute_tuning(pre.heading - post.heading, 12),
    ("Delta7", "PFL"): lambda pre, post: 41 * _compute_tuning(pre.heading - post.heading, 4),
    ("EPG", "PFL"): lambda pre, post: 12 * _compute_tuning(pre.heading - post.heading, 4),
    ("FC2", "PFL"): lambda pre, post: 16 * _compute_tuning(pre.goal - post.goal, 4),
    ("PFL3", "DNa02"): lambda pre, post: 30 if pre.side == post.side else 0,
}


def _build_neurons() -> list[ModelNeuron]:
    # The glomeruli nearest the midline have two EPG cells and the others three: 46 in all.
    neurons = [
        ModelNeuron("EPG", f"EPG(PB08)_{name}", heading=compute_glomerulus_degrees(name))
        for name in GLOMERULI
        for _ in range(2 if name[1] == "1" else 3)
    ]
    for number in range(1, 9):
        heading = compute_glomerulus_degrees(f"L{number}")
        neurons += [ModelNeuron("Delta7", f"Delta7(PB15)_L{number}R{9 - number}", heading)] * 5
    for index, cell_type in enumerate(["FC2A"] * 18 + ["FC2B"] * 27 + ["FC2C"] * 47):
        # Columns 1 and 9 encode the same angle, so they alternate.
        column = 9 if index % 16 == 8 else index % 8 + 1
        instance = f"{cell_type}_C{column}_{'LR'[index // 16 % 2]}"
        neurons.append(ModelNeuron(cell_type, instance, goal=compute_column_degrees(column)))
    for goal in range(10, 360, 30):
        neurons.append(_build_pfl_neuron("PFL3(PB12c)", goal - PFL3_SHIFT_DEGREES, goal, "L"))
        neurons.append(_build_pfl_neuron("PFL3(PB12c)", goal + PFL3_SHIFT_DEGREES, goal, "R"))
        neurons.append(_build_pfl_neuron("PFL2(PB12b)", goal + 180, goal, "LR"[goal // 180]))
    return neurons + [ModelNeuron("DNa02", f"DNa02_{side}", side=side) for side in "LR"]


def _build_pfl_neuron(prefix: str, heading: float, goal: float, side: str) -> ModelNeuron:
    """Return a PFL neuron whose instance names the nearest glomerulus and column."""
    glomerulus = max(
        (name for name in GLOMERULI if name[0] != side),  # its axon crosses the midline
        key=lambda name: _compute_tuning(compute_glomerulus_degrees(name) - heading, 1),
    )
    column = max(
        COLUMNS, key=lambda number: _compute_tuning(compute_column_degrees(number) - goal, 1)
    )
    return ModelNeuron(prefix[:4], f"{prefix}_{glomerulus}_C{column}", heading, goal, side)


def build_model_tables() -> Tables:
    """Return the circuit as MaleCNS tables, with body IDs from 1 to 216."""
    neurons = dict(enumerate(_build_neurons(), start=1))

    def find_body_ids(prefix: str) -> list[int]:
        return [body_id for body_id, neuron in neurons.items() if neuron.type.startswith(prefix)]

    edges = [
        {"body_pre": pre_id, "body_post": post_id, "weight": synapse_count}
        for (pre_type, post_type), rule in SYNAPSE_RULES.items()
        for post_id in find_body_ids(post_type)
        for pre_id in find_body_ids(pre_type)
        if (synapse_count := round(rule(neurons[pre_id], neurons[post_id])))
    ]
    types = [neuron.type for neuron in neurons.values()]
    annotations = {
        "bodyId": list(neurons),
        "superclass": [
            "descending_neuron" if name == "DNa02" else "cb_intrinsic" for name in types
        ],
        "type": types,
        "instance": [neuron.instance for neuron in neurons.values()],
    }
    transmitters = {
        "body": list(neurons),
        "consensus_nt": ["glutamate" if name == "Delta7" else "acetylcholine" for name in types],
    }
    path = Path(MODEL_CIRCUIT_LABEL)
    weights = [pa.RecordBatch.from_pylist(edges)]
    return Tables(pa.table(annotations), pa.table(transmitters), weights, path, path, path)
