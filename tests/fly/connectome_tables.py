"""Connectomes for tests: tables to edit and save, and a random graph around the model circuit."""

import numpy as np
import pyarrow as pa
from pyarrow import feather

from common.fly.connectome_formats import FEATHER_FILES
from common.fly.model_circuit import build_model_tables


def build_model_rows():
    """Return the model circuit's annotations, transmitters and weights, each as a list of rows."""
    tables = build_model_tables()
    return [
        table.to_pylist() for table in (tables.annotations, tables.transmitters, *tables.weights)
    ]


def build_table(rows):
    return rows if isinstance(rows, pa.Table) else pa.Table.from_struct_array(pa.array(rows))


def save_tables(directory, *tables):
    """Write annotations, transmitters and weights in the MaleCNS layout. Return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, rows in zip(FEATHER_FILES, tables, strict=True):
        feather.write_feather(build_table(rows), directory / name, chunksize=4_096)
    return directory


def save_random_graph(directory, cells, edges):
    """Save the model circuit among random cells, with the edge cases of packed layouts."""
    rng = np.random.default_rng(cells)
    annotations, transmitters, weights = build_model_rows()
    for body_id in range(len(annotations) + 1, cells + 1):
        annotations.append({"bodyId": body_id, "superclass": "cb_intrinsic", "type": "random"})
        transmitter = "acetylcholine" if body_id % 3 else "gaba"
        transmitters.append({"body": body_id, "consensus_nt": transmitter})
    pre_ids = rng.integers(300, cells + 1, edges)
    post_ids = rng.integers(1, cells - 50, edges)  # the last cells have no input
    counts = np.ceil(rng.lognormal(0.4, 1.4, edges)).astype(np.int64)
    counts[:8] = 63, 64, 126, 127, 255, 256, 510, 2_591

    # One cell has 1,500 excitatory inputs, with enough synapses to overflow a 32-bit accumulator.
    hub_edges = slice(8, 1_508)
    pre_ids[hub_edges] = 301 + 3 * np.arange(1_500) % (cells - 303)
    post_ids[hub_edges] = 250
    counts[hub_edges] = 200
    random_edges = pa.table({"body_pre": pre_ids, "body_post": post_ids, "weight": counts})
    all_edges = pa.concat_tables([build_table(weights), random_edges])
    return save_tables(directory, annotations, transmitters, all_edges)
