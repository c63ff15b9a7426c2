import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel
os.environ["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "120"  # its 20 are too few on a busy machine
for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)

import pytest  # noqa: E402
import toy  # noqa: E402
from fake_openai import KEY, FakeOpenAI  # noqa: E402
from hypothesis import settings  # noqa: E402

import autotune  # noqa: E402, F401  (turns telemetry off before any library is imported)
from autotune.cli.main import main  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def no_user_profile(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    toy.calls.clear()
    toy.Memory.generated, toy.Memory.trained_on = 0, []
    return tmp_path / "home"


@pytest.fixture
def prompts(tmp_path):
    return toy.write(tmp_path / "prompts.jsonl", toy.rows(3000))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with FakeOpenAI() as fake:
        yield fake
        fake.shutdown()


@pytest.fixture
def paid(server, prompts, monkeypatch):
    """A config with a paid teacher."""
    monkeypatch.setattr("autotune.sources.paid.throttle.BACKOFF", (0.01,) * 9)
    return toy.config(prompts, teacher=server.settings(concurrency=8), budget={"usd": 5})


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """A real Llama with random weights and a chat template, small enough to train in seconds."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from autotune.students.transformer import byte_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("tiny-lm"), byte_tokenizer()
    tokenizer.chat_template = (  # it strips reasoning, as some real ones do
        "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    torch.manual_seed(0)
    shape = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        initializer_range=0.2,
        **shape,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def call(monkeypatch, capsys):
    """The command in this process, where its imports are paid for once."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["autotune", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return invoke
