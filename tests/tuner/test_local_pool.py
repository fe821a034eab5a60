import itertools
import os

import pytest

import doccc
from doccc.executors import executor_for
from doccc.executors.interface import Device, TaskFailed
from tests.tuner import tasks


def processes(note):
    return tasks.eventually(lambda: note.exists() and note.read_text().split())


def test_a_crash_or_a_hang_costs_only_its_own_task():
    with executor_for(None, jobs=2) as pool:
        with pytest.raises(TaskFailed, match="Segmentation fault"):
            pool.start(tasks.crash, seconds=None).wait()
        with pytest.raises(TaskFailed, match="ran for more than 1 s"):
            pool.start(tasks.hang, os.devnull, seconds=1).wait()
        with pytest.raises(doccc.InputError, match="it is bad"):
            pool.start(tasks.refuse, seconds=None).wait()
        assert pool.start(abs, pool.start(min, -3, 4, seconds=None), seconds=None).result() == 3


def test_a_device_runs_one_task_at_a_time():
    with executor_for(None, jobs=3) as pool:
        started = [
            pool.start(tasks.interval, seconds=None, device=Device("cpu", "any", "any")) for _ in range(3)
        ]
        intervals = sorted(task.result() for task in started)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(intervals))


def test_leaving_the_pool_ends_its_tasks_and_their_children(tmp_path):
    with executor_for(None) as pool:
        pool.start(tasks.hang, tmp_path / "note", seconds=None)
        running = processes(tmp_path / "note")
    assert tasks.eventually(lambda: all(map(tasks.has_ended, running)))
    assert not pool.folder.exists()


def test_a_task_does_not_outlive_a_parent_that_is_killed(spawn, tmp_path):
    script = """
import sys
from doccc.executors.child import call_in_child
from tests.tuner import tasks
call_in_child(tasks.hang, sys.argv[1:], None, None)"""
    parent = spawn("-c", script, tmp_path / "note", env={**os.environ, "TMPDIR": str(tmp_path)})
    running = processes(tmp_path / "note")
    parent.kill()
    assert tasks.eventually(lambda: all(map(tasks.has_ended, running)))
