"""Schemas of the fly's stored results. Stored files use these keys, so never rename one."""

from typing import NotRequired, TypedDict

from ..storage import Record


class BrainChecks(TypedDict, total=False):
    """Measurements on the whole graph, with probes that were not used for fitting."""

    silent_share: float  # fraction of probes at which all of PFL3 is silent
    correlation: float  # of left minus right PFL3 activity with sin(cue - heading)
    v2_error_deg: float  # mean absolute error of each motor adapter
    v3_error_deg: float
    error_deg: float  # the same for the no-brain control, which has no other check
    subcircuit_error: float  # mean absolute difference in activity, relative to the mean activity
    retina_effect: float  # largest change of a PFL3 rate when the image is removed
    pfl3_std: float  # standard deviation of PFL3 rates over probes, for comparison
    failure: str | None  # why the brain cannot steer


class PolicyRecord(TypedDict, total=False):
    version: str
    map_assisted: bool
    readout: str
    control: str | None
    silenced_types: list[str]  # cell selectors
    map: Record
    renderer: str
    device: str
    brain: Record | None
    preparation: str | None  # digest of the brain's preparation
    brain_checks: BrainChecks
    weights: str | None  # digest
    transfer: Record | None  # the training map or brain, where it differs from this run's
    parameters: dict[str, int]  # weights and biases in each component


class Summary(TypedDict):
    cases: int
    successes: int
    interval_95: list[float]
    mean_success_s: float | None
    capped_mean_s: float  # a failure counts as the time limit
    spl: NotRequired[float]
    original_successes: NotRequired[int]  # changed-target control only


class EpisodeRecord(TypedDict):
    goal: list[float]
    success: bool
    duration_s: float
    walked_m: float
    shortest_m: float
    spl: float
    original_goal: NotRequired[list[float]]  # changed-target control only
    original_success: NotRequired[bool]


class RunRecord(PolicyRecord):
    """run-TAG.json, which also has the provenance and each episode's `path`."""

    split: Record
    summary: Summary
    episodes: list[EpisodeRecord]


class Estimate(TypedDict):
    mean: float
    interval_95: list[float]


class PairedDifferences(TypedDict):
    against: str  # the name of the baseline row
    success: Estimate
    duration_s: Estimate


class FreshResult(TypedDict):
    split: Record
    summary: Summary
    failures: list[int]  # case indices


class EvidenceRow(PolicyRecord):
    split: Record
    summary: Summary
    failures: list[int]
    outcomes: dict[str, list]  # a list in case order for each scalar key of EpisodeRecord
    provenance: NotRequired[Record]  # the command and the code digest (`runtime`) of this row
    paired: NotRequired[PairedDifferences]
    fresh: NotRequired[FreshResult]


class Evidence(TypedDict):
    """evidence-TAG.json, which also has the provenance of the last command that wrote it."""

    map: Record
    brain: Record
    split: Record
    runtime: str  # digest of the code
    rows: dict[str, EvidenceRow]
    untrained: list[str]  # names of the rows that were omitted for lack of weights
    training: dict[str, Record]  # by row name: the record of its weights
