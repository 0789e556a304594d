"""The chat tab's logic, with a small model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import skimage.data
from PIL import Image, ImageOps

from support.tiny_lvlms import smolvlm
from unghost import ChatExplainer, UnghostError
from unghost.app.chat_bench import ChatBench
from unghost.chat.explainer import Request, View
from unghost.models.lvlm.model import LVLM

PHOTO = Image.fromarray(skimage.data.astronaut()[:40, :60])


@pytest.fixture(scope="module")
def explainer(tmp_path_factory):
    return ChatExplainer.from_model(*smolvlm(tmp_path_factory.mktemp("chat")))


def request(question="What?", answer=None, phrases=None, method="probe", max_tokens=3):
    return Request.checked(question, answer, phrases, method, max_tokens)


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_a_photo_is_read_once_and_an_answer_made_once(explainer, monkeypatch):
    asked = [request(), request(method="lens"), request("Who?"), request(max_tokens=2)]
    asked.append(request(answer="A dog on a sofa."))
    expected = [explainer.explain(PHOTO, **vars(each)).to_dict() for each in asked]
    encoded, answered = counted(monkeypatch, LVLM, "encode"), counted(monkeypatch, View, "answer")
    bench = ChatBench(lambda: explainer, "tiny", threading.Lock(), most_photos=2)
    assert [bench.explain(PHOTO, each)[0].to_dict() for each in asked] == expected
    assert (len(encoded), len(answered)) == (1, 3)

    assert bench.explain(PHOTO, request(), split=True)[0].split
    bench.explain(ImageOps.invert(PHOTO), request())
    assert (len(encoded), len(answered)) == (3, 5)
    bench.explain(PHOTO, request())
    assert (len(encoded), len(answered)) == (4, 5)
    judged = counted(monkeypatch, View, "explain")
    for each in (request(), request(answer="A dog.", phrases=["dog"]), request(answer="A dog.")):
        bench.explain(PHOTO, each)
    assert len(judged) == 2


def test_stopping_ends_the_answer_under_way_and_touches_no_other_model(explainer, tmp_path):
    model, processor = smolvlm(tmp_path)
    own, lock = ChatExplainer.from_model(model, processor), threading.Lock()
    begun, stopping, tokens = threading.Event(), threading.Event(), []

    class TellingLock:
        def __enter__(self):
            if lock.locked():
                stopping.set()
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def wait_for_the_stop(*_):
        begun.set()
        assert stopping.wait(60)
        tokens.append(explainer.explain(PHOTO, max_tokens=2).answer)

    bench = ChatBench(lambda: own, "tiny", TellingLock())
    hook = model.get_output_embeddings().register_forward_hook(wait_for_the_stop)
    with hook, ThreadPoolExecutor(1) as pool:
        answering = pool.submit(bench.explain, PHOTO, request(max_tokens=50))
        assert begun.wait(60)
        bench.stop()
        with pytest.raises(UnghostError, match="The app was stopped"):
            answering.result()
    assert tokens == [own.explain(PHOTO, max_tokens=2).answer]

    unloaded = ChatBench(lambda: own, "tiny", threading.Lock())
    unloaded.stop()
    with pytest.raises(UnghostError, match="The app was stopped"):
        unloaded.explain(PHOTO, request())


def test_the_model_loads_at_the_first_question_and_again_if_that_failed(explainer):
    attempts = []

    def load():
        attempts.append(None)
        if len(attempts) == 1:
            raise UnghostError("No network.")
        return explainer

    bench = ChatBench(load, "tiny", threading.Lock())
    assert not attempts
    with pytest.raises(UnghostError, match="No network"):
        bench.explain(PHOTO, request())
    for _ in range(2):
        bench.explain(PHOTO, request())
    assert len(attempts) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"question": "?" * 1001}, "question has 1,001 characters"),
        ({"answer": "a" * 4001}, "answer has 4,001 characters"),
        ({"max_tokens": 1025}, "max_tokens is 1,025"),
        ({"phrases": list(map(str, range(41)))}, "41 phrases.*unghost chat"),
    ],
)
def test_limits_come_before_the_model(options, message):
    bench = ChatBench(pytest.fail, "tiny", threading.Lock())
    with pytest.raises(UnghostError, match=message):
        bench.explain(PHOTO, request(**options))


def test_a_large_photo_is_shrunk(explainer):
    bench = ChatBench(lambda: explainer, "tiny", threading.Lock())
    assert bench.explain(Image.new("RGB", (4096, 64)), request())[0].image.size == (2048, 32)
