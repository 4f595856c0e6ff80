"""Fixtures of the tests that use Scull as installed, from outside the checkout."""

import subprocess

import pytest

from tools.harness.clients import client_packages, plain_variables, python_of


@pytest.fixture
def run(tmp_path):
    """Runs a command that must succeed, and gives its output."""

    def call(*command, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=tmp_path,
            env=plain_variables() | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=1800,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.fixture(scope="session")
def client_python():
    packages = client_packages()
    if not packages:
        pytest.skip("needs the wheel and its clients: run scripts/install-clients")
    assert not (packages / "paddle").exists()
    return python_of("clients")


@pytest.fixture
def paddle_python():
    if not python_of("peers").exists():
        pytest.skip("needs Paddle: run scripts/test-full")
    return python_of("peers")
