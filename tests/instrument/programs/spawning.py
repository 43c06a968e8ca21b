"""Prints which run each kind of background work has, once a request of `r-1` has started it."""

import asyncio
import json
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import anyio.to_thread
import uvloop

from statewatch.instrument import acting_for, current_run

seen = {}
over = threading.Event()  # the request has been answered


def see(name):
    run = current_run()  # before the name shows, for which the main thread waits
    seen.setdefault(name, {run}).add(run)


def job():
    over.wait()
    for _ in range(2):
        see("job: thread")


def retry():
    while True:
        try:
            see("job: retry in a thread")
            return
        except OSError:
            time.sleep(1)


def consume(jobs):
    while (name := jobs.get()) is not None:
        see(name)


def consume_by_iter(jobs):
    for name in iter(jobs.get, None):
        see(name)


def poll(pool):
    while True:
        see("worker: poller")
        pool.submit(see, "worker: what a poller submits")
        time.sleep(0.01)


def poll_until_told():
    while True:
        see("worker: poller with a way out")
        if over.wait(0.01):
            break


def block_elsewhere():
    over.wait()
    while "worker: any loop, after the response" not in seen:
        see("worker: any loop, after the response")


def tick(first=False):
    if first:
        threading.Timer(0, tick).start()
    else:
        see("worker: a timer's timer")


def threads():
    pool, old_pool, queues = ThreadPoolExecutor(1), ThreadPool(1), [queue.Queue(), queue.Queue()]
    with acting_for("r-1"):
        threading.Thread(target=job).start()
        threading.Timer(0.05, see, ["job: timer"]).start()
        threading.Timer(0, tick, [True]).start()
        pool.submit(see, "job: pool").add_done_callback(lambda _: see("job: pool's callback"))
        old_pool.map(see, ["job: ThreadPool"])
        (retrying := threading.Thread(target=retry)).start()
        retrying.join()
        threading.Thread(target=lambda: consume(queues[0]), daemon=True).start()
        threading.Thread(target=consume_by_iter, args=[queues[1]], daemon=True).start()
        threading.Thread(target=poll, args=[pool], daemon=True).start()
        threading.Thread(target=poll_until_told).start()
        threading.Thread(target=block_elsewhere).start()
        with acting_for("r-2"):  # while the first request is still being served
            queues[0].put("worker: queue")
            queues[1].put("worker: queue by iter")
        wait_for(11)
    over.set()
    pool.submit(see, "worker: pool, for a person").result()
    old_pool.map(see, ["worker: ThreadPool, for a person"])
    see("worker: the request's own thread, afterwards")
    wait_for(16)


def wait_for(count):
    for _ in range(3000):
        if len(seen) < count:
            time.sleep(0.01)


async def tasks():
    loop, jobs, answered = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Event()

    async def later():
        await answered.wait()
        see("job: task")
        await asyncio.to_thread(see, "job: a task's thread")
        await anyio.to_thread.run_sync(see, "job: a task's anyio thread")

    async def walk_pages():
        pages = [1, 2]
        while pages:
            see("job: awaited loop")
            pages.pop()

    async def child():
        see("worker: its task")

    async def work():
        while await jobs.get():
            await anyio.to_thread.run_sync(see, "worker: its anyio thread")
            await asyncio.create_task(child())
            see("worker: task")
            jobs.task_done()

    def tock():
        if answered.is_set():
            see("worker: callback that schedules itself")
        loop.call_later(0.01, tock)

    class Listener(asyncio.Protocol):
        def data_received(self, data):
            see("worker: a connection's callback")

    server = await asyncio.start_server(lambda _, writer: writer.write(b"x"), "127.0.0.1", 0)
    with acting_for("r-1"):
        started = [asyncio.create_task(later()), asyncio.create_task(work())]
        loop.call_later(0.5, see, "job: call_later")  # after `tock` has been found out
        tock()
        await loop.create_connection(Listener, *server.sockets[0].getsockname())
        await asyncio.gather(walk_pages())
        jobs.put_nowait(True)
        await jobs.join()
    answered.set()
    await started[0]
    await asyncio.to_thread(wait_for, 10)


def processes():
    with acting_for("r-1"), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        see("job: the request itself")
        seen["worker: forked process"] = {pool.submit(current_run).result()}


{
    "threads": threads,
    "asyncio": lambda: asyncio.run(tasks()),
    "uvloop": lambda: uvloop.run(tasks()),
    "processes": processes,
}[sys.argv[1]]()
print(json.dumps({name: list(runs) for name, runs in seen.items()}))
