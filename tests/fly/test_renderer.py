import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from common.errors import InputError
from common.fly.environment import World
from common.fly.renderer import RENDERER_BACKENDS, DepthRenderer, build_scene_triangles
from common.paths import ROOT
from tests.fly import rooms

# Each pixel's ray: metres to the right and downwards for each metre of depth.
RAY_RIGHT, RAY_DOWN = np.meshgrid((np.arange(64) - 31.5) / 32, (np.arange(36) - 17.5) / 32)
OPEN_FLOOR_DEPTH = np.where(RAY_DOWN > 0, 1.6 / RAY_DOWN, 60).clip(max=60)


@pytest.fixture(params=RENDERER_BACKENDS)
def backend(request):
    if request.param == "moderngl":
        request.getfixturevalue("opengl")
    return request.param


def cast_rays(triangles, position, heading):
    """Intersect every ray with every triangle in float64 (Moller-Trumbore)."""
    cos = np.cos(heading)
    sin = np.sin(heading)
    rays = np.stack([cos + RAY_RIGHT * sin, sin - RAY_RIGHT * cos, -RAY_DOWN], axis=-1)
    rays = rays.reshape(-1, 1, 3)
    first, second, third = triangles.astype(float).transpose(1, 0, 2)
    u = second - first
    v = third - first
    eye = position + np.array([0, 0, 1.6]) - first
    with np.errstate(all="ignore"):
        determinant = np.vecdot(rays, np.cross(v, u))
        a = np.vecdot(rays, np.cross(v, eye)) / determinant
        b = np.vecdot(rays, np.cross(eye, u)) / determinant
        depth = np.vecdot(v, np.cross(eye, u)) / determinant
        is_hit = (a >= 0) & (b >= 0) & (a + b <= 1) & (depth > 0)
    return np.where(is_hit, depth, 60).min(axis=1).clip(max=60).reshape(36, 64)


def test_render_matches_analytic_open_floor(backend):
    floor = np.array([[[-900, -900, 2], [900, -900, 2], [0, 900, 2]]], np.float32)
    image = DepthRenderer(floor, backend).render(np.array([[3, 4, 2]]), np.array([0.7]))[0]
    np.testing.assert_allclose(image, OPEN_FLOOR_DEPTH, rtol=2e-3)


def test_render_shows_walls_4_m_high_and_40_cm_outside_floor(backend):
    renderer = World(rooms.build_rooms((0, 0, 10, 20, 0)), backend).renderer
    assert renderer.backend == backend
    image = renderer.render(np.array([[3, 17.87, 0]]), np.array([0.0]))[0]
    walls = np.minimum(7.4, np.where(RAY_RIGHT < 0, -2.53 / RAY_RIGHT, 60))  # ahead and left
    walls = np.where(1.6 - RAY_DOWN * walls < 4, walls, 60)
    np.testing.assert_allclose(image, np.minimum(walls, OPEN_FLOOR_DEPTH), 2e-3)


def test_occlusion_culling_matches_ray_casting(replica):
    triangles = build_scene_triangles(replica)
    rng = np.random.default_rng(1)
    positions = replica.sample_points(rng, 6).xyz
    headings = rng.uniform(-3, 3, 6)
    actual = DepthRenderer(triangles).render(positions, headings)
    expected = [cast_rays(triangles, *pose) for pose in zip(positions, headings, strict=True)]
    assert np.isclose(actual, expected, rtol=1e-3).mean() > 0.9995


def test_backends_agree_on_real_mesh(dust2, opengl):
    triangles = build_scene_triangles(dust2)
    rng = np.random.default_rng(2)
    poses = (dust2.sample_points(rng, 200).xyz, rng.uniform(-3, 3, 200))
    images = [DepthRenderer(triangles, backend).render(*poses) for backend in RENDERER_BACKENDS]
    assert np.isclose(*images, rtol=0.01).mean() > 0.999


def test_renderer_rejects_unknown_backend():
    with pytest.raises(InputError, match="unknown renderer 'auto'"):
        DepthRenderer(np.eye(3)[None], "auto")


def test_default_renderer_loads_no_opengl_and_triton_loads_after_it(opengl):
    program = (
        "from common.fly.renderer import *\n"
        "assert DepthRenderer(np.eye(3)[None]).backend == 'numba'\n"
        "assert not {'moderngl', 'triton', 'torch'} & set(sys.modules)\n"
        "DepthRenderer(np.eye(3)[None], 'moderngl')\n"
    )
    if importlib.util.find_spec("triton"):
        program += "import triton"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
