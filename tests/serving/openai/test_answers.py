"""Answers equal the engine's own, whole or streamed."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tensorsmith.runtime.decoding.chat import ChatTemplate
from tensorsmith.runtime.engine import decoder_of
from tests.decoders import make_tokenizer, source_logits
from tests.lora import with_adapter

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The river ran past the old mill"
MESSAGES = [{"role": "system", "content": "Count é"}, {"role": "user", "content": "the boats\nthe sea"}]
ON = {"ignore_eos": True}


def summary(done):
    return [(each.text, each.finish_reason) for each in done]


def complete(client, stream, **parameters):
    """Each choice's text and finish reason, and the usage."""
    if not stream:
        answer = client.completions.create(**parameters)
        assert [each.index for each in answer.choices] == list(range(len(answer.choices)))
        return summary(answer.choices), answer.usage
    # The package's type for a chunk is that of a whole answer, which must have a finish reason.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    *chunks, last = lenient.completions.create(
        stream=True, stream_options={"include_usage": True}, **parameters
    )
    assert not last.choices and len({each.id for each in [*chunks, last]}) == 1
    found = {}
    for chunk in chunks:
        (choice,) = chunk.choices
        text, reason = found.get(choice.index, ("", None))
        assert reason is None and chunk.usage is None
        found[choice.index] = text + choice.text, choice.finish_reason
    return [found[index] for index in range(len(found))], last.usage


def chat(client, stream, **parameters):
    if not stream:
        answer = client.chat.completions.create(**parameters)
    else:
        chunks = client.chat.completions.create(
            stream=True, stream_options={"include_usage": True}, **parameters
        )
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    assert {each.message.role for each in answer.choices} == {"assistant"}
    return answer


both = pytest.mark.parametrize("stream", [False, True])


def test_the_models_are_the_recipe_and_its_adapters(client, server, adapted):
    assert [(each.id, each.parent) for each in client.models.list()] == [("tiny", None), ("legal", "tiny")]
    served = server.service.release().engine
    served.load_adapter("team/é", adapted[1].parent / "legal")
    assert client.models.retrieve("team/é").max_model_len == 160
    served.unload_adapter("team/é")
    for call in (client.models.retrieve, lambda name: client.completions.create(model=name, prompt="a")):
        with pytest.raises(openai.NotFoundError, match="team/é") as refused:
            call("team/é")
        assert (refused.value.code, refused.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("name", ["tiny", "legal"])
def test_tokens_and_logprobs_are_the_source_models(client, adapted, name):
    model = adapted[0] if name == "tiny" else with_adapter(adapted[0], adapted[1].parent / "legal")
    prompt, extra = [1, 280, 290, 7], ON | {"return_token_ids": True}
    (choice,) = client.completions.create(
        model=name, prompt=prompt, temperature=0, logprobs=3, extra_body=extra
    ).choices
    scores = torch.tensor(source_logits(model, prompt + choice.token_ids))[3:-1].log_softmax(1)
    assert choice.token_ids == scores.argmax(1).tolist() and len(scores) == 16
    for own, top, row in zip(
        choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, scores, strict=True
    ):
        assert [own, *top.values()] == pytest.approx(
            [row.max().item(), *row.topk(3).values.tolist()], abs=1e-3
        )


@pytest.mark.parametrize("lookup", [None, False])
def test_prompt_lookup_has_a_switch(client, monkeypatch, lookup):
    followed = []
    monkeypatch.setattr(
        "tensorsmith.runtime.decoding.lookup.Lookup.follow", lambda _: followed.append(1) or 0
    )
    options = {"ignore_eos": True, "prompt_lookup": lookup}
    client.completions.create(model="tiny", prompt=PROMPT, max_tokens=3, extra_body=options)
    assert bool(followed) == (lookup is None)


@both
@pytest.mark.parametrize("prompt", [PROMPT, [PROMPT, "In é"], [1, 280, 9], [[1, 280], [5] * 150, [6] * 160]])
def test_each_kind_of_prompt(client, engine, stream, prompt):
    done = engine.generate(prompt, 24)
    found, usage = complete(client, stream, model="tiny", prompt=prompt, max_tokens=24, temperature=0)
    assert found == summary(done)
    counts = sum(each.prompt_tokens for each in done), sum(len(each.token_ids) for each in done)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))


@both
def test_choices_are_sampled_at_temperature_1_with_consecutive_seeds(client, engine, stream):
    options = {"top_p": 0.9, "max_tokens": 30, "extra_body": {"top_k": 40}}
    found, usage = complete(client, stream, model="legal", prompt=[PROMPT, "In"], n=3, seed=-1, **options)
    prompts = [PROMPT] * 3 + ["In"] * 3
    done = engine.generate(prompts, 30, "legal", 1.0, seed=[-1, 0, 1] * 2, top_p=0.9, top_k=40)
    assert found == summary(done) and len(set(found)) == 6
    assert usage.prompt_tokens == done[0].prompt_tokens + done[3].prompt_tokens


@both
def test_stop_strings_and_characters_that_span_tokens(client, engine, stream):
    def joins_bytes(seed):
        text = engine.generate(PROMPT, 60, None, 1.0, True, seed=seed)[0].text
        return any("\x7f" < letter != "\ufffd" for letter in text[10:]) and text

    seed = next(filter(joins_bytes, range(99)))
    text = joins_bytes(seed)
    place = max(place for place, letter in enumerate(text) if "\x7f" < letter != "\ufffd")
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 60, "seed": seed, "extra_body": ON}
    assert complete(client, stream, stop=text[-2:] + "never", **options)[0] == [(text, "length")]
    stop = ["never", text[place - 4 : place + 1]]
    found, usage = complete(client, stream, stop=stop, **options)
    assert found == [(text[: place - 4], "stop")]
    (done,) = engine.generate(PROMPT, 60, None, 1.0, True, seed=seed, stop=stop)
    assert usage.completion_tokens == len(done.token_ids)


@both
def test_echo_and_no_new_tokens(client, engine, stream):
    options = {"model": "tiny", "temperature": 0, "echo": True}
    ids = make_tokenizer().encode(PROMPT)
    text = PROMPT + engine.generate(PROMPT, 16)[0].text
    assert [each[0] for each in complete(client, stream, prompt=[PROMPT, ids], **options)[0]] == [
        text,
        "<s>" + text,
    ]
    assert complete(client, stream, prompt=PROMPT, max_tokens=0, **options)[0] == [(PROMPT, "length")]


@both
def test_cached_tokens_are_those_of_earlier_requests(client, stream):
    options = {"model": "tiny", "prompt": [40 + stream] * 20, "n": 2, "max_tokens": 2}
    cached = [complete(client, stream, **options)[1].prompt_tokens_details.cached_tokens for _ in range(2)]
    assert cached == [0, 16]


@both
def test_chat_with_text_parts_goes_on_to_the_end_of_the_pool(client, engine, stream):
    parts = [{"type": "text", "text": "the boats"}, {"type": "text", "text": "the sea"}]
    messages = [{"role": "developer", "content": "Count é"}, {"role": "user", "content": parts}]
    answer = chat(client, stream, model="legal", messages=messages, temperature=0, user="u", extra_body=ON)
    (done,) = engine.generate(engine.chat_prompt(MESSAGES), 999, "legal", ignore_eos=True)
    assert [(each.message.content, each.finish_reason) for each in answer.choices] == summary([done])
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (done.prompt_tokens, 160)
    again = [*messages[:1], answer.choices[0].message.model_dump() | {"content": "a"}]
    assert chat(client, stream, model="tiny", messages=again, max_tokens=1).model == "tiny"


def test_an_answer_of_the_packages_stream_helper_can_be_sent_back(client):
    options = {"model": "tiny", "max_tokens": 3, "temperature": 0, "stop": "never"}
    with client.chat.completions.stream(messages=MESSAGES, **options) as stream:
        said = stream.until_done().current_completion_snapshot.choices[0].message
    plain = {"role": "assistant", "content": said.content}
    answers = [
        client.chat.completions.create(messages=[*MESSAGES, each], **options).choices
        for each in (said, said.model_dump(), plain)
    ]
    assert answers[0] == answers[1] == answers[2]


def test_a_template_sees_the_requests_variables(server, engine, monkeypatch):
    template = ChatTemplate(b"{{ messages[0].content }}{{ ' the mill' if not thinks }}", {})
    monkeypatch.setattr(decoder_of(server.service.release().engine), "_chat", template)
    body = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_tokens": 9}
    for thinks, text in ((True, "Count é"), (False, "Count é the mill")):
        answer = server.post(
            "/v1/chat/completions", body | {"chat_template_kwargs": {"thinks": thinks}}
        ).json()
        (done,) = engine.generate(make_tokenizer().encode(text, add_special_tokens=False), 9)
        assert answer["choices"][0]["message"]["content"] == done.text
        assert answer["usage"]["prompt_tokens"] == done.prompt_tokens
    misspelt = server.post("/v1/chat/completions", body | {"chat_template_kwargs": {"think": True}})
    assert misspelt.status == 400 and "'think'" in misspelt.json()["error"]["message"]


def test_each_chunk_can_count_its_choices_tokens(client):
    chunks = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        n=2,
        max_tokens=30,
        seed=3,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body=ON | {"return_token_ids": True},
    )
    (*chunks, last), counts = chunks, [0, 0]
    for chunk in chunks:
        (choice,) = chunk.choices
        counts[choice.index] += len(choice.token_ids)
        assert chunk.usage.completion_tokens == counts[choice.index]
        assert chunk.usage.total_tokens == last.usage.prompt_tokens + counts[choice.index]
    assert (counts, last.usage.completion_tokens) == ([30, 30], 60)


@both
def test_chat_logprobs_spell_the_text(client, engine, stream):
    options = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 40, "seed": 3, "extra_body": ON}
    (choice,) = chat(client, stream, model="tiny", messages=MESSAGES, **options).choices
    (done,) = engine.generate(engine.chat_prompt(MESSAGES), 40, None, 1.0, True, seed=3, logprobs=2)
    content = choice.logprobs.content
    assert [each.logprob for each in content] == pytest.approx(done.logprobs, abs=1e-4)
    expected = [score for top in done.top_logprobs for score in top.values()]
    assert [top.logprob for each in content for top in each.top_logprobs] == pytest.approx(expected, abs=1e-4)
    spoken = [
        each.bytes for each, token in zip(content, done.token_ids, strict=True) if token > 2 and each.bytes
    ]
    assert b"".join(map(bytes, spoken)).decode(errors="replace") == choice.message.content == done.text
    assert any(each.token.startswith("bytes:\\x") for each in content)


def test_completion_logprobs_place_each_token_and_include_the_chosen(client):
    options = {
        "model": "tiny",
        "prompt": PROMPT,
        "logprobs": 0,
        "max_tokens": 40,
        "seed": 5,
        "extra_body": ON,
    }
    (choice,) = client.completions.create(**options).choices
    scores = choice.logprobs
    assert scores.top_logprobs == [{k: v} for k, v in zip(scores.tokens, scores.token_logprobs, strict=True)]
    placed = [
        choice.text[offset:].lstrip("\ufffd").startswith(token)
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True)
        if not token.startswith(("bytes:", "token_id:", "<"))
    ]
    assert len(placed) > 10 and all(placed)


def test_concurrent_requests_of_both_models_through_a_crowded_pool(client, engine):
    def ask(number):
        options = {"prompt": [1, 3 + number] * 9, "max_tokens": 30, "temperature": 0, "extra_body": ON}
        return complete(client, number % 3, model=("tiny", "legal")[number % 2], **options)[0][0]

    done = engine.generate([[1, 3 + n] * 9 for n in range(12)], 30, [None, "legal"] * 6, ignore_eos=True)
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(ask, range(12))) == summary(done)
