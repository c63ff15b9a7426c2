"""`student.server`. vLLM needs a GPU, so its documented endpoints are served here by peft and plain `generate`."""

import json
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers
from fake_openai import Handler
from families import FAMILIES, save, student_of, train

from autotune.errors import AutoTuneError
from autotune.types import Prompt


class Vllm(Handler):
    def do_GET(self):
        listed = [] if self.server.hides_next_listing else self.server.models
        self.server.hides_next_listing = False
        self.send(200, {"data": [{"id": name} for name in listed]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            return self.load_adapter(body) if self.path == "/v1/load_lora_adapter" else self.complete(body)

    def load_adapter(self, body):
        server = self.server
        if body["lora_name"] in server.models or not Path(body["lora_path"]).is_dir():
            return self.send(400, {"error": {"message": "It cannot be loaded."}})
        model = server.load_base()
        if server.applies_adapters:
            model = peft.PeftModel.from_pretrained(model, body["lora_path"])
        server.models[body["lora_name"]] = model
        return self.send(200, "Success", "text/plain")

    def complete(self, body):
        assert (body["min_p"], body["repetition_penalty"]) == (0, 1)
        written = self.server.models[body["model"]].generate(
            input_ids=torch.tensor([body["prompt"]]),
            max_new_tokens=min(body["max_tokens"], 5),  # as if the model's generation config had a cap
            do_sample=body["temperature"] > 0,
            repetition_penalty=1.0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = written.sequences[0, len(body["prompt"]) :].tolist()
        log_probs = torch.cat(written.logits).log_softmax(1)[range(len(tokens)), tokens].tolist()
        finish = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        choice = {"token_ids": tokens, "finish_reason": finish, "logprobs": {"token_logprobs": log_probs}}
        self.send(200, {"choices": [choice if "logprobs" in body else choice | {"logprobs": None}]})


@pytest.fixture
def vllm():
    with ThreadingHTTPServer(("127.0.0.1", 0), Vllm) as server:
        server.lock, server.applies_adapters, server.hides_next_listing = threading.Lock(), True, False

        def serve(base, loader=transformers.AutoModelForCausalLM):
            server.load_base = lambda: loader.from_pretrained(base)
            server.models = {str(base): server.load_base()}
            return student_of(base, server=f"http://127.0.0.1:{server.server_port}/v1")

        server.serve = serve
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_gives_the_local_replies_past_its_length_cap_and_after_another_worker_has_loaded(vllm, tiny_lm):
    served, local = vllm.serve(tiny_lm), student_of(tiny_lm)
    adapter = train(local, Path("adapter").absolute())
    for folder, is_race in ((None, False), (adapter, False), (adapter, True)):
        vllm.hides_next_listing = is_race
        theirs, ours = (student.load(folder).greedy(["1+1"]) for student in (served, local))
        assert theirs.texts == ours.texts and theirs.log_probs == pytest.approx(ours.log_probs, abs=0.01)
    assert len(vllm.models) == 2


def test_a_server_that_ignores_the_adapter_or_holds_other_weights_is_refused(vllm, tiny_lm):
    served, vllm.applies_adapters = vllm.serve(tiny_lm), False
    with pytest.raises(AutoTuneError, match="answers as the base model"):
        served.load(train(served, Path("adapter").absolute())).greedy(["1+1"])
    (scratch := Path("scratch").absolute()).mkdir()
    with pytest.raises(AutoTuneError, match="answers as the base model"):  # before anything is bought
        served.try_training([Prompt(0, 0, "1+1")], 8, scratch, is_new_run=True)
    vllm.models[str(tiny_lm)].lm_head.weight.data.neg_()
    with pytest.raises(AutoTuneError, match="same revision"):
        served.load(None).greedy(["1+1"])


def test_a_server_that_loads_all_of_an_image_and_text_model_gets_an_adapter_under_its_names(vllm, tmp_path):
    base = save(FAMILIES["Qwen3.5"], tmp_path / "base")
    served, local = vllm.serve(base, transformers.AutoModelForImageTextToText), student_of(base)
    adapter = train(local, tmp_path / "adapter")
    expected = local.load(adapter).greedy(["1+1"]).texts
    assert served.load(adapter).greedy(["1+1"]).texts == expected != local.load(None).greedy(["1+1"]).texts
