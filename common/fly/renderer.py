"""Depth images of a mesh: the scene's triangles, and `DepthRenderer` with its two back ends."""

import sys
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

from ..dependencies import preload_triton
from ..errors import InputError, MissingDependencyError
from .navmesh import NavMesh, snap_to_floor
from .observation import EYE_HEIGHT_M, FAR_M, FOCAL_PIXELS, IMAGE_HEIGHT, IMAGE_WIDTH, NEAR_M
from .rasterizer import NumbaRasterizer

if TYPE_CHECKING:
    import moderngl

RENDERER_BACKENDS = ("numba", "moderngl")
DEFAULT_RENDERER = "numba"  # never chosen by timing, because the back ends' pixels differ slightly

WALL_OFFSET_M = 0.4  # the mesh bounds the agent's center, so real walls stand this far outside it
WALL_HEIGHT_M = 4.0
MIN_CEILING_HEIGHT_M = 1.8  # a lower floor above a wall is a ledge, and does not shorten the wall
WALL_JOIN_DISTANCE_M = 0.05

OPENGL_INSTALL_HINT = (
    "update the graphics driver; on Debian install libegl-dev libgl-dev libgl1-mesa-dri"
)
SOFTWARE_DRIVERS = (
    "llvmpipe",
    "softpipe",
    "swiftshader",
    "software",
    "gdi generic",
    "basic render",
)

# y is flipped, because OpenGL reads back the bottom row first.
VERTEX_SHADER = f"""
#version 330
uniform vec3 eye;
uniform vec2 forward;
in vec3 vertex;
out float depth;
void main() {{
    vec3 offset = vertex - eye;
    float right = offset.x * forward.y - offset.y * forward.x;
    depth = dot(offset.xy, forward);
    vec2 image = vec2(right, -offset.z) * {2 * FOCAL_PIXELS} / vec2({IMAGE_WIDTH}, {IMAGE_HEIGHT});
    gl_Position = vec4(image, depth - {2 * NEAR_M}, depth);
}}
"""
FRAGMENT_SHADER = f"""
#version 330
in float depth;
out float color;
void main() {{
    color = depth;
    gl_FragDepth = depth / {FAR_M};  // linear, as the near plane is too close for the usual buffer
}}
"""


class OpenGLUnavailableError(MissingDependencyError):
    """No OpenGL 3.3 context can be created."""


class DepthRenderer:
    """Renders (triangles, 3 vertices, xyz) with `backend`, one of `RENDERER_BACKENDS`."""

    def __init__(self, triangles: np.ndarray, backend: str = DEFAULT_RENDERER) -> None:
        self.backend = backend
        self._rasterizer: NumbaRasterizer | GlRasterizer
        if backend == "numba":
            self._rasterizer = NumbaRasterizer(triangles)
        elif backend == "moderngl":
            try:
                self._rasterizer = GlRasterizer(triangles, create_gl_context())
            except OpenGLUnavailableError as error:
                raise OpenGLUnavailableError(
                    f"OpenGL is not available ({error}); "
                    f"use the numba renderer, or {OPENGL_INSTALL_HINT}"
                ) from error
        else:
            raise InputError(f"unknown renderer {backend!r}; use {' or '.join(RENDERER_BACKENDS)}")

    def render(self, positions: np.ndarray, headings: np.ndarray) -> np.ndarray:
        """Return (views, 36, 64) float32 metres along the view axis.

        `positions` are (views, 3) points on the floor, and `headings` are radians from +x.
        """
        return self._rasterizer.render(
            np.ascontiguousarray(positions, np.float64), np.ascontiguousarray(headings, np.float64)
        )


class GlRasterizer:
    """The OpenGL back end. Use it only on the thread that created `context`."""

    def __init__(self, triangles: np.ndarray, context: moderngl.Context) -> None:
        self._context = context
        with context:
            self._program = context.program(VERTEX_SHADER, FRAGMENT_SHADER)
            vertices = context.buffer(triangles.astype(np.float32).tobytes())
            self._vertex_array = context.vertex_array(self._program, [(vertices, "3f", "vertex")])
            self._framebuffer = context.framebuffer(
                context.renderbuffer((IMAGE_WIDTH, IMAGE_HEIGHT), components=1, dtype="f4"),
                context.depth_renderbuffer((IMAGE_WIDTH, IMAGE_HEIGHT)),
            )

    def render(self, positions: np.ndarray, headings: np.ndarray) -> np.ndarray:
        images = np.empty((len(headings), IMAGE_HEIGHT, IMAGE_WIDTH), np.float32)
        with self._context:
            self._context.enable(self._context.DEPTH_TEST)
            self._framebuffer.use()
            for (x, y, z), heading, image in zip(positions, headings, images, strict=True):
                self._program["eye"] = (x, y, z + EYE_HEIGHT_M)
                self._program["forward"] = (np.cos(heading), np.sin(heading))
                self._framebuffer.clear()
                self._vertex_array.render()
                self._framebuffer.read_into(image, components=1, dtype="f4")
        return np.where(images > 0, images, np.float32(FAR_M))


def create_gl_context() -> moderngl.Context:
    """Create a standalone OpenGL 3.3 context, or raise `OpenGLUnavailableError`."""
    preload_triton()
    import moderngl  # optional: the default back end needs no graphics library

    try:
        if sys.platform == "linux":  # EGL needs no display
            return moderngl.create_context(330, True, backend="egl")  # type: ignore[arg-type]
        return moderngl.create_context(330, True)
    except Exception as error:  # glcontext raises plain Exception
        raise OpenGLUnavailableError(str(error)) from error


def is_software_renderer(context: moderngl.Context) -> bool:
    """Return whether `context` renders on the CPU."""
    return any(name in context.info["GL_RENDERER"].lower() for name in SOFTWARE_DRIVERS)


def build_scene_triangles(mesh: NavMesh) -> np.ndarray:
    """Return the floors and walls that the camera sees, as (triangles, 3 vertices, xyz) float32."""
    walls = build_wall_quads(mesh)
    borders = np.concatenate([mesh.walls[1], walls[:, 1::-1]], axis=1)  # floor out to each wall
    quads = np.concatenate([walls, borders])
    triangles = [mesh.triangles[1], quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]]
    return np.concatenate(triangles).astype(np.float32)


def build_wall_quads(mesh: NavMesh) -> np.ndarray:
    """Return (walls, 4, xyz): the two bottom vertices, then the top ones in reverse order."""
    edges, ends = mesh.walls
    normals = mesh.floors.edges[edges, :2]
    bottoms = ends.copy()
    for end in (0, 1):
        distances, neighbors = KDTree(ends[:, 1 - end]).query(ends[:, end])
        is_joined = distances[:, None] < WALL_JOIN_DISTANCE_M
        neighbor_normals = np.where(is_joined, normals[neighbors], normals)
        # Joined walls share a miter, whose length is limited at sharp angles.
        miter_divisors = np.maximum(1 + np.vecdot(normals, neighbor_normals), 0.5)[:, None]
        bottoms[:, end, :2] += WALL_OFFSET_M * (normals + neighbor_normals) / miter_divisors

    midpoints = ends.mean(axis=1)
    ceilings = snap_to_floor(mesh.floors, midpoints + np.array([0, 0, WALL_HEIGHT_M]), 1e-3)
    ceiling_heights = ceilings.xyz[:, 2] - midpoints[:, 2]
    has_ceiling = (ceilings.areas >= 0) & (ceiling_heights > MIN_CEILING_HEIGHT_M)
    tops = bottoms[:, ::-1].copy()
    tops[..., 2] += np.where(has_ceiling, ceiling_heights, np.inf).clip(max=WALL_HEIGHT_M)[:, None]
    return np.concatenate([bottoms, tops], axis=1)
