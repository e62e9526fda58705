"""Train Q-learning, SARSA, Expected SARSA and Double Q on three tasks, and run value iteration.

    python scripts/tabular.py --case Taxi --seed 0

Reads assets/presets/tabular.json. Writes a record for each run, with its greedy policy, under
outputs/simulations/records. A finished run is kept.
"""

import sys
from dataclasses import asdict, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.errors import InputError
from common.paths import reserve_outputs
from common.simulation import config, tabular
from common.simulation.envs import make_env
from common.simulation.evaluation import (
    ValidationScore,
    make_constant_factory,
    run_episodes,
    select_step,
    summarize_episodes,
)
from common.simulation.presets import (
    PRESET_DIRECTORY,
    QUICK_PROTOCOL,
    QUICK_STEPS,
    TABULAR_ENVS,
    Protocol,
    Range,
    check_keys,
    matches_filters,
    parse_value,
)
from common.simulation.results import (
    LOCAL_STORE,
    QUICK_STORE,
    format_result_name,
    load_finished_result,
    report_result,
)
from common.storage import Record, parse_json

import numpy as np

VALUE_ITERATION = "value-iteration"
HORIZON = 3_000  # of value iteration: 0.99 ** 3000 < 1e-13
# Taxi has 300 start states. A policy can be optimal from 20 of them and still loop from others.
DEFAULT_PROTOCOL = Protocol(validate_every=20_000, validation_resets=1_000, test_resets=100)
SPECIFIED_PROTOCOL = replace(DEFAULT_PROTOCOL, validation_resets=20)
# The keys of tabular.json, in the order of the fields of `tabular.Hyperparameters`.
SCHEDULE_RANGES = {
    "gamma": Range(float, 1e-9, 1),
    "last_epsilon": Range(float, 0, 1),
    "exploring_share": Range(float, 1e-9, 1),
    "step_size": Range(float, 1e-9, 1),
    "visits_scale": Range(float, 1e-9, 1e10),
}


def load_settings(path: Path) -> tuple[dict[str, int], dict[str, float]]:
    """Return each environment's budget of steps, and the hyperparameters that all share."""
    settings = parse_json(path)
    if not (isinstance(settings, dict) and isinstance(settings.get("steps"), dict)):
        raise InputError(f"{path}: expected an object whose steps are an object; restore it")
    check_keys(settings, ["steps", *SCHEDULE_RANGES], str(path))
    check_keys(settings["steps"], TABULAR_ENVS, f"{path}, steps")
    budgets = {
        env_id: parse_value(env_id, settings["steps"].get(env_id), Range(int, 1, 1e9), str(path))
        for env_id in TABULAR_ENVS
    }
    schedule = {
        key: parse_value(key, settings.get(key), value_range, str(path))
        for key, value_range in SCHEDULE_RANGES.items()
    }
    return budgets, schedule


def train_policy(table: tabular.TransitionTable, method: str, run_settings: Record) -> Record:
    """Train `method`, and return the record's keys for the snapshot that validation selects."""
    protocol = Protocol(**run_settings["protocol"])
    seed = run_settings["seed"]
    snapshots = tabular.train_q_table(
        table,
        tabular.METHODS.index(method),
        tabular.Hyperparameters(*run_settings["schedule"].values()),
        run_settings["steps"],
        protocol.validate_every,
        np.random.default_rng(seed),
        np.random.default_rng([seed, 1]),
    )
    noise = tabular.sample_episode_noise(table, protocol.validation_seeds)
    policies = {}
    validation: list[ValidationScore] = []
    for number, q_values in enumerate(snapshots, 1):
        step = min(run_settings["steps"], number * protocol.validate_every)
        policies[step] = tabular.get_greedy_actions(table, q_values)
        mean_return = tabular.compute_returns(table, policies[step], noise).mean()
        # Rounded, so that the order of summation does not break ties.
        validation.append({"step": step, "mean_return": round(float(mean_return), 12)})
    step = select_step(validation, run_settings["tie_break"])
    return {"validation": validation, "selected_step": step, "actions": policies[step].tolist()}


def run_protocol(method: str, run_settings: Record) -> Record:
    """Compute the policy of `method`, test it in Gymnasium's environment, and return the record."""
    env = make_env(run_settings["env"])
    table = tabular.build_transition_table(env)
    if method == VALUE_ITERATION:
        q_values = tabular.run_value_iteration(table, run_settings["schedule"]["gamma"], HORIZON)
        record: Record = run_settings | {
            "actions": tabular.get_greedy_actions(table, q_values).tolist(),
            "best_expected_return": tabular.compute_best_expected_return(table),
        }
    else:
        record = run_settings | train_policy(table, method, run_settings)
    test_seeds = Protocol(**run_settings["protocol"]).test_seeds
    test = run_episodes(env, make_constant_factory(record["actions"].__getitem__), test_seeds)
    return record | {"test": test, "summary": summarize_episodes(test)}


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_run_flags(parser)
    parser.add_argument(
        "--selection",
        choices=("default", "specified"),
        default="default",
        help="default: the last best snapshot on 1,000 validation episodes; specified: the first "
        "best on 20, as in the published study, stored as METHOD_specified",
    )
    args = parser.parse_args()

    methods = (VALUE_ITERATION, *tabular.METHODS)
    cases = [(env_id, method) for env_id in TABULAR_ENVS for method in methods]
    cases = [case for case in cases if matches_filters("_".join(case), args.case)]
    if not cases:
        raise InputError(f"--case matches none of {', '.join(TABULAR_ENVS + methods)}")
    budgets, schedule = load_settings(PRESET_DIRECTORY / "tabular.json")
    is_specified = args.selection == "specified"
    protocol = SPECIFIED_PROTOCOL if is_specified else DEFAULT_PROTOCOL
    store = QUICK_STORE if args.quick else LOCAL_STORE

    runs = []
    for env_id, method in cases:
        run_settings: Record = {
            "env": env_id,
            "method": method,
            "seed": None,
            "schedule": schedule,
            "protocol": asdict(QUICK_PROTOCOL if args.quick else protocol),
        }
        if method == VALUE_ITERATION:
            runs.append((method, run_settings))
            continue
        run_settings |= {
            "method": f"{method}_specified" if is_specified else method,
            "steps": QUICK_STEPS if args.quick else budgets[env_id],
            "tie_break": "first" if is_specified else "last",
        }
        runs += [(method, run_settings | {"seed": seed}) for seed in config.get_seeds(args)]

    # Every conflict with a stored result is reported before any training starts.
    overwrite = args.overwrite or args.quick
    finished_results = [load_finished_result(store, settings, overwrite) for _, settings in runs]
    for (method, settings), result in zip(runs, finished_results, strict=True):
        is_new = result is None
        if result is None:
            name = format_result_name(settings["env"], settings["method"], settings["seed"])
            with reserve_outputs(store.get_record_path(name), overwrite=True):
                result = store.save_result(run_protocol(method, settings))
        report_result(result, is_new, args.publish)


if __name__ == "__main__":
    cli.run_main(main)
