"""The versions V1 to V8 and their controls, assembled from weights and a prepared brain."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ..errors import InputError
from ..inference import MLP
from ..paths import ASSETS, CHECKPOINTS
from ..storage import Record
from ..weights import Weights, find_selected_weights
from .brain import Brain, NoBrain
from .calibration import PreparedBrain, load_or_prepare_brain, train_no_brain_adapter
from .connectome import Connectome, find_cells, load_connectome, rewire_connectome
from .connectome_parameters import ModelParameters
from .environment import World
from .navmesh import NavMesh, load_map
from .pathfinding import AreaRouter
from .policy import (
    ActorCue,
    AdapterCue,
    MotorAdapter,
    MotorReadout,
    Policy,
    compute_direct_bearing,
)
from .records import PolicyRecord
from .renderer import DEFAULT_RENDERER

POLICY_CONTROLS = ("open-depth", "silenced", "no-brain", "shuffled")
READOUTS = ("adapter", "anatomical")

_rewire_with_cache = lru_cache(maxsize=1)(rewire_connectome)  # each readout uses the same shuffle


@dataclass(frozen=True)
class VersionSpec:
    # "v1": anatomical weights and left minus right; "v2": anatomical weights and the motor
    # adapter; "v3": tuned weights and the motor adapter that was retrained for them.
    brain_stage: Literal["v1", "v2", "v3"]
    weights_name: str = ""  # empty if nothing is trained for a map
    model: str = ""  # the `model` in the record of those weights
    training_command: str = ""
    map_assisted: bool = False  # the cue follows the shortest path
    trained_through_brain: bool = False  # the weights belong to one brain as well as one map


VERSION_SPECS = {
    "v1": VersionSpec("v1"),
    "v2": VersionSpec("v2", "v2", "visual adapter", "develop_v2.py"),
    "v3": VersionSpec("v3", "v2", "visual adapter", "develop_v2.py"),
    "v4": VersionSpec("v3", map_assisted=True),
    "v5": VersionSpec(
        "v3",
        "v5",
        "v5 actor",
        "train_online_rl.py --version v5",
        map_assisted=True,
        trained_through_brain=True,
    ),
    "v6": VersionSpec("v3", "v6", "sensory adapter", "develop_v6.py"),
    "v7": VersionSpec("v3", "v7", "sensory adapter", "develop_v7.py"),
    "v8": VersionSpec("v1", "v8", "v8 actor", "train_online_rl.py", trained_through_brain=True),
}


def get_version_spec(version: str) -> VersionSpec:
    if version not in VERSION_SPECS:
        raise InputError(f"unknown version {version!r}; choose from {', '.join(VERSION_SPECS)}")
    return VERSION_SPECS[version]


def get_local_weights_path(mesh: NavMesh, name: str) -> Path:
    """Return the file of the local selection `name`. The geometry decides, not the map's name."""
    matches = sorted(CHECKPOINTS.glob(f"*-{mesh.digest[:8]}-{name}.pt"))
    return matches[0] if matches else CHECKPOINTS / f"{mesh.slug}-{name}.pt"


def get_bundled_weights_path(mesh: NavMesh, name: str) -> Path:
    matches = sorted((ASSETS / "weights").glob(f"*-{mesh.digest[:8]}"))
    return (matches[0] if matches else ASSETS / "weights" / mesh.slug) / f"{name}.npz"


def find_weights(mesh: NavMesh, name: str) -> Path | None:
    """Return the local selection `name` for `mesh`, or else the bundled one."""
    return find_selected_weights(
        get_local_weights_path(mesh, name), get_bundled_weights_path(mesh, name)
    )


def check_training_map(weights: Weights, map_fingerprint: Record, advice: str) -> None:
    """Raise `InputError`, ending with `advice`, if `weights` were trained on another map."""
    training_map = weights.record["map"]
    if training_map["digest"] != map_fingerprint["digest"]:
        raise InputError(
            f"{weights.path} was trained on {training_map['name']} ({training_map['digest'][:8]}), "
            f"not {map_fingerprint['name']} ({map_fingerprint['digest'][:8]}); {advice}"
        )


def is_same_brain(first: Record, second: Record) -> bool:
    """Compare the graphs and parameters of two fingerprints. Older ones omit default parameters."""
    defaults = ModelParameters().to_record()
    is_same_graph = first["digest"] == second["digest"]
    return is_same_graph and first.get("parameters", defaults) == second.get("parameters", defaults)


@dataclass(frozen=True)
class ExperimentContext:
    """A map and a brain, for which policies are built."""

    world: World
    connectome: Connectome
    device: str = "cpu"  # of the brain; networks run on the CPU outside training
    flags: str = ""  # that select this map and brain, to repeat in a suggested command

    @classmethod
    def load(
        cls,
        map: str | Path | NavMesh | None = None,
        connectome: str | Path | Connectome | None = None,
        device: str = "cpu",
        renderer: str = DEFAULT_RENDERER,
        parameters: ModelParameters | None = None,
    ) -> ExperimentContext:
        """None selects the Dust2 replica or the model circuit. `parameters` apply to a path."""
        if device != "cpu":
            from ..devices import require_device

            require_device(device)
        flags = _format_flags(map, connectome, parameters or ModelParameters())
        world = World(map if isinstance(map, NavMesh) else load_map(map), renderer)
        if not isinstance(connectome, Connectome):
            connectome = load_connectome(connectome, parameters)
        elif parameters:
            raise InputError("pass `parameters` to load_connectome, or `connectome` as a path")
        _ = connectome.interfaces  # raises now, not after training, if steering cells are missing
        return cls(world, connectome, device, flags)

    @property
    def fingerprint(self) -> Record:
        return {"map": self.world.mesh.fingerprint, "brain": self.connectome.fingerprint}

    def get_weights_name(self, version: str) -> str:
        """Return the name under which weights trained in this context are selected."""
        spec = get_version_spec(version)
        if spec.trained_through_brain:
            return f"{spec.weights_name}-{self.connectome.dynamics_digest[:8]}"
        return spec.weights_name

    def has_weights(self, version: str) -> bool:
        """Return whether `version` needs no weights or has selected ones."""
        return not get_version_spec(version).model or bool(self._find_weights(version))

    def load_weights(
        self, version: str, checkpoint: str | Path | None = None, transfer: bool = False
    ) -> Weights | None:
        """Load `checkpoint`, or else the selected weights. Return None for V1 and V4.

        Weights from another map or brain raise `InputError` unless `transfer` is true.
        """
        spec = get_version_spec(version)
        mesh = self.world.mesh
        if transfer and not checkpoint:
            raise InputError("--transfer needs --checkpoint FILE, the weights to transfer")
        if not spec.model:
            if checkpoint:
                raise InputError(f"{version} has no trained weights; remove --checkpoint")
            return None
        path = checkpoint or self._find_weights(version)
        if path is None:
            brain = f" with {self.connectome.label}" if spec.trained_through_brain else ""
            raise InputError(
                f"no {version} weights for {mesh.name}{brain}; train them with: "
                f"python scripts/{spec.training_command}{self.flags}"
            )
        weights = Weights.load(path, spec.model)
        if not transfer:
            advice = "pass that {}, or use run_online.py --transfer"
            check_training_map(weights, mesh.fingerprint, advice.format("map with --map"))
            training_brain = weights.record.get("brain")
            if training_brain and training_brain["digest"] != self.connectome.digest:
                raise InputError(
                    f"{path} was trained through {training_brain['name']}, not "
                    f"{self.connectome.label}; {advice.format('brain with --connectome')}"
                )
        return weights

    def build_policy(
        self,
        version: str,
        weights: Weights | None = None,
        control: str | None = None,
        shuffle_seed: int = 1,
        silence: Sequence[str] = (),
        readout: str | None = None,
    ) -> Policy:
        """Assemble a policy, and prepare the brain if this is its first use.

        `weights` default to the selected ones, and `control` is one of POLICY_CONTROLS. `silence`
        holds cell selectors. `readout="anatomical"` replaces the brain stage with V1's.
        """
        spec = get_version_spec(version)
        _check_options(version, control, silence, readout)
        if readout == "anatomical":
            spec = replace(spec, brain_stage="v1")
        weights = weights or self.load_weights(version)
        for selector in silence:  # raises before the slow preparation
            find_cells(self.connectome, selector)
        if control == "shuffled":  # a failed check is this control's result, not an error
            shuffled = _rewire_with_cache(self.connectome, shuffle_seed)
            prepared = load_or_prepare_brain(shuffled, self.device)
        else:
            prepared = load_or_prepare_brain(self.connectome, self.device).require_steering()

        policy = self._build_untrained_policy(spec, prepared)
        if weights:
            policy = _add_networks(policy, weights)
        assert isinstance(policy.brain, Brain)
        brain = replace(policy.brain, silenced=tuple(silence), connected=control != "silenced")
        policy = replace(policy, brain=brain, open_depth=control == "open-depth")
        record: PolicyRecord = {
            "version": version,
            "map_assisted": spec.map_assisted,
            "readout": "anatomical" if spec.brain_stage == "v1" else "adapter",
            "control": control,
            "silenced_types": list(silence),
            "map": self.world.mesh.fingerprint,
            "renderer": self.world.renderer.backend,
            "device": self.device,
            "brain": brain.connectome.fingerprint,
            "preparation": prepared.digest,
            "brain_checks": {**prepared.checks, "failure": prepared.failure},
            "weights": weights.digest if weights else None,
            "transfer": self._describe_transfer(weights) if weights else None,
        }
        if control == "no-brain":
            adapter, checks = train_no_brain_adapter(1 if spec.brain_stage == "v2" else 2)
            policy = replace(policy, brain=NoBrain(), motor=MotorReadout(adapter))
            record |= {"brain": None, "preparation": None, "brain_checks": checks}
        record["parameters"] = _count_parameters(policy)
        return replace(policy, record=record)

    def build_base_policy(self, version: str, prepared: PreparedBrain) -> Policy:
        """Return `version` without the networks that are trained for a map."""
        return self._build_untrained_policy(get_version_spec(version), prepared)

    def _build_untrained_policy(self, spec: VersionSpec, prepared: PreparedBrain) -> Policy:
        cue = (
            AreaRouter(self.world.mesh).compute_cues
            if spec.map_assisted
            else compute_direct_bearing
        )
        if spec.brain_stage == "v1":
            return Policy(cue, prepared.anatomical, MotorReadout(prepared.left_minus_right))
        if spec.brain_stage == "v2":
            return Policy(cue, prepared.anatomical, MotorReadout(prepared.adapter))
        return Policy(cue, prepared.tuned, MotorReadout(prepared.tuned_adapter))

    def _find_weights(self, version: str) -> Path | None:
        """With no weights for these rate parameters, fall back to those for the default ones."""
        mesh = self.world.mesh
        default_name = f"{get_version_spec(version).weights_name}-{self.connectome.digest[:8]}"
        return find_weights(mesh, self.get_weights_name(version)) or find_weights(
            mesh, default_name
        )

    def _describe_transfer(self, weights: Weights) -> Record | None:
        """Return the training map and brain of `weights`, each only if it is not this one."""
        transfer = {}
        if weights.record["map"]["digest"] != self.world.mesh.digest:
            transfer["map"] = weights.record["map"]
        training_brain = weights.record.get("brain")
        if training_brain and not is_same_brain(training_brain, self.connectome.fingerprint):
            transfer["brain"] = training_brain
        return transfer or None


def _format_flags(map: object, connectome: object, parameters: ModelParameters) -> str:
    """Return the flags that select these paths and parameters, each after a space."""
    arguments = []
    for flag, source in (("--map", map), ("--connectome", connectome)):
        if isinstance(source, str | Path):
            arguments += [flag, str(source)]
    if parameters.gain != ModelParameters.gain:
        arguments += ["--gain", str(parameters.gain)]
    if parameters.time_constant_ms != ModelParameters.time_constant_ms:
        arguments += ["--time-constant", str(parameters.time_constant_ms)]
    for transmitter, sign in parameters.signs.items():
        arguments += ["--sign", f"{transmitter}={sign}"]
    if parameters.all_excitatory:
        arguments.append("--all-excitatory")
    return "".join(f" {shlex.quote(argument)}" for argument in arguments)


def _check_options(
    version: str, control: str | None, silence: Sequence[str], readout: str | None
) -> None:
    spec = VERSION_SPECS[version]
    if control not in (None, *POLICY_CONTROLS):
        raise InputError(f"unknown control {control!r}; choose from {', '.join(POLICY_CONTROLS)}")
    if readout not in (None, *READOUTS):
        raise InputError(f"unknown readout {readout!r}; choose from {', '.join(READOUTS)}")
    if readout == "adapter" and spec.brain_stage == "v1":
        raise InputError(f"{version} has no motor adapter; remove --readout")
    if spec.trained_through_brain and (readout == "anatomical" or control == "shuffled"):
        option = "--control shuffled" if control == "shuffled" else "--readout anatomical"
        raise InputError(f"{option} would need {version} to be trained again; use --version v7")
    if control == "no-brain":
        if spec.trained_through_brain or spec.brain_stage == "v1":
            raise InputError(f"--control no-brain cannot retrain {version}; use --version v7")
        if silence or readout == "anatomical":
            raise InputError("--control no-brain has no cells; remove --silence and --readout")


def _add_networks(policy: Policy, weights: Weights) -> Policy:
    settings = weights.record["settings"]
    model = weights.record["model"]
    if model in ("sensory adapter", "visual adapter"):
        network = MLP.from_state_dict(weights.tensors, "silu")
        cue = AdapterCue(network, settings["frame"], view_only=model == "visual adapter")
        return replace(policy, cue=cue)
    if model == "v8 actor":
        network = MLP.from_state_dict(weights.tensors, "tanh", "sensory.")
        policy = replace(policy, cue=ActorCue(network, settings["squashed"]))
    actor = MLP.from_state_dict(weights.tensors, "tanh", "motor.")
    return replace(policy, motor=MotorReadout(policy.motor.base, actor))


def _count_parameters(policy: Policy) -> dict[str, int]:
    """Count the weights and biases that take part in an action, by component."""
    counts = dict.fromkeys(("brain", "sensory", "motor_adapter", "motor_actor"), 0)
    if isinstance(policy.brain, Brain):
        counts["brain"] = policy.brain.connectome.edge_count
    if isinstance(policy.cue, AdapterCue | ActorCue):
        counts["sensory"] = policy.cue.network.parameter_count
    if isinstance(policy.motor.base, MotorAdapter):
        counts["motor_adapter"] = policy.motor.base.network.parameter_count
    if policy.motor.actor:
        counts["motor_actor"] = policy.motor.actor.parameter_count
    return counts | {"total": sum(counts.values())}
