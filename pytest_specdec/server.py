"""The first release's names for the modules that are now in `engines.llamacpp` and `machine`."""

import importlib
import sys

__path__: list[str] = []
_HOMES = {
    "engines.llamacpp": "build client command conda github help_text locate log stream",
    "machine": "device nvidia process",
}

for _home, _names in _HOMES.items():
    for _name in _names.split():
        _module = importlib.import_module(f"pytest_specdec.{_home}.{_name}")
        sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _module
