"""The expected phrases are model-written, from reading each sentence."""

import random
from importlib.resources import files

import pytest

from unghost import UnghostError
from unghost.chat.phrases import Mention, mention_of, mentions, with_article

COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball,
kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup,
fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush"""


def listed(name):
    lines = files("unghost").joinpath(name).read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def claims(answer, question=""):
    return "; ".join(mention.claim for mention in mentions(answer, question))


def test_a_mention_has_its_place_its_claim_and_its_subject():
    assert mentions("A small brown dog is running past two horses.") == [
        Mention(2, 17, "small brown dog", "dog", plural=False),
        Mention(21, 28, "dog running", "dog", plural=False),
        Mention(38, 44, "horses", "horses", plural=True),
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("A large, red fire truck.", "large red fire truck"),
        ("A beautiful black and white cat.", "black and white cat"),
        ("A bowl of oranges, apples and bananas.", "bowl; oranges; apples; bananas"),
        ("An orange cat and an orange.", "orange cat; orange"),
        ("A group of people with a slice of pizza.", "people; pizza"),
        ("A train travels down the tracks.", "train; tracks"),
        ("The trash can is next to a sink.", "trash can; sink"),
        ("Some trash can be seen.", "trash"),
        ("Key elements: two men, a racket and a key.", "men; racket; key"),
        ("A white chef's hat.", "chef; hat"),
        ("A minimalist kitchen setup with a vanity.", "kitchen; vanity"),
        ("A zorblax is next to a piñata.", "zorblax; piñata"),
        ('The sign reads "STOP".', 'sign; text "STOP"'),
    ],
)
def test_things(answer, expected):
    assert claims(answer) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The car is red.", "car; red car"),
        ("The man's hat is blue.", "man; hat; blue hat"),
        ("A man in a shirt is riding a horse.", "man; shirt; man riding a horse; horse"),
        ("Two giraffes stand near a tree.", "giraffes; giraffes standing; tree"),
        ("A girl, who is smiling.", "girl; girl smiling"),
        ("A man and a woman are sitting.", "man; woman; man sitting"),
        ("A vase sits on a table.", "vase; table"),
        ("The zebra is near a tree. It is grazing.", "zebra; tree; zebra grazing"),
        ("There is a car. She is smiling.", "car; person smiling"),
        ("A person in a hat. They are skiing.", "person; hat; person skiing"),
        ("There is a dog. They are running.", "dog"),
    ],
)
def test_actions_and_predicatives_name_their_subject(answer, expected):
    assert claims(answer) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("A bird on a branch, with its head turned.", "bird; branch; bird's head"),
        (
            "The bird has a gray body with a white belly.",
            "bird; bird's gray body; bird's white belly",
        ),
        ("The bird's wings are folded.", "bird; bird's wings; bird's folded wings"),
        ("A cat is on a bed. Its eyes are closed.", "cat; bed; cat's eyes; cat's closed eyes"),
        ("A dog lies on a couch with its head up.", "dog; dog lying; couch; dog's head"),
        ("A man at a table with long legs.", "man; table; table's long legs"),
        ("A girl. She has a cat in both hands.", "girl; cat; girl's hands"),
        ("An apron. A bow is in her hair.", "apron; bow; person's hair"),
        ("A man by a jet. The jet has a red tail.", "man; jet; jet; jet's red tail"),
        ("The legs of the horses.", "horses' legs; horses"),
        ("A sheep. The face is black.", "sheep; sheep's face; sheep's black face"),
        ("A kitchen. A hand and a phone.", "kitchen; hand; phone"),
        ("A cat. The image shows a dog. It has long ears.", "cat; dog; dog's long ears"),
        ("A man with a tree trunk.", "man; tree trunk"),
    ],
)
def test_a_part_of_a_body_is_claimed_of_its_owner(answer, expected):
    assert claims(answer) == expected


def test_the_article_and_the_number_are_the_owners():
    _, wings = mentions("A bird spreads its wings.")
    assert (with_article(wings.claim), wings.subject, wings.plural) == (
        "a bird's wings",
        "wings",
        False,
    )
    assert mentions("Two birds with a long neck.")[1].plural
    assert claims("Blue.", "What color are the cat's eyes?") == "cat's blue eyes"


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What is the dog doing?", "Running.", "dog running"),
        ("What is the dog doing?", "It is playing with a ball.", "dog playing; ball"),
        ("What are the horses doing?", "Eating grass", "horses eating grass; grass"),
        ("What color is the man's shirt?", "Orange.", "orange shirt"),
        ("What is the person doing?", "Skiing.", "person skiing"),
        ("What is the man holding?", "Orange.", "orange"),
        ("Is there a dog?", "No.", ""),
        ("", "Running.", ""),
    ],
)
def test_the_question_supplies_a_missing_subject(question, answer, expected):
    assert claims(answer, question) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "likely the",
        "The image likely has a calm atmosphere in the foreground.",
        "The overall composition conveys a sense of tranquility.",
        "Is it a dog?",
        "There is no dog in the image.",
        "There isn\N{RIGHT SINGLE QUOTATION MARK}t any dog here.",
        "The dog is not visible in the image.",
        "The image does not contain any people, cars or animals.",
        "",
        " \n\t",
        "🐶🐕",
        "一只狗在草地上跑。",
        "Собака бежит.",
        "Un chien court dans le parc.",
    ],
)
def test_what_claims_nothing_visible_in_english_is_not_judged(answer):
    assert mentions(answer) == []


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("There is no dog, but there are two horses.", "horses"),
        ("I don't see a dog or a cat. I see a horse.", "horse"),
        ("No, the dog is not running.", "dog"),
        ("It is a dog, not a cat.", "dog"),
        ("A woman without a hat holds an umbrella.", "woman; woman holding an umbrella; umbrella"),
        ("There is no dog on the couch.", "couch"),
    ],
)
def test_a_denial_reaches_no_further_than_its_words(answer, expected):
    assert claims(answer) == expected


def test_lists_and_markup():
    answer = (
        "### Objects:\r\n1. **Traffic light**: by a _bench_\r\n- 🐶 dog\r\n* <b>Fire Hydrant</b>\n"
        "| Object | Position |\n|---|---|\n| [kite](https://example.com/cat.png) | left |"
    )
    found = [answer[mention.start : mention.end] for mention in mentions(answer)]
    assert found == ["Traffic light", "bench", "dog", "Fire Hydrant", "kite"]
    assert claims(answer) == "traffic light; bench; dog; fire hydrant; kite"


@pytest.mark.parametrize("template", ["{}", "I can see the {} here.", "The {} is on the left."])
def test_known_names_stay_whole(template):
    names = [*map(str.strip, COCO.split(",")), *listed("dictionary/vocabulary.txt")]
    found = {name: mentions(template.format(name)) for name in names}
    assert [n for n in names if [(m.claim, m.subject) for m in found[n]] != [(n, n)]] == []


def test_any_text_gives_ordered_spans_within_it():
    words = " ".join(listed("chat/word_classes.txt")).replace("_", " ").split()
    words += 40 * ["and", "is", "the", "a", "dog", "'s", ",", ".", '"', "\n"]
    words += 5 * ["İ", "ß", "🐶", "\ud800", "\0", "²", "٣", "狗", "<", "-"]
    generator, total = random.Random(0), 0
    for _ in range(500):
        question, answer = (" ".join(generator.choices(words, k=12)) for _ in range(2))
        end = 0
        for mention in mentions(answer, question):
            assert end <= mention.start < mention.end <= len(answer)
            assert with_article(mention.claim).endswith(mention.claim)
            end, total = mention.end, total + 1
        assert mention_of(answer, 0, len(answer)).subject
    assert total > 200


def test_a_very_long_answer():
    assert len(mentions("a dog and " * 2000)) == 2000
    assert mentions("x" * 100_000) == []


@pytest.mark.parametrize(
    ("answer", "phrase", "claim", "subject"),
    [
        ("The dog is running.", "running", "dog running", "dog"),
        ("I see a small brown dog.", "a small brown dog", "small brown dog", "dog"),
        ("I see a small brown dog.", "dog", "dog", "dog"),
        ("There is no hot dog.", "hot dog", "hot dog", "hot dog"),
        ("A calm atmosphere.", "atmosphere", "atmosphere", "atmosphere"),
        ("一只狗在跑", "狗", "狗", "狗"),
    ],
)
def test_a_named_phrase_is_always_judged(answer, phrase, claim, subject):
    start = answer.index(phrase)
    end = start + len(phrase)
    assert mention_of(answer, start, end) == Mention(start, end, claim, subject, plural=False)


@pytest.mark.parametrize("span", [(1, 2), (3, 3), (-3, 5), (2, 6)])
def test_a_span_without_words_is_refused(span):
    with pytest.raises(UnghostError, match="hold no words"):
        mention_of("a dog", *span)


@pytest.mark.parametrize(
    "expected",
    ["a dog running", "an orange cat", "an hourglass", "a uniform", "an SUV", "a bus", "a bear"],
)
def test_an_article_is_added(expected):
    assert with_article(expected.partition(" ")[2]) == expected


@pytest.mark.parametrize(
    "phrase", ["horses grazing", "people", "green grass", "two dogs", "the dog", "狗", ""]
)
def test_no_article_is_added(phrase):
    assert with_article(phrase) == phrase
