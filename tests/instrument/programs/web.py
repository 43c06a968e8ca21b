"""Small backends. Each path writes its last part, after asking the first part's client to."""

import os
import time
import urllib.request

import psycopg


def write(text):
    with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
        connection.execute("insert into notes (text) values (%s)", [text])
    return "done"


def own_url(text):
    return f"http://127.0.0.1:{os.environ['PORT']}/now/{text}"


def bare(environ, start_response):
    start_response("200 OK", [])
    yield write(environ["PATH_INFO"].rpartition("/")[2]).encode()


def flask():
    import flask

    app = flask.Flask(__name__)
    app.get("/now/<text>")(write)
    return app


def fastapi():
    import aiohttp
    import fastapi
    import httpx
    import requests

    app, session, client = fastapi.FastAPI(), requests.Session(), httpx.Client()

    @app.get("/now/{text}")
    def now(text):
        written = False
        while not written:  # in a thread of the application's own, this would be a worker's loop
            written = write(text)
            time.sleep(0)

    @app.middleware("http")  # it runs each handler in a task of its own
    async def passing(request, call_next):
        return await call_next(request)

    @app.get("/background/{text}")
    async def background(text, tasks: fastapi.BackgroundTasks):
        tasks.add_task(write, text)

    @app.get("/calls/{text}")
    def calls(text):
        urllib.request.urlopen(own_url(f"{text}-urllib")).close()
        session.get(own_url(f"{text}-requests")).raise_for_status()
        client.get(own_url(f"{text}-httpx")).raise_for_status()

    @app.get("/awaits/{text}")
    async def awaits(text):
        async with httpx.AsyncClient() as one, aiohttp.ClientSession() as other:
            await one.get(own_url(f"{text}-async-httpx"))
            await other.get(own_url(f"{text}-aiohttp"))

    return app


if __name__ == "__main__":
    from wsgiref.simple_server import make_server

    make_server("127.0.0.1", int(os.environ["PORT"]), bare).serve_forever()
