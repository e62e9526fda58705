"""Confidence intervals, Markdown and CSV tables, and the generated blocks in the docs.

scipy.stats has both intervals, but importing it takes longer than most commands' work.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .cli import report_files
from .errors import InputError
from .storage import write_atomically, write_text

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
BOOTSTRAP_CHUNK_SIZE = 1_000_000  # values drawn in one call

TableRows = list[dict[str, str]]


def compute_wilson_interval(successes: int, cases: int) -> list[float]:
    """Return the 95 % Wilson score interval of a success rate."""
    z = NormalDist().inv_cdf(0.975)

    def compute_lower_bound(count: int) -> float:
        margin = z * (z**2 + 4 * count * (1 - count / cases)) ** 0.5
        return max(0.0, (2 * count + z**2 - margin) / (2 * (cases + z**2)))

    return [compute_lower_bound(successes), 1 - compute_lower_bound(cases - successes)]


def compute_bootstrap_interval(values: ArrayLike, resamples: int) -> list[float]:
    """Return the 95 % percentile bootstrap interval of the mean, with a fixed seed."""
    rng = np.random.default_rng(0)
    values = np.asarray(values)
    chunk_size = max(1, BOOTSTRAP_CHUNK_SIZE // len(values))
    sizes = (min(chunk_size, remaining) for remaining in range(resamples, 0, -chunk_size))
    means = np.concatenate([rng.choice(values, (size, len(values))).mean(axis=1) for size in sizes])
    return np.percentile(means, [2.5, 97.5]).tolist()


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<>\[\]*_`&]", r"\\\g<0>", text)


def format_markdown_table(rows: TableRows) -> str:
    """Columns that are empty in every row are omitted."""
    if not rows:
        return ""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    body = [[row[column] for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body]
    return "\n".join("| " + " | ".join(map(escape_markdown, line)) + " |" for line in lines)


def escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows`, with the keys of the first as the header."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: escape_formula(value) for key, value in row.items()} for row in rows)


def update_generated_blocks(
    page: Path, study: str, render_block: Callable[..., str], check_only: bool
) -> None:
    """Put `render_block(*ARGUMENTS)` between each <!-- STUDY ARGUMENTS --> and <!-- end -->.

    With `check_only`, raise `InputError` instead if that would change `page`.
    """
    pattern = re.compile(rf"(<!-- {study} ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = page.read_text(encoding="utf-8")
    updated_text = pattern.sub(
        lambda match: f"{match[1]}{render_block(*match[2].split())}\n{match[3]}", text
    )
    if updated_text == text:
        print(f"{page.name} agrees with the stored results")
    elif check_only:
        raise InputError(f"{page} differs from the stored results; regenerate it")
    else:
        write_text(page, updated_text)
        report_files(page)
