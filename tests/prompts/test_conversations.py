"""Conversations in a log whose histories the agent rewrites."""

import pytest

from pytest_specdec.prompts import conversations
from pytest_specdec.prompts.conversations import threaded
from pytest_specdec.prompts.prompt import Prompt

SYSTEM = ("system", "You edit code.")
EXAMPLES = [("user", "Rename the class in this file."), ("assistant", "Renamed.")]
FILES = [("user", "Here are the files as they stand."), ("assistant", "Noted.")]
REMINDER = "Answer with a patch, and nothing else."


def kept(past, question):
    return [*past, ("user", question)]


def reminded(past, question):
    return kept(past, f"{question}\n\n{REMINDER}")


def reminded_before(past, question):
    return kept(past, f"{REMINDER}\n{question}")


def reminded_apart(past, question):
    return [*kept(past, question), ("user", REMINDER)]


def trimmed(past, question):
    return kept(past[-4:], question)


def summarised(past, question):
    summary = [("user", f"So far: {len(past)} messages."), ("assistant", "Noted.")]
    return kept(summary + past[-4:] if len(past) > 4 else past, question)


def reordered(past, question):
    return reminded(past + FILES, question)


def request(name, messages):
    return Prompt(id=name, messages=(SYSTEM, *EXAMPLES, *messages))


def interleaved(rewrite, later, tasks=3, turns=6):
    """Request `1.4` is turn 4 of task 1."""
    pasts = [[] for _ in range(tasks)]
    for turn in range(turns):
        for task, past in enumerate(pasts):
            question = later.format(task=task, turn=turn) if turn else f"Do task 1{'0' * task}"
            yield request(f"{task}.{turn}", rewrite(past, question))
            past += [("user", question), ("assistant", f"Edit {turn} of task {task}.")]


@pytest.mark.parametrize("later", ["Now do step {turn} of task {task}.", "go on"])
@pytest.mark.parametrize(
    "rewrite", [kept, reminded, reminded_before, reminded_apart, trimmed, summarised, reordered]
)
def test_rewritten_histories_stay_whole_and_apart(rewrite, later):
    found = threaded(list(interleaved(rewrite, later)))
    assert [prompt.conversation for prompt in found] == ["0.0", "1.0", "2.0"] * 6
    assert [prompt.previous for prompt in found] == [None] * 3 + found[:-3]


def test_a_reminder_that_every_request_ends_on_leads_to_the_right_one():
    firsts = [request(name, reminded_apart(FILES, f"Do {name}.")) for name in "ab"]
    answered = [*reminded_apart([], "Do a."), ("assistant", "Did a."), ("user", "Thanks.")]
    assert threaded([*firsts, request("c", answered)])[2].conversation == "a"


def test_a_question_that_starts_like_an_example_links_nothing():
    first = request("a", [("user", f"{EXAMPLES[0][1]} Then test it.")])
    second = request("b", [("user", "Add a flag.")])
    assert threaded([first, second])[1].previous is None


def test_a_short_question_in_another_history_links_nothing():
    def history(task):
        return [("user", f"Do task {task}."), ("assistant", f"Half of {task}."), ("user", "go on")]

    joined_late = request("b", [*history(2), ("assistant", "Done."), ("user", "Thanks.")])
    assert threaded([request("a", history(1)), joined_late])[1].previous is None


def test_the_work_for_a_request_does_not_grow_with_the_log(monkeypatch):
    compared = []
    is_left_of = conversations._is_left_of
    monkeypatch.setattr(
        conversations, "_is_left_of", lambda *texts: compared.append(1) or is_left_of(*texts)
    )
    threaded(list(interleaved(reminded, "Step {turn} of task {task}.", tasks=2, turns=300)))
    assert len(compared) < 10 * 600
