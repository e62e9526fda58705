"""The Feather importer, digests, parameters, selectors, subcircuits and rewiring."""

import csv
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from common.errors import InputError
from common.fly.connectome import (
    extract_subcircuit,
    find_cells,
    load_connectome,
    rewire_connectome,
    write_interfaces,
)
from common.fly.connectome_formats import ANNOTATIONS_FILE, TRANSMITTERS_FILE, WEIGHTS_FILE
from common.fly.connectome_parameters import ModelParameters
from common.fly.engine import make_engine
from common.paths import CACHE, OUTPUTS
from common.storage import compute_sha256
from tests.fly.connectome_tables import build_model_rows, build_table, save_tables

ANNOTATIONS, TRANSMITTERS, WEIGHTS = range(3)  # indices into `build_model_rows()`
LONG_ID_OFFSET = 720_575_940_600_000_003


@pytest.fixture(scope="module")
def model():
    return load_connectome()


def build_cell(body_id, cell_type="other", **columns):
    return {"bodyId": body_id, "superclass": "cb_intrinsic", "type": cell_type, **columns}


def build_edge(pre_id, post_id, synapse_count):
    return {"body_pre": pre_id, "body_post": post_id, "weight": synapse_count}


def load_extended_model(directory, cells=(), transmitters=(), edges=()):
    """Load the model circuit with additional rows."""
    tables = zip(build_model_rows(), (cells, transmitters, edges), strict=True)
    return load_connectome(save_tables(directory, *([*rows, *extra] for rows, extra in tables)))


def load_edited_model(directory, edit, parameters=None):
    tables = build_model_rows()
    edit(tables)
    return load_connectome(save_tables(directory, *tables), parameters)


def update_rows(table_index, predicate, **values):
    """Return an edit that sets `values` in the rows for which `predicate` is true."""

    def edit(tables):
        rows = tables[table_index]
        tables[table_index] = [row | values if predicate(row) else row for row in rows]

    return edit


def transform_table(table_index, transform):
    """Return an edit that applies `transform` to one Arrow table."""

    def edit(tables):
        tables[table_index] = transform(build_table(tables[table_index]))

    return edit


def drop_column(table_index, name):
    return transform_table(table_index, lambda table: table.drop_columns(name))


def shift_ids(table_index, *names):
    def edit(tables):
        for row in tables[table_index]:
            row.update({name: row[name] + 200 for name in names})

    return edit


def round_long_ids(table_index, name):
    """Return an edit that makes all IDs 18 digits long and stores one column as float64."""

    def edit(tables):
        for rows in tables:
            for row in rows:
                for key in row.keys() & {"bodyId", "body", "body_pre", "body_post"}:
                    row[key] = LONG_ID_OFFSET + 1_009 * row[key]
        for row in tables[table_index]:
            row[name] = float(row[name])

    return edit


def match_instance(prefix):
    return lambda row: row["instance"].startswith(prefix)


def match_value(name, value):
    return lambda row: row[name] == value


def compute_steering_correlation(connectome):
    """Correlate left minus right PFL3 activity with sin(cue - heading)."""
    cells = connectome.interfaces
    headings, cues = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 500, 1))
    drive = np.hstack([np.cos(cells.epg_angles - headings), np.cos(cells.fc2_angles - cues)])
    engine = make_engine(connectome, inputs=np.r_[cells.epg, cells.fc2], batch=500)
    engine.advance(drive.clip(0), 30)
    rates = engine.rates(np.arange(connectome.cell_count))
    inputs = rates @ connectome.build_weight_matrix(cells.pfl3).T
    activity = (inputs - np.percentile(inputs, 55, axis=0)).clip(0)
    turn_signal = activity / activity.mean(axis=0) @ cells.pfl3_side
    return np.corrcoef(turn_signal, np.sin(cues - headings).T)[0, 1]


def test_model_circuit_has_interface_cells_and_steers(model):
    cells = model.interfaces
    groups = (cells.epg, cells.fc2, cells.pfl3, cells.pfl2, cells.dna02, cells.retina, cells.lamina)
    assert [len(group) for group in groups] == [46, 92, 24, 12, 2, 0, 0]
    assert Counter(cells.pfl3_side) == {1: 12, -1: 12}
    assert (model.label, model.source) == ("model circuit", "model")
    assert compute_steering_correlation(model) > 0.98


def test_digest_of_model_circuit_is_stable(model):
    """Stored weights are named by these digests."""
    assert model.digest == "7020617229ce72c811e0139546b858bb9cf7ecb1781cbdc2beb8a10c4f8eca07"
    assert rewire_connectome(model, 1).digest.startswith("86d5b3503708478a")


def test_steering_circuit_has_documented_counts_and_steers(shared_directory):
    circuit = load_connectome(str(shared_directory / "data" / "steering-circuit"))
    assert circuit.digest == "09f7289df4132a168fa054263f8bfbd9c2bcbff94badc45a8f5f3e5a1fda3ece"
    assert circuit.label == "steering-circuit (220 cells)"
    assert (circuit.edge_count, circuit.synapse_count) == (7_981, 92_448)
    cells = circuit.interfaces
    assert circuit.body_ids[cells.dna02].tolist() == [523_769, 10_360]
    assert circuit.synapse_counts[cells.pfl3][:, cells.fc2].sum() == 7_690
    assert Counter(cells.pfl3_side) == {1: 12, -1: 12}
    assert set(circuit.types[circuit.signs < 0]) == {"Delta7"}
    assert abs(compute_steering_correlation(circuit)) > 0.95


def test_load_connectome_recognizes_malecns_by_digest(shared_directory):
    malecns = load_connectome(shared_directory / "data" / "malecns")
    assert malecns.digest == "08e947a0ae0d60a6f17a3625676ca068b4377c78834b4f85b78d225c0064ea3f"
    assert (malecns.label, malecns.source) == ("MaleCNS v1.0", "malecns")
    assert (malecns.signs < 0).sum() == 29_302 + 22_069 + 7_891
    assert np.isfinite(malecns.soma_positions).all(axis=1).sum() == 139_662
    assert malecns.soma_positions[find_cells(malecns, "DNp01:R")].tolist() == [
        [37_124, 22_258, 36_274]
    ]


def test_interface_angles_follow_instance_names(model):
    cells = model.interfaces
    names = model.instances[np.r_[cells.epg, cells.fc2]]
    degrees = dict(zip(names, np.degrees(np.r_[cells.epg_angles, cells.fc2_angles]), strict=True))
    expected = {"EPG(PB08)_L8": 0, "EPG(PB08)_L3": 225, "EPG(PB08)_R2": 45, "FC2A_C3_L": 247.5}
    assert {name: degrees[name] for name in expected} == pytest.approx(expected)


def test_weight_matrix_holds_signed_fractions_of_retained_synapses(tmp_path):
    first_id, second_id, third_id = 1_001, 1_002, 2**40
    colliding_id = first_id + 2**22  # passes the low-bit filter for `first_id`
    edges = [(first_id, third_id, 1), (first_id, third_id, 2), (second_id, third_id, 5)]
    edges += [(third_id, third_id, 2), (second_id, first_id, 0)]
    edges += [(1_003, third_id, 9), (colliding_id, third_id, 9), (third_id, 2**41, 9)]
    cells = [build_cell(third_id, "EPGt"), build_cell(second_id), build_cell(first_id)]
    connectome = load_extended_model(
        tmp_path,
        [*cells, {"bodyId": 1_003, "type": "fragment"}],
        [{"body": first_id, "consensus_nt": "gaba"}, {"body": second_id, "consensus_nt": "DA"}],
        [build_edge(*edge) for edge in edges],
    )
    assert connectome.body_ids[-3:].tolist() == [first_id, second_id, third_id]
    assert (connectome.edge_count, len(connectome.interfaces.epg)) == (4_438 + 3, 46)
    expected = np.array([[0, 0, 0], [0, 0, 0], [-0.15, 0.25, 0.1]])
    assert connectome.build_weight_matrix().toarray()[-3:, -3:] == pytest.approx(expected)
    selected_rows = connectome.build_weight_matrix(np.array([218, 216]))
    assert selected_rows.toarray()[:, -3:] == pytest.approx(expected[::-2])

    modified = connectome.with_parameters(gain=0.9, signs={"GABA": 1, "dopamine": 0})
    assert modified.build_weight_matrix().toarray()[-1, -3:] == pytest.approx([0.27, 0, 0.18])


def test_retina_maps_each_photoreceptor_to_its_main_column(tmp_path):
    lamina = {301: ("L1", 1, 9), 302: ("L2", 1, 9), 303: ("L1", 9, 9), 304: ("L3", 9, 1)}
    cells = [
        build_cell(body_id, name, assignedOlHex1=float(hex1), assignedOlHex2=float(hex2))
        for body_id, (name, hex1, hex2) in (lamina | {305: ("L5", 9, 9)}).items()
    ]
    eyes = ["L", "R", "right", "L", None]
    cells += [build_cell(401 + index, "R1-R6", rootSide=eye) for index, eye in enumerate(eyes)]
    edges = [(401, 301, 3), (401, 302, 3), (401, 303, 5), (401, 305, 50)]
    edges += [(402, 301, 1), (403, 303, 1), (405, 301, 1)]
    connectome = load_extended_model(tmp_path, cells, edges=[build_edge(*edge) for edge in edges])
    interfaces = connectome.interfaces
    assert connectome.body_ids[interfaces.retina].tolist() == [401, 402, 403]
    assert [divmod(pixel, 64) for pixel in interfaces.retina_pixels] == [(35, 0), (35, 63), (0, 48)]
    assert connectome.digest.startswith("a16d5e85915c0180")

    with write_interfaces(connectome).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    roles = {"retina": 3, "lamina": 5, "epg": 46, "fc2": 92, "pfl3": 24, "pfl2": 12, "dna02": 2}
    assert Counter(row["role"] for row in rows) == roles
    assert (rows[2]["body_id"], rows[2]["pixel_row"], rows[2]["pixel_column"]) == ("403", "0", "48")
    assert (rows[-1]["instance"], rows[-1]["side"]) == ("DNa02_R", "right")


def test_digest_ignores_row_order_column_types_and_spelling(tmp_path, model, capsys):
    annotation_rows, transmitter_rows, weight_rows = (rows[::-1] for rows in build_model_rows())
    for row in annotation_rows[::2]:
        row.update(type=row["type"].lower(), instance=row["instance"].lower())
    annotations = build_table(annotation_rows)
    annotations = annotations.set_column(2, "type", annotations["type"].dictionary_encode())
    annotations = annotations.append_column("somaLocation", pa.repeat("[1 2 3]", 216))
    aliases = {"glutamate": ("GLUT", "Glutamate "), "acetylcholine": ("ACh", None)}
    names = [aliases[row["consensus_nt"]][row["body"] % 2] for row in transmitter_rows]
    transmitters = build_table(transmitter_rows)
    transmitters = transmitters.set_column(1, "consensus_nt", pa.array(names, pa.large_string()))
    schema = pa.schema({"body_pre": pa.uint32(), "body_post": pa.string(), "weight": pa.float64()})
    weights = build_table(weight_rows).cast(schema).select([2, 0, 1])
    connectome = load_connectome(save_tables(tmp_path / "copy", annotations, transmitters, weights))
    assert (connectome.label, connectome.digest) == ("copy (216 cells)", model.digest)
    assert len(find_cells(connectome, "FC2B")) == 27
    assert "40 are inhibitory and 88 have no known transmitter" in capsys.readouterr().out


def test_fingerprint_covers_types_and_parameters_but_digest_does_not(tmp_path, model):
    retype = update_rows(ANNOTATIONS, match_value("bodyId", 50), type="other")
    original = load_extended_model(tmp_path)
    retyped = load_edited_model(tmp_path, retype)
    overrides = [{"gain": 0.6}, {"time_constant_ms": 40}, {"signs": {"glut": 0}}]
    variants = [original.with_parameters(**values) for values in overrides]
    connectomes = [original, *variants, retyped, original.with_parameters(synaptic_weight_mv=0.2)]
    assert {connectome.digest for connectome in connectomes} == {model.digest}
    assert len({compute_sha256(connectome.fingerprint) for connectome in connectomes}) == 6
    assert len({connectome.dynamics_digest for connectome in connectomes}) == 4
    explicit_defaults = original.with_parameters(time_constant_ms=20, signs={"gaba": -1})
    assert explicit_defaults.dynamics_digest == model.digest
    assert compute_sha256(explicit_defaults.fingerprint) == compute_sha256(original.fingerprint)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gain": 1}, "gain=1 is out of range"),
        ({"gain": float("nan")}, "gain=nan is out of range"),
        ({"time_constant_ms": 0.02}, "0.02 ms is out of range"),
        ({"synaptic_weight_mv": -1}, "-1 mV is out of range"),
        ({"signs": {"glycine": 1}}, "unknown transmitter 'glycine'"),
        ({"signs": {"gaba": 2}}, "sign 2 for gaba"),
        ({"signs": {"glut": 1, "glutamate": -1}}, "repeat a transmitter"),
    ],
)
def test_model_parameters_reject_invalid_values(values, message):
    with pytest.raises(InputError, match=message):
        ModelParameters(**values)


def test_load_connectome_writes_one_cache_file_and_reuses_it_until_stale(tmp_path, monkeypatch):
    existing_paths = set(OUTPUTS.rglob("*.*"))
    fingerprint = load_extended_model(tmp_path).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr("common.fly.connectome.read_tables")
        assert load_connectome(tmp_path).fingerprint == fingerprint
    (cache_path,) = set(OUTPUTS.rglob("*.*")) - existing_paths
    assert cache_path.parent == CACHE
    cache_path.write_bytes(cache_path.read_bytes()[:5_000])
    assert load_connectome(tmp_path).fingerprint == fingerprint
    extended = load_extended_model(tmp_path, edges=[build_edge(1, 1, 1)])
    assert extended.edge_count == fingerprint["edges"] + 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop_column(ANNOTATIONS, "superclass"), "annotations.* no column 'superclass'"),
        (drop_column(TRANSMITTERS, "consensus_nt"), "transmitters.* no column 'consensus_nt'"),
        (drop_column(WEIGHTS, "weight"), "weights.* no column 'weight'"),
        (update_rows(ANNOTATIONS, bool, superclass=None), "no row with a superclass"),
        (update_rows(ANNOTATIONS, match_instance("DNa02"), bodyId=7), "body 7 more than once"),
        (update_rows(WEIGHTS, match_value("body_pre", 5), weight=-3), "weight of -3"),
        (update_rows(WEIGHTS, match_value("body_pre", 5), weight=0.5), "that is not int64"),
        (update_rows(WEIGHTS, match_value("body_pre", 5), body_post=None), "empty .* 'body_post'"),
        (update_rows(WEIGHTS, bool, body_post=9, weight=10**6), "synapses onto body 9; the limit"),
        (shift_ids(WEIGHTS, "body_pre", "body_post"), "connects only 0 of 216 cells"),
        (shift_ids(TRANSMITTERS, "body"), "matches only 9 of the 202 cells"),
        (update_rows(TRANSMITTERS, match_value("body", 50), consensus_nt="gabba"), "'gabba' for"),
        (update_rows(TRANSMITTERS, match_value("body", 50), body=1), "two transmitters for body 1"),
        (update_rows(TRANSMITTERS, bool, consensus_nt="unclear"), "no transmitter for any cell"),
        (transform_table(TRANSMITTERS, lambda table: table[:0]), "no transmitter for any cell"),
        (round_long_ids(ANNOTATIONS, "bodyId"), "'bodyId' as float64.* rounded its 18-digit IDs"),
        (round_long_ids(TRANSMITTERS, "body"), "'body' as float64.* rounded its 18-digit IDs"),
        (round_long_ids(WEIGHTS, "body_pre"), "'body_pre' as float64.* rounded its 18-digit IDs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_connectome_rejects_invalid_table_and_writes_nothing(tmp_path, edit, message):
    existing_paths = set(OUTPUTS.rglob("*"))
    with pytest.raises(InputError, match=message):
        load_edited_model(tmp_path, edit)
    assert set(OUTPUTS.rglob("*")) == existing_paths


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (update_rows(ANNOTATIONS, bool, type="x"), "0 cells of type EPG.*FC2A.*PFL3.*DNa02"),
        (update_rows(ANNOTATIONS, match_instance("PFL2"), type="PFL3"), "36 .* PFL3 .needed: 24"),
        (update_rows(ANNOTATIONS, match_instance("FC2B_C3"), instance=None), "holds no position"),
        (update_rows(ANNOTATIONS, match_instance("DNa02"), instance="DNa02_L"), "on one side"),
        (update_rows(ANNOTATIONS, match_instance("Delta7"), type="R1-R6"), "no column 'rootSide'"),
        (update_rows(WEIGHTS, match_value("body_post", 216), weight=0), "it has no side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_graph_without_steering_cells_loads_but_has_no_interfaces(tmp_path, edit, message):
    connectome = load_edited_model(tmp_path, edit)
    assert connectome.cell_count == 216
    with pytest.raises(InputError, match=message):
        write_interfaces(connectome)


def test_load_connectome_without_transmitters_requires_all_excitatory(tmp_path, model):
    save_tables(tmp_path, *build_model_rows())
    parameters = ModelParameters(all_excitatory=True)
    assert load_connectome(tmp_path, parameters).digest == model.digest
    (tmp_path / TRANSMITTERS_FILE).unlink()
    assert (load_connectome(tmp_path, parameters).signs == 1).all()
    with pytest.raises(InputError, match=f"{TRANSMITTERS_FILE} is missing.*--all-excitatory"):
        load_connectome(tmp_path)


@pytest.mark.parametrize("name", [ANNOTATIONS_FILE, WEIGHTS_FILE], ids=["annotations", "weights"])
def test_load_connectome_names_truncated_or_missing_file(tmp_path, name):
    path = save_tables(tmp_path, *build_model_rows()) / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name} is not a readable Feather table"):
        load_connectome(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        load_connectome(tmp_path)


@pytest.fixture(scope="module")
def selector_graph(tmp_path_factory):
    cells = [
        build_cell(301, "Dm1", somaSide="L", instance="Dm1_R"),
        build_cell(302, "Dm1", rootSide="R"),
        build_cell(303, "DM1_lPN", instance="DM1_lPN_R"),
        build_cell(304, "SNta04,SNta11"),
        build_cell(305, "a[1]:b"),
        build_cell(LONG_ID_OFFSET, None),
    ]
    return load_extended_model(tmp_path_factory.mktemp("selectors"), cells)


@pytest.mark.parametrize(
    ("selector", "expected_ids"),
    [
        ("Dm1", [301, 302]),
        (" dm1 ", [301, 302]),
        ("Dm*", [301, 302]),
        ("dm?*", [301, 302, 303]),
        ("Dm1:L", [301]),
        ("D[Mm]1*:right", [302, 303]),
        ("SNta04,SNta11", [304]),
        ("a[1]:b", [305]),
        (str(LONG_ID_OFFSET), [LONG_ID_OFFSET]),
        ("FC2", list(range(87, 179))),
        ("PFL3-left", list(range(179, 215, 3))),
    ],
)
def test_find_cells_matches_selector(selector_graph, selector, expected_ids):
    assert selector_graph.body_ids[find_cells(selector_graph, selector)].tolist() == expected_ids


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("Detla7", "nearest types are Delta7, "),
        ("DNa02_L", "nearest types are DNa02, .*:L"),
        ("", "no cells that match ''"),
        (str(LONG_ID_OFFSET + 1), "no cells that match"),
        ("9" * 19, "no cells that match"),
        ("Dm1:up", "unknown side"),
        ("DM1_lPN:L", "the sides of DM1_lPN are: R"),
    ],
)
def test_find_cells_rejects_selector_without_match(selector_graph, selector, message):
    with pytest.raises(InputError, match=message):
        find_cells(selector_graph, selector)


def test_extract_subcircuit_keeps_weights_and_interfaces(model):
    cells = np.setdiff1d(np.arange(216), find_cells(model, "Delta7")[::2])
    subcircuit = extract_subcircuit(model, cells)
    weights = subcircuit.build_weight_matrix().toarray()
    assert weights[:-1, :-1] == pytest.approx(model.build_weight_matrix(cells)[:, cells].toarray())
    assert not weights[-1].any()
    assert np.array_equal(cells[subcircuit.interfaces.dna02], model.interfaces.dna02)
    assert np.array_equal(subcircuit.types[:-1], model.types[cells])
    assert subcircuit.digest != model.digest


def test_rewire_connectome_keeps_degrees_and_removes_steering(model):
    shuffled = rewire_connectome(model, 1)
    original_counts = model.synapse_counts.toarray()
    shuffled_counts = shuffled.synapse_counts.toarray()
    assert np.array_equal(np.sort(original_counts), np.sort(shuffled_counts))
    assert np.array_equal((original_counts > 0).sum(axis=0), (shuffled_counts > 0).sum(axis=0))
    # The graph is dense, so many edges recur by chance.
    assert ((original_counts > 0) & (shuffled_counts > 0)).sum() < model.edge_count / 2
    assert abs(compute_steering_correlation(shuffled)) < 0.5
    assert shuffled.interfaces is model.interfaces
    assert shuffled.digest != rewire_connectome(model, 2).digest
