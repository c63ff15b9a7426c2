"""Reports and exports."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import openai
import pytest
import toy
from helpers import ROOT, automaton, free_port, run, wait_until

import autotune
from autotune.commands.export import export_model, export_pyfunc, export_traces
from autotune.commands.report import write_report
from autotune.errors import InputError
from autotune.storage.run import Run

HOSTILE = "<script>document.title = 'owned'</script><img src=x> {{ 7*7 }}"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_offline_and_shows_text_as_text(server):
    from playwright.sync_api import sync_playwright

    server.faults(0, ["wrong"], 0.2)
    rows = [row | {"question": f"{row['question']} {HOSTILE}"} for row in toy.rows(2000)]
    result = run(toy.config(toy.write("p.jsonl", rows), teacher=server.settings(), budget={"traces": 40}))
    path, problems = Path(write_report(Run.open(result.path), None)["path"]), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("data:", path.as_uri())) or problems.append(request.url)
        )
        page.goto(path.as_uri())
        assert page.title() == "toy: AutoTune report" and "Not certified" in page.inner_text(".verdict")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True] * 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert (
            all(HOSTILE in text for text in page.locator(".samples").all_inner_texts())
            and page.locator(".samples").count() == 3
        )
        page.fill("#search", "BANANA")
        assert 0 < page.locator(".sample:visible").count() < 20
        browser.close()
    assert problems == []


@pytest.fixture
def tuned(tiny_lm):
    rows = [{"question": f"{i} mod 2?", "reasoning": "Hm.", "answer": str(i % 2)} for i in range(200)]
    student = {"kind": "huggingface", "model": str(tiny_lm), "learning_rate": 0.01, "max_new_tokens": 16}
    return autotune.load(run(toy.config(toy.write("p.jsonl", rows), student=student, phases=1)).path)


def served(prompts):
    """By the manual's command, from the folder `merged`."""
    [command] = re.findall(r"^transformers serve.*", (ROOT / "docs/serving.md").read_text(), re.MULTILINE)
    arguments = command.replace("8000", str(port := free_port())).split()[1:]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def ask(prompt):
        assert process.poll() is None
        with suppress(openai.APIConnectionError):
            return client.chat.completions.create(model="merged", messages=[{"role": "user", "content": prompt}])

    with subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", *arguments]) as process:
        try:
            return [wait_until(partial(ask, prompt)).choices[0].message.content for prompt in prompts]
        finally:
            process.kill()


def test_exported_models_give_predicts_responses_and_trl_trains_on_the_traces(tuned, tiny_lm):
    import datasets
    import peft
    import transformers
    import trl

    prompts = ["1001 mod 2?", "78 mod 2?"]
    expected = tuned.predict(prompts)
    assert {row["answer"] for row in expected} <= {"0", "1"}
    for name, loader in (("merged", transformers.AutoModelForCausalLM), ("adapter", peft.AutoPeftModelForCausalLM)):
        export_model(tuned, Path(name), merged=name == "merged")
        model, tokenizer = loader.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
        for prompt, row in zip(prompts, expected, strict=True):
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
            )
            written = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
            assert tokenizer.decode(written, skip_special_tokens=True) == row["response"]
        assert f"{tuned.result.error_bound:.2%}" in Path(name, "README.md").read_text()
    assert autotune.audit("toy", replay=40).failures == []
    assert served(prompts) == [row["response"] for row in expected]

    export_traces(tuned.run, Path("traces.jsonl"))
    traces = datasets.Dataset.from_json("traces.jsonl", cache_dir="cache")
    options = trl.SFTConfig("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    assert trl.SFTTrainer(str(tiny_lm), options, train_dataset=traces).train().training_loss > 0


def test_a_local_model_can_be_the_teacher_or_the_students_own_reference(tuned):
    export_model(tuned, Path("merged"), merged=True)
    teacher = {"kind": "huggingface", "model": "merged", "template": "{prompt}", "max_tokens": 16}
    config = tuned.run.config.model_dump(mode="json") | {"weak_size": 16}
    taught = run(config | {"name": "taught", "teacher": teacher})
    assert 16 <= taught.n_cot <= 32 and taught.eta < 1
    student = config["student"] | {"model": "merged", "template": "{prompt}"}
    iterated = run(
        config
        | {"name": "self", "teacher": None, "reference": {"kind": "self"}, "student": student, "method": "uniform"}
    )
    assert iterated.n_reference >= 16 and iterated.eta < 1


def test_an_ensemble_votes_inside_a_registered_pyfunc_model(home):
    tuned = autotune.load(run(automaton(method="autotune", epsilon=0.2)).path)
    with pytest.raises(InputError, match="--pyfunc"):
        export_model(tuned, Path("folder"), merged=True)
    prompts = [prompt.input for prompt in tuned.run.prompts("validation").take(range(200))]
    expected, uri = (
        [{"answer": row["answer"], "confident": True} for row in tuned.predict(prompts)],
        export_pyfunc(tuned, Path("model"), "walker"),
    )
    shutil.rmtree(tuned.run.path)
    code = f"""
import json, mlflow
mlflow.set_tracking_uri("sqlite:///{home}/mlflow.db")
print(json.dumps([mlflow.pyfunc.load_model(uri).predict({prompts}) for uri in ("model", "{uri}")]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [expected, expected], done.stderr
