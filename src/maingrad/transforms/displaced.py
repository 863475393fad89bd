"""Notices when other code has put something else in a wrapper's place."""

import gc
import warnings
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from maingrad.errors import MaingradError
from maingrad.transforms.wrap import is_wrapped

# Enough for a closure, a partial, a global, or an attribute of the module or of the caller.
_DEPTH = 4


class Installed:
    """Every module's wrapped forward, as the engine left it."""

    def __init__(self, model: nn.Module, *, essential: bool) -> None:
        """The wrappers are `essential` if the result, and not only the speed, depends on them."""
        self._essential = essential
        self._entries = [
            [name, module, vars(module)["forward"]]
            for name, module in model.named_modules()
            if "forward" in vars(module) and is_wrapped(module)
        ]

    def restore(self) -> None:
        for entry in self._entries:
            name, module, ours = entry
            if (found := vars(module).get("forward")) is ours:
                continue
            # At a change of mode, transformers gives some modules their class's forward anew.
            if found is None or (isinstance(found, MethodType) and found.__func__ is type(module).forward):
                vars(module)["forward"] = ours
                continue
            if not _refers_to(found, ours):
                what = f"the forward of {name or 'the model'} was replaced after the Engine was built"
                if self._essential:
                    raise MaingradError(
                        f"{what}, and with it the engine's own. Replace it before that, or call the one that "
                        "was there from the new one"
                    )
                warnings.warn(f"{what}, so it runs without the engine's kernels and options", stacklevel=1)
            entry[2] = found


def _refers_to(function: Any, target: Any) -> bool:
    level = [function]
    for _ in range(_DEPTH):
        level = [one for one in gc.get_referents(*level) if not isinstance(one, ModuleType | type)]
        if any(one is target for one in level):
            return True
    return False
