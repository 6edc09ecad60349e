import pytest
import transformers

from tensorsmith import ArtifactError, InputError
from tensorsmith.runtime.decoding.chat import ChatTemplate
from tests.generation import hashing_decoder, sentencepiece_tokenizer

TEMPLATE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
    {% if message.role == 'bad' %}{{ raise_exception('roles must alternate') }}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
{{ message | tojson }}{{ message.content | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{{ seen.count }}{{ strftime_now('%Y') | length }}{{ undefined_thing }}
{% if add_generation_prompt %}a:{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": " <b> & 'é' "},
    {"role": "skip", "content": "the"},
    {"role": "user", "content": "{{ 7 * 7 }} {% raw %}\n日", "name": None},
]


def test_ids_are_those_of_transformers(monkeypatch):
    backend, special = sentencepiece_tokenizer(), {"bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": backend.to_str().encode(), "chat_template.jinja": TEMPLATE.encode()}
    decoder, _ = hashing_decoder(monkeypatch, 999, text_files=files, special_tokens=special, context=999)
    source = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    for options in ({}, {"add_generation_prompt": False, "tools": [{"name": "<f>"}]}):
        ids = decoder.chat_prompt(MESSAGES, **options)
        assert (
            ids
            == source.apply_chat_template(MESSAGES, **{"add_generation_prompt": True} | options)["input_ids"]
        )
        assert ids.count(1) == 1 and "{{ 7 * 7 }}" in backend.decode(ids)
    for messages, words in [
        ([{"role": "bad", "content": ""}], "refuses these messages: roles must alternate"),
        ("hello", "list of dicts"),
        ([], "list of dicts"),
        ([{"role": "user"}], "message 0 needs"),
        ([{"role": "user", "content": [object()]}], "JSON"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
    ]:
        with pytest.raises(InputError, match=words):
            decoder.chat_prompt(messages)
    for name in ("documents", "add_generation_promt"):
        with pytest.raises(InputError, match=f"does not use '{name}'"):
            decoder.chat_prompt(MESSAGES, **{name: False})
    assert decoder.chat_prompt(MESSAGES, documents=[], date=None) == decoder.chat_prompt(MESSAGES)
    decoder.close()


def test_a_template_that_goes_too_far_is_an_error_and_the_next_call_works():
    cases = {
        "{{ messages.__class__.__mro__ }}": "forbids '__class__'",
        "{{ messages.append(1) }}": "forbids 'append'",
        "{% include 'other' %}": "no loader",
        "{{ 'a' * 10**10 }}": "memory",
        "{{ 'a' | center(20000000) }}": "more than 16,777,216 characters",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "RecursionError",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "2 seconds",
    }
    source = "".join(f"{{% if case == {n} %}}{case}{{% endif %}}" for n, case in enumerate(cases))
    template = ChatTemplate(f"{source}fine".encode(), {})
    for n, words in enumerate(cases.values()):
        with pytest.raises(ArtifactError, match=words):
            template.render(MESSAGES, {"case": n})
        assert template.render(MESSAGES, {}) == "fine"
    with pytest.raises(ArtifactError, match="TemplateSyntaxError"):
        ChatTemplate(b"{% if %}", {}).render(MESSAGES, {})
