import pytest

from tests.instrument.support import NOTES


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(NOTES)


@pytest.fixture
def no_notes(app):
    app.sql("delete from notes")
