"""Sample scenes with exact routes, to train, calibrate, validate and test the learned planners.

    python scripts/prepare_routes.py my-rasters --test andes.tif

With no rasters it uses generated hills. Each file goes to one split, and the assignment is frozen
in splits/. Writes outputs/routes/scenes/TAG/SPLIT-SIDE.npz.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.routing.config import GRID_SIZE, MAX_GRID_SIZE, SPLITS
from common.routing.problem import Scene, decode_heights
from common.routing.scenes import (
    SCENE_DIRECTORY,
    Placement,
    SceneConfig,
    SceneSet,
    SceneSetRecord,
    get_scene_path,
    sample_scenes,
)
from common.routing.search import plan_exact
from common.routing.terrain import Terrain, generate_terrain, load_terrain
from common.storage import Record, compute_sha256, read_json, write_atomically, write_json

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from tqdm import tqdm

HELD_OUT_SPLITS = SPLITS[1:]
HELD_OUT_FRACTION = 0.12  # of the files, for each held-out split
RASTER_SUFFIXES = (".tif", ".tiff", ".hgt", ".asc", ".img", ".dem", ".nc", ".npy")
GENERATED_TILE_COUNTS = {"train": 10, "calibration": 2, "validation": 2, "test": 2}
GENERATED_TILE_SIZE = 768
MAX_TOTAL_CELLS = 1_000_000_000  # in all the rasters together
MAX_SPLIT_BYTES = 8e9  # of one split's obstacles, and for shards also of its heights

TerrainSplits = dict[str, list[Terrain]]


def generate_splits() -> TerrainSplits:
    return {
        split: [
            generate_terrain(GENERATED_TILE_SIZE, seed=100 * split_number + index)
            for index in range(GENERATED_TILE_COUNTS[split])
        ]
        for split_number, split in enumerate(SPLITS, 1)
    }


def list_rasters(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in RASTER_SUFFIXES)
    if not files:
        raise InputError(
            f"{path} has no file that ends in {', '.join(RASTER_SUFFIXES)}; name the rasters"
        )
    return files


def assign_splits(digests: list[str], requested_splits: dict[str, str]) -> dict[str, str]:
    """Return each raster's split. With few files, test comes first, then train and validation."""
    shuffled = np.random.default_rng(0).permutation(digests).tolist()
    unassigned = [digest for digest in shuffled if digest not in requested_splits]
    priority = ("test", "train", "validation", "calibration")
    open_splits = [split for split in priority if split not in requested_splits.values()]
    files_per_split = max(1, round(HELD_OUT_FRACTION * len(digests)))
    assigned = dict(zip(unassigned, open_splits * files_per_split, strict=False))
    return dict.fromkeys(unassigned, "train") | assigned | requested_splits


def load_or_create_splits(
    paths_by_split: dict[str | None, list[Path]], nodata: list[float] | None = None
) -> tuple[TerrainSplits, Path]:
    """Return the rasters of each split and the file that freezes them, creating it if needed.

    The files under the key None are assigned automatically.
    """
    terrains: dict[str, Terrain] = {}
    requested_splits: dict[str, str] = {}
    for split, split_paths in paths_by_split.items():
        for file in (file for path in split_paths for file in list_rasters(path)):
            terrain = load_terrain(file, nodata=nodata)
            digest = compute_sha256(terrain.heights.shape, terrain.heights)  # a copy counts once
            terrains.setdefault(digest, terrain)
            if split and requested_splits.setdefault(digest, split) != split:
                raise InputError(
                    f"{file} is passed for {requested_splits[digest]} and for {split}; choose one"
                )
            if sum(terrain.heights.size for terrain in terrains.values()) > MAX_TOTAL_CELLS:
                raise InputError(
                    f"the rasters exceed {MAX_TOTAL_CELLS:,} cells at {file}; pass fewer"
                )

    digests = sorted(terrains)
    relative_path = Path("splits", f"terrain-{compute_sha256(digests)[:8]}", "files.json")
    path = paths.ROOT / relative_path
    if not path.exists():
        path = paths.WORKSPACE / relative_path
    if not path.exists():
        splits = assign_splits(digests, requested_splits)
        names_by_split = {
            split: {digest: terrains[digest].name for digest in digests if splits[digest] == split}
            for split in SPLITS
        }
        write_json(path, "terrain split", names_by_split)
    stored = read_json(path, "terrain split")
    frozen = {split: list(stored.get(split, ())) for split in SPLITS}
    if sorted(digest for split in SPLITS for digest in frozen[split]) != digests:
        raise InputError(f"{path} does not list each of these rasters once; fix or remove it")
    for digest, split in requested_splits.items():
        if digest not in frozen[split]:
            raise InputError(
                f"{path} keeps {terrains[digest].name} out of {split}; omit --{split}, "
                "or remove that file"
            )
    return {split: [terrains[digest] for digest in frozen[split]] for split in SPLITS}, path


def parse_shard_row(row: Record, size: int) -> tuple[np.ndarray, Placement] | None:
    """Return the encoded heights and the placement, or None if the row is marked infeasible."""
    metadata = row["metadata"]
    if metadata["paths"]["astar_elevation"]["obstacles"]["status"] != "ok":
        return None
    tensor = np.frombuffer(pa.decompress(row["tensor"], 12 * size**2, "zstd"), "<f4")
    heights, markers, mask = tensor.reshape(size, size, 3).transpose(2, 0, 1)
    points = [metadata["markers"][name] for name in ("start_point", "end_point")]
    start, goal = ((point["i"], point["j"]) for point in points)
    marked_cells = [np.argwhere(markers == marker).tolist() for marker in (0, 1)]
    if marked_cells != [[list(start)], [list(goal)]]:
        raise ValueError("its markers and its metadata disagree")
    if not (heights.min() >= 0 and heights.max() <= 1 and ((mask == 0) | (mask == 1)).all()):
        raise ValueError("its heights or its mask are out of range")
    blocked = mask == 1
    route = plan_exact(Scene(decode_heights(heights), blocked, start, goal)).cells
    if route is None:
        raise ValueError("a scene marked ok has no route")
    placement = Placement(0, (0, 0), start, goal, np.packbits(blocked), route.astype(np.int16))
    return heights.copy(), placement


def iterate_shard(path: Path, size: int) -> Iterator[tuple[np.ndarray, Placement]]:
    try:
        with parquet.ParquetFile(path) as shard:
            for batch in shard.iter_batches(64, columns=["tensor", "metadata"]):
                yield from filter(None, (parse_shard_row(row, size) for row in batch.to_pylist()))
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a PASSAGE shard ({error}); download it again") from error


def read_shards(shard_paths: list[Path], split: str, size: int, count: int) -> SceneSet:
    """Read the first `count` feasible scenes of the PASSAGE dataset. Each is its own tile."""
    all_rows = (row for path in shard_paths for row in iterate_shard(path, size))
    rows = list(
        tqdm(islice(all_rows, count), f"{split} {size}", count, leave=False, delay=2, disable=None)
    )
    if not rows:
        raise InputError(f"{shard_paths[0].parent} has no scene with a route; check the download")
    record = SceneSetRecord(split=split, side=size, sources=["PASSAGE shards"], starts="published")
    placements = [placement._replace(tile=index) for index, (_, placement) in enumerate(rows)]
    return SceneSet(record, [tile for tile, _ in rows], placements)


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    add("rasters", type=Path, nargs="*", help="files or directories, to divide among the splits")
    for split in HELD_OUT_SPLITS:
        add(f"--{split}", type=Path, nargs="+", default=[], metavar="FILE", help="for this split")
    add("--shards", type=Path, metavar="DIR", help="the PASSAGE dataset, in place of rasters")
    add(
        "--train-count",
        type=cli.make_int_parser(0),
        default=16_384,
        metavar="N",
        help="training scenes (default: 16384)",
    )
    add(
        "--count",
        type=cli.make_int_parser(1),
        default=1_024,
        help="scenes in each other split (default: 1024)",
    )
    add(
        "--sides",
        type=cli.make_int_parser(8, MAX_GRID_SIZE),
        nargs="+",
        default=[128, GRID_SIZE, 512],
        metavar="N",
        help="cells per side of the test scenes (default: 128 256 512)",
    )
    add("--starts", choices=("uniform", "published"), default="uniform", help="(default: uniform)")
    add("--no-obstacles", action="store_true", help="in every scene, instead of in one of five")
    add("--nodata", type=float, action="append", metavar="VALUE", help="marks missing data")
    add("--seed", type=cli.make_int_parser(0), default=42, help="(default: 42)")
    parser.add_tag_flags()
    args = parser.parse_args()

    args.paths_by_split = {split: getattr(args, split) for split in HELD_OUT_SPLITS}
    args.paths_by_split[None] = args.rasters
    if args.shards and any(args.paths_by_split.values()):
        parser.error("pass rasters or --shards, not both")
    if args.shards and args.no_obstacles:
        parser.error("--no-obstacles does not apply to --shards, whose obstacles are stored")
    args.counts = {("test", size): args.count for size in args.sides}
    args.counts["calibration", GRID_SIZE] = args.count
    args.counts["validation", GRID_SIZE] = args.count
    if args.train_count:
        args.counts["train", GRID_SIZE] = args.train_count
    bytes_per_cell = 4 if args.shards else 1 / 8
    for (split, size), count in args.counts.items():
        if count * size**2 * bytes_per_cell > MAX_SPLIT_BYTES:
            parser.error(f"{count:,} {split} scenes of side {size} exceed 8 GB; request fewer")
    return args


def create_scene_sets(args: argparse.Namespace) -> list[SceneSet]:
    if any(args.paths_by_split.values()):
        terrains, split_path = load_or_create_splits(args.paths_by_split, args.nodata)
        print(f"the split is {split_path}")
    elif not args.shards:
        terrains = generate_splits()
    obstacle_free_fraction = 1.0 if args.no_obstacles else SceneConfig.obstacle_free_fraction
    scene_config = SceneConfig(args.seed, args.starts, obstacle_free_fraction)

    scene_sets = []
    for (split, size), count in args.counts.items():
        scenes = None
        if args.shards:
            if shard_paths := sorted((args.shards / f"{size}x{size}" / split).glob("*.parquet")):
                scenes = read_shards(shard_paths, split, size, count)
        elif tiles := [tile for tile in terrains[split] if min(tile.heights.shape) >= size]:
            scenes = sample_scenes(tiles, split, size, count, scene_config)
        if scenes is None:
            print(f"{split}, side {size}: no scenes, because there is no file of that size")
            continue
        sources = ", ".join(scenes.record["sources"])
        print(f"{split}, side {size}: {len(scenes):,} scenes from {sources}")
        scene_sets.append(scenes)
    return scene_sets


def main() -> None:
    args = parse_arguments()
    output_directory = SCENE_DIRECTORY / args.tag
    with paths.reserve_outputs(output_directory, overwrite=cli.allows_overwrite(args)):
        scene_sets = create_scene_sets(args)
        if not scene_sets:
            raise InputError(
                "no scene could be created; pass larger rasters or smaller --sides, or for "
                "--shards the directory that holds 256x256/test"
            )
        output_paths = [
            get_scene_path(args.tag, scenes.record["split"], scenes.record["side"])
            for scenes in scene_sets
        ]
        # The whole directory is replaced: a split left from other rasters could leak test terrain.
        with write_atomically(output_directory) as temporary_directory:
            for scenes, path in zip(scene_sets, output_paths, strict=True):
                scenes.save(temporary_directory / path.name)
    cli.report_files(*output_paths)


if __name__ == "__main__":
    cli.run_main(main)
