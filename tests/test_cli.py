"""The command line, and the commands that the docs show."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import toy
import typer
from helpers import ROOT, cli, run

import autotune
from autotune.cli.main import app
from autotune.config import registry
from autotune.flows.training import train_until_certified
from autotune.services.prefect_server import embedded_server
from autotune.services.tracking import Tracking


def test_help_imports_nothing_heavy():
    code = (
        "import sys, autotune.cli.main; print({'numpy', 'polars', 'pydantic', 'prefect', 'torch'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "set()\n"
    assert "certified" in cli("--help").stdout


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("epsilom=0.1", "Unknown key epsilom: did you mean epsilon?"),
        ("teacher.trase=x", "Unknown key teacher.trase: did you mean trace?"),
        ("prompts.epsilon=0.1", "move epsilon above the first [section]"),
        ("epsilon=1.5", "epsilon should be less than 1"),
        ("epsilon=nan", "epsilon should be"),
        ("prompts.path=absent.jsonl", "no file at"),
        ("prompts.answer=gold", "has no column 'gold'. Its columns are: question, reasoning, answer"),
        ('student={kind="table"}', "learns the automaton only"),
        ("student.kind=lora", "has no kind 'lora'"),
        ("student.class=toy:teacher", "add the methods generate, train"),
        ("student.class=absent:Thing", "Cannot import absent:Thing"),
        ("name=../up", "name has the wrong form"),
        ("budget", "--set takes key.path=value"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_any_work(override, cause, call, prompts, home, monkeypatch):
    monkeypatch.setattr(Tracking, "start", lambda self: None)
    status, out, err = call("run", toy.write_toml("c.toml", toy.config(prompts)), "--set", override)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not list(home.glob("runs/*"))


@pytest.mark.parametrize(
    "arguments",
    [["status", "absent"], ["run", "absent.toml"], ["schedule", "c.toml", "--cron", "nightly"], ["export", "x"]],
)
def test_other_bad_input(arguments, call):
    status, _, err = call(*arguments)
    assert status == 2 and err.startswith("Error: ")


def test_a_files_text_cannot_steer_the_terminal(call):
    _, out, _ = call("grade", toy.write("g.jsonl", [{"answer": "1", "response": "Answer: \x1b[2J[red]"}]))
    assert r"\x1b[2J[red]" in out and "1 wrong" in out


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [
        shlex.split(line, comments=True)[1:]
        for block in blocks
        for line in block.splitlines()
        if line.startswith("autotune ")
    ]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_real_commands_options_and_files(page):
    commands = typer.main.get_command(app).commands
    for name, *arguments in commands_in(page):
        commands[name].make_context(name, arguments)
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_docs_commands_run(call, tiny_lm, server, monkeypatch):
    """In order, on a small file and a tiny model. Those that serve until stopped have tests of their own."""
    monkeypatch.setattr("autotune.commands.launch._train", lambda job, tracking: train_until_certified.fn(job))
    monkeypatch.setattr(Tracking, "start", lambda self: None)

    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("data"))
    toy.write("train.jsonl", toy.rows(40))
    toy.write("new.jsonl", [{"question": "What is the number of kind 3?"}])
    toy.write("test.jsonl", [row | {"topic": "t"} for row in toy.rows(3, start=100)])
    toy.write("responses.jsonl", [{"answer": "3", "response": "Answer: 3"}])
    ran = set()
    for arguments in (command for page in PAGES if page.name != "benchmarks.md" for command in commands_in(page)):
        if arguments[0] in ("ui", "schedule"):
            continue
        status, _, err = call(*arguments, *["--set", "epsilon=0.2"] * (arguments[0] == "demo"))
        assert status == 0, (arguments, err)
        ran.add(arguments[0])
        if arguments[0] == "init":
            text = Path("autotune.toml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_lm))
            Path("autotune.toml").write_text(text.replace("[verifier]", "max_new_tokens = 8\n[verifier]"))
    assert ran == set(typer.main.get_command(app).commands) - {"ui", "schedule"}
    assert {"answer", "response"} <= json.loads(call("predict", "autotune", "new.jsonl", "--json")[1])[0].keys()


def test_the_config_reference_is_that_of_the_models():
    written = subprocess.run(
        [sys.executable, "-P", ROOT / "docs/write_config.py"], capture_output=True, text=True
    ).stdout
    assert written == (ROOT / "docs/config.md").read_text(), "run `make docs`"


def snippets_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_docs_python_runs(monkeypatch):
    """Against a real Prefect server, which has the work pool that one of them names."""
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("data"))
    monkeypatch.delenv("AUTOTUNE_HOME")
    pages = ["results.md", "run-format.md", "operating.md"]
    assert {page.name for page in PAGES if "```python" in page.read_text()} == {*pages, "extending.md"}
    Path("snippets.py").write_text("\n".join(snippet for page in pages for snippet in snippets_in(page)))
    with embedded_server() as api:
        monkeypatch.setenv("PREFECT_API_URL", api)
        httpx.post(f"{api}/work_pools/", json={"name": "gpu", "type": "process"}, timeout=120).raise_for_status()
        done = subprocess.run([sys.executable, "-P", "snippets.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert [row["work_pool_name"] for row in httpx.post(f"{api}/deployments/filter", json={}).json()] == ["gpu"]


@pytest.mark.parametrize(("method", "n_cot"), [("FilterOnce", 60), ("FirstFifty", 50)])
@pytest.mark.parametrize("choices", [[], ['verifier={kind="toy-verifier"}']])
def test_the_extensions_that_the_docs_show_make_a_run(method, n_cot, choices, monkeypatch):
    Path("mine.py").write_text("\n".join(snippets_in("extending.md")))
    monkeypatch.setitem(registry.METHODS, "toy-method", f"mine:{method}")
    monkeypatch.setitem(registry.VERIFIERS, "toy-verifier", "mine:AnyOrder")
    rows = [{"question": f"zebra {i}", "words": f"{i} zebra", "answer": f"zebra {i}"} for i in range(100)]
    config = {
        "prompts": {"path": str(toy.write("p.jsonl", rows))},
        "teacher": {"kind": "python", "function": "mine:teach"},
        "student": {"kind": "python", "class": "mine:Lookup"},
        "verifier": {"kind": "python", "function": "mine:check"},
    }
    result = run(config, "epsilon=0.3", "method=toy-method", *choices)
    assert (result.n_cot, result.eta, result.error) == (n_cot, 0, 1)  # every trace is kept, and a table learns no rule
    assert autotune.audit(result.path, run_code=True).failures == []
