import csv

import numpy as np
import pytest
from scipy import stats

from common.errors import InputError
from common.reporting import (
    compute_bootstrap_interval,
    compute_wilson_interval,
    format_markdown_table,
    update_generated_blocks,
    write_csv,
)


@pytest.mark.parametrize(("successes", "cases"), [(0, 1), (0, 32), (7, 32), (100, 100)])
def test_wilson_interval_matches_scipy(successes, cases):
    expected = stats.binomtest(successes, cases).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, cases) == pytest.approx(list(expected), abs=1e-12)


@pytest.mark.parametrize("value_count", [5, 1_501])  # one chunk, and several
def test_bootstrap_interval_matches_scipy(value_count):
    values = np.random.default_rng(value_count).exponential(size=value_count)
    expected = stats.bootstrap([values], np.mean, n_resamples=2_000, method="percentile", rng=0)
    actual = compute_bootstrap_interval(values, 2_000)
    assert actual == pytest.approx(list(expected.confidence_interval))


def test_write_csv_escapes_formulas(tmp_path):
    path = tmp_path / "cells.csv"
    write_csv(path, [{"name": np.str_("=1+1"), "difference": -0.5, "text": "a,b"}])
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [["name", "difference", "text"], ["'=1+1", "-0.5", "a,b"]]


def test_markdown_table_escapes_markup_and_omits_empty_columns():
    table = format_markdown_table([{"Map": "<b>|de_dust2", "Note": ""}])
    assert table.splitlines() == ["| Map |", "| --- |", r"| \<b\>\|de\_dust2 |"]


def test_update_generated_blocks_replaces_only_its_study(tmp_path):
    page = tmp_path / "page.md"
    template = "<!-- fly a b -->\n{}\n<!-- end -->\n<!-- routes c -->\nkept\n<!-- end -->\n"
    page.write_text(template.format("stale"))
    with pytest.raises(InputError, match="differs"):
        update_generated_blocks(page, "fly", "{}+{}".format, check_only=True)
    assert page.read_text() == template.format("stale")
    update_generated_blocks(page, "fly", "{}+{}".format, check_only=False)
    assert page.read_text() == template.format("a+b")
