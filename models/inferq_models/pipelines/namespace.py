"""Imports a model's files into a package of their own, so that equal file names in other models do not collide.

The model's modules get their own `__import__`, which turns `import helper` into `import PACKAGE.helper`.
"""

import builtins
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from inferq_models.pipelines import api, host

_API = "triton_python_backend_utils"
_numbers = itertools.count()


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: Mapping[str, object]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__builtins__"] = self._builtins
        super().exec_module(module)


class Namespace:
    def __init__(self, home: Path, owner: host.Host) -> None:
        """As in Triton, modules are found in the version's folder, `home`, and in the model's folder above it."""
        self._home = home
        self.name = f"_inferq_model_{next(_numbers)}"
        self._builtins = {**vars(builtins), "__import__": self._import, host.BUILTIN: owner}
        self._package = importlib.util.module_from_spec(ModuleSpec(self.name, None, is_package=True))
        self._package.__path__ = [str(home), str(home.parent)]
        sys.modules[_API] = api
        sys.modules[self.name] = self._package
        sys.meta_path.insert(0, self)

    def load(self, file: str) -> ModuleType:
        return importlib.import_module(".".join([self.name, *Path(file).with_suffix("").parts]))

    def close(self) -> None:
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        for name in list(sys.modules):
            if name.partition(".")[0] == self.name:
                del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{self.name}.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._has(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]

    def _has(self, top: str) -> bool:
        if f"{self.name}.{top}" in sys.modules:
            return True
        # Triton's first releases had models carry a copy of the API's module.
        if top in sys.stdlib_module_names or top == _API:
            return False
        self._claim_paths()
        spec = PathFinder.find_spec(top, self._package.__path__)
        # A folder of data, such as `tokenizers`, must not hide the library of that name.
        return spec is not None and (spec.has_location or not (top in sys.modules or importlib.util.find_spec(top)))

    def _claim_paths(self) -> None:
        """Takes over the folders of its own that the model has put on `sys.path`, where other models would see them."""
        for entry in list(sys.path):
            if str(entry).startswith(str(self._home.parent)):
                sys.path.remove(entry)
                if str(entry) not in self._package.__path__:
                    self._package.__path__.append(str(entry))
