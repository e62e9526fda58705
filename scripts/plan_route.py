"""Plan the cheapest route across a terrain. With no arguments, cross generated hills.

    python scripts/plan_route.py davos.tif --start 200,300 --goal 1800,1500 --out route.gpx

Costs:
  walking   seconds by Tobler's hiking function; the default for a georeferenced raster
  friction  the raster is a cost for each meter
  passage   the PASSAGE benchmark's cost, which prefers low ground; the default for a grid
            without a coordinate system, and the learned planners' only cost

Writes --out or outputs/routes/route-TAG.json, and a plot of the same name ending in .png.
"""

import argparse
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.plotting import BLUE, DARK_GRAY, ORANGE, save_figure
from common.routing import config
from common.routing.outputs import ROUTE_SUFFIXES, write_route
from common.routing.planning import (
    Route,
    build_cost_model,
    compute_accumulated_cost,
    find_free_cell,
    plan_route,
)
from common.routing.problem import COST_UNITS, Cell, CostName
from common.routing.terrain import Terrain, generate_terrain, load_terrain, modify_terrain
from common.storage import write_atomically
from common.weights import report_weights

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LightSource, Normalize
from matplotlib.figure import Figure

RASTER_SUFFIXES = (".tif", ".tiff")
DEMO_SIZE = 512
DEMO_START = (30, 40)
DEMO_GOAL = (480, 470)
MAX_PLOT_CELLS = 1_200  # along a side of the relief


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("()[] ").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers separated by a comma") from None


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    add("terrain", type=Path, nargs="?", help="a raster, a .npy or a MovingAI .map")
    add("--start", type=parse_numbers, metavar="R,C", help="row and column, from 0 at the top left")
    add("--goal", type=parse_numbers, metavar="R,C")
    add(
        "--via",
        type=parse_numbers,
        action="append",
        default=[],
        metavar="R,C",
        help="a waypoint; repeat the flag for more",
    )
    add_coordinates = parser.add_mutually_exclusive_group().add_argument
    add_coordinates("--lonlat", action="store_true", help="points are LON,LAT in WGS 84 degrees")
    add_coordinates("--xy", action="store_true", help="points are X,Y in the raster's coordinates")
    add("--cost", choices=tuple(COST_UNITS), help="(default: see above)")
    add("--max-slope", type=float, metavar="DEGREES", help="of a walking step (default: 45)")
    add("--planner", choices=config.PLANNERS, default="exact", help="(default: exact)")
    config.add_checkpoint_flag(parser)
    add("--obstacles", type=Path, metavar="FILE", help="GeoJSON, or a grid where nonzero blocks")
    add("--nodata", type=float, action="append", metavar="VALUE", help="marks missing data")
    add("--cell-size", type=parse_numbers, metavar="METERS", help="one size, or WIDTH,HEIGHT")
    add("--height-unit", choices=("m", "ft", "us-ft"), help="(default: the raster's own, or m)")
    add("--variable", metavar="NAME", help="of a NetCDF file that has several")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help=".json, .geojson or .gpx for the route; .tif for the accumulated cost from the start",
    )
    parser.add_tag_flags()
    args = parser.parse_args()

    args.coordinates = "lonlat" if args.lonlat else "xy" if args.xy else "cell"
    args.writes_raster = bool(args.out) and args.out.suffix.lower() in RASTER_SUFFIXES
    if args.out and not args.writes_raster and args.out.suffix.lower() not in ROUTE_SUFFIXES:
        parser.error(f"--out must end in one of {', '.join(ROUTE_SUFFIXES)}, .tif")
    if args.writes_raster and (args.planner != "exact" or args.checkpoint or args.via):
        parser.error("--out FILE.tif takes the exact planner and no --via")
    if not args.terrain:
        args.start = args.start or DEMO_START
        args.goal = args.goal or DEMO_GOAL
    if not args.start:
        parser.error("a terrain needs --start")
    if not args.goal and not args.writes_raster:
        parser.error("a terrain needs --goal, or --out FILE.tif")
    return args


def write_cost_raster(path: Path, terrain: Terrain, costs: np.ndarray, cost: CostName) -> None:
    """Write `costs` as a float64 GeoTIFF on the grid of `terrain`, with NaN for no route."""
    import rasterio

    row_count, column_count = costs.shape
    profile = {"height": row_count, "width": column_count, "count": 1, "dtype": "float64"}
    if terrain.georeference:
        profile |= {"crs": terrain.georeference.crs, "transform": terrain.georeference.transform}
    else:
        width_m, height_m = terrain.cell_size_m or (1, 1)
        profile["transform"] = rasterio.Affine(width_m, 0, 0, 0, -height_m, row_count * height_m)
    with (
        write_atomically(path) as temporary_path,
        rasterio.open(temporary_path, "w", "GTiff", nodata=np.nan, tiled=True, **profile) as raster,
    ):
        raster.write(np.where(np.isinf(costs), np.nan, costs), 1)
        raster.descriptions = (f"accumulated {cost} cost",)
        raster.units = (COST_UNITS[cost],)


def draw_terrain(axes: Axes, terrain: Terrain, stride: int, is_friction: bool) -> None:
    """Draw every `stride`-th cell in color, with hill shading for heights, and label the range."""
    row_count, column_count = terrain.heights.shape
    width_m, height_m = terrain.estimate_cell_size()
    lowest = np.nanmin(terrain.heights)
    highest = np.nanmax(terrain.heights)
    values = np.nan_to_num(terrain.heights[::stride, ::stride], nan=lowest)
    image = np.full((*values.shape, 3), 0.92)
    legend = "uniform"
    if highest > lowest:
        image = 0.35 + 0.65 * colormaps["YlGn_r"](Normalize(lowest, highest)(values))[..., :3]
        legend = f"from {lowest:,.5g} (green) to {highest:,.5g} (yellow)"
        if not is_friction and min(values.shape) > 1:
            light = LightSource().hillshade(values, dx=width_m * stride, dy=height_m * stride)
            image *= 0.45 + 0.55 * light[..., None]
    image[terrain.blocked[::stride, ::stride]] = 0.2
    extent = (-0.5, column_count - 0.5, row_count - 0.5, -0.5)
    axes.imshow(image, extent=extent, aspect=height_m / width_m)
    quantity = "friction" if is_friction else "heights"
    axes.set_title(f"{quantity} {legend}; blocked cells are dark", fontsize=9)
    axes.set(xlabel="column", ylabel="row")


def draw_profile(axes: Axes, route: Route) -> None:
    """Draw the height, or the friction, along `route`."""
    if (distances := route.distances_m) is not None:
        axes.set_xlabel("distance, m")
    else:
        distances = np.r_[0, np.hypot(*np.diff(route.cells, axis=0).T).cumsum()]
        axes.set_xlabel("distance, cells")
    if (values := route.heights_m) is not None:
        axes.set_ylabel("height, m")
    else:
        values = route.terrain.heights[*route.cells.T]
        axes.set_ylabel("friction" if route.cost_name == "friction" else "height")
    axes.plot(distances, values, color=ORANGE)
    axes.fill_between(distances, values, values.min(), color=ORANGE, alpha=0.15, linewidth=0)
    axes.margins(x=0)


def write_plot(
    path: Path,
    title: str,
    terrain: Terrain,
    is_friction: bool,
    start: Cell,
    route: Route | None,
    accumulated_costs: np.ndarray | None,
) -> None:
    """Plot the terrain, with `route` and its profile, and contours of `accumulated_costs`."""
    row_count, column_count = terrain.heights.shape
    width_m, height_m = terrain.estimate_cell_size()
    map_height = np.clip(7 * (row_count * height_m) / (column_count * width_m), 2, 8)
    panel_heights = [map_height, 1.5] if route else [map_height]
    figure = Figure(figsize=(8, sum(panel_heights) + 1.5), layout="constrained")
    figure.suptitle(title.replace("; ", "\n"), fontsize=10, parse_math=False)
    panels = figure.subplots(len(panel_heights), height_ratios=panel_heights, squeeze=False)[:, 0]
    axes = panels[0]
    stride = math.ceil(max(row_count, column_count) / MAX_PLOT_CELLS)
    draw_terrain(axes, terrain, stride, is_friction)
    if accumulated_costs is not None:
        costs = np.ma.masked_invalid(accumulated_costs[::stride, ::stride])
        if min(costs.shape) > 1 and costs.count() > 1:
            rows, columns = (np.arange(0, size, stride) for size in terrain.heights.shape)
            contours = axes.contour(columns, rows, costs, colors=BLUE, linewidths=1)
            axes.clabel(contours, fontsize=8, colors=DARK_GRAY)
    markers = [("start", "o", [start])]
    if route:
        axes.plot(*route.cells.T[::-1], color=ORANGE, linewidth=2)
        markers += [("via", "d", route.waypoints[1:-1]), ("goal", "*", route.waypoints[-1:])]
        draw_profile(panels[1], route)
    for label, marker, cells in markers:
        if cells:
            x_y = np.transpose(cells)[::-1]
            axes.plot(*x_y, marker, color="white", mec=DARK_GRAY, markersize=10, label=label)
    axes.legend(fontsize=9)
    save_figure(figure, path)


def main() -> None:
    args = parse_arguments()
    output_path = args.out or paths.ROUTES / f"route-{args.tag}.json"
    plot_path = output_path.with_suffix(".png")
    for source in filter(None, (args.terrain, args.obstacles)):
        if source.resolve() in (output_path.resolve(), plot_path.resolve()):
            raise InputError(f"an output would replace the input {source}; choose another --out")
    overwrite = args.overwrite if args.out else cli.allows_overwrite(args)

    with paths.reserve_outputs(output_path, plot_path, overwrite=overwrite):
        if args.terrain:
            terrain = load_terrain(args.terrain, nodata=args.nodata, variable=args.variable)
        else:
            terrain = generate_terrain(DEMO_SIZE, seed=0)
        terrain = modify_terrain(terrain, args.obstacles, args.cell_size, args.height_unit)
        if output_path.suffix.lower() in (".geojson", ".gpx"):
            terrain.get_georeference()  # raises before the search if there are no coordinates
        options = {"coordinates": args.coordinates, "cost": args.cost, "max_slope": args.max_slope}

        route = None
        accumulated_costs = None
        results = []
        if args.goal:
            route = plan_route(
                terrain,
                args.start,
                args.goal,
                via=args.via,
                planner=args.planner,
                checkpoint=args.checkpoint,
                **options,
            )
            if route.weights:
                report_weights(route.weights)
            results.append(repr(route))
        if args.writes_raster:
            accumulated_costs = compute_accumulated_cost(terrain, args.start, **options)
            cost = build_cost_model(terrain, args.cost, args.max_slope).name
            write_cost_raster(output_path, terrain, accumulated_costs, cost)
            reached_count = np.isfinite(accumulated_costs).sum()
            unit = COST_UNITS[cost]
            results.append(f"accumulated {cost} cost in {unit} of {reached_count:,} reached cells")
        elif route:
            write_route(route, output_path)

        summary = f"{terrain.name}: {'; '.join(results)}"
        start = find_free_cell(terrain, args.start, args.coordinates, "start")
        is_friction = args.cost == "friction"
        write_plot(plot_path, summary, terrain, is_friction, start, route, accumulated_costs)
    print(summary)
    cli.report_files(output_path, plot_path)


if __name__ == "__main__":
    cli.run_main(main)
