"""The floor plan of a map, the routes of a run, and the GIF of one episode."""

import math
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, StepPatch
from PIL import Image

from ..plotting import BLUE, DARK_GRAY, GREEN, ORANGE, PURPLE, save_figure, save_gif
from .connectome_tables import Interfaces
from .environment import ACTION_S, GOAL_RADIUS_M, wrap_angles
from .evaluation import EvaluationRun, format_summary, format_title
from .navmesh import NavMesh
from .observation import compute_log_depth
from .rollout import Frame

FLOOR_COLORMAP = LinearSegmentedColormap.from_list("floors", ["#c3bba9", "#f4f0e6"])  # low to high
WALL_COLOR = "#77705f"
MAX_GIF_FRAMES = 240  # a longer episode plays faster
CUE_LINE_M = 5.0


def draw_floor_plan(axes: Axes, mesh: NavMesh) -> None:
    """Draw the reachable floor, lighter where it is higher, and its walls."""
    areas, corners = mesh.triangles
    corners = corners[mesh.reachable[areas]]
    heights = corners[..., 2].mean(axis=1)
    order = np.argsort(heights)
    axes.add_collection(
        PolyCollection(
            list(corners[order, :, :2]),
            array=heights[order],
            cmap=FLOOR_COLORMAP,
            edgecolors="face",
            linewidths=0.8,
        )
    )
    edges, endpoints = mesh.walls
    walls = endpoints[mesh.reachable[mesh.corner_areas[edges]], :, :2]
    axes.add_collection(LineCollection(list(walls), colors=WALL_COLOR, linewidths=0.6))
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.03)
    axes.autoscale_view()


def write_route_plot(path: Path, mesh: NavMesh, run: EvaluationRun) -> None:
    figure = Figure(figsize=(8, 8.6), layout="constrained")
    axes = figure.subplots()
    draw_floor_plan(axes, mesh)
    successes = np.array([episode.success for episode in run.episodes])
    success_alpha = float(np.clip(4 / np.sqrt(len(successes)), 0.05, 0.9))
    for success, outcome, color, alpha in (
        (True, "reached", BLUE, success_alpha),
        (False, "failed", ORANGE, 1),
    ):
        routes = [episode.path[:, :2] for episode in run.episodes if episode.success == success]
        axes.add_collection(LineCollection(routes, colors=color, linewidths=1.1, alpha=alpha))
        x, y, _ = run.cases.goals.xyz[successes == success].T
        axes.scatter(x, y, 22, color, marker="x", zorder=4, label=f"goal {outcome} ({len(x):,})")
    x, y, _ = run.cases.positions.xyz.T
    axes.scatter(x, y, 7, DARK_GRAY, zorder=3, label="start")
    axes.set(xlabel="x (m)", ylabel="y (m)")
    axes.set_title(format_summary(run.record["summary"]), fontsize=8.5)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(format_title(run.record), parse_math=False, wrap=True)
    save_figure(figure, path)


def write_gif(
    path: Path, mesh: NavMesh, interfaces: Interfaces | None, frames: list[Frame], title: str
) -> None:
    """Animate the map, the depth image and, with `interfaces`, the rates of EPG, FC2 and PFL3."""
    renderer = FrameRenderer(mesh, interfaces, frames, title)
    last_index = len(frames) - 1
    indices = [*range(0, last_index, math.ceil(len(frames) / MAX_GIF_FRAMES)), last_index]
    save_gif(path, [renderer.render(index) for index in indices], round(1000 * ACTION_S))


class FrameRenderer:
    """Draws the static background once, and only the animated artists for each frame."""

    def __init__(
        self, mesh: NavMesh, interfaces: Interfaces | None, frames: list[Frame], title: str
    ) -> None:
        self._frames = frames
        self._poses = np.array([frame.pose for frame in frames])
        figure = Figure(figsize=(9.6, 5.4), dpi=90, layout="constrained")
        self._canvas = FigureCanvasAgg(figure)
        figure.suptitle(title, parse_math=False, wrap=True)
        panels = figure.subplot_mosaic(
            [["map", name] for name in ("depth", "epg", "fc2", "pfl3")],
            width_ratios=(3, 2),
            height_ratios=(4, 1, 1, 1),
        )
        for axes in panels.values():
            axes.set_axis_off()

        axes = panels["map"]
        draw_floor_plan(axes, mesh)
        self._goal = axes.add_patch(Circle((0, 0), GOAL_RADIUS_M, color=GREEN, alpha=0.7))
        (self._trail,) = axes.plot([], [], color=BLUE, linewidth=1.6)
        (self._cue,) = axes.plot([], [], color=GREEN, linewidth=2)
        (self._body,) = axes.plot([], [], color=DARK_GRAY, markersize=11)
        self._status = axes.text(0, 0, "", transform=axes.transAxes, family="monospace", size=9)
        self._lesion = axes.text(
            0, 1, "", transform=axes.transAxes, color=ORANGE, va="top", parse_math=False
        )
        self._depth = panels["depth"].imshow(
            frames[0].depth, "gray_r", vmin=0, vmax=1, interpolation="nearest"
        )
        panels["depth"].set_title("depth image (near is light)", size=9, loc="left")

        self._bars: list[tuple[np.ndarray, StepPatch]] = []  # indices into Frame.rates, artist
        if interfaces:
            fc2_start = len(interfaces.epg)
            pfl3_start = fc2_start + len(interfaces.fc2)
            # Preferred angles decrease from left to right, as they do across the depth image.
            epg = np.argsort(-wrap_angles(interfaces.epg_angles))
            fc2 = fc2_start + np.argsort(-wrap_angles(interfaces.fc2_angles))
            left = pfl3_start + np.flatnonzero(interfaces.pfl3_side > 0)
            right = pfl3_start + np.flatnonzero(interfaces.pfl3_side < 0)
            self._add_bars(panels["epg"], "EPG: heading", {BLUE: epg})
            self._add_bars(panels["fc2"], "FC2: cue", {GREEN: fc2})
            self._add_bars(panels["pfl3"], "PFL3: left, then right", {ORANGE: left, PURPLE: right})

        self._animated_artists: list[Artist] = [
            *(self._goal, self._trail, self._cue, self._body),
            *(self._status, self._lesion, self._depth),
            *(artist for _, artist in self._bars),
        ]
        for artist in self._animated_artists:
            artist.set_animated(True)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)

    def render(self, index: int) -> Image.Image:
        frame = self._frames[index]
        x, y, _, heading = frame.pose
        self._goal.set(center=frame.goal[:2])
        self._trail.set_data(*self._poses[: index + 1, :2].T)
        if frame.cue is None:
            self._cue.set_data([], [])
        else:
            self._cue.set_data(
                [x, x + CUE_LINE_M * np.cos(frame.cue)], [y, y + CUE_LINE_M * np.sin(frame.cue)]
            )
        self._body.set_data([x], [y])
        self._body.set_marker((3, 0, np.degrees(heading) - 90))
        commands = f"turn {frame.turn:+.1f} rad/s  speed {frame.speed:.1f} m/s"
        self._status.set_text(f"{frame.time_s:5.1f} s  {frame.ending or commands}")
        self._lesion.set_text(f"{', '.join(frame.silenced)} silenced" if frame.silenced else "")
        self._depth.set_data(compute_log_depth(frame.depth))
        for indices, artist in self._bars:
            artist.set_data(frame.rates[indices])
        self._canvas.restore_region(self._background)
        for animated_artist in self._animated_artists:
            self._canvas.figure.draw_artist(animated_artist)
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")

    def _add_bars(self, axes: Axes, title: str, groups: dict[str, np.ndarray]) -> None:
        """Add one bar for each cell. `groups` maps a color to indices into `Frame.rates`."""
        start = 0
        for color, indices in groups.items():
            edges = start + np.arange(len(indices) + 1)
            artist = axes.stairs(np.zeros(len(indices)), edges, fill=True, color=color)
            self._bars.append((indices, artist))
            start = edges[-1] + 1
        all_indices = np.concatenate(list(groups.values()))
        max_rate = max(frame.rates[all_indices].max() for frame in self._frames)
        axes.set(xlim=(0, start - 1), ylim=(0, max_rate or 1))
        axes.axhline(0, color=DARK_GRAY, linewidth=1)
        axes.set_title(title, size=9, loc="left", pad=2)
