"""Episodes as captioned GIFs, the metadata that ties each GIF to its record, and the gallery."""

import math
import multiprocessing
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm

from ..errors import InputError, MissingDependencyError
from ..plotting import save_gif
from ..reporting import escape_markdown
from ..storage import Record, compute_file_sha256, read_json, write_json, write_text
from .envs import is_mujoco, make_env
from .evaluation import (
    Episodes,
    PolicyFactory,
    Transition,
    collect_episodes,
    format_return,
    iterate_steps,
)
from .presets import HALF_CHEETAH, TABULAR_ENVS, is_minigrid
from .report import format_method, group_results
from .results import Result, load_policy_factory

GIF_FORMAT = "simulation GIF"
GRID_FRAME_MS = 200  # one step of a grid world
MAX_FRAME_RATE = 10  # frames per second, for real-time playback of other environments
MAX_EPISODE_FRAMES = 1_000
MAX_FRAME_SIZE = (360, 360)
CAPTION_PIXELS = 22
MIN_PARALLEL_GIFS = 8  # fewer GIFs take less time than starting the worker processes


class RenderingUnavailableError(MissingDependencyError):
    """The environment cannot render on this machine."""


class EpisodeRecorder:
    """Runs episodes in `env_id` and keeps a captioned frame of every `stride`-th step."""

    def __init__(self, env_id: str, encoder: str = "identity") -> None:
        self.env = make_rendering_env(env_id, encoder)
        self.frames: list[Image.Image] = []
        self.is_resized = env_id not in TABULAR_ENVS
        self.stride = 1
        self.frame_ms = GRID_FRAME_MS
        if not (env_id in TABULAR_ENVS or is_minigrid(env_id)):
            step_rate = self.env.metadata.get("render_fps", MAX_FRAME_RATE)
            # Software OpenGL is slow, so MuJoCo gets half the frames.
            frame_rate = MAX_FRAME_RATE / 2 if is_mujoco(env_id) else MAX_FRAME_RATE
            self.stride = math.ceil(step_rate / frame_rate)
            self.frame_ms = round(1_000 * self.stride / step_rate)

    def record_episodes(self, make_policy: PolicyFactory, seeds: Iterable[int]) -> Episodes:
        return collect_episodes((seed, self._record_episode(make_policy, seed)) for seed in seeds)

    def save(self, path: Path) -> None:
        self.close()
        save_gif(path, self.frames, self.frame_ms)

    def close(self) -> None:
        # Gymnasium leaves MuJoCo's OpenGL objects to the garbage collector, which would delete
        # those of whichever context is current by then, and turn a later GIF black.
        if renderer := getattr(self.env.unwrapped, "mujoco_renderer", None):
            renderer.viewer.con.free()
        self.env.close()

    def _record_episode(self, make_policy: PolicyFactory, seed: int) -> list[Transition]:
        images: list[Image.Image] = []
        step_count = 0

        def capture_frame() -> None:
            nonlocal step_count
            if step_count % self.stride == 0 and len(images) < MAX_EPISODE_FRAMES:
                pixels: Any = self.env.render()
                images.append(Image.fromarray(pixels))
                if self.is_resized:
                    images[-1].thumbnail(MAX_FRAME_SIZE)
            step_count += 1

        transitions = list(iterate_steps(self.env, make_policy, seed, capture_frame))
        for index, image in enumerate(images):
            step = index * self.stride
            total_reward = sum(transition.reward for transition in transitions[:step])
            caption = f"seed {seed}   step {step}   return {format_return(total_reward)}"
            frame = ImageOps.expand(image, (0, 0, 0, CAPTION_PIXELS))
            ImageDraw.Draw(frame).text((6, frame.height - 18), caption, "white", font_size=13)
            self.frames.append(frame)
        return transitions


def make_rendering_env(env_id: str, encoder: str) -> gym.Env:
    """Create an environment and render one frame, or raise `RenderingUnavailableError`."""
    if env_id not in (HALF_CHEETAH, *TABULAR_ENVS):
        with make_env(env_id, encoder) as env:
            if "rgb_array" not in env.metadata.get("render_modes", []):
                raise RenderingUnavailableError(f"{env_id} has no rgb_array render mode")
    env = make_env(env_id, encoder, render=True)
    if is_mujoco(env_id):
        configure_mujoco_rendering(env.unwrapped.model)  # type: ignore[attr-defined]
    env.reset()
    try:
        env.render()
    except Exception as error:  # each graphics library raises its own exception type
        if not is_mujoco(env_id):
            raise RenderingUnavailableError(f"{env_id} cannot render ({error})") from error
        sys.unraisablehook = lambda _: None  # the partly constructed viewer would print a traceback
        raise RenderingUnavailableError(
            f"MuJoCo cannot render ({error}); on Debian or Ubuntu install libegl1 libegl-mesa0 "
            "libgl1 libgl1-mesa-dri libopengl0, or set MUJOCO_GL to an installed back end"
        ) from error
    return env


def configure_mujoco_rendering(model: Any) -> None:
    """Change only the appearance. The size of a plane does not affect the physics."""
    model.mat_reflectance[:] = 0  # reflections and shadows are slow without a GPU
    model.light_castshadow[:] = 0
    with suppress(KeyError):  # only locomotion tasks have all three
        model.camera("track")
        model.mat("MatPlane").texrepeat[:] = 1
        model.geom("floor").size[:2] = 0  # infinite: a good actor soon passes the default edge


def get_gif_path(result: Result) -> Path:
    return result.store.output_directory / "gifs" / f"{result.unique_name}.gif"


def render_gif(result: Result) -> str | None:
    """Render the first test episode. Return the reason instead if rendering is unavailable."""
    try:
        recorder = EpisodeRecorder(result.record["env"], result.encoder)
    except MissingDependencyError as error:
        return str(error)
    seeds = result.record["test"]["seeds"][:1]
    episodes: Record = dict(recorder.record_episodes(load_policy_factory(result), seeds))
    path = get_gif_path(result)
    recorder.save(path)
    metadata = {
        "episode": {key: values[0] for key, values in episodes.items()},
        "gif_sha256": compute_file_sha256(path),
        "record_sha256": compute_file_sha256(result.record_path),
    }
    write_json(path.with_suffix(".json"), GIF_FORMAT, metadata)
    return None


def render_missing_gifs(results: list[Result]) -> tuple[list[Path], dict[str, str]]:
    """Render on all cores. Return the paths written, and why each skipped environment was."""
    pending = [result for result in results if not load_gif_metadata(result)]
    pending.sort(key=lambda result: not is_mujoco(result.record["env"]))  # the slowest first
    worker_count = min(os.process_cpu_count() or 1, len(pending))
    options: Record = {"desc": "rendering", "total": len(pending), "leave": False, "disable": None}
    if worker_count > 1 and len(pending) >= MIN_PARALLEL_GIFS:
        # Not fork: an OpenGL context does not survive it.
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as executor:
            reasons = list(tqdm(executor.map(render_gif, pending), **options))
    else:
        reasons = list(tqdm(map(render_gif, pending), **options))
    outcomes = list(zip(pending, reasons, strict=True))
    paths = [get_gif_path(result) for result, reason in outcomes if not reason]
    return paths, {result.record["env"]: reason for result, reason in outcomes if reason}


def load_gif_metadata(result: Result) -> Record | None:
    """Return the metadata of the GIF of `result`, or None if it is missing or out of date."""
    path = get_gif_path(result)
    try:
        metadata = read_json(path.with_suffix(".json"), GIF_FORMAT)
        hashes = compute_file_sha256(path), compute_file_sha256(result.record_path)
    except FileNotFoundError, InputError:
        return None
    return metadata if hashes == (metadata["gif_sha256"], metadata["record_sha256"]) else None


def format_caption(result: Result, metadata: Record) -> str:
    seed = result.record["seed"]
    episode = metadata["episode"]
    return (
        f"{'Baseline' if seed is None else f'Training seed {seed}'}: test seed {episode['seeds']}, "
        f"{episode['lengths']} steps, return {format_return(episode['returns'])}"
    )


def write_gallery(results: list[Result]) -> Path:
    """Write a Markdown page with the GIFs of `results` that exist, and return its path."""
    blocks = ["# Gallery", "The first test episode of each run and baseline, whatever its outcome."]
    for env_id, methods in group_results(results).items():
        for method, runs in methods.items():
            gifs = [(run, metadata) for run in runs if (metadata := load_gif_metadata(run))]
            if gifs:
                blocks.append("## " + escape_markdown(f"{env_id}: {format_method(method)}"))
            for run, metadata in gifs:
                caption = format_caption(run, metadata)
                blocks.append(f"![{caption}](gifs/{run.unique_name}.gif)")
                blocks.append(f"{caption}. SHA-256 `{metadata['gif_sha256']}`")
    path = results[0].store.output_directory / "simulation_gallery.md"
    write_text(path, "\n\n".join(blocks) + "\n")
    return path
