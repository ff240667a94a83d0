"""The two models that the demo can run, behind one interface."""

from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers

from mlx_steelkit.integrations import models


class DemoModel(Protocol):
    name: str
    prompt: str
    model: nn.Module

    def next_logits(self, answer: list[int]) -> mx.array:
        """Called once for each length of the answer, in order."""

    def replay(self, answer: list[int]) -> mx.array:
        """The logits of every step of `answer`, in one pass."""

    def is_last(self, token: int) -> bool: ...

    def decode(self, answer: list[int]) -> str: ...


class ChatModel:
    """Any model that mlx-lm loads."""

    def __init__(self, name: str, prompt: str) -> None:
        self.name, self.prompt = name, prompt
        self.model, self._tokenizer = models.load(name)
        if self._tokenizer.chat_template:
            message = {"role": "user", "content": prompt}
            self._context = self._tokenizer.apply_chat_template(
                [message], add_generation_prompt=True
            )
        else:
            self._context = self._tokenizer.encode(prompt)

        from mlx_lm.models.cache import make_prompt_cache

        self._cache = make_prompt_cache(self.model)

    def next_logits(self, answer: list[int]) -> mx.array:
        return self.model(mx.array([answer[-1:] or self._context]), cache=self._cache)[0, -1]

    def replay(self, answer: list[int]) -> mx.array:
        return self.model(mx.array([self._context + answer[:-1]]))[0, -len(answer) :]

    def is_last(self, token: int) -> bool:
        return token in self._tokenizer.eos_token_ids

    def decode(self, answer: list[int]) -> str:
        return self._tokenizer.decode(answer, skip_special_tokens=True)


class Reciter:
    """A two-layer network over bytes that learns one sentence on the spot, with stock MLX."""

    name = "the built-in model"
    prompt = "What is a tile?"
    _TEXT = b"What is a tile?The work of one threadgroup.\n"
    _WINDOW = 8

    def __init__(self) -> None:
        self.model: nn.Module = nn.Sequential(
            nn.Embedding(128, 16),
            lambda x: x.flatten(-2),
            nn.Linear(16 * self._WINDOW, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
        )
        answer = list(self._TEXT[len(self.prompt) :])
        loss_and_gradients = nn.value_and_grad(
            self.model,
            lambda: nn.losses.cross_entropy(self.replay(answer), mx.array(answer)).mean(),
        )
        optimizer = mlx.optimizers.Adam(0.01)
        for _ in range(60):
            optimizer.update(self.model, loss_and_gradients()[1])
            mx.eval(self.model.parameters())
        self.model.set_dtype(mx.bfloat16)

    def next_logits(self, answer: list[int]) -> mx.array:
        return self.model(mx.array(self._window(answer)))

    def replay(self, answer: list[int]) -> mx.array:
        return self.model(mx.array([self._window(answer[:end]) for end in range(len(answer))]))

    def is_last(self, token: int) -> bool:
        return token == self._TEXT[-1]

    def decode(self, answer: list[int]) -> str:
        return bytes(answer).decode().rstrip("\n")

    def _window(self, answer: list[int]) -> list[int]:
        return [*self.prompt.encode(), *answer][-self._WINDOW :]
