"""Small chat templates that behave like those of published models, and what each model generates.

Each family's `generates` is written apart from its template, from the model's point of view.
"""

# ruff: noqa: E501
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.data.support import hf_tokenizer
from yafsdp.data.tokenizer import Tokenizer

TAGS = ["<think>", "</think>", "<call>", "</call>"]

# A call's arguments go through `tojson`, a call has no text, and a result is quoted.
LLAMA = r"""<s><|head|>system<|body|>{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{{- messages[0].content | trim if messages[0].role == 'system' }}<|eot|>
{%- for m in messages if m.role != 'system' %}<|head|>{{ m.role }}<|body|>
{%- if 'tool_calls' in m %}
{{- raise_exception('one call a turn') if m.tool_calls | length != 1 }}
{%- set f = m.tool_calls[0].function %}{{ f.name + '(' }}{{ f.arguments | tojson }})<|eom|>
{%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot|>{% endif %}
{%- endfor %}{{ '<|head|>assistant<|body|>' if add_generation_prompt }}"""

# Results that follow each other share one user's turn.
_QWEN = r"""{% set ns = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}
{{- '<|turn|>system\n' + tools | tojson + '<|end|>\n' if tools }}
{%- for m in messages %}{% if m.role == 'tool' %}
{{- '<|turn|>user' if loop.previtem.role != 'tool' }}{{ '\n' + m.content }}
{{- '<|end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
{%- else %}{{ '<|turn|>' + m.role + '\n' }}CONTENT
{%- for call in m.tool_calls %}{% set f = call.function or call %}<call>{{ f.name }} ARGUMENTS</call>{% endfor %}
{{- '<|end|>\n' }}{% endif %}{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"""
_THOUGHT = r"""{% set before, tag, text = m.content.rpartition('</think>') %}
{%- set thought = m.reasoning_content or before.replace('<think>', '') %}"""
QWEN_25 = _QWEN.replace("CONTENT", "{{ m.content }}").replace(
    "ARGUMENTS", "{{ f.arguments | tojson }}"
)
# Reasoning is kept since the last question, and the last answer gets tags even if it has none.
QWEN_3 = _QWEN.replace(
    "CONTENT",
    _THOUGHT + r"{{ '<think>\n' + thought + '\n</think>\n\n' if m.role == 'assistant' and "
    "loop.index > ns.question and (thought or loop.last) }}{{ text }}",
).replace("ARGUMENTS", "{{ f.arguments if f.arguments is string else f.arguments | tojson }}")

# Roles must alternate and calls need ids. The tools go before the last question, and the system
# text is shown only when that question is the last turn.
MISTRAL = r"""{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{{- raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}
{%- endfor %}<s>
{%- for m in turns %}{% if m.role == 'user' %}
{%- if tools and 'user' not in turns[loop.index:] | map(attribute='role') %}<|tools|>
{%- for tool in tools %}{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}{% endif -%}
<|ask|>{{ messages[0].content + '\n\n' if loop.last and turns != messages }}{{ m.content }}<|asked|>
{%- elif m.role == 'tool' %}<|result|>{{ m.tool_call_id + ' ' + m.content }}<|done|>
{%- elif m.tool_calls %}<|calls|>{% for call in m.tool_calls %}
{{- raise_exception('an id has 9 characters') if call.id | length != 9 }}
{{- call.function | tojson }}{{ call.id }}{% endfor %}</s>
{%- else %}{{ ' ' + m.content | trim }}</s>{% endif %}{% endfor %}"""

# Unknown roles are passed over, and a finished conversation gets an EOS.
PHI = r"""{% for m in messages if m.role in ('system', 'user', 'assistant') %}
{{- '<|as|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}
{{- '<|as|>assistant\n' if add_generation_prompt else eos_token }}"""

# No token closes a turn. Arguments must be an object, and every answer has reasoning tags.
GLM = (
    r"""<s>{{ '<|system|>' + tools | tojson if tools }}
{%- for m in messages %}{% if m.role == 'assistant' %}"""
    + _THOUGHT
    + r"""<|assistant|>
{{- '\n<think>' }}{{ thought if 'user' not in messages[loop.index:] | map(attribute='role') }}</think>{{ text }}
{%- for call in m.tool_calls %}<call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</call>{% endfor %}
{%- else %}{{ {'system': '<|system|>', 'user': '<|user|>', 'tool': '<|observation|>'}[m.role] }}
{{- '\n' + m.content }}{% endif %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"""
)

# Reasoning is always removed, and the prompt opens it. Arguments must be text, a call must have no
# content, the tools are not shown, and an answer to a result has no header.
DEEPSEEK = r"""<s>{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}
{%- elif m.role == 'user' %}<|User|>{{ m.content }}
{%- elif m.role == 'tool' %}<|output|>{{ m.content }}<|done|>
{%- else %}{{ '<|Assistant|>' if loop.first or loop.previtem.role != 'tool' }}
{%- if m.content is defined and m.content is not none %}{{ m.content.split('</think>') | last }}
{%- else %}{% for call in m.tool_calls %}{{ '<call>' + call.function.name + ' ' + call.function.arguments }}</call>{% endfor %}
{%- endif %}</s>{% endif %}{% endfor %}
{{- '<|Assistant|><think>\n' if add_generation_prompt and messages[-1].role != 'tool' }}"""

# Reasoning is a message of its own, which goes once a final answer follows. The last answer ends
# with <|return|> and a call with <|call|>, but a final answer in the history ends with <|end|>.
GPT_OSS = r"""{% set ns = namespace(called=false) %}
{{- '<|start|>tools<|text|>' + tools | map(attribute='function') | list | tojson + '<|end|>' if tools }}
{%- for m in messages %}{% if m.role == 'assistant' %}
{%- set finals = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
{%- set live = loop.last and not add_generation_prompt %}{% set ns.called = 'tool_calls' in m %}
{%- if m.thinking and (live or ns.called and not finals) %}<|start|>assistant<|channel|>analysis<|text|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>assistant{% if ns.called %}{% set f = m.tool_calls[0].function %} to={{ f.name }}<|text|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|channel|>final<|text|>{{ m.content }}{{ '<|return|>' if live else '<|end|>' }}{% endif %}
{%- else %}{{ raise_exception('a result needs a call') if m.role == 'tool' and not ns.called -}}
<|start|>{{ m.role }}<|text|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""


@dataclass(frozen=True)
class Turn:
    """An answer: its reasoning, and then its text or its calls, each a name, arguments and id."""

    thought: str
    text: str
    calls: list[tuple[str, dict, str]]
    after_result: bool

    def tagged_calls(self):
        return "".join(f"<call>{name} {dumps(args)}</call>" for name, args, _ in self.calls)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _llama(turn):
    calls = "".join(f"{name}({dumps(arguments)})<|eom|>" for name, arguments, _ in turn.calls)
    return calls or f"{turn.text}<|eot|>"


def _qwen_25(turn):
    return f"{turn.text}{turn.tagged_calls()}<|end|>"


def _mistral(turn):
    calls = "".join(dumps({"name": name, "arguments": args}) + id for name, args, id in turn.calls)
    return f"<|calls|>{calls}</s>" if calls else f" {turn.text}</s>"


def _glm(turn, stop="</s>"):
    calls = "".join(
        f"<call>{name}{''.join(f' {key}={value}' for key, value in arguments.items())}</call>"
        for name, arguments, _ in turn.calls
    )
    return f"\n<think>{turn.thought}</think>{turn.text}{calls}{stop}"


def _deepseek(turn):
    thought = f"{turn.thought}\n</think>\n\n" if turn.thought else ""
    return f"{thought}{turn.text}{turn.tagged_calls()}</s>"


def _gpt_oss(turn, stop="<|return|>"):
    thought = f"<|channel|>analysis<|text|>{turn.thought}<|end|><|start|>assistant"
    calls = "".join(f" to={name}<|text|>{dumps(args)}<|call|>" for name, args, _ in turn.calls)
    return thought * bool(turn.thought) + (calls or f"<|channel|>final<|text|>{turn.text}{stop}")


@dataclass(frozen=True)
class Family:
    """`generates` gives the text of a last answer, and `recalls` that of an earlier one.

    `keeps` names the answers whose reasoning is in a sample: `none`, the `last`, or all those
    `since the question`.
    """

    template: str
    stops: set[str]
    generates: Callable[[Turn], str]
    recalls: Callable[[Turn], str] | None = None
    keeps: str = "none"
    max_calls: int = 2
    eos: str = "</s>"

    def tokenizer(self):
        hf = hf_tokenizer(self.template)
        hf.add_tokens([*re.findall(r"<\|\w+\|>", self.template), *TAGS], special_tokens=True)
        hf.eos_token = self.eos
        return Tokenizer("family", hf.backend_tokenizer, self.eos, self.template, hf), hf


FAMILIES = {
    "llama-3.1": Family(LLAMA, {"</s>", "<|eot|>", "<|eom|>"}, _llama, max_calls=1),
    "qwen-2.5": Family(QWEN_25, {"</s>", "<|end|>"}, _qwen_25),
    "qwen-3": Family(
        QWEN_3,
        {"</s>", "<|end|>"},
        lambda turn: f"<think>\n{turn.thought}\n</think>\n\n{_qwen_25(turn)}",
        lambda turn: f"<think>\n{turn.thought}\n</think>\n\n" * bool(turn.thought) + _qwen_25(turn),
        keeps="since the question",
    ),
    "mistral": Family(MISTRAL, {"</s>"}, _mistral),
    "phi-3": Family(PHI, {"</s>", "<|end|>"}, _qwen_25, max_calls=0),
    "glm-4": Family(
        GLM,
        {"</s>", "<|user|>", "<|observation|>"},
        _glm,
        lambda turn: _glm(turn, "<|observation|>" if turn.calls else "<|user|>"),
        keeps="since the question",
    ),
    "deepseek-r1": Family(DEEPSEEK, {"</s>"}, _deepseek, keeps="last"),
    "gpt-oss": Family(
        GPT_OSS,
        {"<|return|>", "<|call|>"},
        _gpt_oss,
        lambda turn: _gpt_oss(turn, stop=""),
        keeps="since the question",
        max_calls=1,
        eos="<|return|>",
    ),
}
