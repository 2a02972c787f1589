"""Ready-made tasks, for any tokenizer.

Each is seeded, and no pair comes twice. Each is also counterbalanced: for even ``n``, every word is the
answer exactly as often as it is the foil, so a model's liking for a word cancels out of the mean. Words are
chosen by what the tokenizer makes of them in a sentence: single tokens where it has enough, else words of
equal token counts, and never an unknown token.

>>> from nnsight_casebook import tasks, toys
>>> len(tasks.induction(toys.induction_model().tokenizer))
16
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeVar

from .errors import CasebookError
from .task import Task

__all__ = ["IOI_HEADS", "facts", "induction", "ioi"]

#: The heads of GPT-2 small's IOI circuit by class, from Wang et al. 2022, "Interpretability in the Wild".
IOI_HEADS: dict[str, tuple[str, ...]] = {
    "name mover": ("L9H6", "L9H9", "L10H0"),
    "backup name mover": ("L9H0", "L9H7", "L10H1", "L10H2", "L10H6", "L10H10", "L11H2", "L11H9"),
    "negative name mover": ("L10H7", "L11H10"),
    "S-inhibition": ("L7H3", "L7H9", "L8H6", "L8H10"),
    "induction": ("L5H5", "L5H8", "L5H9", "L6H9"),
    "duplicate token": ("L0H1", "L0H10", "L3H0"),
    "previous token": ("L2H2", "L4H11"),
}

# fmt: off
_NAMES = (
    "Adam", "Alice", "Amy", "Andrew", "Anna", "Ben", "Bob", "Brian", "Chris", "Daniel", "David", "Emily",
    "Emma", "Eric", "Frank", "George", "Helen", "Henry", "Jack", "James", "Jane", "Jason", "Joe", "John",
    "Julia", "Kate", "Kevin", "Laura", "Lisa", "Lucy", "Maria", "Martin", "Mary", "Michael", "Paul", "Peter",
    "Rachel", "Robert", "Ryan", "Sam", "Sarah", "Simon", "Steve", "Susan", "Thomas", "Tom",
)
_PLACES = (
    "office", "store", "park", "school", "beach", "garden", "market", "station", "library", "hospital",
    "museum", "river", "hotel", "church",
)
_GIFTS = (
    "drink", "book", "ring", "ball", "letter", "gift", "key", "pen", "card", "bag", "ticket", "cake", "map",
    "note",
)
# Only countries with one capital, where the two names are single words that don't give each other away.
_CAPITALS = {
    "Afghanistan": "Kabul", "Albania": "Tirana", "Australia": "Canberra", "Austria": "Vienna",
    "Bangladesh": "Dhaka", "Belarus": "Minsk", "Belgium": "Brussels", "Bulgaria": "Sofia", "Canada": "Ottawa",
    "Chile": "Santiago", "China": "Beijing", "Croatia": "Zagreb", "Cuba": "Havana", "Denmark": "Copenhagen",
    "Egypt": "Cairo", "England": "London", "Finland": "Helsinki", "France": "Paris", "Germany": "Berlin",
    "Ghana": "Accra", "Greece": "Athens", "Hungary": "Budapest", "Iran": "Tehran", "Iraq": "Baghdad",
    "Ireland": "Dublin", "Italy": "Rome", "Jamaica": "Kingston", "Japan": "Tokyo", "Jordan": "Amman",
    "Kenya": "Nairobi", "Latvia": "Riga", "Lebanon": "Beirut", "Libya": "Tripoli", "Morocco": "Rabat",
    "Nepal": "Kathmandu", "Nigeria": "Abuja", "Norway": "Oslo", "Pakistan": "Islamabad", "Peru": "Lima",
    "Poland": "Warsaw", "Portugal": "Lisbon", "Qatar": "Doha", "Romania": "Bucharest", "Russia": "Moscow",
    "Scotland": "Edinburgh", "Senegal": "Dakar", "Serbia": "Belgrade", "Spain": "Madrid",
    "Sweden": "Stockholm", "Syria": "Damascus", "Thailand": "Bangkok", "Turkey": "Ankara",
    "Uganda": "Kampala", "Venezuela": "Caracas", "Vietnam": "Hanoi", "Wales": "Cardiff",
}
# fmt: on

# Low ids tend to be frequent tokens, which even a small model has learnt well.
_INDUCTION_POOL = 2000

_Word = TypeVar("_Word")


class _Speller:
    """What one tokenizer makes of text."""

    def __init__(self, tokenizer: Any) -> None:
        if not callable(tokenizer) or not hasattr(tokenizer, "all_special_ids"):
            raise CasebookError(
                f"A ready-made task needs a tokenizer, not {type(tokenizer).__name__}. Pass model.tokenizer, "
                "or build a Task from token ids."
            )
        self.tokenizer = tokenizer
        # Unknown words show up as a special token, though not always as the one named unk_token.
        self.special = set(tokenizer.all_special_ids)
        whole, bare = tokenizer("A")["input_ids"], self.ids("A")
        start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.opening: list[int] = whole[:start]

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def last_position(self, text: str) -> int:
        """The index of this text's last token, in a prompt that starts with it."""
        return len(self.opening) + len(self.ids(text)) - 1

    def require(self, frame: str, task: str) -> None:
        if self.special.intersection(self.ids(frame)) or not self.ids(frame):
            raise CasebookError(
                f"This tokenizer can't spell the words of the {task} task, such as {frame!r}. "
                "tasks.induction works with any vocabulary."
            )

    def by_length(self, words: Iterable[str], before: str, after: str = "") -> dict[int, list[str]]:
        """The words that it can spell between these two texts, by token count, shortest first."""
        head = self.ids(before)
        tail = self.ids(f"{before} a{after}")[len(self.ids(f"{before} a")) :]
        groups: dict[int, list[str]] = defaultdict(list)
        for word in words:
            own = self.ids(f"{before} {word}")[len(head) :]
            stands_alone = self.ids(f"{before} {word}{after}") == head + own + tail
            if own and stands_alone and not self.special.intersection(own):
                groups[len(own)].append(word)
        return dict(sorted(groups.items()))

    def blank(self, mask: bool) -> tuple[str, str]:
        """What follows the prompt's last word: up to the token that is read, and after it."""
        if not mask:
            return "", ""
        if self.tokenizer.mask_token is None:
            raise CasebookError("mask=True needs a tokenizer with a mask token, and this one has none.")
        return f" {self.tokenizer.mask_token}", "."


def _whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise CasebookError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def _first_with_room(groups: Iterable[list[_Word]], n: int, variants: int, task: str) -> list[_Word]:
    """The first group of words that gives n distinct pairs, if any two words fit in `variants` prompts."""
    most = 0
    for words in groups:
        size = len(words) // 2 * 2
        most = max(most, size * (size - 3) * variants)
        if n <= most:
            return words
    if most == 0:
        raise CasebookError(
            f"This tokenizer can't spell enough words of equal token counts for the {task} task. "
            "Build a Task from words that it knows."
        )
    raise CasebookError(f"n={n} is too many: with this tokenizer the {task} task has at most {most} pairs.")


def _counterbalanced(words: Sequence[_Word], n: int, rng: random.Random) -> list[tuple[_Word, _Word]]:
    """n (answer, foil) choices, in which each word is the answer as often as the foil if n is even.

    The words stand in a ring, and each is set against the one a few steps on. Mirroring each pair would
    balance too, but a mirror has the same gap as its original, so intervals would come out too narrow.
    """
    ring = rng.sample(words, len(words) // 2 * 2)
    rounds, rest = divmod(n, len(ring))
    # The rest forms a small ring with step 1. Its closing pair takes a longer step, which no round may reuse.
    pairs = [(ring[i], ring[(i + 1) % max(rest, 2)]) for i in range(rest)]
    steps = [step for step in range(2, len(ring)) if step != len(ring) - rest + 1]
    for step in itertools.islice(itertools.cycle(steps), rounds):
        pairs += zip(ring, ring[step:] + ring[:step], strict=True)
    return pairs


def ioi(tokenizer: Any, n: int = 16, seed: int = 0, *, mask: bool = False) -> Task:
    """Indirect object identification, after Wang et al. 2022.

    "When Alice and Peter went to the office, Alice gave a drink to" has the answer " Peter" and the foil
    " Alice". In the corrupt prompt Peter gives the drink. The answer is named first in every other pair
    (ABBA, then BABA). All prompts have the same number of tokens: 14 on GPT-2.

    The named positions are ``"IO"`` (the answer's name), ``"S1"`` and ``"S2"`` (the giver's two mentions) and
    ``"end"``. A name of several tokens is marked at its last. For a masked language model, ``mask=True`` adds
    the mask token, which becomes ``"end"``, and a full stop.

    >>> from transformers import ByT5Tokenizer
    >>> from nnsight_casebook import tasks
    >>> task = tasks.ioi(ByT5Tokenizer(), n=4)
    >>> task.clean[0], task.answer[0]
    ('When Joe and Tom went to the garden, Tom gave a cake to', ' Joe')
    """
    n, rng, speller = _whole_number("n", n, 1), random.Random(seed), _Speller(tokenizer)
    blank, stop = speller.blank(mask)
    speller.require("When and went to the, gave a to", "IOI")
    places = max(speller.by_length(_PLACES, "to the", ",").values(), key=len, default=[])
    gifts = max(speller.by_length(_GIFTS, "gave a", " to").values(), key=len, default=[])
    scenes = list(itertools.product(places, gifts))
    # One mask stands for one token.
    groups = [
        group for size, group in speller.by_length(_NAMES, "When", " and").items() if size == 1 or not mask
    ]
    names = _first_with_room(groups, n, len(scenes), "IOI")

    pairs = _counterbalanced(names, n, rng)
    unused: dict[tuple[str, str], Iterator[tuple[str, str]]] = {}
    clean, corrupt = [], []
    positions: dict[str, list[int]] = defaultdict(list)
    for row, (receiver, giver) in enumerate(pairs):
        if (receiver, giver) not in unused:
            unused[receiver, giver] = iter(rng.sample(scenes, len(scenes)))
        place, gift = next(unused[receiver, giver])
        first, second = (giver, receiver) if row % 2 else (receiver, giver)
        opening, ending = f"When {first} and {second} went to the {place},", f"gave a {gift} to{blank}"
        clean.append(f"{opening} {giver} {ending}{stop}")
        corrupt.append(f"{opening} {receiver} {ending}{stop}")
        up_to = {first: f"When {first}", second: f"When {first} and {second}"}
        positions["IO"].append(speller.last_position(up_to[receiver]))
        positions["S1"].append(speller.last_position(up_to[giver]))
        positions["S2"].append(speller.last_position(f"{opening} {giver}"))
        positions["end"].append(speller.last_position(f"{opening} {giver} {ending}"))
    return Task(
        clean=clean,
        corrupt=corrupt,
        answer=[f" {receiver}" for receiver, _ in pairs],
        foil=[f" {giver}" for _, giver in pairs],
        positions=dict(positions),
    )


def facts(tokenizer: Any, n: int = 16, seed: int = 0, *, mask: bool = False) -> Task:
    """Factual recall of capital cities.

    "The capital of France is" has the answer " Paris". The corrupt prompt names another country, and its
    capital is the foil.

    The named positions are ``"subject"`` (the country's last token) and ``"end"``. For a masked language
    model, ``mask=True`` adds the mask token, which becomes ``"end"``, and a full stop.

    >>> from transformers import ByT5Tokenizer
    >>> from nnsight_casebook import tasks
    >>> task = tasks.facts(ByT5Tokenizer(), n=4)
    >>> task.clean[0], task.corrupt[0], task.answer[0], task.foil[0]
    ('The capital of Peru is', 'The capital of Cuba is', ' Lima', ' Havana')
    """
    n, rng, speller = _whole_number("n", n, 1), random.Random(seed), _Speller(tokenizer)
    blank, stop = speller.blank(mask)
    speller.require("The capital of is", "facts")
    countries = speller.by_length(_CAPITALS, "The capital of", " is").values()
    cities = speller.by_length(_CAPITALS.values(), "The capital is")
    # Longer answers are a fallback, and no use with a mask, which stands for one token.
    choices = [cities.get(1, [])] if mask else [cities.get(1, []), [*itertools.chain(*cities.values())]]
    groups = [[c for c in group if _CAPITALS[c] in allowed] for allowed in choices for group in countries]
    pairs = _counterbalanced(_first_with_room(groups, n, 1, "facts"), n, rng)

    def up_to_end(country: str) -> str:
        return f"The capital of {country} is{blank}"

    return Task(
        clean=[up_to_end(country) + stop for country, _ in pairs],
        corrupt=[up_to_end(rival) + stop for _, rival in pairs],
        answer=[f" {_CAPITALS[country]}" for country, _ in pairs],
        foil=[f" {_CAPITALS[rival]}" for _, rival in pairs],
        positions={
            "subject": [speller.last_position(f"The capital of {country}") for country, _ in pairs],
            "end": [speller.last_position(up_to_end(country)) for country, _ in pairs],
        },
    )


def _induction_pool(speller: _Speller, needed: int) -> list[int]:
    """Ordinary ids: whole words if there are enough, since byte pieces and spare ids are barely trained."""
    tokenizer = speller.tokenizer
    reserved = speller.special | {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    ordinary = sorted(set(tokenizer.get_vocab().values()) - reserved)

    def is_word(token: int) -> bool:
        text = tokenizer.decode([token]).strip()
        return text.isalnum() and speller.ids(f"a {text}")[-1:] == [token]

    words = list(itertools.islice(filter(is_word, ordinary), max(_INDUCTION_POOL, needed)))
    return words if len(words) >= needed else ordinary


def induction(tokenizer: Any, n: int = 16, seed: int = 0, length: int = 20) -> Task:
    """Copying from the context, in prompts of ``length`` random token ids.

    With P and Q for two runs of tokens, the clean prompt is "P answer Q foil P" and the corrupt one is "Q
    answer P foil P". So the prompts differ in where to look, and not in what is found there. The answer comes
    before the foil in every other pair. A BOS token goes in front, beyond ``length``, only if the tokenizer
    puts one before text.

    >>> from nnsight_casebook import tasks, toys
    >>> tokenizer = toys.induction_model().tokenizer
    >>> task = tasks.induction(tokenizer, length=8)
    >>> tuple(tokenizer.decode(ids[0]) for ids in (task.clean, task.corrupt, task.answer))
    ('V K M P R Y V K', 'P R M V K Y V K', 'M')
    """
    n, length = _whole_number("n", n, 1), _whole_number("length", length, 5)
    rng, speller = random.Random(seed), _Speller(tokenizer)
    run, spare = divmod(length - 2, 3)
    drawn = 2 * run + spare
    pool = _induction_pool(speller, drawn + 2)
    if len(pool) < drawn + 2:
        raise CasebookError(
            f"length={length} needs {drawn + 2} different tokens, and this tokenizer has {len(pool)} "
            "ordinary ones. Ask for a shorter length."
        )
    pool = _first_with_room([pool], n, math.perm(len(pool) - 2, drawn), "induction")
    pairs = _counterbalanced(pool, n, rng)

    prompts: dict[tuple[int, ...], list[int]] = {}
    while (row := len(prompts)) < n:
        answer, foil = pairs[row]
        others = [token for token in rng.sample(pool, drawn + 2) if token not in (answer, foil)]
        cue, decoy, start = others[:run], others[run : 2 * run], speller.opening + others[2 * run : drawn]
        early, late = (foil, answer) if row % 2 else (answer, foil)
        cues_early = [*start, *cue, early, *decoy, late, *cue]
        cues_late = [*start, *decoy, early, *cue, late, *cue]
        clean, corrupt = (cues_late, cues_early) if row % 2 else (cues_early, cues_late)
        prompts.setdefault(tuple(clean), corrupt)
    return Task(
        clean=[list(clean) for clean in prompts],
        corrupt=list(prompts.values()),
        answer=[[answer] for answer, _ in pairs],
        foil=[[foil] for _, foil in pairs],
    )
