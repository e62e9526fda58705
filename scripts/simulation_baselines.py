"""Score the BFS planner, which knows the maze, and random actions on the test episodes.

    python scripts/simulation_baselines.py

Writes a record for each baseline under outputs/simulations/records.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.errors import InputError
from common.paths import check_writable
from common.simulation import config
from common.simulation.envs import make_env
from common.simulation.evaluation import BASELINES, run_episodes, summarize_episodes
from common.simulation.presets import (
    FULL_PROTOCOL,
    HALF_CHEETAH,
    MAZES,
    QUICK_PROTOCOL,
    matches_filters,
)
from common.simulation.results import LOCAL_STORE, QUICK_STORE, report_result

CASES = [(env_id, method) for env_id in MAZES for method in BASELINES] + [(HALF_CHEETAH, "random")]


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_case_flag(parser)
    config.add_output_flags(parser)
    args = parser.parse_args()

    cases = [case for case in CASES if matches_filters("_".join(case), args.case)]
    if not cases:
        raise InputError(f"--case matches none of {', '.join(map('_'.join, CASES))}")
    protocol = QUICK_PROTOCOL if args.quick else FULL_PROTOCOL
    store = QUICK_STORE if args.quick else LOCAL_STORE
    check_writable(store.record_directory)
    for env_id, method in cases:
        test = run_episodes(make_env(env_id), BASELINES[method], protocol.test_seeds)
        record = {"env": env_id, "method": method, "seed": None}
        result = store.save_result(record | {"test": test, "summary": summarize_episodes(test)})
        report_result(result, is_new=True, publish=args.publish)


if __name__ == "__main__":
    cli.run_main(main)
