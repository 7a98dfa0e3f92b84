import os

import pytest

from scripts.lib.programs import MissingProgramError


def find_or_skip(find_program, description):
    """Return `find_program()`. If the program is missing, skip the test, or fail it in CI."""
    try:
        return find_program()
    except MissingProgramError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{description} was NOT tested. {error}")
