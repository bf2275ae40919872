"""What `isobit serve` answers, through the official client."""

import json
import shutil

import openai
import pytest
from scripted_model import BOS
from serving import ask, ask_shuffled, mixed_requests, stream_chunks
from small_models import TURN_END, sample_text, trained_tokenizer, write_ids

# The client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

IDS = {"return_token_ids": True}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ["weather", "time"]]


def client_of(server):
    # The environment may name a proxy.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def server(serve, make_model):
    with serve(make_model()) as running:
        yield running


@pytest.fixture(scope="module")
def scripted(serve, scripted_model):
    with serve(scripted_model) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.models.retrieve("m").max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match='only the model "m"'):
        client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 5},
        {"temperature": 1.2, "top_p": 0.5},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 0, "repetition_penalty": 3},
        {"temperature": 0, "presence_penalty": 2},
        {"temperature": 0, "frequency_penalty": 2},
    ],
    ids=str,
)
def test_completions_are_those_of_generate(isobit, make_model, client, settings):
    def complete(**extra):
        return client.completions.create(
            model="m", prompt="the river", max_tokens=30, seed=3, n=2, logprobs=0, extra_body=IDS | extra
        )

    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--prompt", "the river", "--max-tokens", 30, "--seed", 3, "--n", 2]
    expected = isobit.json("generate", "--model", make_model(), *flags)
    reply = complete(**settings)
    assert expected == [
        {
            "prompt_tokens": choice.prompt_token_ids,
            "tokens": choice.token_ids,
            "logprobs": choice.logprobs.token_logprobs,
            "text": choice.text,
            "finish_reason": choice.finish_reason,
        }
        for choice in reply.choices
    ]
    assert reply.usage.prompt_tokens == len(expected[0]["prompt_tokens"])
    assert reply.usage.completion_tokens == sum(len(choice["tokens"]) for choice in expected)
    plain = complete(temperature=settings["temperature"])
    assert (plain.choices == reply.choices) == (len(settings) == 1)


def test_chat_is_that_of_generate(isobit, make_model, client):
    flags = ["--system", "quiet", "--prompt", TURN_END, "--max-tokens", 30, "--temperature", 1, "--seed", 5]
    (expected,) = isobit.json("generate", "--model", make_model(), *flags)
    messages = [{"role": "developer", "content": "quiet"}, *user([{"type": "text", "text": TURN_END}])]
    request = {"model": "m", "messages": messages, "max_completion_tokens": 30, "seed": 5}
    request |= {"logprobs": True, "top_logprobs": 3, "extra_body": IDS}
    reply = client.chat.completions.create(**request)
    (choice,) = reply.choices
    assert choice.prompt_token_ids == expected["prompt_tokens"]
    assert (choice.message.role, choice.message.content) == ("assistant", expected["text"])
    tokens = choice.logprobs.content
    assert [token.logprob for token in tokens] == expected["logprobs"]
    assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == expected["text"]
    for token in tokens:
        top = [other.logprob for other in token.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] >= token.logprob

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["text"]
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == tokens
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 29 + ["length"]
    assert (last.choices, last.usage) == ([], reply.usage)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_log_probabilities_of_score(isobit, make_model, client, tmp_path, max_tokens):
    prompts = [trained_tokenizer().encode(text).ids for text in ["a", "the café keeps 42€", sample_text(90)]]
    reply = client.completions.create(
        model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0, extra_body=IDS
    )
    texts = [prompt + choice.token_ids for prompt, choice in zip(prompts, reply.choices, strict=True)]
    rows = isobit.json("score", "--model", make_model(), "--data", write_ids(tmp_path / "ids.jsonl", texts))
    for ids, row, choice in zip(texts, rows, reply.choices, strict=True):
        assert choice.text == trained_tokenizer().decode(ids)
        assert choice.logprobs.token_logprobs == row["logprobs"]
        assert choice.logprobs.top_logprobs[0] is None
        for token, top in zip(choice.logprobs.tokens[1:], choice.logprobs.top_logprobs[1:], strict=True):
            assert token in top and len(top) <= 2


@pytest.mark.parametrize("prompt", ["é€1", [*"é€1".encode()]])
def test_text_offsets_count_characters(scripted, prompt):
    request = {"prompt": prompt, "echo": True, "logprobs": 0, "stop": "ND?", "add_special_tokens": False}
    (answer,) = ask(scripted, request)
    assert answer["text"] == "é€1ok END!"
    assert answer["logprobs"]["text_offset"] == [0, 0, 1, 1, 1, 2, 3, 7, 8, 10]
    assert answer["logprobs"]["tokens"][4:8] == ["bytes:\\xac", "1", "ok E", "N"]
    assert ask(scripted, request | {"stream": True}) == [answer]


def test_each_prompt_of_a_list_is_answered_as_if_alone(server):
    request = {"seed": 1, "n": 2, "logprobs": 1, **IDS}
    alone = [answer for prompt in ["the", "a river"] for answer in ask(server, request | {"prompt": prompt})]
    assert ask(server, request | {"prompt": ["the", "a river"]}) == alone
    assert ask(server, request | {"prompt": ["the", "a river"], "stream": True}) == alone


def test_seeds(client):
    def draw(prompt="the", **options):
        return client.completions.create(model="m", prompt=prompt, extra_body=IDS, **options).choices

    assert draw(seed=0) == draw(seed=0)
    assert draw(seed=0)[0].token_ids != draw(seed=2**32)[0].token_ids
    first, second = draw(seed=7, n=2)
    assert first.token_ids != second.token_ids and [first, second] == draw(seed=7, n=2)
    assert [first] == draw(seed=7)
    fresh = [*draw(), *draw(), *draw(["the", "the"])]
    assert len({choice.seed for choice in fresh}) == 4
    assert draw(seed=fresh[0].seed) == fresh[:1]


def test_the_ways_to_ask_for_the_likeliest_token(server):
    request = {"prompt": "the", **IDS}
    greedy = ask(server, request | {"temperature": 0})
    assert ask(server, request | {"top_p": 0}) == ask(server, request | {"top_k": 1}) == greedy
    assert ask(server, request | {"top_k": -1, "seed": 0}) == ask(server, request | {"seed": 0}) != greedy
    assert ask(server, request | {"logit_bias": {"77": 100}})[0]["token_ids"] == [77] * 16


def test_defaults_come_from_the_request_then_flags_then_the_model(serve, server, make_model, tmp_path):
    model = shutil.copytree(make_model(), tmp_path / "model")
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 9, "top_p": 0.9, "max_new_tokens": 40}
    (model / "generation_config.json").write_text(json.dumps(settings))
    request = {"prompt": "the", "ignore_eos": True, **IDS}
    spelled_out = {"temperature": 2, "top_k": 9, "top_p": 0.7, "max_tokens": 40, "seed": 4}
    with serve(model, "--temperature", 2, "--top-p", 0.1, "--seed", 4) as configured:
        assert ask(configured, request | {"top_p": 0.7}) == ask(server, request | spelled_out)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"prompt": "1", "stop": "END"}, "ok ", "stop"),
        ({"prompt": "1", "stop": "END", "max_tokens": 2}, "ok EN", "length"),
        ({"prompt": "1", "stop": "END", "max_tokens": 3}, "ok ", "stop"),
        ({"messages": user("1"), "stop": ["!", "END", "EX"]}, "ok ", "stop"),
        ({"prompt": "1", "stop": "D!?"}, "ok END!", "stop"),
        ({"prompt": "2"}, "5 € each", "stop"),
        ({"prompt": "2", "max_tokens": 1}, "5 \ufffd", "length"),
        ({"prompt": "2", "stop": "€"}, "5 ", "stop"),
    ],
)
def test_stop_strings_and_characters_that_span_tokens(scripted, stream, settings, text, reason):
    (answer,) = ask(scripted, settings | {"stream": stream})
    assert (answer["text"], answer["finish_reason"]) == (text, reason)


def test_the_context_never_overflows(serve, make_model):
    with serve(make_model(), "--context", 32) as small:
        for stream in [False, True]:
            with pytest.raises(openai.BadRequestError, match=r"40 tokens.*holds 32") as refusal:
                client_of(small).completions.create(model="m", prompt=[7] * 40, stream=stream)
            assert refusal.value.code == "context_length_exceeded"
        for request in [{"prompt": "a" * 99_000}, {"messages": user("a" * 99_000)}]:
            with pytest.raises(RuntimeError, match=r"has 990\d\d bytes.*32 tokens"):
                ask(small, request)
        (answer,) = ask(small, {"prompt": [7] * 30, "ignore_eos": True, **IDS})
        assert (len(answer["token_ids"]), answer["finish_reason"]) == (2, "length")
        _, body = small.fetch("/v1/chat/completions", {"messages": user("a"), "ignore_eos": True})
        assert json.loads(body)["usage"]["total_tokens"] == 32
        (scored,) = ask(small, {"prompt": [7] * 32, "max_tokens": 0, "echo": True, "logprobs": 0})
        assert len(scored["logprobs"]["tokens"]) == 32


def test_a_prompt_has_one_bos_token(scripted):
    def ids(path="completions", **request):
        return json.loads(scripted.fetch(f"/v1/{path}", request | IDS)[1])["choices"][0]["prompt_token_ids"]

    assert ids(prompt="a") == ids(prompt=f"{BOS}a") == [257, ord("a")]
    assert ids(prompt=BOS, parse_special=False) == [257, *BOS.encode()]
    assert ids("chat/completions", messages=user(BOS)) == [257, *f"|user:{BOS}".encode()]


def test_tool_calls(scripted):
    chats = client_of(scripted).chat.completions
    request = {"model": "m", "messages": user("3"), "tools": TOOLS}
    with chats.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (whole,) = chats.create(**request).choices
    for choice in [whole, streamed]:
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [("weather", '{"city": "Köln", "days": 0.1}'), ("time", "{}")]
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert len(chats.create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    (declined,) = chats.create(**request, tool_choice="none", extra_body=IDS).choices
    assert not declined.message.tool_calls and "<tool_call>" in declined.message.content
    assert declined.prompt_token_ids == [257, *b"|user:3"]


def test_a_call_and_its_result_go_back_into_the_template(scripted):
    chats = client_of(scripted).chat.completions
    message = chats.create(model="m", messages=user("4"), tools=TOOLS).choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
    (choice,) = chats.create(
        model="m", messages=[*user("4"), message, result], tools=TOOLS, extra_body=IDS
    ).choices
    assert bytes(choice.prompt_token_ids[1:]).decode() == json.dumps(TOOLS) + "|user:4|assistant:{}|tool:1"
    assert (choice.message.content, choice.finish_reason) == ("ok END!", "stop")


@pytest.mark.parametrize("settings", [{"messages": user("5")}, {"messages": user("3"), "max_tokens": 3}])
def test_what_is_no_valid_call_stays_text(scripted, settings):
    expected = ask(scripted, settings)
    assert "<tool_call>" in expected[0]["text"]
    assert ask(scripted, settings | {"tools": TOOLS}) == expected
    assert ask(scripted, settings | {"tools": TOOLS, "stream": True}) == expected


def test_text_streams_while_tools_are_offered(scripted):
    _, body = scripted.fetch("/v1/chat/completions", {"messages": user("1"), "tools": TOOLS, "stream": True})
    assert [chunk["choices"][0]["delta"]["content"] for chunk in stream_chunks(body)] == [
        "ok E",
        "N",
        "D!",
        "",
    ]


def test_a_model_without_a_tokenizer_takes_ids(serve, make_model, tmp_path):
    shutil.copy(make_model() / "config.json", tmp_path)
    with serve(tmp_path, "--init") as bare:
        (answer,) = ask(bare, {"prompt": [1, 2], "echo": True, "logprobs": 1, "ignore_eos": True, **IDS})
        assert answer["logprobs"]["tokens"] == [f"token_id:{id}" for id in [1, 2, *answer["token_ids"]]]
        for request in [{"prompt": "a"}, {"prompt": [1], "stop": "a"}, {"messages": user("a")}]:
            with pytest.raises(RuntimeError, match=r"status 400.*no tokenizer"):
                ask(bare, request)


def test_answers_do_not_depend_on_company(serve, make_model):
    requests = [request | IDS for request in mixed_requests(200, sample_text)]
    with serve(make_model(), "--sequences", 1, "--draft-tokens", 0, "--no-prefix-reuse") as alone:
        expected = [ask(alone, request) for request in requests]
    assert len({str(answer) for answer in expected}) == 200
    for flags, must_happen in [
        (["--draft-tokens", 0, "--cache-tokens", 512], "preemptions"),
        (["--threads", 2], "accepted_tokens"),
        (["--draft-model", make_model(seed=1)], "drafted_tokens"),
    ]:
        with serve(make_model(), *flags) as shared:
            for clients in [1, 8, 32]:
                assert ask_shuffled(shared, requests, clients, seed=clients) == expected
            metrics = shared.metrics()
            for name in [must_happen, "reused_tokens", "requests_abandoned"]:
                assert metrics[f"isobit_{name}_total"] > 0, name
