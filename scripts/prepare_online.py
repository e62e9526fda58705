"""Render random states of a map, and label each with the teacher's direction.

    python scripts/prepare_online.py --count 100000 --tag initial --seed 130940

Writes outputs/online/imitation-TAG.npz, for train_online.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.fly import config
from common.fly.dataset import generate_imitation_examples
from common.fly.environment import World
from common.fly.navmesh import load_map


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    config.add_map_flag(parser)
    config.add_renderer_flag(parser)
    parse_count = cli.make_int_parser(100, 20_000_000)
    add("--count", type=parse_count, default=100_000, help="examples (default: 100000)")
    add("--seed", type=cli.make_int_parser(0), default=130_940, help="(default: 130940)")
    parser.add_tag_flags()
    args = parser.parse_args()

    output_path = paths.ONLINE / f"imitation-{args.tag}.npz"
    with paths.reserve_outputs(output_path, overwrite=cli.allows_overwrite(args)):
        world = World(load_map(args.map), args.renderer)
        if args.map:
            print(world.mesh.describe_floor(), flush=True)
        generate_imitation_examples(world, args.count, args.seed).save(output_path)
    print(f"{args.count:,} labeled examples of {world.mesh.name}")
    cli.report_files(output_path)


if __name__ == "__main__":
    cli.run_main(main)
