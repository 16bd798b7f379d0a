import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_recipes import recipe
from rl_recipes.data import examples, tables
from rl_recipes.data.sources import Files
from rl_recipes.problems import Refused
from support import stand_in, tiny

TASK = recipe.load("verl-gsm8k-ppo@v1").task_files
ROWS = [
    {"question": 'Zoë has 2 "big" hats; buys 1,000 more.\nHow many?', "answer": "2+1000\n#### 1,002"},
    {"question": "Half of 1?", "answer": "0.5"},
    {"question": "3 - 5?", "answer": "-2"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    loaded = examples.load(Files(path), TASK)
    return loaded.train + loaded.validation


def essence(found):
    return [(each.prompt[0]["content"].partition(" Let's")[0], each.ground_truth) for each in found]


CLEAN = list(zip([row["question"] for row in ROWS], ["1002", "0.5", "-2"], strict=True))
SAVED = {
    "plain.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.JSONL": JSONL.replace("\n", "\r\n\r\n"),
    "case.jsonl": JSONL.replace('"question"', '"Question"'),
    "numbers.jsonl": JSONL.replace('"0.5"', "0.5").replace('"-2"', "-2.0"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "plain.csv": as_csv(),
    "excel.csv": ("sep=;\r\n" + as_csv(header=(" Question", "ANSWER "), delimiter=";") + ";\r\n").encode(
        "utf-8-sig"
    ),
    "title.csv": "My problems, 2026\n\n" + as_csv(header=("problem", "solution")),
    "unicode.tsv": as_csv(delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert essence(read(tmp_path, name, SAVED[name])) == CLEAN


def test_parquet_shards_in_a_folder_and_rows_that_verl_prepared(tmp_path):
    ready = {"prompt": [{"role": "user", "content": "1+1?"}], "reward_model": {"ground_truth": "2"}}
    files = {"train-0-of-2": ROWS[:1], "train-1-of-2": ROWS[1:], "test": [ready], "notes": ROWS}
    for name, rows in files.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    loaded = examples.load(Files(tmp_path), TASK)
    assert (essence(loaded.train), essence(loaded.validation)) == (CLEAN, [("1+1?", "2")])


def test_extra_columns_are_kept_with_one_type_each(tmp_path):
    rows = [row | {"Level": level, "id": 7} for row, level in zip(ROWS, [1, "hard", None], strict=True)]
    examples.write(read(tmp_path, "x.json", json.dumps(rows)), tmp_path / "out")
    written = [json.loads(line)["extra_info"] for line in (tmp_path / "out").read_text().splitlines()]
    assert [(each["Level"], each["id"]) for each in written] == [("1", 7), ("hard", 7), (None, 7)]


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("x.csv", "\nquestion,result\na,1\nb,2\n", 2, "no answer column, only 'question', 'result'"),
        ("x.csv", "question,answer,answer\na,1,2\n", 1, "Two columns"),
        ("x.csv", "question,answer,Answer\na,1,2\n", 1, "could be"),
        ("x.csv", "question,answer\na,1\nb, or c,2\n", 3, "3 cells"),
        ("x.csv", 'question,answer\na,1\n"b,2\nc,3\n', 3, "not valid CSV"),
        ("x.csv", "question;answer\na;1\nb;3,5\n", 3, "'3,5' is not a number"),
        ("x.csv", "question,answer\na,1\nb\n", 3, "answer is empty"),
        ("x.jsonl", JSONL + '\n{"question": "q"}\n', 5, "no answer column"),
        ("x.jsonl", JSONL + "{\"question\": 'q'}\n", 4, "not JSON"),
        ("x.jsonl", JSONL + '{"question": "q", "answer": 1, "answer": 2}', 4, "stands twice"),
        ("x.jsonl", JSONL + '{"question": "q", "answer": NaN}', 4, "answer is empty"),
        ("x.json", '[\n{"question": "q", "answer": 1},\n7]', 3, "not a JSON object"),
        ("x.json", '[\n{"question": "q", "answer": 1},\n', 3, "not JSON"),
    ],
)
def test_mistakes_are_refused_with_their_line(tmp_path, name, content, line, words):
    with pytest.raises(Refused) as refused:
        read(tmp_path, name, content)
    (problem,) = refused.value.problems
    assert problem.origin.endswith(f"{name}:{line}")
    assert words in problem.message


cell = st.text('ab1,;"\t|\n é', min_size=1).map(lambda text: f"x{text}")


@given(st.lists(st.fixed_dictionaries({"question": cell, "answer": cell})), st.sampled_from(",;\t|"))
def test_any_text_survives_any_delimiter(tmp_path_factory, rows, delimiter):
    rows = [{"question": row["question"], "answer": row["answer"]} for row in rows]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv(rows, delimiter=delimiter).encode())
    assert [row.cells for row in tables.read(path, {"question", "answer"})] == rows


@pytest.mark.parametrize(
    ("overrides", "severity", "words"),
    [
        (["data.max_prompt_length=8"], "error", "1040 of 1040 prompts exceed 8 tokens"),
        (["data.train_batch_size=2048"], "error", "A batch takes 2048 rows, and there are 1024"),
        (["data.train_max_samples=2"], "error", "there are 2 usable"),
        (["--data", "rows.csv"], "error", "The longest, rows.csv:2, has 41"),
        (["--data", "rows.csv", "data.filter_overlong_prompts=true"], "warning", "They are left out"),
        (
            ["--data", "rows.csv", "data.filter_overlong_prompts=true", "data.train_batch_size=8"],
            "error",
            "are 7",
        ),
        (["--data", "absent.csv"], "error", "does not exist"),
    ],
)
def test_rules_on_the_data(cli, repository, overrides, severity, words):
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS)
    (repository / "rows.csv").write_text(f"prompt,answer\n{'a' * 40},1\n" + "short,1\n" * 8)
    assert cli("check", "tiny", "--json").json == {"ok": True, "problems": []}
    problems = cli("check", "tiny", "--json", *overrides).json["problems"]
    assert [problem["severity"] for problem in problems if words in problem["message"]] == [severity]


def test_hub_data_is_judged_offline_by_what_the_recipe_states(cli):
    result = cli("check", "verl-gsm8k-ppo", "--target", "h100x1", "data.train_batch_size=8192")
    assert result.status == 2
    assert "there are 7473 usable training rows" in result.out


def test_a_broken_task_is_reported_at_its_line(cli, repository):
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS, task="x = 1\nimport no_such_package\n")
    assert "recipes/tiny/v1/task.py:2" in cli("check", "tiny").out
