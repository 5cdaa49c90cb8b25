"""Where a recipe runs on Kubernetes: the options, and their checks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from yafsdp.errors import UsageError

MAX_NODES = 100_000  # Kubernetes' limit on the pods of an Indexed Job
REPLICATED_JOB = "node"

# GiB of host memory per rank. A pod requests at least _MIN_GIB, and a rank's process, with its
# libraries and batches, is assumed to need _PROCESS_GIB on top of the planned tensors.
_MIN_GIB, _PROCESS_GIB = 16, 4

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_RESOURCE = rf"(?=[^/]{{1,244}}/){_SUBDOMAIN}/{_WORD}"
_NODE_LABEL = rf"((?=[^/]{{1,253}}/){_SUBDOMAIN}/)?{_WORD}"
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
    hugepages: str | None = None
    grace_period_s: int = 600
    retries: int = 20
    node_selector: Mapping[str, str] = field(default_factory=dict)
    pull_secrets: Sequence[str] = ()
    priority_class: str | None = None
    service_account: str | None = None
    preferred_topology: str | None = None
    required_topology: str | None = None
    out: str | None = None  # The folder for token files, as a pod sees it.
    plugins: Mapping[str, str] = field(default_factory=dict)  # Each file's text, by its name.
    planned_host_bytes: int = 0  # The size of a node's host tensors, or 0 if there is no plan.

    def __post_init__(self) -> None:
        for option, count, least, most in [
            ("--nodes", self.nodes, 1, MAX_NODES),
            ("--grace-period", self.grace_period_s, 1, 10**6),
            ("--retries", self.retries, 0, 10**6),
        ]:
            if not least <= count <= most:
                raise UsageError(f"{option}: {count} is not between {least} and {most:,}")
        if self.gpus_per_node < 0:
            raise UsageError(f"--gpus-per-node: {self.gpus_per_node} is negative")
        if self.cpus is not None and self.cpus < 1:
            raise UsageError(f"--cpus: {self.cpus} is less than 1")
        self._check_names()
        self._check_placement()
        _check("--image", self.image, _IMAGE, 512, "a reference such as example.com/yafsdp:v1")
        if self.memory is not None:
            _check("--memory", self.memory, r"[1-9]\d*(\.\d+)?[MGT]i?", 16, "a size such as 512Gi")
        if self.rdma is not None:
            pattern = rf"(?![^/]*kubernetes\.io/|requests\.){_RESOURCE}(=[1-9]\d{{0,8}})?"
            _check("--rdma", self.rdma, pattern, 320, "a resource such as rdma/ib or rdma/ib=8")
        if self.hugepages is not None:
            rule = "a whole number of 2Mi pages, such as 5120Mi"
            _check("--hugepages", self.hugepages, r"(?!0)(\d*[02468]Mi|\d+Gi)", 9, rule)
        if self.out is not None and not (self.program is Program.PREPARE and self.data_claim):
            raise UsageError("--out: it needs --run prepare, and a --data-claim to write to")
        for variable in self.env:
            rule = "NAME=VALUE; the PET_ variables are the launcher's"
            _check("--env", variable, r"(?!PET_)[A-Za-z_]\w*", 253, rule)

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
            ("--data-claim", self.data_claim or None),
            ("--checkpoint-claim", self.checkpoint_claim or None),
            ("--secret", self.secret or None),
            ("--priority-class", self.priority_class),
            ("--service-account", self.service_account),
            *(("--pull-secret", secret) for secret in self.pull_secrets),
        ]:
            if name is not None:
                _check(option, name, _SUBDOMAIN, 253, f"{_CHARACTERS} or dots")

    def _check_placement(self) -> None:
        label = "a node's label, such as topology.kubernetes.io/zone"
        for key, value in self.node_selector.items():
            _check("--node-selector", key, _NODE_LABEL, 317, label)
            rule = "letters, digits and inner dashes, dots or underscores"
            _check("--node-selector", value, f"({_WORD})?", 63, rule)
        for kind, level in self.topology.items():
            _check(f"--{kind}-topology", level, _NODE_LABEL, 317, label)
            if self.queue is None:
                raise UsageError(f"--{kind}-topology: only Kueue reads it, so give --queue too")
        if len(self.topology) > 1:
            raise UsageError("give --preferred-topology or --required-topology, not both")

    @property
    def topology(self) -> dict[str, str]:
        """The node label that the pods should share, by Kueue's word for how firmly."""
        levels = {"preferred": self.preferred_topology, "required": self.required_topology}
        return {kind: level for kind, level in levels.items() if level is not None}

    @property
    def resumes(self) -> bool:
        """Whether the program survives the loss of a pod. In the others, peers wait in vain."""
        return self.program in (Program.TRAIN, Program.PREPARE)

    @property
    def has_gpu_network(self) -> bool:
        return self.nodes > 1 and self.gpus_per_node > 0

    @property
    def meets(self) -> bool:
        """Whether the pods call each other. Those that prepare data share only a volume."""
        return self.nodes > 1 and self.program is not Program.PREPARE

    @property
    def job_name(self) -> str:
        """The Job's name, which is also the stem of its pods' host names."""
        return f"{self.name}-{REPLICATED_JOB}-0" if self.jobset else self.name

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or 1

    @property
    def cpu_request(self) -> int:
        return self.cpus or 2 * self.ranks_per_node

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
