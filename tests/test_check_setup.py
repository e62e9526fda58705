import re
import subprocess
import sys

import torch

from common.processes import get_script_path


def test_check_setup_reports_machine_and_thread_limit(run_script):
    report = run_script("check_setup").stdout
    assert re.search(r"Group base: +installed", report)
    assert "OpenGL:" in report and "not checked" not in report
    assert f"torch {torch.__version__}" in report
    assert re.search(r"fix: unset .*OMP_NUM_THREADS", report)  # conftest.py sets it


def test_check_setup_prints_fixes_without_any_package():
    argv = [sys.executable, "-I", "-S", get_script_path("check_setup")]
    report = subprocess.check_output(argv, text=True)
    assert re.search(r"Group base: +missing numpy.*\n +fix: .*base", report)
    assert re.search(r"Group ray: +missing ray\n +fix: .*ray", report)
    assert report.count("not checked") == 3
