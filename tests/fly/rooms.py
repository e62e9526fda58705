"""Small meshes with analytic solutions."""

import json

import numpy as np

from common.fly.environment import AgentStates
from common.fly.map_formats import Area
from common.fly.navmesh import build_mesh


def build_rooms(*rectangles):
    """Build a mesh of level rectangles (x0, y0, x1, y1, z) that are all linked to each other."""
    ids = list(range(len(rectangles)))
    areas = [
        Area(index, np.array([[x0, y0, z], [x1, y0, z], [x1, y1, z], [x0, y1, z]], float), ids)
        for index, (x0, y0, x1, y1, z) in enumerate(rectangles)
    ]
    return build_mesh("rooms", areas, {})


def build_corner():
    """Build a 2 m corridor that runs east for 10 m, then north. Its inner corner is at (8, 2)."""
    return build_rooms((0, 0, 8, 2, 0), (8, 0, 10, 2, 0), (8, 2, 10, 12, 0))


def create_case(mesh, start, heading, goal):
    """Return the state of one agent."""
    points = mesh.locate(np.array([start, goal], float), "point")
    return AgentStates(points.take([0]), np.array([heading], float), points.take([1]))


def write_json_mesh(path, *rectangles):
    """Write rectangles (x0, y0, x1, y1) in Source units, all linked to each other, at z = 0."""
    ids = list(range(len(rectangles)))
    areas = {
        index: {
            "area_id": index,
            "corners": [
                {"x": x, "y": y, "z": 0} for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))
            ],
            "connections": ids,
        }
        for index, (x0, y0, x1, y1) in enumerate(rectangles)
    }
    path.write_text(json.dumps({"areas": areas}))
    return path


def write_spawns(mesh_path, **teams):
    """Write each team's (x, y) points beside `mesh_path`."""
    spawns = {team: [{"x": x, "y": y, "z": 4} for x, y in points] for team, points in teams.items()}
    mesh_path.with_suffix(".spawns.json").write_text(json.dumps(spawns))
