"""Users' own rewards and objectives. Only a file that is given with `--plugin` is ever run."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from yafsdp.errors import UsageError

Reward = Callable[[str, str, dict[str, Any]], Any]
RewardT = TypeVar("RewardT", bound=Reward)
ClassT = TypeVar("ClassT", bound=type)


class Variant(NamedTuple):
    """A user's objective: a class whose methods replace those of the built-in one, `like`."""

    methods: type
    like: str


REWARDS: dict[str, Reward] = {}
OBJECTIVES: dict[str, Variant] = {}
_files: list[Path] = []
_defined_in: dict[tuple[str, str], str] = {}


def reward(function: RewardT) -> RewardT:
    """Lets `grpo.rewards` name `function(prompt, completion, row)`, which returns a number."""
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise UsageError(f"@yafsdp.reward takes a function with a name, not {function!r:.80}")
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"the reward {name} must be a plain function, and not async")
    try:
        inspect.signature(function).bind("", "", {})
    except TypeError:
        raise UsageError(f"the reward {name} must take (prompt, completion, row)") from None
    _claim("reward", name)
    REWARDS[name] = function
    return function


def objective(*, like: str) -> Callable[[ClassT], ClassT]:
    """Lets a recipe's `objective` name a class, which changes the built-in objective `like`."""

    def register(methods: ClassT) -> ClassT:
        if not isinstance(methods, type):
            raise UsageError(f"@yafsdp.objective takes a class, not {methods!r:.80}")
        _claim("objective", name := methods.__name__.lower())
        OBJECTIVES[name] = Variant(methods, like)
        return methods

    return register


def _claim(kind: str, name: str) -> None:
    """A file may run twice, as when another plugin imports it. Two may not share a name."""
    file = str(Path(sys._getframe(2).f_code.co_filename).resolve())
    if (first := _defined_in.setdefault((kind, name), file)) != file:
        raise UsageError(f"the {kind} {name} is defined in {first} too; rename one")


def loaded_files() -> list[str]:
    """What the ranks must load to know the same names as this process."""
    return list(map(str, _files))


def load_plugins(files: Iterable[str | Path] | None) -> None:
    """Runs each file once. It may import the modules that lie beside it."""
    for file in files or ():
        path = Path(file).expanduser().absolute()
        if path.suffix != ".py" or not path.is_file():
            raise UsageError(f"--plugin: {file} is not an existing .py file")
        if path not in _files:
            _run(path)
            _files.append(path)


def _run(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"yafsdp_plugin_{len(_files)}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # It is the user's program.
        raise UsageError(f"--plugin: {describe_failure(error, str(path))}") from None


def describe_failure(error: BaseException, file: str) -> str:
    """The error in one line, with the last line of the user's `file` that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == file]
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{file}{''.join(lines[-1:])}: {kind}{' '.join(str(error).split()):.500}"
