"""Servers as they really behave: outages, bills, reasoning, retirement and batches."""

import json
from datetime import date, timedelta
from pathlib import Path

import polars as pl
import pytest
import toy
from fake_openai import PRICES, thoughts
from helpers import cli, one_round, outcomes, run, untracked_process, wait_until

import autotune
from autotune.commands.export import export_traces
from autotune.config.sources import OpenAITeacher
from autotune.errors import InputError, RunWarning, SourceError
from autotune.sources.paid.chat_api import ChatApi
from autotune.sources.paid.completions import stated_cost
from autotune.storage.run import Run
from autotune.types import Prompt, Request

OUTAGES = ["drop", "hang", "text", "empty", "error_in_200", "no_choices", "billed_408", "503", "429", "busy", "blank"]


def exported():
    export_traces(Run.open("toy"), Path("t.jsonl"))
    return pl.read_ndjson("t.jsonl").with_columns(trace=pl.col("messages").list.last().struct["content"])


class TestOutages:
    @pytest.mark.parametrize("how", OUTAGES)
    def test_a_lasting_one_halts_the_run_and_costs_no_prompt_a_try(self, how, server, paid):
        config = paid | one_round(100) | {"teacher": paid["teacher"] | {"attempts": 1, "timeout": 0.3}}
        server.behave = lambda n: "ok" if n < 40 else how
        with pytest.raises(SourceError, match="still not serving"):
            run(config)
        halted = autotune.load("toy").result
        assert halted.n_paid - 40 < 2 * 8 and server.bill <= halted.usd + 1e-12
        server.behave = lambda n: "ok"
        result = run(config)
        assert (outcomes(result), result.n_cot, result.n_uncovered) == ({"kept": 100}, 100, 0)
        assert autotune.audit("toy").failures == []

    @pytest.mark.parametrize("how", ["flagged", "too_long", "billed_filter", "wait 86400"])
    def test_refusals_of_every_prompt_give_none_up(self, how, server, paid):
        server.behave = lambda n: "ok" if n < 20 else how
        with pytest.raises(SourceError):
            run(paid | one_round(100))
        server.behave = lambda n: "ok"
        assert len(server.times) < 20 + 16 and outcomes(run(paid | one_round(100))) == {"kept": 100}

    @pytest.mark.parametrize(("how", "n_poisoned"), [("500", 3), ("invalid", 2)])
    def test_the_last_few_prompts_halt_a_run_only_once(self, how, n_poisoned, server, paid):
        server.behave = lambda n: "ok" if n < 20 - n_poisoned else how
        with pytest.raises(SourceError):
            run(paid | one_round(20), "teacher.concurrency=1")
        result = run(paid | one_round(20), "teacher.concurrency=1")
        assert (outcomes(result), result.n_uncovered) == ({"kept": 20 - n_poisoned, "deferred": n_poisoned}, 0)

    def test_one_that_uses_up_the_budget_is_no_orderly_stop(self, server, paid):
        server.behave = lambda n: "ok" if n < 20 else "text"
        with pytest.raises(SourceError, match="set aside"):
            run(paid | one_round(100), "budget.usd=0.14")

    def test_a_passing_one_is_waited_out(self, server, paid):
        server.behave = lambda n: OUTAGES[n % 10] if 20 <= n < 32 else "ok"
        assert outcomes(run(paid | one_round(60), "teacher.attempts=1", "teacher.timeout=0.5")) == {"kept": 60}

    def test_the_command_exits_with_1(self, server, paid):
        server.behave = lambda n: "drop"
        done = cli("run", toy.write_toml("c.toml", paid), "--set", "teacher.concurrency=1", status=1)
        assert "still not serving" in done.stderr and "gold" not in done.stderr and len(server.times) == 2

    @pytest.mark.parametrize(
        ("how", "cause"),
        [
            ("quota", "empty"),
            ("unknown_model", "does not serve"),
            ("revoked", "refuses the key"),
            ("bad_field", "temperature"),
            ("old_name", "max_tokens_field"),
            ("no_room", "Lower teacher.max_tokens"),
        ],
    )
    def test_a_refused_setting_halts_the_run_for_nothing(self, how, cause, server, paid):
        server.behave = lambda n: how
        with pytest.raises(SourceError, match=cause):
            run(paid)
        assert len(server.times) == (8 if how == "bad_field" else 1)
        server.behave = lambda n: "ok"
        result = run(paid, "teacher.max_tokens=100")
        assert result.certified and result.n_paid == result.n_cot == server.billed.total()

    @pytest.mark.parametrize("how", ["500", "drop", "bad_field"])
    def test_one_prompt_that_the_server_fails_on_waits_for_the_next_start(self, how, server, paid):
        def is_poison():
            return server.bodies[-1]["messages"] == server.bodies[min(3, len(server.bodies) - 1)]["messages"]

        toy.write(paid["prompts"]["path"], toy.rows(100))
        server.behave = lambda n: how if n >= 3 and is_poison() else "ok"
        config = paid | {"epsilon": 0.3, "student": {"kind": "python", "class": "toy:Dunce"}}
        first = run(config)
        assert (first.stop_reason, first.n_cot, first.n_uncovered) == ("pool_exhausted", 59, 0)
        server.behave = lambda n: "ok"
        assert "left for later" in first.notes[0] and run(config).n_cot == 60
        assert autotune.audit("toy").failures == []

    @pytest.mark.parametrize("is_mended", [True, False])
    def test_a_trace_whose_check_timed_out_is_checked_again_and_not_bought_again(self, is_mended, server, paid):
        config = paid | one_round(6) | {"verifier": {"kind": "python", "function": "toy:sleepy", "timeout": 0.2}}
        server.behave = lambda n: "wrong" if n == 3 else "ok"
        Path("hang").touch()
        with pytest.raises(SourceError, match="no verdict on 1 of"):
            run(config)
        if is_mended:
            Path("hang").unlink()
        result = run(config)
        assert outcomes(result) == ({"kept": 6} if is_mended else {"kept": 5, "error": 1})
        assert (result.n_uncovered, server.billed.total()) == (0, 6)


class TestTheBill:
    def test_requests_widen_from_one(self, server, paid):
        server.delay = 0.05
        run(paid | one_round(32))
        assert server.times[1] - server.times[0] >= 0.05 and max(server.widths) == 8

    def test_thinking_that_max_tokens_does_not_cap_costs_one_request(self, server, paid):
        server.behave = lambda n: "overrun"
        for _ in range(2):
            with pytest.raises(SourceError, match='max_tokens_field = "max_completion_tokens"'):
                run(paid, "budget.usd=0.25")
        assert server.billed.total() == 1
        result = run(paid, "budget.usd=0.25", "teacher.max_tokens_field=max_completion_tokens")
        assert result.certified and result.usd == pytest.approx(server.bill) and max(server.billed.values()) == 1

    @pytest.mark.parametrize("markup", [0.5, 3, 12])
    def test_a_stated_cost_is_believed_and_reserved_by(self, markup, server, paid):
        server.markup, server.states_cost = markup, True
        result = run(paid | one_round(400), "budget.usd=0.2")
        assert result.stop_reason == "budget" and server.bill == pytest.approx(result.usd) and result.usd <= 0.2
        assert result.usd > 0.2 - 0.013 * max(1, markup) and autotune.audit("toy").failures == []
        assert run(paid | one_round(400), "name=b", "budget.usd=0").usd_standalone == pytest.approx(result.usd)

    @pytest.mark.parametrize("how", ["no_cost", "aborted"])
    def test_a_dearer_price_is_booked_for_replies_that_omit_it_or_fail(self, how, server, paid):
        server.markup, server.states_cost, server.behave = 12, True, lambda n: how if n % 2 else "ok"
        result = run(paid | one_round(400), "budget.usd=0.5")
        assert 0.3 < server.bill == pytest.approx(result.usd) and result.usd <= 0.5

    def test_the_first_reply_above_its_reservation_is_the_only_overshoot(self, server, paid):
        server.markup, server.states_cost = 100, True
        result = run(paid, "budget.usd=0.05")
        assert server.billed.total() == 1 and 0.05 < server.bill == pytest.approx(result.usd)
        assert autotune.audit("toy").failures == []

    def test_a_server_without_prices_that_states_costs_needs_a_budget(self, server, paid):
        server.states_cost = True
        with pytest.raises(SourceError, match="reports a cost, and the run has no budget"):
            run(paid, "budget.usd=", "teacher.usd_per_mtok=")
        assert server.billed.total() == 1

    @pytest.mark.parametrize("how", ["billed_408", "billed_filter", "priority", "cache_write"])
    def test_billed_errors_and_surcharges_are_booked(self, how, server, paid):
        server.behave = lambda n: how if n % 2 else "ok"
        result = run(paid | one_round(200), "budget.usd=0.1")
        assert 0.03 < server.bill <= result.usd + 1e-12 <= 0.1 and autotune.audit("toy").failures == []

    def test_the_providers_part_of_a_cost_is_added_only_with_the_users_own_key(self):
        usage = {"cost": 1, "cost_details": {"upstream_inference_cost": 20}}
        assert [stated_cost({"usage": usage | {"is_byok": own}}) for own in (False, True)] == [1, 21]

    @pytest.mark.parametrize(
        ("host", "field"),
        [
            ("api.openai.com", "max_completion_tokens"),
            ("x.services.ai.azure.com", "max_completion_tokens"),
            ("api.x.ai", "max_completion_tokens"),
            ("dashscope-intl.aliyuncs.com", "max_completion_tokens"),
            ("api.deepseek.com", "max_tokens"),
            ("openrouter.ai", "max_tokens"),
        ],
    )
    def test_each_host_gets_the_limits_that_it_obeys(self, host, field):
        settings = OpenAITeacher(kind="openai", model="m", base_url=f"https://{host}/v1", usd_per_mtok=PRICES)
        body = ChatApi(settings, "{prompt}").order(Request(Prompt(0, 0, "Hi"), 0)).body
        ceiling = {"provider": {"max_price": {"prompt": 10, "completion": 40}}} if host == "openrouter.ai" else {}
        assert body == {"model": "m", field: 4096, "messages": [{"role": "user", "content": "Hi"}]} | ceiling


class TestFunctions:
    @pytest.fixture
    def config(self, paid):
        return paid | {"teacher": {"kind": "python", "function": "toy:paid"}}

    @pytest.mark.parametrize("overrides", [[], ["teacher.max_usd_per_call=0.01", "teacher.concurrency=4"]])
    def test_a_reported_cost_is_held_to_the_budget(self, overrides, config):
        result = run(config, "budget.usd=0.205", *overrides)
        assert result.stop_reason == "budget" and 0.18 < result.usd == pytest.approx(0.01 * len(toy.calls))
        assert result.usd <= 0.205 and autotune.audit("toy").failures == []

    def test_a_cost_with_no_budget_halts_the_run(self, config):
        with pytest.raises(SourceError, match="no budget"):
            run(config, "budget.usd=")
        assert len(toy.calls) == 1

    def test_one_that_hangs_times_out(self, config):
        with pytest.raises(SourceError, match="timeout"):
            run(config, "teacher.function=toy:slow", "teacher.timeout=0.001")
        assert run(config, "teacher.function=toy:slow").certified

    def test_a_call_that_is_late_is_waited_for_and_not_made_again(self, config):
        run(config | one_round(5), "teacher.function=toy:slow", "teacher.timeout=0.008", "teacher.concurrency=8")
        assert len(toy.calls) == 5

    def test_mending_one_that_raised_keeps_its_replies(self, config, tmp_path):
        source = "import toy\ndef teach(prompt, sample):\n    {}\n    return toy.paid(prompt, sample)"
        config |= one_round(30) | {"folder": str(tmp_path)}
        Path("broken.py").write_text(source.format("assert len(toy.calls) < 10"))
        Path("mended.py").write_text(source.format("pass"))
        with pytest.raises(SourceError, match="AssertionError"):
            run(config, "teacher.function=broken:teach")
        result = run(config, "teacher.function=mended:teach")
        assert result.n_cot == len(toy.calls) == len(set(toy.calls)) == 30
        assert exported()["writer"].str.starts_with("broken:teach").sum() == 10
        assert autotune.audit("toy").failures == []


class TestReasoning:
    def test_it_is_kept_in_each_form(self, server, paid):
        forms = list(thoughts(""))
        server.behave = lambda n: forms[n]
        run(paid | one_round(len(forms)))
        assert exported()["trace"].str.contains(r"^<think>\nDeep thought.\n</think>\nAnswer: \d+$").sum() == len(forms)

    @pytest.mark.parametrize("how", ["hidden", "hidden_in_total", "redacted"])
    def test_a_teacher_that_hides_it_is_caught_by_the_first_replies(self, how, server, paid):
        server.behave = lambda n: how
        estimate = autotune.plan(paid, pilot=20)
        assert estimate.pilot["accuracy"] == 0 and "hides it" in " ".join(estimate.notes)
        with pytest.raises(SourceError, match="reasoning_effort"):
            run(paid)
        assert server.billed.total() <= 6 and not toy.Memory.trained_on
        assert run(paid, "teacher.allow_hidden_reasoning=true").certified and max(server.billed.values()) == 1


class TestReplacing:
    @pytest.mark.parametrize("other", [{"model": "other"}, {"kind": "python", "function": "toy:teacher"}])
    def test_earlier_traces_stay_and_prompts_that_were_given_up_reopen(self, other, server, paid):
        toy.write(paid["prompts"]["path"], toy.rows(100))
        config = paid | {"epsilon": 0.3, "student": {"kind": "python", "class": "toy:Dunce"}}
        server.behave = lambda n: "wrong" if n % 2 else "ok"
        first = run(config, "teacher.attempts=1")
        server.behave = lambda n: "ok"
        second = run(config | {"teacher": other if "kind" in other else paid["teacher"] | other})
        assert (first.n_uncovered, second.n_cot) == (30, 90) and "30 from teacher at 127.0.0.1" in second.notes[-1]
        assert exported()["writer"].value_counts()["count"].to_list() == [30, 30]
        assert autotune.audit("toy").failures == []

    def test_a_model_that_retires_in_the_middle_of_a_round(self, server, paid):
        server.behave = lambda n: "unknown_model" if n >= 10 and server.bodies[-1]["model"] == "teacher" else "ok"
        with pytest.raises(SourceError, match="can go on with another"):
            run(paid | one_round(30))
        result = run(paid | one_round(30), "teacher.model=other", "teacher.usd_per_mtok.input=11")
        assert result.n_cot == server.billed.total() == len(server.billed) == 30
        assert autotune.audit("toy").failures == []

    def test_recorded_traces_can_give_way_to_a_server(self, server, paid):
        first = run(paid | {"teacher": {"kind": "recorded"}}, "budget.traces=20")
        second = run(paid)
        assert second.certified and len(exported()) == second.n_cot == first.n_cot + server.billed.total()

    def test_what_the_server_lists_is_read_before_spending(self, server, paid):
        server.listing = {"shutdown_date": str(date.today() + timedelta(10))}
        assert "retires 'teacher'" in autotune.plan(paid).notes[0]
        for listing, cause in (({"shutdown_date": "2026-07-24"}, "retired"), ({"max_model_len": 200}, "no room")):
            server.listing = listing
            with pytest.raises(InputError, match=cause):
                run(paid)
        assert not server.times


class TestBatches:
    @pytest.fixture
    def config(self, paid):
        return paid | one_round(20) | {"teacher": paid["teacher"] | {"batch": True}}

    def leave_one_out(self, server, config):
        server.batch_end = "in_progress"
        process = untracked_process(config)
        wait_until(lambda: any("batch" in json.loads(p.read_text()) for p in Path().rglob("batch.json")))
        process.kill()
        process.wait()
        server.batch_end = "completed"

    @pytest.mark.parametrize("change", ["teacher.batch=false", "teacher.model=other", "budget.usd=0"])
    def test_a_resume_collects_the_batch_that_is_out(self, change, server, config):
        self.leave_one_out(server, config)
        result = run(config, change)
        assert (len(server.batches), result.n_cot, server.billed.total()) == (1, 20, 20)
        assert result.usd == pytest.approx(server.bill)

    def test_output_that_has_expired_stays_charged_and_is_bought_again(self, server, config):
        self.leave_one_out(server, config)
        del server.files[server.batch("batch-0")["output_file_id"]]
        with pytest.warns(RunWarning, match="no longer has the output"):
            result = run(config)
        assert (result.n_cot, result.n_paid, server.billed.total()) == (20, 40, 40) and result.usd > server.bill

    def test_a_passing_404_or_a_maintenance_page_does_not_lose_it(self, server, config):
        server.hiccups = [200, 404]
        with pytest.raises(SourceError, match="does not answer as the Batch API"):
            run(config)
        assert run(config).n_cot == server.billed.total() == 20

    def test_the_last_of_a_budget_does_not_go_in_ever_smaller_ones(self, server, config):
        result = run(config | one_round(500), "budget.usd=0.5")
        assert result.stop_reason == "budget" and len(server.batches) <= 4

    def test_one_over_the_limit_on_enqueued_tokens_is_sent_in_parts(self, server, config):
        server.max_enqueued = 7
        result = run(config)
        assert result.n_cot == result.n_paid == server.billed.total() == 20 and len(server.batches) == 6

    def test_a_submission_whose_answer_was_lost_is_found_again(self, server, config):
        server.behave = lambda n: "drop"
        assert (run(config).n_cot, len(server.batches)) == (20, 1)

    def test_what_an_expired_batch_never_ran_is_sent_again(self, server, config):
        server.batch_end, server.batch_share = "expired", 0.6
        result = run(config)
        assert len(server.batches) > 2 and result.n_paid == server.billed.total() == len(server.billed) == 20

    def test_the_budget_holds(self, server, config):
        result = run(config, "budget.usd=0.03")
        assert result.stop_reason == "budget" and 0 < server.bill == pytest.approx(result.usd) and result.usd <= 0.03

    def test_a_run_of_a_thousand_traces_needs_a_handful(self, server, paid):
        server.faults(0, ["wrong"], 0.2)
        result = run(paid, "teacher.batch=true", "student.class=toy:Dunce", "budget={traces=1000}")
        assert [len(server.files[b["input_file_id"]]) for b in server.batches.values()] == [32, 96, 128, 256, 488]
        assert result.n_cot == 1000 and autotune.audit("toy").failures == []
