"""Seeded requests for the tiny checkpoint, whose replies show all their bits."""

import base64
import random

from pictures import picture, saved
from serving import CHAT, ask

PLAIN = {"thinking": {"type": "disabled"}}


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def image_url(seed):
    file = saved(picture(200, 150, seed=seed))
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat(seed, length=200, images=(), **more):
    """The images end the prompt, so decode workers need them too."""
    parts = [{"type": "text", "text": words(seed, length)}]
    parts += [{"type": "image_url", "image_url": {"url": image_url(each)}} for each in images]
    exact = {"model": "tiny", "seed": seed, "logprobs": True, "return_token_ids": True}
    return ask(CHAT, parts, 12) | exact | PLAIN | more
