"""Import a Python file of the user's, as in FILE.py:NAME."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo.errors import UserError, describe


def import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"The file {file} does not exist. Check the path.")
    name = "grpo_user_" + hashlib.sha256(bytes(file)).hexdigest()[:8]
    spec: Any = importlib.util.spec_from_file_location(name, file)  # never None for a .py path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {file} raised {describe(error)}") from None
    return module
