"""Regenerate the tables and the figure of the fly's results in the docs from assets/evidence.

    python scripts/report_online.py --check

In each page, the text between <!-- fly TABLE EVIDENCE ... --> and <!-- end --> is replaced.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.fly import report
from common.fly.records import Evidence
from common.reporting import TableRows, format_markdown_table, update_generated_blocks

PAGES = (paths.ROOT / "README.md", paths.ROOT / "docs" / "fly-results.md")
FIGURE_PATH = PAGES[1].with_suffix(".png")


def build_headline_rows(evidence: Evidence) -> TableRows:
    """Show V7 and V8 on the largest split that each has run."""
    table = []
    for name in ("V7", "V8"):
        if row := evidence["rows"].get(name):
            split = row["fresh"]["split"] if "fresh" in row else row["split"]
            summary = row["fresh"]["summary"] if "fresh" in row else row["summary"]
            scores = report.format_scores(summary)
            table.append(
                {
                    "Policy": name,
                    "Map": evidence["map"]["name"],
                    "Brain": evidence["brain"]["name"],
                    "Cases": split["name"],
                    **{column: scores[column] for column in ("Goals", "Capped mean, s", "SPL")},
                }
            )
    return table


def build_fresh_rows(evidence: Evidence) -> TableRows:
    return [
        {"Policy": name} | report.format_scores(row["fresh"]["summary"])
        for name, row in evidence["rows"].items()
        if "fresh" in row
    ]


def build_selection_rows(evidence: Evidence) -> TableRows:
    table = []
    for name, training in evidence["training"].items():
        selection = training.get("selection", {"candidates": []})
        for candidate in selection["candidates"]:
            settings = candidate["settings"]
            summary = candidate["development"]
            table.append(
                {
                    "Policy": name,
                    "Width": f"{settings['width']:,}" if "width" in settings else "",
                    "Cumulative updates": f"{candidate['lineage_updates']:,}",
                    "Development goals": f"{summary['successes']:,} of {summary['cases']:,}",
                    "Capped mean, s": f"{summary['capped_mean_s']:.1f}",
                    "Selected": "yes" if candidate["file"] == selection["selected"] else "",
                }
            )
    return table


def build_ppo_rows(evidence: Evidence) -> TableRows:
    return [
        {
            "Policy": name,
            "Updates": f"{run['lineage_updates']:,}",
            "Environment steps": f"{run['environment_steps']:,}",
            "CPU minutes": f"{run['training_cpu_s'] / 60:.1f}",
            "Steps per CPU second": f"{run['environment_steps'] / run['training_cpu_s']:,.0f}",
        }
        for name, training in evidence["training"].items()
        if (run := training.get("executed"))
    ]


def build_parameter_rows(evidence: Evidence) -> TableRows:
    return [
        {"Policy": name}
        | {
            component.replace("_", " ").capitalize(): f"{count:,}"
            for component, count in row["parameters"].items()
        }
        for name, row in evidence["rows"].items()
        if name == row["version"].upper()
    ]


def build_brain_rows(evidence: Evidence) -> TableRows:
    checks = evidence["rows"]["V7"]["brain_checks"]
    retina_effect = checks.get("retina_effect")
    return [
        {
            "Brain": evidence["brain"]["name"],
            "Correlation of left minus right with the sine": f"{checks['correlation']:+.3f}",
            "V2 adapter error": f"{checks['v2_error_deg']:.2f}°",
            "V3 adapter error": f"{checks['v3_error_deg']:.2f}°",
            "Largest effect of the retina on a PFL3 rate": (
                "" if retina_effect is None else f"{retina_effect:.1e}"
            ),
            "Standard deviation of a PFL3 rate": (
                "" if retina_effect is None else f"{checks['pfl3_std']:.3f}"
            ),
        }
    ]


TABLE_BUILDERS = {
    "results": report.build_result_rows,
    "headline": build_headline_rows,
    "fresh": build_fresh_rows,
    "selection": build_selection_rows,
    "ppo": build_ppo_rows,
    "parameters": build_parameter_rows,
    "brain": build_brain_rows,
}


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a page is out of date")
    args = parser.parse_args()

    def render_block(block_name: str, *evidence_names: str) -> str:
        sources = [
            report.read_evidence(paths.ASSETS / "evidence" / f"{name}.json")
            for name in evidence_names
        ]
        if block_name != "figure":
            build_rows = TABLE_BUILDERS[block_name]
            return format_markdown_table([row for source in sources for row in build_rows(source)])
        if not args.check:
            report.write_evidence_figure(FIGURE_PATH, sources[0])
            cli.report_files(FIGURE_PATH)
        return f"![{report.format_caption(sources[0])}]({FIGURE_PATH.name})"

    for page in PAGES:
        update_generated_blocks(page, "fly", render_block, args.check)


if __name__ == "__main__":
    cli.run_main(main)
