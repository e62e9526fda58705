"""Parameters of the neuron models, the transmitter names, and their command-line flags."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from ..errors import InputError

RATE_STEP_MS = 10.0  # Euler step of the rate model
MAX_TIME_CONSTANT_MS = 10_000.0
MAX_SYNAPTIC_WEIGHT_MV = 100.0

# The keys are the canonical names. Cells store a transmitter as its index in this table.
TRANSMITTER_ALIASES = {
    "unclear": ("",),
    "acetylcholine": ("ach", "cholinergic"),
    "gaba": ("gabaergic",),
    "glutamate": ("glu", "glut", "glutamatergic"),
    "histamine": ("ha", "his", "hist", "histaminergic"),
    "dopamine": ("da", "dop", "dopaminergic"),
    "octopamine": ("oa", "oct", "octopaminergic"),
    "serotonin": ("5-ht", "5ht", "ser", "serotonergic"),
    "tyramine": ("ta", "tyr", "tyraminergic"),
}
TRANSMITTER_NAMES = tuple(TRANSMITTER_ALIASES)
UNCLEAR_TRANSMITTER = TRANSMITTER_NAMES.index("unclear")
# All others are excitatory, so that every edge takes part. The graph digest depends on this.
INHIBITORY_TRANSMITTERS = ("gaba", "glutamate", "histamine")


class ParameterRecord(TypedDict):
    gain: float
    time_constant_ms: float
    synaptic_weight_mv: float
    signs: dict[str, int]


@dataclass(frozen=True)
class ModelParameters:
    """Parameters of the rate model and of the leaky integrate-and-fire (LIF) model.

    `gain` is each cell's total absolute input weight in the rate model. `time_constant_ms` is the
    membrane time constant of both models. `synaptic_weight_mv` is the LIF model's weight of one
    synapse (Shiu et al. 2024). `signs` overrides the sign of transmitters, by name, with -1, 0
    or 1. `all_excitatory` makes 1 the default sign, and permits a graph without transmitters.
    """

    gain: float = 0.5
    time_constant_ms: float = 20.0
    synaptic_weight_mv: float = 0.275
    signs: Mapping[str, int] = field(default_factory=dict)
    all_excitatory: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.gain < 1:
            raise InputError(
                f"gain={self.gain} is out of range; use a value above 0 and below 1, "
                "for which the rates of any graph converge"
            )
        if not RATE_STEP_MS <= self.time_constant_ms <= MAX_TIME_CONSTANT_MS:
            raise InputError(
                f"time constant {self.time_constant_ms} ms is out of range; "
                f"use {RATE_STEP_MS:g} to {MAX_TIME_CONSTANT_MS:,g} milliseconds"
            )
        if not 0 < self.synaptic_weight_mv <= MAX_SYNAPTIC_WEIGHT_MV:
            raise InputError(
                f"synaptic weight {self.synaptic_weight_mv} mV is out of range; "
                f"use a value above 0 and up to {MAX_SYNAPTIC_WEIGHT_MV:g} millivolts"
            )
        for name, sign in self.signs.items():
            if find_transmitter(name) is None:
                raise InputError(
                    f"sign for unknown transmitter {name!r}; use {', '.join(TRANSMITTER_NAMES)}"
                )
            if sign not in (-1, 0, 1):
                raise InputError(f"sign {sign!r} for {name} is out of range; use -1, 0 or 1")
        if len(set(map(find_transmitter, self.signs))) < len(self.signs):
            raise InputError(f"signs for {', '.join(self.signs)} repeat a transmitter; remove one")

    @property
    def transmitter_signs(self) -> list[int]:
        """The sign of each entry of `TRANSMITTER_NAMES`."""
        inhibitory_names = () if self.all_excitatory else INHIBITORY_TRANSMITTERS
        overrides = {find_transmitter(name): int(sign) for name, sign in self.signs.items()}
        return [
            overrides.get(index, -1 if name in inhibitory_names else 1)
            for index, name in enumerate(TRANSMITTER_NAMES)
        ]

    def to_record(self) -> ParameterRecord:
        """Return JSON values that are equal for equivalent parameters."""
        return {
            "gain": float(self.gain),
            "time_constant_ms": float(self.time_constant_ms),
            "synaptic_weight_mv": float(self.synaptic_weight_mv),
            "signs": dict(zip(TRANSMITTER_NAMES, self.transmitter_signs, strict=True)),
        }


def find_transmitter(name: str) -> int | None:
    """Return the index in `TRANSMITTER_NAMES` of a name or alias in any letter case."""
    for index, (canonical_name, aliases) in enumerate(TRANSMITTER_ALIASES.items()):
        if name.strip().lower() in (canonical_name, *aliases):
            return index
    return None


def add_parameter_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags that `read_parameter_flags` reads, and return their group."""
    group = parser.add_argument_group("neuron model parameters")
    group.add_argument(
        "--gain",
        type=float,
        help=f"each cell's total input weight in the rate model (default: {ModelParameters.gain})",
    )
    group.add_argument(
        "--time-constant",
        type=float,
        metavar="MS",
        help=f"membrane time constant (default: {ModelParameters.time_constant_ms:g})",
    )
    group.add_argument(
        "--sign",
        type=_parse_sign,
        action="extend",
        nargs="+",
        default=[],
        metavar="TRANSMITTER=SIGN",
        help="-1, 0 or 1 (default: -1 for GABA, glutamate and histamine, otherwise 1)",
    )
    group.add_argument(
        "--all-excitatory",
        action="store_true",
        help="make every cell excitatory; required for a graph without transmitters",
    )
    return group


def read_parameter_flags(args: argparse.Namespace) -> ModelParameters:
    """Return the parameters that the flags of `add_parameter_flags` select."""
    signs = dict(args.sign)
    if len(signs) < len(args.sign):
        raise InputError("--sign repeats a transmitter; pass each one once")
    values = {"gain": args.gain, "time_constant_ms": args.time_constant}
    overrides = {name: value for name, value in values.items() if value is not None}
    return ModelParameters(signs=signs, all_excitatory=args.all_excitatory, **overrides)


def _parse_sign(text: str) -> tuple[str, int]:
    name, _, sign = text.partition("=")
    if not name or sign not in ("-1", "0", "1", "+1"):
        raise argparse.ArgumentTypeError(f"{text!r} is not like glutamate=1, gaba=-1 or dopamine=0")
    return name, int(sign)
