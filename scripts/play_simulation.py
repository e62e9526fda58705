"""Run a portable actor in its environment, and print the return of each episode.

    python scripts/play_simulation.py --actor MiniGrid-DoorKey-6x6-v0_PPO_tuned_0 --episodes 3

By default, the episodes are the protocol's test episodes. An actor's name refers to your own run
of that name, unless the bundled one has a higher validation return.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.provenance import collect_provenance
from common.simulation.actor import Actor, load_actor
from common.simulation.animation import EpisodeRecorder
from common.simulation.envs import PACKAGES, make_actor_env
from common.simulation.evaluation import (
    Episodes,
    describe_episodes,
    format_return,
    make_constant_factory,
    run_episodes,
)
from common.simulation.presets import FIRST_TEST_SEED
from common.simulation.results import select_actor
from common.storage import write_json

from tqdm import tqdm

MAX_GIF_EPISODES = 20
DEFAULT_ACTOR = "MiniGrid-DoorKey-6x6-v0_PPO_tuned_0"


def resolve_actor(name_or_path: str) -> tuple[Path, str]:
    """Return the path of an actor, and why it was selected."""
    path = Path(name_or_path)
    if path.suffix or len(path.parts) > 1 or Path(f"{path}.npz").is_file():
        return path, "from --actor"
    result, reason = select_actor(name_or_path)
    return result.actor_path, reason


def play_episodes(actor: Actor, seeds: range, gif_path: Path | None) -> Episodes:
    make_policy = make_constant_factory(actor.predict)
    progress = tqdm(seeds, delay=2, leave=False, disable=None)
    if not gif_path:
        return run_episodes(make_actor_env(actor), make_policy, progress)
    recorder = EpisodeRecorder(actor.metadata["case"]["env"], actor.metadata["encoder"])
    episodes = recorder.record_episodes(make_policy, progress)
    recorder.save(gif_path)
    return episodes


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    parser.add_argument(
        "--actor",
        default=DEFAULT_ACTOR,
        metavar="FILE",
        help=f"an NPZ file with its JSON beside it, or a run's name (default: {DEFAULT_ACTOR})",
    )
    parser.add_argument(
        "--episodes", type=cli.make_int_parser(1, 100_000), default=1, help="(default: 1)"
    )
    parser.add_argument(
        "--seed",
        type=cli.make_int_parser(0),
        default=FIRST_TEST_SEED,
        help=f"the reset seed of the first episode (default: {FIRST_TEST_SEED})",
    )
    parser.add_argument(
        "--gif", type=Path, metavar="FILE", help=f"render up to {MAX_GIF_EPISODES} episodes"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the episodes' results")
    parser.add_argument("--overwrite", action="store_true", help="replace --gif and --json files")
    args = parser.parse_args()
    if args.gif and args.episodes > MAX_GIF_EPISODES:
        raise InputError(f"a GIF holds up to {MAX_GIF_EPISODES} episodes; lower --episodes")

    actor_path, reason = resolve_actor(args.actor)
    actor = load_actor(actor_path)
    output_paths = [path for path in (args.gif, args.json) if path]
    protected_paths = {actor_path.with_suffix(suffix).resolve() for suffix in (".npz", ".json")}
    for path in output_paths:
        if path.resolve() in protected_paths or path.resolve().is_relative_to(paths.ASSETS):
            raise InputError(f"{path} is the actor, an asset or another output; use another name")
        protected_paths.add(path.resolve())

    env_id = actor.metadata["case"]["env"]
    with (
        paths.reserve_outputs(*output_paths, overwrite=args.overwrite)
        if output_paths
        else nullcontext()
    ):
        episodes = play_episodes(actor, range(args.seed, args.seed + args.episodes), args.gif)
        if args.json:
            metadata = {"env": env_id, "weights_sha256": actor.metadata["weights_sha256"]}
            contents = {**episodes, **metadata, **collect_provenance(PACKAGES)}
            write_json(args.json, "simulation episodes", contents)
    rows = zip(episodes["seeds"], episodes["returns"], episodes["lengths"], strict=True)
    for seed, episode_return, length in rows:
        print(f"seed {seed}: return {format_return(episode_return)} in {length} steps")
    if args.episodes > 1:
        print(f"{env_id}: {describe_episodes(episodes)}")
    print(f"weights: {actor_path} ({reason})")
    cli.report_files(*output_paths)


if __name__ == "__main__":
    cli.run_main(main)
