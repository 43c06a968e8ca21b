"""A Django backend that owns its tables. RECIPE holds the end of its settings."""

import os
import queue
import threading
import time

import django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

given = conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": given.pop("dbname"),
        "ATOMIC_REQUESTS": True,
        **{name.upper(): value for name, value in given.items()},
    }
}
exec(os.environ.get("RECIPE", ""))
settings.configure(DATABASES=DATABASES, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x")
django.setup()

from django.core.asgi import get_asgi_application  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.db import connections, models  # noqa: E402
from django.http import HttpResponse, StreamingHttpResponse  # noqa: E402
from django.urls import path  # noqa: E402

from statewatch.instrument import acting_for, current_run  # noqa: E402


class Note(models.Model):
    text = models.TextField()

    class Meta:
        app_label, db_table = "shop", "notes"


jobs, worker = queue.Queue(), None


def job(text):
    try:
        Note.objects.create(text=text)
    finally:
        connections.close_all()


def work():
    while True:
        run_id, text = jobs.get()
        with acting_for(run_id):
            job(text)


def stream(text):
    job(text)
    yield b"done"


def note(request, how, text):
    global worker
    if how == "later":
        threading.Timer(1, job, [text]).start()
    elif how == "queued":
        if worker is None:
            worker = threading.Thread(target=work, daemon=True)
            worker.start()
        jobs.put((current_run(), text))
    elif how == "streamed":
        return StreamingHttpResponse(stream(text))
    else:
        Note.objects.create(text=text)
    while how == "until" and not Note.objects.filter(text=request.GET["text"]):
        time.sleep(0.02)
    if how == "failing":
        raise ValueError("the request fails after its write")
    return HttpResponse("done")


urlpatterns = [path("<how>/<text>", note)]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
