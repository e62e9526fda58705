"""The speed of depth rendering, and the time of each stage of a whole action."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from ..storage import Record
from ..timing import time_interleaved
from .environment import ACTION_S
from .navmesh import NavMesh
from .renderer import DepthRenderer, build_scene_triangles, create_gl_context
from .rollout import Rollout
from .splits import sample_cases
from .versions import ExperimentContext

BATCH_SIZES = (1, 32, 100)  # the lab, PPO and a held-out run
VIEW_COUNT = 400
ACTIONS_PER_ROUND = 5


def benchmark_depth(mesh: NavMesh, rounds: int) -> Record:
    triangles = build_scene_triangles(mesh)
    cases = sample_cases(mesh, 0, VIEW_COUNT, spawn_every=VIEW_COUNT)
    renderers = {name: DepthRenderer(triangles, name) for name in ("numba", "moderngl")}

    def render_views(renderer: DepthRenderer, batch: int) -> list[np.ndarray]:
        spans = [slice(start, start + batch) for start in range(0, VIEW_COUNT, batch)]
        return [renderer.render(cases.positions.xyz[span], cases.headings[span]) for span in spans]

    rows = []
    for batch in BATCH_SIZES:
        tasks = {name: partial(render_views, renderers[name], batch) for name in renderers}
        seconds = time_interleaved(tasks, rounds)
        frame_rates = {f"{name}_per_s": VIEW_COUNT / seconds[name] for name in renderers}
        rows.append({"batch": batch, "ratio": seconds["moderngl"] / seconds["numba"]} | frame_rates)
    (actual,) = render_views(renderers["numba"], VIEW_COUNT)
    (reference,) = render_views(renderers["moderngl"], VIEW_COUNT)
    return {
        "map": mesh.fingerprint,
        "triangles": len(triangles),
        "gl_renderer": create_gl_context().info["GL_RENDERER"],
        "differing_pixels": float(1 - np.isclose(actual, reference, rtol=0.01).mean()),
        "rows": rows,
    }


def format_depth_summary(result: Record) -> str:
    lines = [
        f"{result['map']['name']}, {result['triangles']:,} triangles, against "
        f"{result['gl_renderer']}; {result['differing_pixels']:.3%} of pixels differ by over 1 %"
    ]
    lines += [
        f"batch {row['batch']:3}: Numba {row['numba_per_s']:8,.0f} frames per second, "
        f"moderngl {row['moderngl_per_s']:6,.0f}, ratio {row['ratio']:.1f}"
        for row in result["rows"]
    ]
    return "\n".join(lines)


def benchmark_loop(context: ExperimentContext, version: str, rounds: int) -> Record:
    rows = [_time_actions(context, version, batch, rounds) for batch in BATCH_SIZES]
    return {**context.fingerprint, "version": version, "rows": rows}


def format_loop_summary(result: Record) -> str:
    lines = [
        f"{result['version'].upper()} on {result['map']['name']} with {result['brain']['name']}"
    ]
    for row in result["rows"]:
        stages = ", ".join(f"{stage} {ms:.2f}" for stage, ms in row["stage_ms"].items())
        lines.append(
            f"batch {row['batch']:3}: {row['actions_per_s']:,.0f} actions per second "
            f"({row['actions_per_s'] * ACTION_S:,.1f} x real time), "
            f"{row['outside_kernel']:.1%} outside the kernel; ms: {stages}"
        )
    return "\n".join(lines)


def _time_actions(context: ExperimentContext, version: str, batch: int, rounds: int) -> Record:
    """Time the real `Rollout.act`, with a timer wrapped around each of its stages."""
    stage_seconds: dict[str, float] = defaultdict(float)

    def add_timer(stage: str, function: Callable[..., Any]) -> Any:
        def call_with_timer(*arguments: Any) -> Any:
            start_time = perf_counter()
            result = function(*arguments)
            stage_seconds[stage] += perf_counter() - start_time
            return result

        return call_with_timer

    world = copy(context.world)
    policy = context.build_policy(version)
    policy = replace(
        policy, cue=add_timer("cue", policy.cue), motor=add_timer("motor", policy.motor)
    )
    rollout = Rollout(world, policy, sample_cases(world.mesh, 0, batch))
    brain_state: Any = rollout.controller.brain_state
    for stage, instance, method_name in (
        ("depth", world, "observe"),
        ("kernel", brain_state.engine, "advance"),
        ("body", rollout.states, "move"),
        ("total", rollout, "act"),
    ):
        setattr(instance, method_name, add_timer(stage, getattr(instance, method_name)))
    samples = []
    for _ in range(rounds + 1):  # the first round compiles, and is not counted
        stage_seconds.clear()
        for _ in range(ACTIONS_PER_ROUND):
            rollout.act()
        other_seconds = stage_seconds.pop("total") - sum(stage_seconds.values())
        samples.append({**stage_seconds, "drive and readout": other_seconds})
    stage_ms = {
        stage: 1e3 * median(sample[stage] for sample in samples[1:]) / ACTIONS_PER_ROUND
        for stage in samples[0]
    }
    total_ms = sum(stage_ms.values())
    return {
        "batch": batch,
        "actions_per_s": 1e3 * batch / total_ms,
        "outside_kernel": 1 - stage_ms["kernel"] / total_ms,
        "stage_ms": stage_ms,
    }
