"""A stand-in for a server that gives only text. It fills mlx-lm's real reply in."""

import re
import sys
import time
from copy import deepcopy
from pathlib import Path

from tests.support import faulty, standin
from tests.support.standin_vllm import SAMPLERS, captured_events, settings_of, tokens_of
from tests.support.standin_vllm import as_stream as streamed

CAPTURE = Path(__file__).parents[1] / "data" / "mlx-lm-0.32.2" / "chat.stream"
TOKEN_S = 0.0002  # it has no clock of its own to tell


class Model(faulty.Model):
    def answer(self, path, request):
        if path == "/health":
            return 200, {"status": "ok"}
        if path == "/v1/models":
            return 200, {"data": [{"id": "only"}]}
        if request is None:
            return 200, {"error": "Unexpected endpoint or method."}
        if self.build.get("needs_model") and request.get("model") != "only":
            return 400, {"error": {"message": "model is required"}}
        return 200, self.stream(tokens_of(request), request)

    def stream(self, prompt, request):
        settings = settings_of(request, SAMPLERS | {"temperature": self.build.get("heat", 0)})
        if self.build.get("unsteady"):
            settings["temperature"] = 1
        tokens, rounds, stop, _ = self.write(prompt, self.fault.settings(settings))
        shown = tokens[: -len(request["stop"][0])] if stop == "word" else tokens
        text = self.fault.text(standin.text_of(shown))
        sample, *_, ending, totals = deepcopy(captured_events(CAPTURE))

        def chunk(content):
            return sample | {"choices": [sample["choices"][0] | {"delta": {"content": content}}]}

        yield streamed([chunk(text[:1])]).removesuffix("data: [DONE]\n\n")
        time.sleep(self.build.get("token_s", TOKEN_S) * len(tokens))
        ending["choices"][0]["finish_reason"] = "length" if stop == "limit" else "stop"
        read = len(prompt) + self.build.get("template_tokens", 0)
        totals["usage"] = {"prompt_tokens": read, "completion_tokens": len(tokens)}
        drafted, accepted = (sum(own) for own in zip((0, 0), *rounds, strict=True))
        if self.kind and request.get("return_spec_tokens_details"):
            details = {"spec_num_proposed_drafts": drafted, "spec_num_correct_drafts": accepted}
            totals["sglext"] = {"spec_tokens_details": details}
        if self.kind and self.build.get("per_request_spec_decode_stats"):
            details = {"total_draft_tokens": drafted, "total_accepted_draft_tokens": accepted}
            ending["choices"][0]["speculative_decoding"] = details
        yield streamed([chunk(text[1:]), ending, *([] if "no_usage" in self.build else [totals])])


def main(build):
    """It also takes SGLang's flags and TensorRT-LLM's file, and has their counters."""
    files = [Path(word).read_text() for word in sys.argv if word.endswith(".yaml")]
    said = " ".join([*sys.argv, *files])
    speculates = re.search("--draft-model|--speculative-algorithm|speculative_config", said)
    build["per_request_spec_decode_stats"] = "per_request_spec_decode_stats: true" in said
    model = Model(build, Path(sys.argv[0]).parent, ["--spec-type", "own"] if speculates else [])
    model.note(event="start", said=said)
    standin.serve(int(sys.argv[sys.argv.index("--port") + 1]), model.answer)
