"""A brain's preparation: PFL3 thresholds (V1), a motor adapter (V2) and tuned edges (V3).

Loading a preparation needs only NumPy. Computing one trains networks, and so imports torch.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..cache import Arrays, CacheKey
from ..errors import InputError
from ..inference import MLP
from ..paths import ASSETS, ONLINE, check_writable
from ..provenance import collect_provenance
from ..storage import Record, compute_sha256, read_arrays, write_arrays
from .brain import LAMINA_DRIVE, NEURAL_STEPS, Brain, NoBrain
from .connectome import Connectome
from .connectome_tables import PFL3_CELL_COUNT
from .environment import wrap_angles
from .policy import MIN_ACTIVITY, LeftMinusRightReadout, MotorAdapter
from .probing import (
    Probes,
    build_pfl3_weights,
    find_pfl3_inputs,
    measure_retina_effect,
    record_responses,
    reduce_brain,
    sample_probes,
)
from .records import BrainChecks

PREPARATION_VERSION = 1  # raise it, and publish assets/brains again, when the method changes
TRAIN_SEED = 130_945
VALIDATION_SEED = 130_946
TRAIN_ACTION_COUNT = 64
VALIDATION_ACTION_COUNT = 16
THRESHOLD_PERCENTILES = (55, 45, 35, 25, 15)  # the first that never silences all of PFL3 is used
MEAN_ACTIVITY = 0.1
MIN_CORRELATION = 0.7
MAX_SILENT_FRACTION = 0.01
MAX_ERROR_DEG = 15.0


@dataclass(frozen=True)
class PreparedBrain:
    path: Path
    digest: str
    checks: BrainChecks
    anatomical: Brain
    left_minus_right: LeftMinusRightReadout  # V1
    adapter: MotorAdapter  # V2
    tuned: Brain  # V3
    tuned_adapter: MotorAdapter

    @property
    def failure(self) -> str | None:
        """The first failed check as text, or None if the brain can steer."""
        checks = self.checks
        if checks["silent_share"] > MAX_SILENT_FRACTION:
            return f"PFL3 is silent for {checks['silent_share']:.0%} of headings and cues"
        if abs(checks["correlation"]) < MIN_CORRELATION:
            return (
                f"left minus right PFL3 activity correlates {abs(checks['correlation']):.2f} with "
                f"sin(cue - heading), below the minimum of {MIN_CORRELATION}"
            )
        if checks["v3_error_deg"] > MAX_ERROR_DEG:
            return f"the motor adapter has a mean error of {checks['v3_error_deg']:.0f} degrees"
        return None

    def require_steering(self) -> PreparedBrain:
        """Return this brain, or raise `InputError` if it failed a check."""
        if self.failure:
            raise InputError(
                f"{self.anatomical.connectome.label} cannot steer: {self.failure}; check that "
                "its tables hold the edges from EPG, Delta7 and FC2 onto PFL3"
            )
        return self


def get_brain_directory(connectome: Connectome) -> Path:
    return ONLINE / "brains" / connectome.digest[:16]


def get_preparation_path(connectome: Connectome, bundled: bool = False) -> Path:
    """Return the local or the `bundled` path, which names everything that the result depends on."""
    inputs = {
        "dynamics": connectome.dynamics_digest,
        "neural_steps": NEURAL_STEPS,
        "lamina_drive": LAMINA_DRIVE,
    }
    key = CacheKey("preparation", inputs, PREPARATION_VERSION).digest[:8]
    if bundled:
        return ASSETS / "brains" / f"{connectome.digest[:8]}-{key}.npz"
    return get_brain_directory(connectome) / f"prepared-{key}.npz"


def load_or_prepare_brain(connectome: Connectome, device: str = "cpu") -> PreparedBrain:
    """Load the local or else the bundled preparation. If neither exists, call `prepare_brain`."""
    local_path = get_preparation_path(connectome)
    for path in (local_path, get_preparation_path(connectome, bundled=True)):
        if path.exists():
            return _load_preparation(path, connectome, device)
    # The first release stored a torch file, and had only the default rate parameters.
    checkpoint_path = local_path.with_name("prepared.pt")
    if checkpoint_path.exists() and connectome.dynamics_digest == connectome.digest:
        write_arrays(local_path, "brain", *_read_checkpoint_preparation(checkpoint_path))
        return _load_preparation(local_path, connectome, device)
    return prepare_brain(connectome, device)


def prepare_brain(connectome: Connectome, device: str = "cpu") -> PreparedBrain:
    """Compute and store the preparation. Train on a sub-circuit, and check on the whole graph."""
    from .motor_training import train_motor_adapter, tune_pfl3_weights

    interfaces = connectome.interfaces
    path = get_preparation_path(connectome)
    check_writable(path.parent)
    print(f"preparing {connectome.label}, which happens once", flush=True)
    train_probes, validation_probes = _sample_probe_sets(with_images=len(interfaces.retina) > 0)
    heading_errors = train_probes.heading_errors
    zeros = np.zeros(PFL3_CELL_COUNT, np.float32)
    uncalibrated = Brain(connectome, thresholds=zeros, scales=zeros + 1, device=device)

    brain = calibrate_thresholds(reduce_brain(uncalibrated, train_probes), train_probes)
    presynaptic, _ = find_pfl3_inputs(brain.connectome)
    responses = record_responses(brain, train_probes, presynaptic)
    # The sign of the gain is measured: which side turns the body left is not assumed.
    differences = responses.activity @ interfaces.pfl3_side
    design_matrix = np.column_stack([differences, np.ones(len(differences))])
    gain, offset = np.linalg.lstsq(design_matrix, np.sin(heading_errors))[0]
    adapter = train_motor_adapter(responses.activity, heading_errors)

    tuned_values = tune_pfl3_weights(brain, adapter, responses, heading_errors)
    tuned_brain = replace(brain, pfl3_weights=build_pfl3_weights(brain.connectome, tuned_values))
    tuned_activity = record_responses(tuned_brain, train_probes).activity
    tuned_adapter = train_motor_adapter(tuned_activity, heading_errors, adapter)

    arrays = {"thresholds": brain.thresholds, "scales": brain.scales, "pfl3_weights": tuned_values}
    arrays |= _prefix_keys("adapter", adapter) | _prefix_keys("tuned_adapter", tuned_adapter)
    record = collect_provenance() | {
        "brain": connectome.fingerprint,
        "training_circuit": {
            "cells": brain.connectome.cell_count,
            "edges": brain.connectome.edge_count,
        },
        "gain": float(gain),
        "offset": float(offset),
        "checks": {},
    }
    unchecked = _assemble_preparation(path, record, arrays, connectome, device)
    checks = _run_checks(unchecked, brain, validation_probes)
    write_arrays(path, "brain", record | {"checks": checks}, arrays)
    return replace(unchecked, checks=checks)


def calibrate_thresholds(brain: Brain, probes: Probes) -> Brain:
    """Set each PFL3 cell's threshold to a percentile of its input, and its scale to MEAN_ACTIVITY.

    Without thresholds PFL3 is linear in heading and cue, and a sum cannot compare them.
    """
    presynaptic, weights = find_pfl3_inputs(brain.connectome)
    for _ in range(2):  # the thresholds change PFL3's feedback to its own inputs
        inputs = record_responses(brain, probes, presynaptic).rates @ weights.T
        for percentile in THRESHOLD_PERCENTILES:
            thresholds = np.percentile(inputs, percentile, axis=0)
            rates = np.maximum(inputs - thresholds, 0)
            means = rates.mean(axis=0)
            scales = np.divide(MEAN_ACTIVITY, means, out=np.zeros_like(means), where=means > 1e-7)
            if (rates @ scales).min() > MEAN_ACTIVITY:
                break
        brain = replace(
            brain, thresholds=thresholds.astype(np.float32), scales=scales.astype(np.float32)
        )
    return brain


def train_no_brain_adapter(run_count: int) -> tuple[MotorAdapter, BrainChecks]:
    """Train on a brain's probes. A `run_count` of 1 matches V2's adapter, and 2 matches V3's."""
    from .motor_training import train_motor_adapter

    def encode_probes(probes: Probes) -> np.ndarray:
        stimuli = zip(*probes, strict=True)
        return np.concatenate([NoBrain().advance(*stimulus) for stimulus in stimuli])

    train_probes, validation_probes = _sample_probe_sets(with_images=False)
    train_inputs = encode_probes(train_probes)
    tensors: Arrays = {}
    for _ in range(run_count):
        tensors = train_motor_adapter(train_inputs, train_probes.heading_errors, tensors)
    adapter = MotorAdapter(MLP.from_state_dict(tensors, "tanh"))
    error_deg = _compute_error_deg(adapter, encode_probes(validation_probes), validation_probes)
    return adapter, {"error_deg": error_deg}


def _sample_probe_sets(with_images: bool) -> tuple[Probes, Probes]:
    return (
        sample_probes(TRAIN_SEED, TRAIN_ACTION_COUNT, with_images),
        sample_probes(VALIDATION_SEED, VALIDATION_ACTION_COUNT, with_images),
    )


def _run_checks(prepared: PreparedBrain, training_brain: Brain, probes: Probes) -> BrainChecks:
    brain = prepared.anatomical
    interfaces = brain.connectome.interfaces
    activity, rates = record_responses(brain, probes, interfaces.pfl3)
    tuned_activity = record_responses(prepared.tuned, probes).activity
    totals = np.minimum(activity.sum(axis=1), tuned_activity.sum(axis=1))
    differences = activity @ interfaces.pfl3_side
    correlation = 0.0
    if differences.std() > 0:
        correlation = float(np.corrcoef(differences, np.sin(probes.heading_errors))[0, 1])
    checks: BrainChecks = {
        "silent_share": float((totals <= MIN_ACTIVITY).mean()),
        "correlation": correlation,
        "v2_error_deg": _compute_error_deg(prepared.adapter, activity, probes),
        "v3_error_deg": _compute_error_deg(prepared.tuned_adapter, tuned_activity, probes),
    }
    if training_brain.connectome is not brain.connectome:
        errors = record_responses(training_brain, probes).activity - activity
        checks["subcircuit_error"] = float(np.abs(errors).mean() / MEAN_ACTIVITY)
    if len(interfaces.retina):
        checks["retina_effect"] = measure_retina_effect(brain, probes)
        checks["pfl3_std"] = float(rates.std(axis=0).mean())
    return checks


def _compute_error_deg(adapter: MotorAdapter, activity: np.ndarray, probes: Probes) -> float:
    errors = wrap_angles(adapter.decode_heading_errors(activity) - probes.heading_errors)
    return float(np.degrees(np.abs(errors).mean()))


def _prefix_keys(prefix: str, tensors: Arrays) -> Arrays:
    return {f"{prefix}.{name}": np.asarray(tensor) for name, tensor in tensors.items()}


def _read_checkpoint_preparation(path: Path) -> tuple[Record, Arrays]:
    from ..checkpoints import read_checkpoint

    record = read_checkpoint(path, "brain")
    arrays = {name: record.pop(name).numpy() for name in ("thresholds", "scales", "pfl3_weights")}
    for name in ("adapter", "tuned_adapter"):
        arrays |= _prefix_keys(name, {key: t.numpy() for key, t in record.pop(name).items()})
    return record, arrays


def _load_preparation(path: Path, connectome: Connectome, device: str) -> PreparedBrain:
    return _assemble_preparation(path, *read_arrays(path, "brain"), connectome, device)


def _assemble_preparation(
    path: Path, record: Record, arrays: Arrays, connectome: Connectome, device: str
) -> PreparedBrain:
    brain = Brain(connectome, arrays["thresholds"], arrays["scales"], device=device)
    sides = connectome.interfaces.pfl3_side
    return PreparedBrain(
        path=path,
        digest=compute_sha256(record["gain"], record["offset"], *arrays.values()),
        checks=record["checks"],
        anatomical=brain,
        left_minus_right=LeftMinusRightReadout(sides, record["gain"], record["offset"]),
        adapter=MotorAdapter(MLP.from_state_dict(arrays, "tanh", "adapter.")),
        tuned=replace(brain, pfl3_weights=build_pfl3_weights(connectome, arrays["pfl3_weights"])),
        tuned_adapter=MotorAdapter(MLP.from_state_dict(arrays, "tanh", "tuned_adapter.")),
    )
