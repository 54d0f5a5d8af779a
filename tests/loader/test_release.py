"""What scripts/wheels builds for is what the loader supports, under the names that it looks for."""

import subprocess
from pathlib import Path

import pytest

from respool._loader.key import NEWEST_TORCH, OLDEST_TORCH, supported_torch, unpacked_torch

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_a_release_has_an_engine_for_every_supported_version():
    command = ["bash", "-c", 'source "$0"; echo "${release_torches[@]}"', SCRIPTS / "common.sh"]
    releases = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    supported = {f"2.{minor}" for minor in range(OLDEST_TORCH[1], NEWEST_TORCH[1] + 1)}
    assert {release.rpartition(".")[0] for release in releases} == supported


def test_the_files_of_a_torch_say_what_importing_it_does():
    torch = supported_torch()
    assert unpacked_torch(torch.root) == torch


@pytest.mark.parametrize(
    "arguments",
    [["--torch", "2.1"], ["--torch", "2.16,2.9"], ["--python", "3.10"], ["--python", ","], ["--out"], ["x"]],
)
def test_bad_options_get_the_usage(arguments):
    result = subprocess.run([SCRIPTS / "wheels", *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "usage: scripts/wheels" in result.stderr
