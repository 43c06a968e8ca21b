import pytest

from tests.repair.support import Scene


@pytest.fixture(scope="module")
def make_scene(make_module_app, serve_module):
    def make(schema, *policies, schemas=("public",), **config):
        app = make_module_app(schema, schemas=schemas)
        return Scene(app, serve_module(app, *policies, **config))

    return make
