"""The words of an answer that claim something visible."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

from unghost._utils.errors import UnghostError
from unghost.chat.grammar import Chunk, chunks, clauses
from unghost.chat.owners import Owners
from unghost.chat.words import ATTRIBUTE, NOUN, Word, classes_of, gerund, sentences

_PICTURE = re.compile(r"(?:picture|photo|photograph)s?")
_DISPLAYED = re.compile(r"hang|hung|mounted|on$|above$")
_VOWEL_SOUND = re.compile(
    r"(?i:(?!uni|u[bkrst][aeiou]|eu|ewe|one\b)[aeiou8]|hour|hon[eo]|heir|x-|suv|1[18]\b)"
    r"|[FHLMNRSX][A-Z\d]{0,2}\b"
)


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    claim: str  # what must be in the photo if the words are true, with no article
    subject: str  # the thing alone, without its attributes
    plural: bool


def mentions(answer: str, question: str = "") -> list[Mention]:
    """The things, actions and attributes that the answer asserts, in order.

    The question says whom an answer such as "It is running" or "Red" is about.
    """
    known, owners = None, Owners()
    whose: dict[str, Word | None] = {}  # of each part, as it was last named
    for clause in (clause for sentence in sentences(question) for clause in clauses(sentence)):
        known = _claims(clause, known)[1] or known
        whose |= {part.lower: owner for part, owner in owners.read(clause)}
    found: list[Mention] = []
    stated = (sentence for sentence in sentences(answer) if sentence[-1].text != "?")
    for i, clause in enumerate(clause for sentence in stated for clause in clauses(sentence)):
        if i == 0 and known and _lacks_subject(clause, question):
            clause = [
                *chunks(next(sentences(f"{_pronoun(known)} be")))[:2],
                *clause,
            ]
        claims, known = _claims(clause, known)
        whose |= {part.lower: owner for part, owner in owners.read(clause)}
        found += [_owned(claim, whose.get(claim.subject)) for claim in claims]
    return found


def mention_of(answer: str, start: int, end: int, question: str = "") -> Mention:
    """What a span claims, be it denied, abstract or in another language."""
    text = " ".join(answer[start:end].split())
    if not (0 <= start < end <= len(answer) and text):
        raise UnghostError(
            f"Characters {start} to {end} hold no words of the answer, which has {len(answer)}; "
            "name a span within it."
        )
    if same := [m for m in mentions(answer, question) if (m.start, m.end) == (start, end)]:
        return same[0]
    claim = re.sub(r"(?i)^(?:an?|the) (?=.)", "", text)
    group = _first_group(claim)
    thing = group and _thing(group, Chunk())
    return Mention(
        start, end, claim, thing.subject if thing else claim, bool(thing and thing.plural)
    )


def with_article(noun_phrase: str) -> str:
    """With "a" or "an", unless it is plural, uncountable, determined or in another language."""
    group = _first_group(re.split("'s? ", noun_phrase)[0])  # "a bird's wings"
    if not group or group.determiner.text or group.head.has("plural", "mass"):
        return noun_phrase
    vowel = _VOWEL_SOUND.match(unicodedata.normalize("NFD", noun_phrase))
    return f"{'an' if vowel else 'a'} {noun_phrase}"


def _first_group(noun_phrase: str) -> Chunk | None:
    # After an article that says nothing of number, "bear" and "running dog" are not verbs.
    found = chunks(next(sentences(f"the {noun_phrase}."), []))
    if [chunk.head.text for chunk in found[1:2]] == ["'s"]:  # "a man's hat" is a hat
        found = found[2:]
    group = next((chunk for chunk in found if not chunk.head.has("adverb")), None)
    if group is None or group.role != "noun":
        return None
    own = chunks(next(sentences(f"{noun_phrase}."), []))
    return replace(group, determiner=own[0].determiner) if own else None


def _owned(part: Mention, owner: Word | None) -> Mention:
    if owner is None:
        return part
    mark = "'" if owner.has("plural") and owner.lower.endswith("s") else "'s"
    return replace(part, claim=f"{_spelt([owner])}{mark} {part.claim}", plural=owner.has("plural"))


def _lacks_subject(clause: list[Chunk], question: str) -> bool:
    if not clause or any(chunk.is_finite for chunk in clause):
        return False
    word = clause[0].head
    return word.has("action") or (word.has("colour") and bool(re.search("(?i)colou?r", question)))


def _claims(clause: list[Chunk], known: Mention | None) -> tuple[list[Mention], Mention | None]:
    """Its mentions, and its topic. `known`, the topic before it, is what a pronoun stands for."""
    found: list[Mention] = []
    spoken = [
        (chunk, denied)
        for chunk, denied in zip(clause, _denied(clause), strict=True)
        if not (chunk.role == "other" and chunk.head.has("adverb"))
    ]
    padded = [Chunk(), Chunk(), *(chunk for chunk, _ in spoken), Chunk()]
    topic = latest = actor = None  # the clause's first thing, its latest, and its latest verb's
    referent, has_verb, has_topic = None, False, False
    for i, (chunk, denied) in enumerate(spoken):
        earlier, before, _, after = padded[i : i + 4]
        if chunk.role == "verb" or chunk.head.has("be", "auxiliary"):
            follows = before.role == "noun" and (has_verb or not chunk.is_finite)
            if follows or before.head.has("relative"):
                actor = _actor(topic, latest, earlier.head, before.head)
            elif not has_verb:
                actor = topic or _referent(before.head, known)
                referent = None if topic else actor
            has_verb |= chunk.is_finite
            if actor and not denied and before.head.lower != "to":
                found += _action(chunk.head, actor, after)
        elif chunk.head.has("quote") and not denied:
            text = f'text "{chunk.head.text}"'
            found.append(Mention(chunk.head.start, chunk.head.end, text, text, plural=False))
        elif before.head.has("be") and earlier.head.lower != "there" and _is_attribute(chunk):
            if actor and not denied:
                found.append(_attribute(chunk, actor))
        elif chunk.role == "noun":
            latest = None if denied else _thing(chunk, after)
            if latest:
                found.append(latest)
            if has_topic and not has_verb and before.head.lower in ("and", "or"):
                # Who runs is plain in "a man and a dog", but not in "a man with a hat and a dog".
                topic = topic if topic and topic.end == earlier.head.end else None
            elif before.head.text == "'s":
                topic = latest if topic is None or topic.end == earlier.head.end else topic
            elif not has_topic and (
                before.head.lower == "of" or not before.head.has("preposition")
            ):
                topic, has_topic = latest, bool(latest)
    return found, referent or topic


def _referent(pronoun: Word, known: Mention | None) -> Mention | None:
    if pronoun.lower in ("he", "she"):
        fits = known and not known.plural and _is_living(known)
        return known if fits else Mention(pronoun.start, pronoun.end, "person", "person", False)
    return known if known and pronoun.lower == _pronoun(known) else None


def _pronoun(thing: Mention) -> str:
    return "they" if thing.plural or thing.subject == "person" else "it"


def _is_attribute(chunk: Chunk) -> bool:
    return chunk.head.has(*ATTRIBUTE) and not chunk.determiner.text


def _actor(topic: Mention | None, noun: Mention | None, link: Word, before: Word) -> Mention | None:
    """Whom a verb straight after a noun is about: "a dog running", "a man in a hat running"."""
    if noun is None or noun is topic:
        return noun
    if topic and _is_living(topic):
        return topic if link.lower in ("in", "wearing") and not _is_living(noun) else None
    return noun if _is_living(noun) or before.has("relative") else None


def _is_living(thing: Mention) -> bool:
    group = _first_group(thing.subject)
    return group is not None and group.head.has("living")


def _denied(clause: list[Chunk]) -> Iterator[bool]:
    """For each chunk, whether it is negated, supposed or only a likeness."""
    absent_until = _absence(clause)
    heads = [Word(), Word(), *(chunk.head for chunk in clause), Word()]
    wide = narrow = False
    for i, chunk in enumerate(clause):
        earlier, before, word, after = heads[i : i + 4]
        if narrow and not before.has("exclusion", "denial") and chunk.role != "noun":
            is_and = word.lower == "and" and clause[i + 1 : i + 2] and clause[i + 1].determiner.text
            narrow = (word.has("conjunction") or word.lower == "of") and not is_and
        # "No dog is on the couch" still takes the couch for granted.
        granted = chunk.determiner.has("definite") and before.has("preposition")
        yield i < absent_until or narrow or (wide and not (granted and before.lower != "of"))
        if word.lower == "no" and not after.has(*NOUN, *ATTRIBUTE):
            continue
        if word.lower == "like":  # not in "fruits like apples", or "it looks like a cat"
            guess = earlier.has("pronoun") and before.lower.startswith(("look", "seem"))
            narrow = not guess and not (before.has("plural") and clause[i - 1].role == "noun")
        elif word.has("exclusion") or (word.lower == "no" and before.has("preposition")):
            narrow = True
        elif any(each.has("denial") for each in chunk.words):
            wide = True
        elif word.has("modal"):
            wide |= not (after.has("be", "adverb") or after.lower == "see")


def _absence(clause: list[Chunk]) -> int:
    """Where the subject ends if it is said not to be there: "the dog is not visible"."""
    verb = next((i for i, chunk in enumerate(clause) if chunk.is_finite), len(clause))
    negated = False
    for chunk in clause[verb:]:
        word = chunk.head
        if word.has("absence") or (negated and word.has("presence")):
            return verb if chunk is clause[-1] or not _has_object(clause, chunk) else 0
        if chunk.role != "other" and word.lower != "appear":
            break
        negated |= word.has("denial")
    return 0


def _has_object(clause: list[Chunk], chunk: Chunk) -> bool:
    after = clause[clause.index(chunk) + 1]
    return after.role == "noun" or after.head.lower == "to"


def _thing(group: Chunk, after: Chunk) -> Mention | None:
    words = list(group.words)
    is_picture = _PICTURE.fullmatch(group.head.lower) and (
        words[0].lower == "framed"
        or (_DISPLAYED.match(after.head.lower) and not group.determiner.has("definite"))
    )
    while words and not is_picture and (words[-1].has("unjudged") or not words[-1].has(*NOUN)):
        words.pop()  # "a kitchen scene" claims a kitchen
        if words and words[-1].has(*ATTRIBUTE):
            return None
    if not words:
        return None
    head = words[-1]
    kept = [*_modifiers(words[:-1]), head]
    name = len(kept) - 1
    while name and kept[name - 1].has(*NOUN) and not kept[name - 1].has(*ATTRIBUTE):
        name -= 1
    # "A baseball game" is seen, though "a game" is not.
    if not is_picture and not any(word.has("thing", "unknown") for word in kept[name:]):
        return None
    if after.head.text == "'s":  # "a white chef's hat" does not say that the chef is white
        kept, name = kept[name:], 0
    counted = group.determiner.has("many") or after.head.lower in ("are", "were")
    plural = head.has("plural") or (head.has("invariant") and counted)
    return Mention(kept[0].start, head.end, _spelt(kept), _spelt(kept[name:]), plural)


def _modifiers(words: list[Word]) -> list[Word]:
    """Those that can be seen. To leave one out only claims less."""
    kept: list[Word] = []
    for word, after in zip(words, [*words[1:], Word()], strict=False):
        is_name = word.text.istitle() and word.start != words[0].start
        joins = word.lower == "and" and bool(kept) and after.has(*ATTRIBUTE)
        if joins or is_name or word.has(*ATTRIBUTE, "action", "thing", "abstract", "unknown"):
            kept.append(word)
    return kept


def _attribute(group: Chunk, thing: Mention) -> Mention:
    kept = _modifiers(group.words)
    claim = f"{_spelt(kept)} {thing.subject}"
    return replace(thing, start=kept[0].start, end=kept[-1].end, claim=claim)


def _action(verb: Word, actor: Mention, after: Chunk) -> Iterator[Mention]:
    """A vase that "sits" on a table does nothing that can be seen."""
    doing = gerund(verb.lower)
    if doing and (_is_living(actor) or "motion" in classes_of(doing)):
        claim = f"{actor.subject} {doing}"
        if after.role == "noun" and after.head.has("thing", "abstract", "unknown"):
            target = _thing(after, Chunk())
            name = target.subject if target else after.head.lower
            if after.determiner.has("definite"):
                name = f"the {name}"
            claim += f" {with_article(name) if after.determiner.has('one') else name}"
        yield replace(actor, start=verb.start, end=verb.end, claim=claim)


def _spelt(words: list[Word]) -> str:
    """Without the capitals of a heading or of a sentence's start."""
    return " ".join(w.text if w.has("unknown") or w.text.isupper() else w.lower for w in words)
