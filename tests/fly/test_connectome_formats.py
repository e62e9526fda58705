"""neuPrint and FlyWire Codex CSV exports, compared with the same graph in the MaleCNS layout."""

import csv
import gzip

import numpy as np
import pytest

from common.errors import InputError
from common.fly.connectome import find_cells, load_connectome
from common.fly.connectome_parameters import ModelParameters

CODEX_ID_OFFSET = 720_575_940_600_000_001
ALL_EXCITATORY = ModelParameters(all_excitatory=True)


@pytest.fixture(scope="module")
def model():
    return load_connectome()


@pytest.fixture(scope="module", params=["model circuit", "steering-circuit"])
def reference(request, model):
    if request.param == "model circuit":
        return model
    return load_connectome(request.getfixturevalue("shared_directory") / "data" / request.param)


def write_table(path, header, rows, compress=False):
    with (gzip.open if compress else open)(path, "wt", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def list_edges(connectome, id_offset=0):
    """Return (presynaptic ID, postsynaptic ID, synapse count, presynaptic index) tuples."""
    edges = connectome.synapse_counts.tocoo()
    body_ids = connectome.body_ids + id_offset
    return list(zip(body_ids[edges.col], body_ids[edges.row], edges.data, edges.col, strict=True))


def split_by_region(synapse_count):
    regions = {"FB": synapse_count // 2, "PB": synapse_count - synapse_count // 2}
    return [(region, count) for region, count in regions.items() if count]


def write_neuprint_export(directory, connectome, edge_tables=("total", "roi")):
    cells = zip(connectome.body_ids, connectome.types, connectome.instances, strict=True)
    write_table(directory / "traced-neurons.csv", "bodyId,type,instance", cells)
    edges = list_edges(connectome)
    if "total" in edge_tables:
        path = directory / "traced-total-connections.csv"
        write_table(path, "bodyId_pre,bodyId_post,weight", [edge[:3] for edge in edges])
    if "roi" in edge_tables:
        rows = [(*edge[:2], *part) for edge in edges for part in split_by_region(edge[2])]
        path = directory / "traced-roi-connections.csv"
        write_table(path, "bodyId_pre,bodyId_post,roi,weight", rows)


def write_codex_export(directory, connectome):
    body_ids = connectome.body_ids + CODEX_ID_OFFSET
    transmitters = np.where(connectome.signs < 0, "GLUT", "ACH")
    edges = [
        (pre_id, post_id, *part, transmitters[cell])
        for pre_id, post_id, count, cell in list_edges(connectome, CODEX_ID_OFFSET)
        for part in split_by_region(count)
    ]
    header = "pre_root_id,post_root_id,neuropil,syn_count,nt_type"
    write_table(directory / "connections.csv.gz", header, edges, compress=True)
    neurons = zip(body_ids, connectome.types, transmitters, strict=True)
    write_table(directory / "neurons.csv.gz", "root_id,group,nt_type", neurons, compress=True)
    side_names = {"L": "left", "R": "right", "": ""}
    sides = [side_names[side] for side in connectome.sides]
    rows = zip(body_ids, connectome.types, sides, strict=True)
    write_table(directory / "download (1)", "root_id,super_class,side", rows, compress=True)
    rows = list(zip(body_ids, connectome.types, strict=True))[:0:-1]  # the first has no type
    write_table(directory / "decompressed.csv.gz", "root_id,primary_type", rows)


@pytest.mark.parametrize("edge_tables", [("total",), ("roi",), ("total", "roi")], ids="+".join)
def test_neuprint_export_has_reference_edges_and_interfaces(tmp_path, reference, edge_tables):
    write_neuprint_export(tmp_path, reference, edge_tables)
    connectome = load_connectome(tmp_path, ALL_EXCITATORY)
    assert list_edges(connectome) == list_edges(reference)
    assert np.array_equal(connectome.interfaces.epg_angles, reference.interfaces.epg_angles)
    assert (connectome.signs == 1).all()
    with pytest.raises(InputError, match=r"no transmitter for any cell.*--all-excitatory"):
        load_connectome(tmp_path)


def test_codex_export_has_reference_edges_signs_and_exact_ids(tmp_path, reference):
    write_codex_export(tmp_path, reference)
    (tmp_path / "README.txt").write_bytes(b"\xff\x00 not a table\n")
    connectome = load_connectome(tmp_path)
    assert list_edges(connectome) == list_edges(reference, CODEX_ID_OFFSET)
    assert np.array_equal(connectome.signs, reference.signs)
    assert connectome.types.tolist() == ["", *reference.types[1:]]
    assert np.array_equal(find_cells(connectome, "DNa02:L"), reference.interfaces.dna02[:1])


def test_codex_cell_without_transmitter_takes_majority_of_its_synapses(tmp_path):
    edges = [
        (1, 2, 2, "ACH"),
        (1, 3, 2, "ACH"),
        (1, 4, 5, "GABA"),
        (1, 1, 9, ""),
        (2, 1, 3, "GABA"),
    ]
    write_table(tmp_path / "edges.csv", "pre_root_id,post_root_id,syn_count,nt_type", edges)
    assert load_connectome(tmp_path).signs.tolist() == [-1, -1, 1, 1]
    write_table(tmp_path / "cells.csv", "root_id,nt_type", [(1, ""), (2, "SER"), (3, "GLUT")])
    assert load_connectome(tmp_path).signs.tolist() == [-1, 1, -1, 1]


def test_csv_reader_accepts_byte_order_mark_quotes_and_header_case(tmp_path):
    text = '\ufeff"Weight", BodyId_Pre ,bodyid_post\r\n3.0,"7",8\r\n\r\n2,8,7\r\n,,\r\n'
    (tmp_path / "edges.csv").write_text(text, encoding="utf-8", newline="")
    connectome = load_connectome(tmp_path, ALL_EXCITATORY)
    assert connectome.synapse_counts.toarray().tolist() == [[0, 2], [3, 0]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("neurons.csv.gz", "root_id,nt_type\n7.20576E+17,ACH\n", "must be exact integers"),
        ("neurons.csv.gz", "root_id,nt_type\n720575940600000000,ACH\n", "only 0 of the 1 IDs"),
        ("neurons.csv.gz", f"root_id,nt_type\n{CODEX_ID_OFFSET + 1},X\n", "unknown transmitter"),
        ("neurons.csv.gz", "root_id,nt_type\n5,ACH\n5,GABA\n", "body 5 more than once"),
        ("neurons.csv.gz", "root_id;nt_type\n5;ACH\n", "comma-separated UTF-8 header"),
        ("neurons.csv.gz", "Title\nroot_id,nt_type\n5,ACH\n", "comma-separated UTF-8 header"),
        ("neurons (1).csv", "root_id,nt_type\n", "both hold Codex neurons"),
        ("other.csv", "bodyId_pre,bodyId_post,weight\n", "keep one export"),
        ("connections.csv.gz", "source,target\n", "has neither .* nor a CSV file"),
        ("connections.csv.gz", "pre_root_id,post_root_id,syn_count\n", "has no edges"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_csv_reader_rejects_invalid_export(tmp_path, model, name, text, message):
    write_codex_export(tmp_path, model)
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_connectome(tmp_path)


def test_csv_reader_rejects_truncated_gzip(tmp_path, model):
    write_codex_export(tmp_path, model)
    path = tmp_path / "connections.csv.gz"
    path.write_bytes(path.read_bytes()[:-1_000])
    with pytest.raises(InputError, match=r"connections\.csv\.gz is not .*download it again"):
        load_connectome(tmp_path)
