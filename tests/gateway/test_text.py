"""The routes for text, with OpenAI's own client where it has a call for them."""

import io
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from tests.gateway.serving import TOKEN
from tests.support import texts
from tests.support.texts import assert_embeds, sentence

pytestmark = pytest.mark.usefixtures("text_models")
SOME = [sentence(seed) for seed in range(20)]


@pytest.fixture
def client(gateway):
    options = {"max_retries": 0, "http_client": httpx.Client(trust_env=False)}
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=TOKEN, **options) as opened:
        yield opened


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "someone", "dimensions": texts.WIDTH}])
def test_openai_embeddings(client, options):
    reply = client.embeddings.create(model="words", input=SOME, **options)
    assert [each.index for each in reply.data] == list(range(len(SOME)))
    assert_embeds([each.embedding for each in reply.data], SOME)
    tokens = sum(len(texts.tokenizer().encode(each).ids) for each in SOME)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("words:1", tokens, tokens)


def test_many_callers_each_get_their_own(client):
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda text: client.embeddings.create(model="words", input=text), SOME * 5)
        assert_embeds([each.data[0].embedding for each in replies], SOME * 5)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"model": "text-embedding-3-small"}, openai.NotFoundError, "There is no model"),
        ({"model": "light"}, openai.BadRequestError, "does not take text"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "token ids"),
        ({"input": None}, openai.BadRequestError, "list of str"),
        ({"dimensions": 3}, openai.BadRequestError, "gives 16 dimensions"),
        ({"extra_headers": {"authorization": "Bearer wrong"}}, openai.AuthenticationError, "TOKEN"),
    ],
)
def test_openai_errors(client, options, kind, words):
    with pytest.raises(kind) as caught:
        client.embeddings.create(**{"model": "words", "input": "cat", **options})
    assert words in caught.value.body["message"]
    assert caught.value.code and caught.value.type


def test_a_lone_surrogate_is_named(http):
    reply = http.post("/v1/embeddings", content=rb'{"model": "words", "input": "a \ud83d"}')
    assert (reply.status_code, "surrogate" in reply.json()["error"]["message"]) == (400, True)


def test_reranking(http):
    scores = [texts.score("cat", each) for each in SOME]
    best = np.argsort(scores)[::-1][:3].tolist()
    call = {"model": "judge", "query": "cat", "documents": [{"text": SOME[0]}, *SOME[1:]], "top_n": 3}
    results = http.post("/v1/rerank", json=call).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(index, SOME[index]) for index in best]
    assert [each["relevance_score"] for each in results] == pytest.approx([scores[index] for index in best], abs=1e-4)
    results = http.post("/v2/rerank", json=call | {"top_n": 99}).json()["results"]
    assert (len(results), set(results[0])) == (len(SOME), {"index", "relevance_score"})
    assert http.post("/v1/rerank", json=call | {"documents": []}).json()["results"] == []


def test_text_jobs_are_queued_and_polled(http):
    def result(kind, **call):
        accepted = http.post(f"/v1/jobs/{kind}", json=call)
        assert accepted.status_code == 202, accepted.text
        place = accepted.headers["location"]
        assert http.get(place, params={"wait": 30}).json()["state"] == "succeeded"
        return np.load(io.BytesIO(http.get(f"{place}/result", headers={"accept": "application/x-npy"}).content))

    assert_embeds(result("text", model="words", text=SOME, prompt="query"), SOME, "query: ")
    assert result("rerank", model="judge", query="a", documents=["b"]) == pytest.approx(
        [texts.score("a", "b")], abs=1e-4
    )
