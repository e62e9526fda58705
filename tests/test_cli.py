import pytest

from common import cli
from common.errors import InputError


@pytest.fixture
def parser():
    parser = cli.ArgumentParser()
    parser.add_argument("--goal", default="1,1")
    parser.add_argument("--seed", type=cli.make_int_parser(0, 9), nargs="+", default=[0, 1, 2])
    parser.add_mutually_exclusive_group().add_argument("--gain", type=cli.make_float_parser(0))
    parser.add_tag_flags()
    return parser


@pytest.mark.parametrize("text", ["--goal 1,1 --goal 2,2", "--goal=3 --go 4", "--gain 1 --gain 2"])
def test_parser_rejects_flag_repeated_with_other_value(parser, text):
    with pytest.raises(InputError, match="is repeated"):
        parser.parse_args(text.split())


def test_parser_accepts_flag_repeated_with_same_value(parser):
    assert parser.parse_args(["--goal", "2,2", "--goal=2,2"]).goal == "2,2"


def test_parser_accumulates_repeated_list_flag_without_its_default(parser):
    assert parser.parse_args(["--seed", "5", "--seed", "6", "7"]).seed == [5, 6, 7]
    assert parser.parse_args(["--seed", "8"]).seed == [8]
    assert parser.parse_args([]).seed == [0, 1, 2]


@pytest.mark.parametrize(
    "text", ["--seed 10", "--seed 1.5", "--gain nan", "--gain inf", "--tag ../a"]
)
def test_parser_names_flag_with_invalid_value(parser, text):
    with pytest.raises(InputError, match=f"argument {text.split()[0]}"):
        parser.parse_args(text.split())


@pytest.mark.parametrize(
    ("error", "exit_status"),
    [(InputError("two\nlines"), 2), (OSError(28, "disk full"), 2), (KeyboardInterrupt(), 130)],
)
def test_run_main_reports_one_line(error, exit_status, capsys):
    def main():
        raise error

    with pytest.raises(SystemExit) as raised:
        cli.run_main(main)
    assert raised.value.code == exit_status
    assert len(capsys.readouterr().err.strip().splitlines()) == 1
