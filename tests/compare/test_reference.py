"""Reference scores, as people save them."""

import pytest

from sb3_ac_family.cli import main
from sb3_ac_family.compare import ComparisonError, write_report
from sb3_ac_family.compare.analysis.reference import bounds_of, read_reference
from tests.compare.helpers import contents, store_scores

FILE = "env,low,high\nA-v0,-280.5,12135\nB-v0,0,0.744\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "my scores.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_reference(path)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r"),
        FILE.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + FILE.replace(",", ";").replace(".", ","),
        FILE.replace(",", ";"),
        "# From the paper\n\n" + FILE.replace(",", " , ").replace("-280", "−280") + ",,\n",
        ',Game,Human,Random,Source\n0,A-v0,1.2135e4,"-280,5",Müller\n1,B-v0,0.744,0\n'.encode("cp1252"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_scores(read, saved):
    assert read(saved) == {"A-v0": (-280.5, 12135), "B-v0": (0, 0.744)}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "exactly one column named env"),
        (FILE.partition("\n")[2], "the header env,low,high"),
        (FILE.replace("high", "high,max"), "exactly one column named high"),
        ("env,low,high\n", "has no rows"),
        (FILE.replace("12135", "12,135"), "line 2 has 4 cells under 3 headings"),
        (FILE.replace("12135", '"12,135"'), r"line 2: 12,135 may have a thousands separator. Write 12135 or 12\.1350"),
        (FILE.replace(",", ";").replace("12135", "12.135"), "may have a thousands separator"),
        ("env\tlow\thigh\nA-v0\t-280,2\t12.135", "line 2: 12.135 may have a thousands separator"),
        ("env\tlow\thigh\nA-v0\t-1.200\t0\n", r"Write -1200 or -1\.2000"),
        ('env,low,high\nA-v0,0,12.135\nB-v0,"-280,2",1', "line 2: 12.135 may have a thousands separator"),
        ('env,low,high,sd\nA-v0,0,12.135,"0,5"', "line 2: 12.135 may have a thousands separator"),
        (FILE.replace("12135", '"12,135.5"'), "not a plain number"),
        (FILE.replace(",0.744", ""), "line 3 has 2 cells"),
        (FILE.replace("0.744", ""), "line 3: '' is not a plain number"),
        (FILE.replace("0.744", "nan"), "line 3: B-v0 needs two finite numbers"),
        (FILE.replace("0.744", "0"), "must be below the high one"),
        (FILE.replace("B-v0", "a-v0"), "line 3: a-v0 appears twice"),
        (b"PK\x03\x04rest", "is a workbook. Save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(read, saved, message):
    with pytest.raises(ComparisonError, match=message):
        read(saved)


@pytest.mark.parametrize("row", ["A-v0,0,12.135", "A-v0\t0.0\t12.135", "A-v0;0;12.1350"])
def test_three_decimals_are_read_where_the_file_shows_what_its_point_means(read, row):
    assert read(row[4].join(["env", "low", f"high\n{row}"])) == {"A-v0": (0, 12.135)}


@pytest.mark.parametrize("scores", [{"A-v0": 500}, {"A-v0": "01"}, {"A-v0": (1, 0)}, {1: (0, 1)}, [0, 1], "absent.csv"])
def test_other_bad_scores_are_refused(scores):
    with pytest.raises(ComparisonError, match=r"reference.scores"):
        read_reference(scores)


def test_a_task_takes_the_longest_name_that_fits():
    scores = {"a-v1": (0, 1), "A-v1 (size=3)": (0, 2), "A-v1, 200 steps": (0, 3)}
    tasks = ["A-v1, 100 steps", "A-v1 (size=3), 100 steps", "A-v1 (size=30), 100 steps", "A-v1, 200 steps"]
    assert [high for _, high in bounds_of(tasks, scores).values()] == [1, 2, 1, 3]
    with pytest.raises(ComparisonError, match=r"no row for A-v10, 100 steps\. The nearest is a-v1"):
        bounds_of(["A-v10, 100 steps"], scores)


@pytest.mark.parametrize("name", ["A-v1 (map=8x8)", 'A-v1 (map="8x8")', "A-v1(map = '8x8')", "A-v1 (map:8x8)"])
def test_a_variant_typed_another_way_does_not_get_the_plain_envs_scores(name):
    tasks = ["A-v1, 100 steps", "A-v1 (map='8x8'), 100 steps"]
    assert [high for _, high in bounds_of(tasks, {"A-v1": (0, 1), name: (0, 2)}).values()] == [1, 2]


def test_a_task_without_scores_is_refused_before_anything_is_trained_or_written(tmp_path, capsys):
    (scores := tmp_path / "aggregate.csv").write_text(FILE)
    output = tmp_path / "out"
    for env in ("A-v0", "C-v0"):
        store_scores(output, "x", [1], env=env)
    before, option = contents(tmp_path), ["--reference-scores", str(scores)]
    assert main(["compare", "--algos", "a2c", "--envs", "CartPole-v1", "-o", str(output), *option]) == 2
    assert "no row for CartPole-v1" in capsys.readouterr().err
    assert main(["report", str(output), *option]) == 2
    assert "no row for C-v0" in capsys.readouterr().err
    with pytest.raises(ComparisonError, match="Give the reference scores another name"):
        write_report(output, output=tmp_path, reference_scores=scores)
    assert contents(tmp_path) == before
