"""A depth rasterizer in Numba, which needs no graphics driver.

Edge functions are evaluated in the camera's homogeneous coordinates, so a triangle that crosses the
camera plane needs no clipping. The pixel loops are branch-free and vectorize. Triangles are drawn
in clusters from near to far, and occluded clusters are culled.

A `pose` is (eye x, eye y, eye z, cosine and sine of the heading). A `box` is a pixel rectangle
packed in an int32: one byte each for left, right + 1, top and bottom + 1, or 0 if it is empty.
"""

import math
from typing import Any

import numpy as np
from numba import prange
from numba.extending import register_jitable

from ..jit import njit
from .observation import EYE_HEIGHT_M, FAR_M, FOCAL_PIXELS, IMAGE_HEIGHT, IMAGE_WIDTH, NEAR_M

CENTER_COLUMN = np.float32((IMAGE_WIDTH - 1) / 2)
CENTER_ROW = np.float32((IMAGE_HEIGHT - 1) / 2)
FOCAL = np.float32(FOCAL_PIXELS)
NEAR = np.float32(NEAR_M)
FAR = np.float32(FAR_M)
ZERO = np.float32(0)
ONE = np.float32(1)
CLUSTER_SIZE = 32  # triangles
VECTOR_WIDTH = 16  # rows are drawn in multiples of this many pixels, so no loop has a scalar tail
DEPTH_BUCKET_COUNT = int(FAR_M)  # of one metre each
JIT_OPTIONS = {"fastmath": {"nnan", "ninf", "nsz", "arcp", "contract"}, "error_model": "numpy"}

jit_helper = register_jitable(**JIT_OPTIONS, _nrt=False)


class NumbaRasterizer:
    """Renders (triangles, 3 vertices, xyz)."""

    def __init__(self, triangles: np.ndarray) -> None:
        clusters = np.array(_split_clusters(triangles), np.float32)  # (clusters, 32, 3, xyz)
        low = clusters.min(axis=(1, 2)).T
        high = clusters.max(axis=(1, 2)).T
        # (6, clusters): each bounding box's center, then its half size.
        self._bounds = np.concatenate([(low + high) / 2, (high - low) / 2 + NEAR]).copy()
        # (clusters, 9, 32): vertex coordinates, with the triangles contiguous for SIMD.
        self._coordinates = clusters.reshape(-1, CLUSTER_SIZE, 9).transpose(0, 2, 1).copy()

    def render(self, positions: np.ndarray, headings: np.ndarray) -> np.ndarray:
        images = np.empty((len(headings), IMAGE_HEIGHT, IMAGE_WIDTH), np.float32)
        _render_views(self._coordinates, self._bounds, positions, headings, images)
        return images


def _split_clusters(triangles: np.ndarray) -> list[np.ndarray]:
    """Split recursively along the longest axis. A small cluster is padded with repeats."""
    if len(triangles) <= CLUSTER_SIZE:
        return [np.resize(triangles, (CLUSTER_SIZE, 3, 3))]
    centroids = triangles.mean(axis=1)
    order = np.argsort(centroids[:, np.ptp(centroids, axis=0).argmax()], kind="stable")
    split_index = CLUSTER_SIZE * max(1, len(triangles) // (2 * CLUSTER_SIZE))
    halves = np.split(triangles[order], [split_index])
    return [cluster for half in halves for cluster in _split_clusters(half)]


@jit_helper
def _transform_vertex(x: float, y: float, z: float, pose: tuple) -> tuple:
    """Return (pixels right of center * depth, pixels below center * depth, depth)."""
    eye_x, eye_y, eye_z, cos, sin = pose
    dx = x - eye_x
    dy = y - eye_y
    return FOCAL * (dx * sin - dy * cos), -FOCAL * (z - eye_z), dx * cos + dy * sin


@jit_helper
def _transform_triangle(coordinates: np.ndarray, index: int, pose: tuple) -> tuple:
    xyz = coordinates
    return (
        _transform_vertex(xyz[0, index], xyz[1, index], xyz[2, index], pose),
        _transform_vertex(xyz[3, index], xyz[4, index], xyz[5, index], pose),
        _transform_vertex(xyz[6, index], xyz[7, index], xyz[8, index], pose),
    )


@jit_helper
def _round_span(first: Any, last: Any, center: Any) -> tuple:
    """Convert offsets from the image's `center` to the first and last pixel index between them."""
    first = np.ceil(min(max(first + center, ZERO), np.float32(99)))
    last = np.floor(max(min(last + center, center + center), -ONE))
    return np.int32(first), np.int32(last)


@jit_helper
def _project_triangle(a: float, b: float, c: float, depths: tuple, center: float) -> tuple:
    """Return the pixel span, along one image axis, of the homogeneous coordinates a, b and c."""
    a_depth, b_depth, c_depth = depths
    a_pixel = a / max(a_depth, NEAR)
    b_pixel = b / max(b_depth, NEAR)
    c_pixel = c / max(c_depth, NEAR)
    first = min(a_pixel, b_pixel, c_pixel)
    last = max(a_pixel, b_pixel, c_pixel)
    # With a vertex behind the camera, the span is the whole axis or, outside the frustum, empty.
    if min(a_depth, b_depth, c_depth) < NEAR:
        is_before = max(a + center * a_depth, b + center * b_depth, c + center * c_depth) < 0
        is_after = min(a - center * a_depth, b - center * b_depth, c - center * c_depth) > 0
        last = np.float32(-1e3) if is_before | is_after else center
        first = -center
    return _round_span(first, last, center)


@jit_helper
def _project_interval(low: float, high: float, near: float, far: float, center: float) -> tuple:
    """Return the pixel span of the homogeneous interval [low, high] over depths [near, far]."""
    return _round_span(min(low / near, low / far), max(high / near, high / far), center)


@jit_helper
def _pack_box(columns: tuple, rows: tuple, min_depth: float, max_depth: float) -> np.int32:
    left, right = columns
    top, bottom = rows
    box = np.int32(left | (right + 1) << 8 | top << 16 | (bottom + 1) << 24)
    is_in_view = (max_depth > 0) & (min_depth < FAR) & (left <= right) & (top <= bottom)
    return box if is_in_view else np.int32(0)


@jit_helper
def _project_clusters(
    bounds: np.ndarray, pose: tuple, boxes: np.ndarray, min_depths: np.ndarray
) -> None:
    """Write each cluster's pixel box and minimum depth."""
    cos = abs(pose[3])
    sin = abs(pose[4])
    for index in range(len(boxes)):
        x, y, z = _transform_vertex(bounds[0, index], bounds[1, index], bounds[2, index], pose)
        half_depth = bounds[3, index] * cos + bounds[4, index] * sin
        half_width = FOCAL * (bounds[3, index] * sin + bounds[4, index] * cos)
        half_height = FOCAL * bounds[5, index]
        near = max(z - half_depth, NEAR)
        far = max(z + half_depth, NEAR)
        columns = _project_interval(x - half_width, x + half_width, near, far, CENTER_COLUMN)
        rows = _project_interval(y - half_height, y + half_height, near, far, CENTER_ROW)
        boxes[index] = _pack_box(columns, rows, near, z + half_depth)
        min_depths[index] = near


@jit_helper
def _is_occluded(box: int, depth: float, inverse_depths: np.ndarray) -> bool:
    """Return whether every pixel in `box` already holds something nearer than `depth`."""
    left = np.int32(box & 255)
    right = np.int32(box >> 8 & 255)
    inverse_depth = ONE / depth
    for row in range(np.uint32(box >> 16 & 255), np.uint32(box >> 24)):
        is_visible = False
        for column in range(IMAGE_WIDTH):
            is_inside = (left <= np.int32(column)) & (np.int32(column) < right)
            is_visible |= is_inside & (inverse_depths[row, column] < inverse_depth)
        if is_visible:
            return False
    return True


@jit_helper
def _compute_cross_product(p: tuple, q: tuple) -> tuple:
    return p[1] * q[2] - p[2] * q[1], p[2] * q[0] - p[0] * q[2], p[0] * q[1] - p[1] * q[0]


@jit_helper
def _draw_cluster(
    coordinates: np.ndarray, pose: tuple, boxes: np.ndarray, inverse_depths: np.ndarray
) -> None:
    """Keep the largest inverse depth at each pixel. `boxes` is a scratch buffer."""
    for triangle in range(len(boxes)):
        a, b, c = _transform_triangle(coordinates, triangle, pose)
        depths = (a[2], b[2], c[2])
        columns = _project_triangle(a[0], b[0], c[0], depths, CENTER_COLUMN)
        rows = _project_triangle(a[1], b[1], c[1], depths, CENTER_ROW)
        boxes[triangle] = _pack_box(columns, rows, min(a[2], b[2], c[2]), max(a[2], b[2], c[2]))

    for triangle in range(len(boxes)):
        box = boxes[triangle]
        if box == 0:
            continue
        a, b, c = _transform_triangle(coordinates, triangle, pose)
        ux, uy, u1 = _compute_cross_product(b, c)
        vx, vy, v1 = _compute_cross_product(c, a)
        wx, wy, w1 = _compute_cross_product(a, b)
        determinant = ux * a[0] + uy * a[1] + u1 * a[2]
        if abs(determinant) < 1e-3:  # seen edge-on
            continue
        # With this scale, the three edge functions are positive inside and sum to 1 / depth.
        scale = ONE / determinant
        left = np.uint32(box & 255 & -VECTOR_WIDTH)
        right = np.uint32((box >> 8 & 255) + VECTOR_WIDTH - 1 & -VECTOR_WIDTH)
        for row in range(np.uint32(box >> 16 & 255), np.uint32(box >> 24)):
            y = np.float32(row) - CENTER_ROW
            u_row = uy * y + u1
            v_row = vy * y + v1
            w_row = wy * y + w1
            for column in range(left, right):
                x = np.float32(np.int32(column)) - CENTER_COLUMN
                u = (ux * x + u_row) * scale
                v = (vx * x + v_row) * scale
                w = (wx * x + w_row) * scale
                inverse_depth = u + v + w if min(u, v, w) >= 0 else ZERO
                inverse_depths[row, column] = max(inverse_depths[row, column], inverse_depth)


@register_jitable(**JIT_OPTIONS)
def _render_view(
    coordinates: np.ndarray, bounds: np.ndarray, xyz: np.ndarray, heading: float, image: np.ndarray
) -> None:
    pose = (
        np.float32(xyz[0]),
        np.float32(xyz[1]),
        np.float32(xyz[2] + EYE_HEIGHT_M),
        np.float32(math.cos(heading)),
        np.float32(math.sin(heading)),
    )
    cluster_count = len(coordinates)
    boxes = np.empty(cluster_count, np.int32)
    min_depths = np.empty(cluster_count, np.float32)
    _project_clusters(bounds, pose, boxes, min_depths)
    visible_clusters = np.empty(cluster_count, np.int32)
    visible_count = 0
    for cluster in range(cluster_count):  # branch-free compaction
        visible_clusters[visible_count] = cluster
        visible_count += 1 if boxes[cluster] != 0 else 0

    # A bucket sort by depth, with one linked list of clusters for each bucket.
    bucket_heads = np.empty(DEPTH_BUCKET_COUNT, np.int32)
    next_clusters = np.empty(cluster_count, np.int32)
    for bucket in range(DEPTH_BUCKET_COUNT):
        bucket_heads[bucket] = -1
    for index in range(visible_count):
        cluster = visible_clusters[index]
        bucket = int(min_depths[cluster])
        next_clusters[cluster] = bucket_heads[bucket]
        bucket_heads[bucket] = cluster

    for row in range(IMAGE_HEIGHT):  # `image` holds inverse depths until the last loop
        for column in range(IMAGE_WIDTH):
            image[row, column] = 0
    triangle_boxes = np.empty(coordinates.shape[2], np.int32)
    for bucket in range(DEPTH_BUCKET_COUNT):
        cluster = bucket_heads[bucket]
        while cluster >= 0:
            if not _is_occluded(boxes[cluster], min_depths[cluster], image):
                _draw_cluster(coordinates[cluster], pose, triangle_boxes, image)
            cluster = next_clusters[cluster]
    for row in range(IMAGE_HEIGHT):
        for column in range(IMAGE_WIDTH):
            image[row, column] = min(ONE / max(image[row, column], np.float32(1e-6)), FAR)


@njit(cache=True, parallel=True, no_cfunc_wrapper=True, **JIT_OPTIONS)
def _render_views(
    coordinates: np.ndarray,
    bounds: np.ndarray,
    positions: np.ndarray,
    headings: np.ndarray,
    images: np.ndarray,
) -> None:
    if len(headings) == 1:  # waking the thread pool would leave its threads spinning
        _render_view(coordinates, bounds, positions[0], headings[0], images[0])
    else:
        for view in prange(len(headings)):
            _render_view(coordinates, bounds, positions[view], headings[view], images[view])
