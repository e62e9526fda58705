"""The rate engine on recorded walks beside torch and SciPy, and its error against float64."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import NamedTuple, TypedDict

import numba
import numpy as np
import torch
from scipy.sparse import csr_array
from tqdm import tqdm, trange

from ..simd import allocate_aligned_zeros
from ..storage import Record, compute_sha256
from ..timing import time_interleaved
from .brain import LAMINA_DRIVE, NEURAL_STEPS, encode_drive, get_input_cells
from .connectome import Connectome, load_connectome
from .engine import Engine, make_engine
from .engine_torch import convert_to_sparse_tensor
from .environment import World
from .navmesh import NavMesh
from .rollout import Rollout
from .splits import load_split
from .versions import ExperimentContext

BATCH_SIZES = (1, 32, 100)  # the lab, PPO and a held-out run
SINGLE_CASE_WALK_COUNT = 8  # at batch 1, so that no one walk decides the result
MAX_TURN_RADIANS = 0.28  # in one closed-loop action, when only one side of PFL3 is active
WORST_CASE_GAIN = 0.95
WORST_CASE_STEPS = 30
MIN_THREADED_SCIPY_EDGES = 100_000  # threads would only slow a smaller product


class BatchTiming(TypedDict):
    """Milliseconds for one neural step of the whole batch."""

    batch: int
    ours_ms: float
    worst_case_ms: float
    torch_ms: float
    scipy_ms: float
    speedup: float


class EngineBenchmark(TypedDict):
    brain: Record
    map: Record
    device: str
    threads: int
    rounds: int
    checked_steps: int
    max_error: float  # over all cells, as a fraction of the largest rate
    pfl3_error: float  # as a fraction of PFL3's range
    rows: list[BatchTiming]


class RecordedAction(NamedTuple):
    case_indices: np.ndarray  # of the walks that are still running
    drive: np.ndarray  # (len(case_indices), inputs)


def sample_edges(connectome: Connectome, fraction: float) -> Connectome:
    """Keep a random `fraction` of the edges, to measure how the cost grows with them."""
    counts = connectome.synapse_counts.copy()
    counts.data[np.random.default_rng(0).random(counts.nnz) >= fraction] = 0
    counts.eliminate_zeros()
    return replace(
        connectome,
        label=f"{connectome.label}, {fraction:.0%} of its edges",
        digest=compute_sha256(connectome.digest, fraction),
        synapse_counts=counts,
    )


def make_scipy_product(weights: csr_array, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """SciPy has no threads of its own, but releases the GIL, so each thread takes some rows."""
    if threads == 1 or weights.nnz < MIN_THREADED_SCIPY_EDGES:
        return lambda rates: weights @ rates
    bounds = np.searchsorted(weights.indptr, weights.nnz * np.arange(1, threads) // threads)
    parts = [weights[start:stop] for start, stop in pairwise([0, *bounds, weights.shape[0]])]
    pool = ThreadPoolExecutor(threads)
    return lambda rates: np.concatenate(list(pool.map(lambda part: part @ rates, parts)))


def record_walks(mesh: NavMesh, connectome: Connectome) -> list[RecordedAction]:
    """Walk the held-out cases with the model circuit, and encode each action for `connectome`."""
    context = ExperimentContext(World(mesh), load_connectome())
    policy = context.build_policy("v7" if context.has_weights("v7") else "v4")
    rollout = Rollout(context.world, policy, load_split(mesh, "held-out").cases)
    actions = []
    while len(rollout.case_indices):
        observation, action = rollout.act()
        drive = encode_drive(
            connectome.interfaces, observation.depth, observation.headings, action.cues
        )
        actions.append(RecordedAction(rollout.case_indices, drive))
        rollout.remove_finished_episodes()
    return actions


class RateModel:
    """A connectome with a walk's inputs and bias, and with thresholds at PFL3's median input."""

    def __init__(self, connectome: Connectome, device: str) -> None:
        self.connectome = connectome
        self.device = device
        self.cells = connectome.interfaces
        self.inputs = get_input_cells(self.cells)
        self.bias = np.zeros(connectome.cell_count, np.float32)
        self.bias[self.cells.lamina] = LAMINA_DRIVE

        # Thresholds leave PFL3 with small rates, which are the hard case for precision.
        engine = self.create_engine(8)
        headings = np.linspace(0, 2 * np.pi, engine.batch, endpoint=False)
        engine.advance(self.compute_drive(headings, 0), 2 * NEURAL_STEPS)
        rates = engine.rates(np.arange(connectome.cell_count))
        pfl3_inputs = connectome.build_weight_matrix(self.cells.pfl3) @ rates.T
        self.bias[self.cells.pfl3] = -np.median(pfl3_inputs, axis=1)

    def create_engine(self, batch: int) -> Engine:
        engine = make_engine(self.connectome, inputs=self.inputs, batch=batch, device=self.device)
        engine.set_bias(self.bias)
        return engine

    def compute_drive(self, headings: np.ndarray, action: int) -> np.ndarray:
        """The closed loop's drive: a rotating cue, and a random image for each action."""
        image = np.random.default_rng(action).random(len(self.cells.retina))
        cue_and_image = np.concatenate([np.cos(self.cells.fc2_angles - 0.1 * action), image])
        heading_drive = np.cos(self.cells.epg_angles - headings[:, None])
        drives = [heading_drive, np.tile(cue_and_image, (len(headings), 1))]
        return np.hstack(drives, dtype=np.float32).clip(0)

    def compute_turns(self, pfl3_rates: np.ndarray) -> np.ndarray:
        difference = pfl3_rates @ self.cells.pfl3_side
        return MAX_TURN_RADIANS * difference / (pfl3_rates.sum(axis=-1) + 0.01)

    def compute_reference_rates(self, action_count: int, threads: int) -> np.ndarray:
        """Return (action_count, cells) float64 rates of a closed loop that starts at heading 0."""
        multiply = make_scipy_product(self.connectome.build_weight_matrix(), threads)
        rates = np.zeros(len(self.bias))
        heading = np.zeros(1)
        history = []
        for action in trange(action_count, desc="float64", delay=2, leave=False, disable=None):
            external = self.bias.astype(np.float64)
            external[self.inputs] += self.compute_drive(heading, action)[0]
            for _ in range(NEURAL_STEPS):
                targets = np.maximum(multiply(rates) + external, 0)
                rates = rates + self.connectome.relaxation * (targets - rates)
            heading += self.compute_turns(rates[self.cells.pfl3])
            history.append(rates)
        return np.array(history)

    def measure_errors(self, reference: np.ndarray) -> tuple[float, float]:
        """Run that closed loop on the engine's own rates. Return `max_error` and `pfl3_error`."""
        engine = self.create_engine(1)
        heading = np.zeros(1)
        errors = np.zeros(len(self.bias))
        for action, expected in enumerate(reference):
            engine.advance(self.compute_drive(heading, action), NEURAL_STEPS)
            (rates,) = engine.rates(np.arange(len(self.bias)))
            heading += self.compute_turns(rates[self.cells.pfl3])
            errors = np.maximum(errors, np.abs(rates - expected))
        pfl3_range = np.ptp(reference[:, self.cells.pfl3]) or 1.0
        return errors.max() / reference.max(), errors[self.cells.pfl3].max() / pfl3_range


def replay_walks(
    model: RateModel, actions: list[RecordedAction], batch: int
) -> Iterator[tuple[float, int]]:
    """Replay whole walks from zero rates. Yield each action's seconds and number of cases."""
    walk_count = SINGLE_CASE_WALK_COUNT if batch == 1 else batch
    for first_case in range(0, walk_count, batch):
        engine = model.create_engine(batch)
        cases = np.arange(first_case, first_case + batch)
        for action in actions:
            is_running = np.isin(cases, action.case_indices)
            cases = cases[is_running]
            if not len(cases):
                break
            drive = action.drive[np.searchsorted(action.case_indices, cases)]
            start_time = perf_counter()
            if not is_running.all():
                engine.keep(is_running)
            engine.advance(drive, NEURAL_STEPS)
            engine.rates(model.cells.pfl3)  # waits for a GPU
            yield perf_counter() - start_time, len(cases)


def time_worst_case(model: RateModel, batch: int) -> float:
    """Return the mean seconds of a step from zero rates, with a new random image at every step."""
    engine = model.create_engine(batch)
    drive = model.compute_drive(np.arange(batch, dtype=float), 0)
    engine.advance(drive, 4)  # compiles the dense kernels
    engine.reset(np.ones(batch, bool))
    images = drive[:, drive.shape[1] - len(model.cells.retina) :]
    rng = np.random.default_rng(0)
    seconds = 0.0
    for _ in range(WORST_CASE_STEPS):
        images[:] = rng.random(images.shape, np.float32)
        start_time = perf_counter()
        engine.advance(drive, 1)
        engine.rates(model.cells.pfl3)
        seconds += perf_counter() - start_time
    return seconds / WORST_CASE_STEPS


class Baselines:
    """The libraries' sparse products alone, without the rest of a step."""

    def __init__(self, connectome: Connectome, device: str, threads: int) -> None:
        weights = connectome.build_weight_matrix().astype(np.float32)
        self._multiply_with_scipy = make_scipy_product(weights, threads)
        self._tensor = convert_to_sparse_tensor(weights, device)

    def time_products(self, batch: int) -> dict[str, float]:
        """Return each library's seconds for one product, with a warm cache."""
        # NumPy asks for huge pages, as for the engine. Both libraries are faster on a 1-D vector.
        rates = allocate_aligned_zeros((self._tensor.shape[0], batch), np.float32)
        np.random.default_rng(0).random(dtype=np.float32, out=rates)
        cpu_rates = torch.from_numpy(rates).squeeze(1)
        device_rates = cpu_rates.to(self._tensor.device)
        # Several products at once, so that short ones do not each wait for a GPU.
        repeats = NEURAL_STEPS if self._tensor.is_cuda else 1

        def multiply_with_torch() -> None:
            for _ in range(repeats):
                product = self._tensor @ device_rates
            product[0].cpu()

        seconds = time_interleaved(
            {"scipy": lambda: self._multiply_with_scipy(cpu_rates.numpy())}, 1
        )
        seconds["torch"] = time_interleaved({"torch": multiply_with_torch}, 3)["torch"] / repeats
        return seconds


def time_batch(
    model: RateModel, actions: list[RecordedAction], baselines: Baselines, batch: int, rounds: int
) -> tuple[float, dict[str, float]]:
    """Return the seconds of a step of `batch` cases, for the engine and for each baseline.

    The baselines are timed `rounds` times during the replay, so that drift affects both alike.
    """
    next(replay_walks(model, actions, batch))  # compiles
    walk_count = SINGLE_CASE_WALK_COUNT if batch == 1 else batch
    total_count = sum(int((action.case_indices < walk_count).sum()) for action in actions)
    engine_seconds = 0.0
    samples: list[dict[str, float]] = []
    replayed_count = 0
    with tqdm(desc=f"batch {batch}", total=total_count, delay=2, leave=False, disable=None) as bar:
        for seconds, case_count in replay_walks(model, actions, batch):
            engine_seconds += seconds
            replayed_count += case_count
            bar.update(case_count)
            while len(samples) < rounds * replayed_count / total_count - 0.5:
                samples.append(baselines.time_products(batch))
    baseline_seconds = {name: median(sample[name] for sample in samples) for name in samples[0]}
    return batch * engine_seconds / (total_count * NEURAL_STEPS), baseline_seconds


def benchmark_engine(
    connectome: Connectome, mesh: NavMesh, device: str, rounds: int, checked_actions: int
) -> EngineBenchmark:
    """Run everything on Numba's number of threads."""
    threads = numba.get_num_threads()
    torch.set_num_threads(threads)
    model = RateModel(connectome, device)
    max_error, pfl3_error = model.measure_errors(
        model.compute_reference_rates(checked_actions, threads)
    )
    worst_case_model = RateModel(connectome.with_parameters(gain=WORST_CASE_GAIN), device)
    worst_case_seconds = {batch: time_worst_case(worst_case_model, batch) for batch in BATCH_SIZES}
    actions = record_walks(mesh, connectome)
    baselines = Baselines(connectome, device, threads)
    rows = []
    for batch in BATCH_SIZES:
        seconds, baseline_seconds = time_batch(model, actions, baselines, batch, rounds)
        timing = BatchTiming(
            batch=batch,
            ours_ms=1e3 * seconds,
            worst_case_ms=1e3 * worst_case_seconds[batch],
            torch_ms=1e3 * baseline_seconds["torch"],
            scipy_ms=1e3 * baseline_seconds["scipy"],
            speedup=min(baseline_seconds.values()) / seconds,
        )
        rows.append(timing)
    return EngineBenchmark(
        brain=connectome.fingerprint,
        map=mesh.fingerprint,
        device=device,
        threads=threads,
        rounds=rounds,
        checked_steps=checked_actions * NEURAL_STEPS,
        max_error=max_error,
        pfl3_error=pfl3_error,
        rows=rows,
    )


def format_engine_summary(result: EngineBenchmark) -> str:
    lines = [
        f"{result['brain']['name']}: {result['brain']['edges']:,} edges, {result['device']}, "
        f"threads: {result['threads']}",
        f"over {result['checked_steps']:,} closed-loop steps, the error is "
        f"{result['max_error']:.2e} of the largest rate "
        f"and {result['pfl3_error']:.3%} of PFL3's range",
        f"ms per neural step, replaying held-out walks on {result['map']['name']} from zero rates:",
        "batch    engine     torch     SciPy   speedup  worst case",
    ]
    row_format = (
        "{batch:5} {ours_ms:9.4g} {torch_ms:9.4g} {scipy_ms:9.4g} {speedup:8.1f}x "
        "{worst_case_ms:11.4g}"
    )
    return "\n".join(lines + [row_format.format(**row) for row in result["rows"]])
