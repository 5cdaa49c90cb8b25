"""Users' own rewards and objectives. Only a file that is given with `--plugin` is ever run."""

import ast
import contextlib
import hashlib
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
_defined_in: dict[tuple[str, str], Path] = {}
_digests: dict[Path, str] = {}
_ARGUMENTS = ("prompt", "completion", "row")


def reward(function: RewardT) -> RewardT:
    """Lets `grpo.rewards` name `function(prompt, completion, row)`, which returns a number."""
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise UsageError(f"@yafsdp.reward takes a function with a name, not {function!r:.80}")
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"the reward {name} must be a plain function, and not async")
    try:
        given = inspect.signature(function).bind(*_ARGUMENTS).arguments
        if any(theirs in _ARGUMENTS and theirs != ours for theirs, ours in given.items()):
            raise TypeError
    except TypeError:
        raise UsageError(
            f"the reward {name} must take (prompt, completion, row), in this order"
        ) from None
    _claim("reward", name)
    REWARDS[name] = function
    return function


def objective(like: str) -> Callable[[ClassT], ClassT]:
    """Lets a recipe's `objective` name a class, which changes the built-in objective `like`."""
    if not isinstance(like, str):
        raise UsageError('name the objective that it changes: @yafsdp.objective(like="grpo")')

    def register(methods: ClassT) -> ClassT:
        if not isinstance(methods, type):
            raise UsageError(f"@yafsdp.objective takes a class, not {methods!r:.80}")
        _claim("objective", name := methods.__name__.lower())
        OBJECTIVES[name] = Variant(methods, like.lower())
        return methods

    return register


def _claim(kind: str, name: str) -> None:
    """A file may run twice, as when another plugin imports it. Two may not share a name."""
    file = Path(sys._getframe(2).f_code.co_filename).resolve()
    if (first := _defined_in.setdefault((kind, name), file)) != file:
        raise UsageError(f"the {kind} {name} is defined in {first} too; rename one")
    with contextlib.suppress(OSError):  # A notebook's cell has no file.
        _digests[file] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]


def origin(kind: str, name: str) -> str | None:
    """Tells one version of a user's reward or objective from another. A built-in one has none."""
    file = _defined_in.get((kind, name))
    return f"{file.name} with SHA-256 {_digests.get(file)}" if file else None


def loaded_files() -> list[str]:
    """What the ranks must load to know the same names as this process."""
    return list(map(str, _files))


def load_plugins(files: Iterable[str | Path] | None) -> None:
    """Runs each file once. It may import the modules that lie beside it."""
    for file in files or ():
        path = Path(file).expanduser().absolute()
        if path.suffix != ".py" or not path.is_file():
            fault = "its name must end in .py" if path.is_file() else "no such file"
            raise UsageError(f"--plugin: {file}: {fault}")
        if path not in _files:
            _run(path)
            _files.append(path)


def _run(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"yafsdp_plugin_{len(_files)}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A manifest or JSON may follow on stdout.
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # It is the user's program.
        raise UsageError(f"--plugin: {describe_failure(error, str(path))}") from None
    for own in neighbours(path):  # Python has one module of each name, from the first folder.
        for other in (file.parent / own.relative_to(path.parent) for file in _files):
            if other.is_file() and other.read_bytes() != own.read_bytes():
                raise UsageError(f"--plugin: {path} would import {other} for {own}; rename one")


def neighbours(path: Path) -> list[Path]:
    """The modules and packages beside a plugin that its import statements name."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module.partition(".")[0])
    files = (path.parent / f"{name}{end}" for name in names for end in (".py", "/__init__.py"))
    return sorted(file for file in files if file.is_file())


def describe_failure(error: BaseException, file: str) -> str:
    """The error in one line, with the last line of the user's `file` that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == file]
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{file}{''.join(lines[-1:])}: {kind}{' '.join(str(error).split()):.500}"
