"""A request for new tokens, and their text."""

from collections.abc import Generator

from isobit._binding import lib
from isobit._engine import Engine, Request
from isobit.sampling import FinishReason, Generation, Piece, Settings
from isobit.tokenizer import Decoder, Tokenizer


class ReplyRequest(Request):
    def __init__(
        self,
        ids: list[int],
        settings: Settings,
        seed: int,
        choice: int,
        tokenizer: Tokenizer | None,
        is_answer: bool = False,
    ):
        """An answer in a chat is a text of its own, so a space that only marks its first word is dropped."""
        own = {"max_tokens": settings.max_tokens(len(ids)), "seed": seed, "choice": choice}
        super().__init__(ids, settings.members | own, settings)
        self._decoder = Decoder(tokenizer, [] if is_answer else ids, settings.stops) if tokenizer else None
        self._texts: list[str] = []  # of each token, if they are decoded one by one
        self.watched = bool(settings.stops)

    def meets_stop(self) -> bool:
        self._texts.append(self._decode([self.rows[-1][0]]))
        return bool(self._decoder and self._decoder.stopped)

    def _decode(self, tokens: list[int]) -> str:
        return self._decoder.push(tokens) if self._decoder else ""

    def _ending(self) -> tuple[str, FinishReason]:
        """The text that is left, and the reason for the end. An end token has no text."""
        end = len(self.rows) - (self.finish == lib.ISO_FINISH_STOP)
        text = self._decode([row[0] for row in self.rows[len(self._texts) : end]])
        stopped = self.finish == lib.ISO_FINISH_STOP
        if self._decoder:
            text += self._decoder.flush()
            stopped |= self._decoder.stopped
        return text, "stop" if stopped else "length"

    def generation(self) -> Generation:
        text, reason = self._ending()
        return self.cut(len(self.rows), "".join(self._texts) + text, reason)

    def cut(self, count: int, text: str, reason: FinishReason) -> Generation:
        """The reply's first `count` tokens."""
        tokens, logprobs, shaped, entropies = map(list, zip(*self.rows[:count], strict=True))
        return Generation(
            text,
            self.ids,
            tokens,
            logprobs,
            reason,
            shaped,
            entropies if self.struct.entropy else None,
            self.alternatives and self.alternatives[:count],
        )

    def pieces(self, engine: Engine) -> Generator[Piece, None, None]:
        self.watched = True
        try:
            engine.start([self])
            at, reason = 0, None
            while not reason:
                engine.wait(self, at + 1)
                is_last = self.finish and at + 1 == len(self.rows)
                text = "".join(self._texts[at : at + 1])
                if is_last:
                    rest, reason = self._ending()
                    text += rest
                token, logprob, shaped, entropy = self.rows[at]
                others = self.alternatives[at] if self.alternatives else None
                yield Piece(
                    text, token, logprob, shaped, entropy if self.struct.entropy else None, others, reason
                )
                at += 1
        finally:
            engine.drop([self])
