"""The plumbing, against a real server. Its model is far too small for its opinion to count."""

import pytest

from statewatch.database.cluster import free_port
from tests.deployment.programs import ROOT, output, program, running
from tests.review.model import SCHEMA, dialogue
from tests.support.sidecar import eventually

pytestmark = [pytest.mark.programs, pytest.mark.long, pytest.mark.timeout(1200)]

KEY = "a-key-for-the-model"


@pytest.fixture
def llama(tmp_path):
    output("bash", "tools/install-llama.sh", cwd=ROOT)
    port, model = free_port(), ROOT / ".tools/llama.cpp/model.gguf"
    flags = ["--model", model, "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    flags += ["--threads", "1", "--parallel", "1", "--ctx-size", "2048"]
    url = f"http://127.0.0.1:{port}"
    with running(tmp_path / "llama.log", program("llama-server"), *flags, ready=f"{url}/health"):
        yield f"{url}/v1"


def test_a_real_server_answers_and_its_cut_off_answer_is_an_error(llama, make_app, serve):
    app = make_app(SCHEMA)

    def reviewed(agent, key=KEY, **options):
        review = {"url": llama, "model": "smol", "timeout_seconds": 400, "options": options}
        sidecar = serve(app, agent=agent, review=review, env={"STATEWATCH_REVIEW_API_KEY": key})
        run = sidecar.finish(sidecar.open(), messages=dialogue())["id"]
        return eventually(lambda: sidecar.get(run)["review"], 500)

    whole = reviewed("whole", temperature=0, repeat_penalty=1.3, max_tokens=300)
    # So small a model keeps to the schema's shape, but not always to its range of numbers.
    assert whole.get("error") in (None, "The answer's `p_wrong` is no number from 0 to 1.")
    assert whole["input_tokens"] > 500 and whole["output_tokens"] > 10

    cut = reviewed("cut", max_tokens=3)
    assert (cut["verdict"], cut["error"]) == ("error", "The answer was cut off.")
    assert "401" in reviewed("stranger", key="another-key")["error"]
