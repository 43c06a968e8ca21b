"""What `make test-release` does differently. It sets RELEASE_SEED, which is unset in CI."""

import os

IS_RELEASE = bool(os.environ.get("RELEASE_SEED"))
SEED = int(os.environ["RELEASE_SEED"]) if IS_RELEASE else 1


def examples(in_ci):
    """How many random examples a test is to try."""
    return in_ci * 10 if IS_RELEASE else in_ci
