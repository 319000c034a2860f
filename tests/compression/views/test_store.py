"""Which views stay in memory."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from pflash.compression.views.store import ViewStore
from pflash.compression.views.view import Excerpt, Region, View
from pflash.prompt.chat import parse_chat
from support.prompts import conversation
from support.talks import Talk, document


def begun(store, name):
    talk = Talk(store=store)
    talk.ask(document(60, name) + "\n\nWhat?")
    return talk


def is_remembered(talk):
    talk.send()
    return talk.report["decision"] == "repeat"


def room_for(views):
    probe = ViewStore()
    begun(probe, "chat0_")
    return ViewStore(budget_bytes=int(probe.size_bytes * (views + 0.5)))


def test_the_turns_of_one_chat_do_not_evict_another():
    store = room_for(3)
    quiet, busy = begun(store, "chat1_"), begun(store, "chat2_")
    for _ in range(20):
        busy.ask("And?")
    assert is_remembered(quiet) and is_remembered(busy)


def test_the_number_of_chats_is_not_limited():
    store = ViewStore()
    talks = [begun(store, f"chat{number}_") for number in range(20)]
    assert is_remembered(talks[0])


def test_of_latest_turns_the_least_recently_used_leaves():
    store = room_for(2)
    first, second = begun(store, "chat1_"), begun(store, "chat2_")
    first.send()
    begun(store, "chat3_")
    assert (is_remembered(first), is_remembered(second)) == (True, False)


def add_paste(store, number):
    chat = parse_chat(conversation("user", f"{number}語" * 500))
    cuts = tuple(range(1000 + number, 1100 + number))
    pieces = tuple(piece for cut in cuts for piece in (Excerpt(0, cut, cut + 1), f"[line {cut} omitted]\n"))
    view = View({0: pieces}, regions=(Region(0, "plain", cuts, (False,) * 99, 1),))
    store.add(chat, ["start", f"{number:064}"], view, None)


def test_the_budget_bounds_the_real_memory():
    store = ViewStore(budget_bytes=500_000)
    tracemalloc.start()
    for number in range(100):
        add_paste(store, number)
    gc.collect()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 200_000 < used < 500_000


def test_threads_can_share_it():
    store, interval = ViewStore(budget_bytes=200_000), sys.getswitchinterval()

    def work(number):
        add_paste(store, number % 7)
        store.nearest([f"{number % 5:064}"])
        store.pastes(["start"])

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(400)))
    finally:
        sys.setswitchinterval(interval)
    store.forget()
    assert (store.size_bytes, store.pastes(["start"])) == (0, [])
