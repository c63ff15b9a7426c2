"""A paid service on loopback, which keeps its own bill."""

import json
import random
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import toy

KEY = "sk-test-0123456789abcdef"
PRICES = {"input": 10.0, "output": 40.0}
STORED_PORT = 18431  # the runs under formats/ name their teacher's address


class FakeOpenAI(ThreadingHTTPServer):
    """`behave(n)` names what happens to request n."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.behave, self.delay = (lambda n: "ok"), 0.0
        self.reply = lambda prompt: f"Answer: {toy.number_of(prompt)}"
        self.bill, self.billed, self.times, self.bodies = 0.0, Counter(), [], []
        self.files, self.batches, self.batch_end, self.batch_share = {}, {}, "completed", 1.0
        self.markup, self.states_cost = 1.0, False  # what it really charges, over PRICES
        self.listing, self.max_enqueued, self.in_flight, self.widths = {}, 10**9, 0, []
        self.hiccups = []  # the statuses of pages that the Batch API sends in place of its next answers
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def settings(self, **changes):
        return {
            "kind": "openai",
            "base_url": self.url,
            "model": "teacher",
            "usd_per_mtok": PRICES,
            "max_tokens": 200,
        } | changes

    def faults(self, seed, names, rate):
        self.behave = lambda n: (
            random.Random(f"{seed} {n}").choice(names) if random.Random(f"{n} {seed}").random() < rate else "ok"
        )

    def complete(self, body, how):
        prompt, limit = body["messages"][-1]["content"], body.get("max_tokens") or body["max_completion_tokens"]
        is_uncapped = how == "overrun" and "max_tokens" in body
        read, written = (
            len(prompt) // 4 + 8,
            10 * limit if is_uncapped else limit if how == "length" else min(limit, 30),
        )
        surcharged = {"priority": (1.75, 1.75), "cache_write": (1.25, 1)}.get(how, (1, 1))
        usd = self.markup * (read * PRICES["input"] * surcharged[0] + written * PRICES["output"] * surcharged[1]) / 1e6
        with self.lock:
            self.bill += usd
            self.billed[prompt] += 1
        usage = {
            "prompt_tokens": read,
            "completion_tokens": 5 if how == "hidden_in_total" else written,
            "total_tokens": read + written,
            "completion_tokens_details": {
                "reasoning_tokens": 20 * (how in ("hidden", "hidden_with_steps", "redacted"))
            },
            "prompt_tokens_details": {"cache_write_tokens": read * (how == "cache_write")},
            "cost": usd if self.states_cost and how != "no_cost" else None,
        }
        answer = "Answer: banana" if how == "wrong" else self.reply(prompt)
        message = messages(answer).get(how, {"content": f"I recall it.\n{answer}"})
        choice = {"message": message, "finish_reason": "length" if how == "length" or limit < 30 else "stop"}
        choice |= {"finish_reason": "error"} if how == "aborted" else {}
        return {
            "choices": None if how == "no_choices" else [choice],
            "usage": None if how in ("no_usage", "blank") else usage,
            "service_tier": "priority" if how == "priority" else "default",
        }

    def batch(self, name):
        batch = self.batches[name]
        if batch["status"] == "in_progress" and self.batch_end != "in_progress":
            lines = self.files[batch["input_file_id"]]
            if len(lines) > self.max_enqueued:
                error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
                batch |= {"status": "failed", "errors": {"data": [error]}}
                return batch
            ran = lines[: max(1, round(self.batch_share * len(lines)))]
            self.files[f"out-{name}"] = [
                {
                    "custom_id": line["custom_id"],
                    "response": {
                        "status_code": 200,
                        "body": self.complete(line["body"], self.behave(self.billed.total())),
                    },
                }
                for line in ran
            ]
            self.files[f"err-{name}"] = [
                {"custom_id": line["custom_id"], "response": None, "error": {"code": "batch_expired"}}
                for line in lines[len(ran) :]
            ]
            batch |= {"status": self.batch_end, "output_file_id": f"out-{name}", "error_file_id": f"err-{name}"}
        return batch


def thoughts(answer):
    """The forms in which servers send reasoning."""
    thought, text = "Deep thought.", {"type": "text", "text": answer}
    return {
        "reasoning_content": {"content": answer, "reasoning_content": thought},
        "reasoning": {"content": answer, "reasoning": thought},
        "inline": {"content": f"<think>\n{thought}\n</think>\n{answer}"},
        "opened_by_template": {"content": f"{thought}</think>{answer}"},
        "stray_tag": {"content": f"</think>\n\n{answer}", "reasoning_content": thought},
        "parts": {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, text]},
        "plain_parts": {"content": [{"type": "thinking", "thinking": thought}, text]},
        "details": {
            "content": answer,
            "reasoning_details": [{"type": "reasoning.text", "text": thought}, {"type": "reasoning.encrypted"}],
        },
        "harmony": {
            "content": f"<|channel|>analysis<|message|>{thought}<|end|>"
            f"<|start|>assistant<|channel|>final<|message|>{answer}<|return|>"
        },
        "stripped_harmony": {"content": f"analysis{thought}assistantfinal{answer}"},
    }


def messages(answer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'{{"n":{answer.split()[-1]}}}'}}
    return thoughts(answer) | {
        "tool_call": {"content": None, "tool_calls": [call]},
        "blank": {"content": ""},
        "redacted": {"content": answer, "reasoning": "[REDACTED]"},
        "null": {"content": None},
        "refusal": {"content": None, "refusal": "I will not."},
        "hidden": {"content": answer},
        "hidden_in_total": {"content": answer},
    }


ERRORS = {
    "429": (429, "Slow down"),
    "500": (500, "Oops"),
    "503": (503, "Overloaded"),
    "quota": (429, "insufficient_quota"),
    "unknown_model": (404, "The model does not exist"),
    "revoked": (401, f"Incorrect API key provided: {KEY}"),
    "too_long": (400, "This model's maximum context length is 4096 tokens"),
    "busy": (402, "In-flight budget exhausted"),
    "no_room": (400, "This model's maximum context length is 200 tokens. However, you requested 230 tokens"),
    "old_name": (400, "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
    "billed_408": (408, "The operation was timeout"),
    "billed_filter": (400, "The response was filtered due to the prompt triggering the content management policy"),
    "flagged": (403, "Your account has been flagged for review"),
    "invalid": (400, "Invalid prompt"),
    "bad_field": (400, "Unsupported parameter: temperature"),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def send(self, status, payload, kind="application/json", **headers):
        data = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        parts = self.path.partition("?")[0].split("/")[2:]
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.send(401, {"error": {"message": f"Bad key: {self.headers['Authorization']}"}})
        elif parts == ["models"]:
            self.send(200, {"data": [{"id": "teacher"} | self.server.listing, {"id": "other"}]})
        elif parts == ["batches"]:
            self.send(200, {"data": list(self.server.batches.values()), "has_more": False})
        elif self.server.hiccups:
            self.send(self.server.hiccups.pop(), "<h1>Back soon</h1>", "text/html")
        elif parts[0] == "batches":
            self.send(200, self.server.batch(parts[1]))
        elif parts[1] not in self.server.files:
            self.send(404, {"error": {"message": "No such file"}})
        else:
            self.send(200, "\n".join(map(json.dumps, self.server.files[parts[1]])), "application/octet-stream")

    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.send(401, {"error": {"message": "Bad key"}})
        if self.path.endswith("/files"):
            server.files[name := f"file-{len(server.files)}"] = [
                json.loads(x) for x in re.findall(r'^\{"custom_id.*', raw, re.M)
            ]
            return self.send(200, {"id": name})
        body = json.loads(raw)
        with server.lock:
            server.bodies.append(body)
            how = server.behave(len(server.times))
            server.times.append(time.time())
        if how in ERRORS or how.startswith("wait "):
            status, message = ERRORS.get(how, ERRORS["429"])
            if how.startswith("billed"):
                server.complete(body, "length")
            return self.send(
                status, {"error": {"message": message}}, Retry_After=how[5:] if how.startswith("wait ") else "0"
            )
        if self.path.endswith("/batches"):
            name = f"batch-{len(server.batches)}"
            payload = server.batches[name] = {
                "id": name,
                "status": "in_progress",
                "input_file_id": body["input_file_id"],
            }
        else:
            payload = server.complete(body, how)
        with server.lock:
            server.in_flight += 1
            server.widths.append(server.in_flight)
        time.sleep({"hang": 1.5, "hang_long": 60}.get(how, server.delay))
        with server.lock:
            server.in_flight -= 1
        if how == "drop":
            self.close_connection = True
        elif how == "text":
            self.send(200, f"<h1>Down for maintenance, {KEY}</h1>", "text/html")
        elif how in ("error_in_200", "empty"):
            self.send(200, "" if how == "empty" else {"error": {"code": 502, "message": "Provider returned error"}})
        else:
            self.send(200, payload)
