"""Writes the demo's corpus, from a small seeded grammar, and a tokenizer trained on it.

Both are committed, so the demo needs no Python. Changing them changes the digest in README.md.
"""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

HERE = Path(__file__).parent
STORIES, VOCABULARY, END = 400, 512, "<|end|>"

# Each animal keeps its home and its food, which gives the model facts to learn beside the grammar.
ANIMALS = {
    "otter": ("river", "fish"),
    "owl": ("barn", "mice"),
    "fox": ("wood", "eggs"),
    "goat": ("hill", "hay"),
    "crab": ("sea", "weed"),
    "mole": ("field", "worms"),
}
OPENINGS = [
    "One {weather} day the {hero} left the {home} to look for {food}.",
    "The {hero} lived by the {home} and ate {food} all day.",
    "It was a {weather} night, and the {hero} had no {food}.",
]
MIDDLES = [
    "On the way it met the {friend}, who had lost a {colour} {thing}.",
    "Near the {far} it found a {colour} {thing} and gave it to the {friend}.",
    "Then the {friend} came from the {far} with a {colour} {thing}.",
]
ENDINGS = [
    "So they sat down and ate {food} until dark.",
    "At last they went back to the {home} and slept.",
    "They have been good friends ever since.",
]


def story(chance: random.Random) -> str:
    hero, friend = chance.sample(sorted(ANIMALS), 2)
    words = {
        "hero": hero,
        "home": ANIMALS[hero][0],
        "food": ANIMALS[hero][1],
        "friend": friend,
        "far": ANIMALS[friend][0],
        "weather": chance.choice(["cold", "warm", "wet", "windy"]),
        "colour": chance.choice(["red", "blue", "green"]),
        "thing": chance.choice(["hat", "key", "bell", "boat", "lamp"]),
    }
    return " ".join(chance.choice(part).format(**words) for part in (OPENINGS, MIDDLES, ENDINGS))


def main() -> None:
    chance = random.Random(1)
    stories = [story(chance) for _ in range(STORIES)]
    (HERE / "stories.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in stories))

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(stories, trainer)
    tokenizer.save(str(HERE / "model/tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
