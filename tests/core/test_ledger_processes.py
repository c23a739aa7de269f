"""Races, kills and interrupts, on real processes that load only the ledger."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from incrowd.core.budget import Budget
from incrowd.core.ledger import Ledger

PRELUDE = """
import os, sys, time
from incrowd import UserError
from incrowd.core.budget import Charge
from incrowd.core.ledger import LedgerEntry

def reserved(epsilon):
    entry = LedgerEntry(epsilon, 1e-9)
    entry.reserve("test", "crm", [], "row", None)
    return entry
"""
RACE = """
print(flush=True)
sys.stdin.read()
try:
    with reserved(1):
        print("released")
except UserError as error:
    print(error)
"""
CHURN = """
while True:
    with reserved(0.1):
        print("released", flush=True)
"""
STALL = """
with reserved(2) as entry:
    entry.budget.spend([Charge("count", entry.budget.rho / 4)])
    print(flush=True)
    while True:  # a signal that arrives just before a long sleep would not interrupt it
        time.sleep(0.05)
"""
DIE_IN_A_WRITE = """
from incrowd.core.ledger_file import get_ledger_path, transaction
with transaction(get_ledger_path(), write=True) as db:
    db.execute("PRAGMA cache_size = 1")  # so that half of the change reaches the file
    db.execute("DELETE FROM jobs")
    db.executemany("INSERT INTO seal VALUES (?)", [["x" * 4000]] * 100)
    os.kill(os.getpid(), 9)
"""


def start(script):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script], text=True, **pipes)


@pytest.mark.parametrize("capped", [True, False])
def test_concurrent_processes_neither_overspend_nor_lose_charges(capped):
    if capped:
        Ledger().set_cap("crm", 1.9, 1e-9)  # room for three jobs at ε = 1
    racers = [start(RACE) for _ in range(20 if capped else 5)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    outcomes = []
    for racer in racers:
        with racer:
            outcomes.append(racer.stdout.read())
    winners = outcomes.count("released\n")
    assert winners == (3 if capped else 5) == Ledger().accounts()[0].jobs
    assert sum("past its cap" in outcome for outcome in outcomes) == len(racers) - winners


def test_kill_at_any_moment_leaves_every_release_charged():
    releases = 0
    for kills, delay in enumerate(np.random.default_rng(0).uniform(0, 0.03, 8), 1):
        with start(CHURN) as worker:
            releases += worker.stdout.readline().count("released")
            time.sleep(delay)
            worker.kill()
            releases += worker.stdout.read().count("released")
        assert releases <= Ledger().accounts()[0].jobs <= releases + kills
    assert releases >= 8


@pytest.mark.parametrize("jobs", [0, 1])
def test_partial_write_is_rolled_back(ledger_path, jobs):
    with start("reserved(1)\n" * jobs + DIE_IN_A_WRITE) as worker:
        assert worker.wait() == -signal.SIGKILL
    assert ledger_path.stat().st_size > 100_000
    assert [account.epsilon for account in Ledger().accounts()] == [1] * jobs


@pytest.mark.parametrize(("stop", "kept"), [(signal.SIGINT, 0.25), (signal.SIGKILL, 1)])
def test_interrupt_keeps_what_was_spent_and_kill_whole_budget(stop, kept):
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with start(restore + STALL) as worker:
        worker.stdout.readline()
        worker.send_signal(stop)
    account = Ledger().accounts()[0]
    assert account.curve[0] == pytest.approx(kept * Budget(2, 1e-9).rho, rel=1e-4)


def test_process_refuses_damaged_ledger(ledger_path):
    ledger_path.write_bytes(b"SQLite format 3\0" + bytes(range(256)) * 20)
    before = ledger_path.read_bytes()
    with start(RACE) as worker:
        assert "left untouched" in worker.communicate()[0]
    assert ledger_path.read_bytes() == before
