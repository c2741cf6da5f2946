"""Against a real master. Each test's body runs in a network namespace of its own."""

import logging
import signal
import subprocess
import sys
import threading
from logging.handlers import BufferingHandler

import numpy as np
import psutil
import pytest
from support import tiny_models
from support.namespaces import in_namespace, require_module
from support.pools import MooncakeMaster, check_every_layout_hits_every_other, counter, fresh_prompt, hit, start
from support.reference import assert_idle, assert_matches, greedy
from support.servers import wait_until

from headrace.transfer.mooncake_store import MooncakeStore

pytestmark = pytest.mark.slow

POOL = MooncakeMaster.URL


@pytest.mark.parametrize("body", ["layouts", "damaged_values", "master_faults", "storage_node_faults", "full_store"])
def test_mooncake(tmp_path, body):
    require_module("mooncake.store")
    in_namespace(f"transfer.test_mooncake_pool:{body}", tmp_path)


def layouts(folder):
    MooncakeMaster().start()
    model = tiny_models.save("deepseek-v3.2", folder)
    check_every_layout_hits_every_other(folder, model, POOL, [{}, {"tp": 2, "dcp": 2, "pcp": 2}], kv_pool_size="64M")


def damaged_values(folder):
    MooncakeMaster().start()
    model, keys, put = tiny_models.save("llama", folder), [], MooncakeStore.put
    MooncakeStore.put = lambda store, names, rows: keys.extend(names) or put(store, names, rows)
    store = MooncakeStore(POOL.removeprefix("mooncake://"), 2**26)
    store.register(junk := np.ones((1, 4096), np.uint8))
    with start(folder, POOL, kv_pool_size=0) as writer, start(folder, POOL, kv_pool_size=0) as reader:
        for size in (None, 100, 640, 4096):  # evicted, short, corrupt, long
            keys.clear()
            assert hit(writer, model, prompt := fresh_prompt()) == 0
            store.discard(victim := keys[2 * 5 + 1])
            if size:
                put(store, [victim], junk[:, :size])
            assert hit(reader, model, prompt | {"cache_salt": "other"}) == 0
            assert hit(reader, model, prompt) == 15
            with start(folder, POOL, kv_pool_size=0) as another:
                assert hit(another, model, prompt) == 39
        assert counter(reader, "failures") == 3


def master_faults(folder):
    master, model = MooncakeMaster(), tiny_models.save("llama", folder)
    options = {"kv_pool_size": "64M", "kv_pool_timeout": 0.5}
    with start(folder, POOL, **options) as writer, start(folder, POOL, **options) as reader:

        def shares_a_prompt():
            hit(writer, model, prompt := fresh_prompt())
            return hit(reader, model, prompt) == 39

        assert not shares_a_prompt()
        master.start()
        wait_until(shares_a_prompt)
        for fault, repair in (master.freeze, master.thaw), (master.kill, master.start):
            failures, timer = counter(reader, "failures"), threading.Timer(0.05, fault)
            timer.start()
            while counter(reader, "failures") == failures:
                assert_matches(model, reader.generate([fresh_prompt(20) for _ in range(6)], greedy(5, logprobs=1)))
            timer.join()
            assert_matches(model, reader.generate([fresh_prompt(20) for _ in range(6)], greedy(5, logprobs=1)))
            repair()
            wait_until(shares_a_prompt)
        assert_idle(reader)


def storage_node_faults(folder):
    MooncakeMaster().start()
    model, options = tiny_models.save("llama", folder), {"kv_pool_size": 0, "kv_pool_timeout": 0.5}
    master = POOL.removeprefix("mooncake://")
    store = f"from headrace.transfer.mooncake_store import MooncakeStore; store = MooncakeStore({master!r}, 2**26)"
    with start(folder, POOL, **options) as writer, start(folder, POOL, **options) as reader:

        def shares_a_prompt():
            hit(writer, model, prompt := fresh_prompt())
            return hit(reader, model, prompt) == 39

        for fault in (signal.SIGSTOP, signal.SIGKILL):
            with subprocess.Popen([sys.executable, "-c", f"{store}; input()"], stdin=subprocess.PIPE) as node:
                wait_until(shares_a_prompt)
                hit(writer, model, stranded := fresh_prompt())
                node.send_signal(fault)
                assert hit(reader, model, stranded) == 0
                node.kill()
        assert_idle(reader)


def full_store(folder):
    MooncakeMaster().start()
    logging.getLogger("headrace").addHandler(log := BufferingHandler(100))
    store = MooncakeStore(POOL.removeprefix("mooncake://"), 2**24)
    open_ports = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    exposed = [port for ip, port in open_ports if ip != "127.0.0.1"]
    assert exposed and all(f":{port}" in log.buffer[0].getMessage() for port in exposed), open_ports
    store.register(filler := np.ones((1, 2**21), np.uint8))
    keys = []
    for size in (2**21, 2**18, 2**15, 2**12, 2**9):  # A lookup keeps a value from being evicted.
        while store.put([key := f"filler {len(keys)}"], filler[:, :size]):
            keys.append(key)
            store.holds(keys)
    model = tiny_models.save("llama", folder)
    with start(folder, POOL, kv_pool_size=0) as writer, start(folder, POOL, kv_pool_size=0) as reader:
        store.holds(keys)
        hit(writer, model, fresh_prompt())
        assert (counter(writer, "saved_bytes"), counter(writer, "failures")) == (0, 0)
        for key in keys:
            store.discard(key)
        hit(writer, model, prompt := fresh_prompt())
        assert hit(reader, model, prompt) == 39
