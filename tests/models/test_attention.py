import sys
import types
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from yafsdp import models
from yafsdp.models import attention
from yafsdp.models.attention import Packing, attend, resolve_backend

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def case(device="cpu", dtype=torch.float32, backend="auto"):
    torch.manual_seed(0)
    q, k, v = (torch.randn(40, heads, 16).to(device, dtype).requires_grad_() for heads in (4, 2, 2))
    cu_seqlens = torch.tensor([0, 9, 10, 40], dtype=torch.int32, device=device)
    return q, k, v, Packing(40, cu_seqlens, 30, backend)


def by_definition(q, k, v, packing, window=None, softcap=None):
    q, k, v = q.float(), k.float().repeat_interleave(2, 1), v.float().repeat_interleave(2, 1)
    index = torch.arange(len(q), device=q.device)
    document = torch.bucketize(index, packing.cu_seqlens, right=True)
    back = index[:, None] - index
    visible = (document[:, None] == document) & (back >= 0) & (back < (window or len(q)))
    scores = torch.einsum("ihd,jhd->hij", q, k) / 4
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def check(q, k, v, packing, tolerance, **options):
    out, expected = attend(q, k, v, packing, **options), by_definition(q, k, v, packing, **options)
    upstream = torch.randn_like(out)
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, (q, k, v), upstream)],
        [expected.to(out.dtype), *torch.autograd.grad(expected, (q, k, v), upstream.float())],
        atol=tolerance,
        rtol=tolerance,
    )


OPTIONS = [{}, {"window": 5}, {"softcap": 1.5}, {"window": 5, "softcap": 1.5}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_sdpa_follows_the_definition(options):
    check(*case(), 1e-5, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch", "sdpa"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gpu_back_ends_follow_the_definition(backend, options):
    check(*case("cuda", torch.bfloat16, backend), 4e-2, **options)


@pytest.fixture
def any_hopper(monkeypatch):
    """Pretends that there is a Hopper GPU, for which no back end has been chosen yet."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(attention, "_flash_functions", {})
    resolve_backend.cache_clear()
    yield
    resolve_backend.cache_clear()


@pytest.fixture
def hopper(any_hopper, monkeypatch):
    """The set that it returns names the installed modules."""
    installed = set()
    monkeypatch.setattr(attention, "_installed", installed.__contains__)
    return installed


def test_a_back_end_that_was_asked_for_never_falls_back(hopper):
    assert resolve_backend("auto", CPU, torch.bfloat16, 64) == "sdpa"
    assert resolve_backend("auto", CUDA, torch.float32, 64) == "sdpa"
    assert resolve_backend("auto", CUDA, torch.bfloat16, 64) == "torch"
    with pytest.raises(models.ModelError, match="this run has cpu"):
        resolve_backend("torch", CPU, torch.bfloat16, 64)
    with pytest.raises(models.ModelError, match="needs flash-attn"):
        models.build(models.preset("tiny"), attention="flash")


def test_flash_attn_is_preferred_and_called_by_keyword(hopper, monkeypatch):
    def varlen(q, k, v, *, cu_seqlens_q, causal, softcap, window_size, **rest):
        assert causal and window_size[1] == 0 and rest["max_seqlen_k"] == 30
        packing = Packing(len(q), cu_seqlens_q, rest["max_seqlen_q"], "sdpa")
        return by_definition(q, k, v, packing, window_size[0] + 1, softcap), "lse"

    hopper.add("flash_attn_interface")
    module = types.SimpleNamespace(flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert resolve_backend("auto", CUDA, torch.bfloat16, 64) == "flash"
    monkeypatch.setattr(attention, "resolve_backend", lambda *_: "flash")
    check(*case(), 1e-5, window=5, softcap=1.5)


V2, V3, V4 = "flash_attn/flash_attn_interface.py", "flash_attn_interface.py", "flash_attn/cute.py"
PACKAGE = "flash_attn/__init__.py"
WORKS = "def flash_attn_varlen_func(q, k, v, **options): return q + 1"
UNDEFINED = "raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c105Error')"


@pytest.fixture
def install(any_hopper, tmp_path, monkeypatch):
    """Writes the only flash-attn on the path. Returns the list that warnings are added to."""

    def ours():
        return [name for name in sys.modules if name.startswith("flash_attn")]

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        others = [folder for folder in sys.path if not any(Path(folder).glob("flash_attn*"))]
        monkeypatch.setattr(sys, "path", [str(tmp_path), *others])
        return warnings

    warnings = []
    monkeypatch.setattr(attention.logger, "warning", lambda text, *a: warnings.append(text % a))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    yield install
    for name in ours():
        del sys.modules[name]


BROKEN = [
    ({PACKAGE: UNDEFINED, V2: WORKS, V4: WORKS}, "flash_attn.flash_attn_interface", "_ZN3c105"),
    ({PACKAGE: "", V2: "import flash_attn_2_cuda"}, "flash_attn.flash_attn_interface", "2_cuda"),
    ({V3: "raise OSError('libcudart.so.12: no such file')"}, "flash_attn_interface", "libcudart"),
    ({V4: "raise RuntimeError('no such\\noperator')"}, "flash_attn.cute", "no such operator"),
    ({V3: ""}, "flash_attn_interface", "flash_attn_varlen_func"),
]


@pytest.mark.parametrize(("files", "module", "cause"), BROKEN)
def test_auto_warns_once_of_a_broken_flash_attn_and_takes_torch(install, files, module, cause):
    warnings = install(files)
    for head_dim in (64, 128):
        assert resolve_backend("auto", CUDA, torch.bfloat16, head_dim) == "torch"
    (warning,) = warnings
    assert warning.startswith(f"{module} does not load") and warning.count(cause) == 1
    assert warning.endswith("uses torch's own kernel")
    with pytest.raises(models.ModelError, match=cause):
        resolve_backend("flash", CUDA, torch.bfloat16, 64)


@pytest.mark.parametrize(("files", "module", "cause"), BROKEN)
def test_a_broken_flash_attn_that_was_asked_for_is_one_error(install, files, module, cause):
    warnings = install(files)
    model = models.build(models.preset("demo"), attention="flash")
    with pytest.raises(models.ModelError, match=f"{module} does not load .*{cause}.* use 'auto'"):
        model.attention_backend(CUDA, torch.bfloat16)
    assert warnings == []


@pytest.mark.parametrize("requested", ["auto", "flash"])
def test_the_next_generation_of_flash_attn_stands_in_for_a_broken_one(install, requested):
    warnings = install({V3: UNDEFINED, PACKAGE: "", V2: WORKS})
    assert resolve_backend(requested, CUDA, torch.bfloat16, 64) == "flash"
    q, k, v, packing = case()
    compiled = torch.compile(attention._flash_attn, backend="eager", fullgraph=True)
    assert torch.equal(compiled(q, k, v, packing, None, None, None), q + 1)
    (warning,) = warnings
    assert warning.startswith("flash_attn_interface does not load (ImportError")
    assert warning.endswith("uses flash_attn.flash_attn_interface")


@pytest.mark.parametrize(("files", "backend"), [({}, "torch"), ({V4: WORKS}, "flash")])
def test_a_generation_that_is_absent_draws_no_warning(install, files, backend):
    warnings = install(files)
    assert resolve_backend("auto", CUDA, torch.bfloat16, 64) == backend
    assert warnings == []


def test_only_a_nodes_first_rank_warns(install, monkeypatch):
    warnings = install({V3: UNDEFINED})
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert resolve_backend("auto", CUDA, torch.bfloat16, 64) == "torch"
    assert warnings == []


def test_torchs_varlen_kernel_accepts_our_arguments(monkeypatch):
    monkeypatch.setattr(attention, "resolve_backend", lambda *_: "torch")
    with FakeTensorMode():
        q, k, v, packing = case(dtype=torch.bfloat16)
        out = attend(q, k, v, packing, window=5)
        assert out.shape == q.shape
        assert torch.autograd.grad(out.sum(), k)[0].shape == k.shape
