"""Serves several prompts from one pool of pages, and compares the answers with separate runs.

    python examples/serving.py [--model NAME] [--max-tokens N] [QUESTION ...]

A new prompt joins at each step, so a call of `sk.paged_attention` has both prefill and decoding.
Prompts that start alike share the pages of that prefix. The model is any of mlx-lm's Llamas.
"""

import argparse
import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.generate import generate_step

import mlx_steelkit as sk

PAGES, PAGE_SIZE = 512, 16
QUESTIONS = ["What is the capital of France?", "Who wrote Hamlet?", "What do bees make?"]


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # the tokens whose keys and values are in those pages


class Server:
    def __init__(self, model: Any) -> None:
        self.model, attention = model, model.layers[0].self_attn
        shape = (PAGES, PAGE_SIZE, attention.n_kv_heads, attention.head_dim)
        dtype = model.model.norm.weight.dtype
        # K and V for each layer. A slot may hold anything until it is written.
        self.pool = [[mx.full(shape, mx.nan, dtype) for _ in "kv"] for _ in model.layers]
        mx.eval(self.pool)
        self.free = list(range(PAGES))
        self.full_pages: dict[tuple[int, ...], int] = {}  # by all the tokens up to their ends

    def admit(self, prompt: list[int]) -> Request:
        """It shares the pages that are already there. Its last token must still run."""
        request = Request(list(prompt))
        for end in range(PAGE_SIZE, len(prompt), PAGE_SIZE):
            if (page := self.full_pages.get(tuple(prompt[:end]))) is None:
                break
            request.pages.append(page)
            request.cached = end
        return request

    def step(self, requests: list[Request]) -> None:
        """Runs every token that is not cached yet, and adds one to each request."""
        for each in requests:
            while len(each.pages) * PAGE_SIZE < len(each.tokens):
                each.pages.append(self.free.pop())
        new = [(each, at) for each in requests for at in range(each.cached, len(each.tokens))]
        positions = mx.array([at for _, at in new])
        slots = mx.array([each.pages[at // PAGE_SIZE] for each, at in new]), positions % PAGE_SIZE
        most = max(len(each.pages) for each in requests)
        tables = mx.array([each.pages + [-1] * (most - len(each.pages)) for each in requests])
        lengths = mx.array([len(each.tokens) for each in requests])
        starts = mx.array([0, *itertools.accumulate(len(x.tokens) - x.cached for x in requests)])

        body = self.model.model
        x = body.embed_tokens(mx.array([each.tokens[at] for each, at in new]))
        for layer, (keys, values) in zip(body.layers, self.pool, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                linear(normed).reshape(len(x), -1, attention.head_dim)
                for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = (attention.rope(y[:, :, None], offset=positions)[:, :, 0] for y in (q, k))
            keys[slots], values[slots] = k, v  # MLX's own scatter, in place
            attended = sk.paged_attention(
                q, keys, values, tables, lengths, scale=attention.scale, query_starts=starts
            )
            x = x + attention.o_proj(attended.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        head = getattr(self.model, "lm_head", body.embed_tokens.as_linear)
        chosen = head(body.norm(x[starts[1:] - 1])).argmax(-1)

        for each, token in zip(requests, np.array(chosen).tolist(), strict=True):
            each.cached = len(each.tokens)
            for i, page in enumerate(each.pages[: each.cached // PAGE_SIZE]):
                self.full_pages.setdefault(tuple(each.tokens[: (i + 1) * PAGE_SIZE]), page)
            each.tokens.append(token)

    def addresses(self) -> list[int]:
        return [np.asarray(x.view(mx.uint8)).ctypes.data for layer in self.pool for x in layer]


def serve(model: Any, prompts: list[list[int]], most: int, stops: set[int]) -> list[list[int]]:
    server, requests = Server(model), list[Request]()
    home, peak = server.addresses(), 0
    for step in itertools.count():
        if step < len(prompts):
            requests.append(server.admit(prompts[step]))
            print(f"Prompt {step} shares {requests[-1].cached} of its {len(prompts[step])} tokens.")
        answers = [x.tokens[len(prompt) :] for x, prompt in zip(requests, prompts, strict=False)]
        pairs = zip(requests, answers, strict=True)
        if not (live := [x for x, answer in pairs if len(answer) < most and not stops & {*answer}]):
            break
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        server.step(live)
        mx.synchronize()
        peak = max(peak, mx.get_peak_memory() - before)
        assert server.addresses() == home, "the pool was copied"
    size = sum(x.nbytes for layer in server.pool for x in layer)
    print(f"The pool of {size >> 20} MB never moved, and no step took over {peak >> 10} KB more.")
    return answers


def alone(model: Any, prompt: list[int], count: int) -> list[int]:
    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    arguments = parser.parse_args()
    model, tokenizer, *_ = mlx_lm.load(arguments.model)
    if not mx.cuda.is_available():  # where the kit's kernels take only 16 bits
        model.set_dtype(mx.float32)  # so that rounding does not decide between two tokens
    mx.eval(model.parameters())

    def encoded(text: str) -> list[int]:
        if not tokenizer.chat_template:
            return list(tokenizer.encode(text))
        message = {"role": "user", "content": text}
        return list(tokenizer.apply_chat_template([message], add_generation_prompt=True))

    prompts = list(map(encoded, arguments.questions))
    has_gpu = mx.default_device() == mx.gpu
    with contextlib.nullcontext() if has_gpu else sk.simulate(checked=False), sk.policy("kit"):
        answers = serve(model, prompts, arguments.max_tokens, set(tokenizer.eos_token_ids))
    for question, prompt, answer in zip(arguments.questions, prompts, answers, strict=True):
        print(f"{question} {tokenizer.decode(answer, skip_special_tokens=True)}")
        assert answer == alone(model, prompt, len(answer)), "a separate run gives other tokens"
    print("Every answer has the tokens of a separate run.")


if __name__ == "__main__":
    main()
