"""Interruptions, changed configs and changed prompts."""

import errno
import random
import shutil
import signal

import psutil
import pytest
import toy
from helpers import automaton, n_steps, run, substance, untracked_process, wait_until

import autotune
from autotune.errors import InputError
from autotune.services import dask_cluster as cluster
from autotune.services.watcher import Watcher
from autotune.storage import journal
from autotune.storage.run import Run

BOOSTED = automaton(method="autotune", epsilon=0.1, weak_size=60)


@pytest.mark.parametrize("config", [BOOSTED, automaton(epsilon=0.01, reference={"kind": "builtin", "coverage": 8})])
def test_signals_at_any_moment_change_nothing(config, home):
    undisturbed, rng = run(config, "name=undisturbed").path, random.Random(0)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        goal = n_steps(home / "runs/run") + rng.randint(2, n_steps(undisturbed) // 4)
        process = untracked_process(config)
        wait_until(lambda: n_steps(home / "runs/run") >= goal)  # noqa: B023
        process.send_signal(number)
        assert process.wait(60) != 0
    assert substance(autotune.resume("run", track=False).path) == substance(undisturbed)


def test_a_full_disk_at_each_kind_of_file_loses_nothing(prompts, monkeypatch):
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"})
    failed = set()

    def once(write, name_of):
        def failing(*arguments):
            write(*arguments)
            if (path := name_of(*arguments)).name not in failed:
                failed.add(path.name)
                path.write_bytes(path.read_bytes()[:20])
                raise OSError(errno.ENOSPC, "No space left on device")

        return failing

    with monkeypatch.context() as patch:
        patch.setattr(journal, "_write", once(journal._write, lambda rows, folder, name: folder / f"{name}.parquet"))
        patch.setattr(journal, "write_seal", once(journal.write_seal, lambda folder, previous: folder / "seal.json"))
        patch.setattr(toy.Memory, "save", once(toy.Memory.save, lambda self, folder: folder / "traces.json"))
        for _ in range(18):
            with pytest.raises(OSError, match="No space"):
                run(config)
        result = run(config)
    assert len(toy.calls) == result.n_cot
    assert substance(result.path) == substance(run(config, "name=undisturbed").path)


def test_ranking_keeps_its_finished_shards(prompts, monkeypatch):
    monkeypatch.setattr("autotune.steps.shards.WORTH_KEEPING", 0.0)

    class Interrupter(Watcher):
        seen = set()

        def began(self, run, step):
            self.step = (len(run.journal.steps), step)

        def advanced(self, done, total):
            if self.step[1] == "rank" and self.step not in self.seen:
                self.seen.add(self.step)
                raise KeyboardInterrupt

    while True:
        try:
            result = autotune.run(toy.config(prompts), watcher=Interrupter(), track=False)
            break
        except KeyboardInterrupt:
            continue
    assert Interrupter.seen and toy.Memory.generated == result.n_student + result.n_eval


def test_a_moved_folder_resumes_without_its_prompt_file(prompts):
    shutil.move(run(toy.config(prompts), "budget.traces=20").path, "elsewhere")
    prompts.unlink()
    assert autotune.resume("elsewhere", ["budget.traces=500"], track=False).certified
    assert autotune.audit("elsewhere").passed


def test_a_second_process_is_refused_at_once(home):
    process = untracked_process(automaton(method="autotune", epsilon=0.001))
    try:
        wait_until(lambda: n_steps(home / "runs/run"))
        with pytest.raises(InputError, match="Another process"):
            autotune.resume("run")
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("change", ["seed=1", "method=uniform", "delta=0.1", "problem.length=9", "split.validation=99"])
def test_a_change_that_would_make_past_work_stale_is_refused(change):
    before = substance(run(automaton()).path)
    with pytest.raises(InputError, match=f"{change.partition('=')[0]} was .* new name"):
        run(automaton(), change)
    assert substance("run") == before


def test_a_tighter_epsilon_goes_on_where_the_method_allows():
    loose, tight = run(automaton()), run(automaton(), "epsilon=0.005")
    assert tight.certified and tight.n_cot > loose.n_cot and tight.n_holdout >= 7200
    assert Run.open("run").history.configured.changed == ("epsilon",)
    assert autotune.audit("run").failures == []
    run(BOOSTED, "name=boosted")
    with pytest.raises(InputError, match="epsilon was"):
        run(BOOSTED, "name=boosted", "epsilon=0.05")


def test_an_edited_verifier_is_refused(prompts, tmp_path, monkeypatch):
    config = toy.config(prompts, verifier={"kind": "python", "function": "toy:check"}, budget={"traces": 0})
    run(config)
    monkeypatch.setattr(toy, "check", toy.unruly)
    with pytest.raises(InputError, match="verifier's code"):
        run(config)


class TestChangedPrompts:
    NEW = toy.rows(3000, start=3000, kinds=range(40, 50))

    def sides(self, edition):
        step = Run.open("toy").editions[edition]
        return {prompt: side for side in ("pool", "validation", "certificate") for prompt in step.table(side)["prompt"]}

    def test_the_same_prompts_in_another_order_are_no_change(self, prompts):
        before = n_steps(run(toy.config(prompts)).path)
        assert n_steps(run(toy.config(toy.write(prompts, toy.rows(3000)[::-1]))).path) == before

    def test_new_prompts_that_the_model_gets_right_cost_nothing(self, prompts):
        first = run(toy.config(prompts))
        second = run(toy.config(toy.write(prompts, toy.rows(3000) + toy.rows(100, start=3000, kinds=[0]))))
        assert (second.certified, second.n_cot) == (True, first.n_cot)
        assert second.look_delta == first.look_delta

    @pytest.mark.parametrize("method", ["counterexample", "uniform", "autotune"])
    def test_new_failures_are_bought_and_nothing_twice(self, method, prompts):
        config = toy.config(prompts, method=method, teacher={"kind": "python", "function": "toy:teacher"})
        config |= {"phases": 3} if method == "autotune" else {}
        first = run(config)
        toy.write(prompts, toy.rows(3000) + self.NEW + toy.rows(1000, start=6000))
        second = run(config)
        assert second.n_cot == len(set(toy.calls)) == len(toy.calls) > first.n_cot
        assert self.sides(0).items() <= self.sides(1).items()
        assert second.look_delta < first.look_delta and second.n_holdout > 1300
        assert autotune.audit("toy").failures == []
        if method == "counterexample":
            assert all(int(prompt.split()[6].strip(",")) >= 3000 for prompt, _ in toy.calls[first.n_cot :])
        if method == "autotune":
            assert len(second.phases) == 6 and len(second.model) == 3

    def test_deleted_and_edited_rows_leave_later_training(self, prompts):
        run(toy.config(prompts))
        learned = set(toy.Memory.trained_on)
        toy.Memory.trained_on = []
        edited = next(row for row in toy.rows(3000) if row["question"] in learned) | {"reasoning": "Edited."}
        toy.write(prompts, [row for row in toy.rows(3000) if row["question"] not in learned] + [edited] + self.NEW)
        run(toy.config(prompts))
        assert toy.Memory.trained_on and not learned & set(toy.Memory.trained_on)
        assert autotune.audit("toy").failures == []


def test_dask_gives_the_same_run_also_when_a_worker_is_killed(monkeypatch):
    killed, send = [], cluster._map

    def sabotage(client, run, work, shards):
        for result in send(client, run, work, shards):
            if len(run.history.rounds) == 3 and not killed:
                killed.append(min(client.run(lambda: __import__("os").getpid()).values()))
                psutil.Process(killed[0]).kill()
            yield result

    monkeypatch.setattr(cluster, "_map", sabotage)
    monkeypatch.setattr(cluster, "WORTH_SENDING", 0)
    assert substance(run(BOOSTED, "workers.count=2").path) == substance(run(BOOSTED, "name=alone").path)
    assert killed


def test_a_mended_teacher_function_is_recorded_as_the_runs(prompts, monkeypatch):
    config = toy.config(prompts, teacher={"kind": "python", "function": "toy:teacher"})
    with monkeypatch.context() as patch, pytest.raises(autotune.AutoTuneError, match="TypeError"):
        patch.setattr(toy, "teacher", toy.number_of)
        run(config)
    result, bought = run(config), len(toy.calls)
    assert result.certified and run(config).n_cot == run(config, "name=other").n_cot == len(toy.calls) == bought
    assert autotune.audit("toy").failures == []
