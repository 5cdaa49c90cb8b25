"""Where a recipe runs on Kubernetes: the options, their checks, and the paths inside a pod."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePosixPath
from posixpath import join, normpath

from yafsdp.errors import UsageError
from yafsdp.launch.recipe.schema import STDLIB_CORPUS, Recipe

DATA = "/data"
CHECKPOINTS = "/checkpoints"
MAX_NODES = 100_000  # Kubernetes' limit on the pods of an Indexed Job
REPLICATED_JOB = "node"

# GiB of host memory per rank. A pod requests at least _MIN_GIB, and a rank's process, with its
# libraries and batches, is assumed to need _PROCESS_GIB on top of the planned tensors.
_MIN_GIB, _PROCESS_GIB = 16, 4

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_RESOURCE = rf"(?=[^/]{{1,244}}/){_SUBDOMAIN}/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?"
_IMAGE_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_IMAGE = (
    rf"([A-Za-z0-9][-A-Za-z0-9.]*(:\d+)?/)?{_IMAGE_PART}(/{_IMAGE_PART})*"
    r"(:\w[-\w.]{0,127})?(@sha256:[0-9a-f]{64})?"
)
_CHARACTERS = "lower-case letters, digits and inner dashes"


class Program(StrEnum):
    TRAIN = "train"
    PREPARE = "prepare"
    DOCTOR = "doctor"
    COMPARE = "compare"


@dataclass(frozen=True)
class Cluster:
    """The options of `yafsdp k8s`. The constructor refuses values that Kubernetes would reject."""

    name: str
    nodes: int
    image: str
    gpus_per_node: int = 8
    program: Program = Program.TRAIN
    namespace: str | None = None
    data_claim: str = "yafsdp-data"
    checkpoint_claim: str = "yafsdp-checkpoints"
    secret: str = "yafsdp-tokens"
    rdma: str | None = None
    queue: str | None = None
    jobset: bool = False
    cpus: int | None = None
    memory: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    planned_host_bytes: int = 0  # The size of a node's host tensors, or 0 if there is no plan.

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= MAX_NODES:
            raise UsageError(f"--nodes: {self.nodes} is not between 1 and {MAX_NODES:,}")
        if self.gpus_per_node < 0:
            raise UsageError(f"--gpus-per-node: {self.gpus_per_node} is negative")
        if self.cpus is not None and self.cpus < 1:
            raise UsageError(f"--cpus: {self.cpus} is less than 1")
        self._check_names()
        _check("--image", self.image, _IMAGE, 512, "a reference such as example.com/yafsdp:v1")
        if self.memory is not None:
            _check("--memory", self.memory, r"[1-9]\d*(\.\d+)?[MGT]i?", 16, "a size such as 512Gi")
        if self.rdma is not None:
            pattern = rf"(?![^/]*kubernetes\.io/|requests\.){_RESOURCE}(=[1-9]\d{{0,8}})?"
            _check("--rdma", self.rdma, pattern, 320, "a resource such as rdma/ib or rdma/ib=8")
        for variable in self.env:
            rule = "NAME=VALUE; the PET_ variables are the launcher's"
            _check("--env", variable, r"(?!PET_)[A-Za-z_]\w*", 253, rule)
        if self.nodes > 1 and not self.checkpoint_claim and self.program is Program.TRAIN:
            raise UsageError("--checkpoint-claim: several nodes need a volume that all can write")

    def _check_names(self) -> None:
        # The last pod's host name must stay a DNS label. A JobSet also counts the pod's suffix.
        suffix = f"{self.job_name.removeprefix(self.name)}-{self.nodes - 1}"
        longest = 63 - len(suffix) - (len("-abcde") if self.jobset else 0)
        _check("--name", self.name, rf"(?=[a-z]){_LABEL}", longest, f"a letter, then {_CHARACTERS}")
        if self.namespace is not None:
            _check("--namespace", self.namespace, _LABEL, 63, _CHARACTERS)
        if self.queue is not None:
            _check("--queue", self.queue, _SUBDOMAIN, 63, f"{_CHARACTERS} or dots")
        for option, name in [
            ("--data-claim", self.data_claim),
            ("--checkpoint-claim", self.checkpoint_claim),
            ("--secret", self.secret),
        ]:
            if name:
                _check(option, name, _SUBDOMAIN, 253, f"{_CHARACTERS} or dots")

    @property
    def job_name(self) -> str:
        """The Job's name, which is also the stem of its pods' host names."""
        return f"{self.name}-{REPLICATED_JOB}-0" if self.jobset else self.name

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or 1

    @property
    def memory_request(self) -> str:
        """What a pod requests, as a Kubernetes quantity."""
        planned = -(-self.planned_host_bytes // 2**30) + _PROCESS_GIB * self.ranks_per_node
        return self.memory or f"{max(planned, _MIN_GIB * self.ranks_per_node)}Gi"

    @property
    def memory_request_bytes(self) -> int:
        text = self.memory_request
        number, base = text.rstrip("MGTi"), 1024 if text.endswith("i") else 1000
        return int(float(number) * base ** (2 + "MGT".index(text[len(number)])))


def _check(option: str, value: str, pattern: str, longest: int, rule: str) -> None:
    if len(value) > longest:
        raise UsageError(f"{option}: {value!r:.80} is longer than {longest} characters")
    if not re.fullmatch(pattern, value, re.ASCII):
        raise UsageError(f"{option}: Kubernetes would reject {value!r}; write {rule}")


def default_name(recipe: str, program: Program) -> str:
    """Derives a valid Kubernetes name from the recipe's file name."""
    words = "-".join(re.findall(r"[a-z0-9]+", Path(recipe).stem.lower()))
    name = words if words[:1].isalpha() else f"run-{words}"
    return name[:32].rstrip("-") + ("" if program is Program.TRAIN else f"-{program}")


def _under(volume: str, path: str) -> str:
    return path if path.startswith("~") else normpath(join(volume, path))


def place_on_volumes(recipe: Recipe) -> Recipe:
    """Puts the recipe's relative inputs under /data and its relative outputs under /checkpoints.

    `model.path` and `data.tokenizer` stay as they are, since a relative one may be a hub id. So
    does a source such as `owner/name` that has a `split` or a `subset`.
    """
    values = recipe.model_dump(mode="json", exclude_unset=True)
    values["output_dir"] = _under(CHECKPOINTS, recipe.output_dir)
    data = values.get("data", {})
    for source in [*data.get("path", []), *data.get("eval_path", [])]:
        on_hub = source["path"].count("/") == 1 and (source.get("split") or source.get("subset"))
        if source["path"] != STDLIB_CORPUS and not on_hub:
            source["path"] = _under(DATA, source["path"])
    for key, volume in [("chat_template", DATA), ("cache_dir", CHECKPOINTS)]:
        if data.get(key):
            data[key] = _under(volume, data[key])
    if recipe.checkpoint.dir:
        values["checkpoint"]["dir"] = _under(CHECKPOINTS, recipe.checkpoint.dir)
    return Recipe.model_validate(values)


def path_warnings(recipe: Recipe, cluster: Cluster) -> Iterator[str]:
    """Yields a warning for each path that `place_on_volumes` left outside the pods' volumes."""
    claims = {DATA: cluster.data_claim, CHECKPOINTS: cluster.checkpoint_claim}
    mounted = [volume for volume, claim in claims.items() if claim]
    data = recipe.data
    inputs = [("data.path", source.path) for source in data.path]
    inputs += [("data.eval_path", source.path) for source in data.eval_path]
    inputs += [("data.chat_template", data.chat_template or "")]
    inputs += [("data.tokenizer", data.tokenizer or ""), ("model.path", recipe.model.path or "")]
    for key, path in inputs:
        is_local = path.startswith(("/", ".", "~")) or (path and Path(path).exists())
        if is_local and not any(map(PurePosixPath(path).is_relative_to, mounted)):
            yield f"{key}: the pods will not find {path!r}; put it on the data claim, under {DATA}"
    outputs = [("output_dir", recipe.output_dir), ("data.cache_dir", data.cache_dir)]
    for key, out in [*outputs, ("checkpoint.dir", recipe.checkpoint.dir)]:
        if out and not PurePosixPath(out).is_relative_to(CHECKPOINTS):
            yield f"{key}: {out!r} is not under {CHECKPOINTS}, the only volume that pods can write"
