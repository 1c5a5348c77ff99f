"""Builds a request's result from the updates that native/api.c writes."""

from binascii import a2b_base64
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from ._session import Session, log
from .logprobs import Logprobs, own_logprobs
from .outputs import CompletionOutput, RequestOutput, ToolCall
from .sampling_params import RequestOutputKind, SamplingParams


class Request:
    """Joins `queue` when it has an output. Until it is done, the session's lock guards it."""

    def __init__(
        self,
        request_id: str,
        params: SamplingParams,
        session: Session,
        queue: "deque[Request]",
    ) -> None:
        """Keeps `params`, which must not change."""
        self.result = RequestOutput(request_id, None)
        self.params = params
        self.is_chat = False
        self.session = session
        self.queue = queue
        self.queued = False
        self.ticket = -1
        self.error: str | None = None
        self.samples: dict[int, CompletionOutput] = {}
        self.pieces: defaultdict[int, list[str]] = defaultdict(list)  # Content yet to be joined.
        self.packed: defaultdict[int, bytearray] = defaultdict(bytearray)

    def start(self, prompt: dict[str, Any]) -> None:
        params, session = self.params, self.session
        text = prompt.get("prompt")
        self.result.prompt = text if isinstance(text, str) else None
        self.is_chat = "messages" in prompt
        stream = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self.ticket = session.listen(self.take)
        session.start(self.ticket, params.to_body() | prompt | {"stream": stream})

    def take(self, updates: list[Any], done: bool, error: str | None) -> None:
        for update in updates:
            if "prompt" in update:
                self.take_prompt(update)
            else:
                self.take_sample(update)
        if error:
            self.fail(error)
        self.result.finished = done
        if (done or updates) and not self.queued:
            self.queued = True
            self.queue.append(self)

    def output(self) -> RequestOutput:
        """What the request has, or for DELTA what it has gained."""
        self.queued = False
        if self.error:
            log.warning("request %s failed: %s", self.result.request_id, self.error)
        samples = [self.snapshot(self.samples[index]) for index in sorted(self.samples)]
        if self.params.output_kind is RequestOutputKind.DELTA:
            self.packed.clear()
            self.samples = {
                s.index: CompletionOutput(s.index, cumulative_logprob=s.cumulative_logprob)
                for s in samples
            }
            samples = [s for s in samples if s.token_ids or s.text or s.finished()]
        return replace(self.result, outputs=samples)

    def snapshot(self, sample: CompletionOutput) -> CompletionOutput:
        sample.content += "".join(self.pieces.pop(sample.index, ()))
        if not self.is_chat:
            sample.text = sample.content
        if self.params.logprobs is not None:
            sample.logprobs = self.logprobs_of(self.packed[sample.index], self.params.logprobs)
        return replace(sample, token_ids=sample.token_ids[:])

    def logprobs_of(
        self, packed: bytes | bytearray, top: int | None, unscored: int = 0
    ) -> Logprobs:
        return Logprobs(packed, int(top or 0), self.session.info["spellings"], unscored)

    def sample_at(self, index: int) -> CompletionOutput:
        if index not in self.samples:
            self.samples[index] = CompletionOutput(index)
        return self.samples[index]

    def take_prompt(self, update: dict[str, Any]) -> None:
        result = self.result
        result.prompt_token_ids = update["prompt"]
        result.num_cached_tokens = update["cached"]
        result.seed = update["seed"]
        if "logprobs" in update:
            packed = a2b_base64(update["logprobs"])
            result.prompt_logprobs = self.logprobs_of(packed, self.params.prompt_logprobs, 1)
        if self.is_chat:
            result.prompt = self.session.decode(update["prompt"], keep_special=True)

    def take_sample(self, update: dict[str, Any]) -> None:
        sample = self.sample_at(update["index"])
        sample.token_ids += update["tokens"]
        if self.params.detokenize:
            self.pieces[sample.index].append(update["content"])
        if "logprobs" in update:
            packed = a2b_base64(update["logprobs"])
            self.packed[sample.index] += packed
            total = sample.cumulative_logprob or 0.0
            # Not `sum`, whose rounding would depend on the steps.
            for logprob in own_logprobs(packed, int(self.params.logprobs or 0)):
                total += logprob
            sample.cumulative_logprob = total
        if "finish" in update:
            self.finish(sample, update)

    def finish(self, sample: CompletionOutput, update: dict[str, Any]) -> None:
        params, ids = self.params, sample.token_ids
        stop: str | None = update.get("stop")
        by_token = update["finish"] == "stop" and stop is None
        sample.finish_reason = update["finish"]
        asked = by_token and ids and ids[-1] in (params.stop_token_ids or ())
        sample.stop_reason = ids[-1] if asked else stop
        if not self.is_chat or not params.detokenize:
            return

        sample.reasoning = update.get("reasoning", "")
        sample.tool_calls = [ToolCall(*call) for call in update["calls"]]
        keep = params.include_stop_str_in_output
        shown = ids[:-1] if by_token and not keep else ids
        sample.text = self.session.decode(shown, not params.skip_special_tokens)
        if stop and stop in sample.text:
            sample.text = sample.text[: sample.text.rindex(stop)] + (stop if keep else "")

    def fail(self, message: str) -> None:
        """One request's failure must not cost the others their results."""
        self.error = message
        for sample in map(self.sample_at, range(self.params.n)):
            if not sample.finished():
                sample.finish_reason, sample.stop_reason = "error", message
