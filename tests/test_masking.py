"""A key is used, and shown nowhere."""

import json
import random
import shlex
import string
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_specdec.analysis.change.stored import differences
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.own.preset import Preset
from pytest_specdec.engines.llamacpp.own.swap import Swap
from pytest_specdec.errors import SuiteError
from pytest_specdec.jobs.baselines import read_baseline
from pytest_specdec.masking import hidden, hidden_digest, shown_variables
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.suite import load_suite
from pytest_specdec.suite.files import suite_text
from tests.support.lab import DRAFTING, PLAIN, serving
from tests.support.standin import help_text

KEY = "zq7planted"
FLAGS = Help(help_text({}))
PLACES = [
    "{name}={key} llama-server",
    "env -i {name}='{key} {key}' llama-server",
    "docker run -e {name}={key},{key} image",
    "docker run -e '{name}={key} {key}' image",
    "docker run --env={name}={key} -e{name}={key} image",
    "export {name}={key} ; llama-server",
    "llama-server --api-key {key} -hft {key}",
    "llama-server --api-key '{key} {key}'",
    "vllm serve m --api-key {key} {key} --port 1",
    """vllm serve m --connector '{{"password": "{key}"}}'""",
    "./serve.sh --auth-token={key}",
    "./serve.sh --key-{key}",
    """vllm serve m --speculative-config '{{"method": "ngram", "hf_token": "{key}"}}'""",
    """vllm serve m -sc '{{"model": {{"{name}": ["{key}"]}}}}' -sc.hf_token {key}""",
    """llama-server --chat-template-kwargs '{{"api_key": "{key}"'""",
    """LLAMA_ARG_CHAT_TEMPLATE_KWARGS='{{"api_key":"{key}"}}' llama-server""",
    "LLAMA_ARG_API_PREFIX=/{key} llama-server --api-prefix /{key}",
    "./serve.sh {key} {key}= -p{key} -t {key} -m {key} -a {key} --new {key}",
    "./serve.sh docker {key} vllm {key}",
    "./serve.sh -H 'X-Api-Key: {key}' --header 'Authorization: Basic {key}'",
    "./serve.sh https://127.0.0.1/{key}/llama-server",
    "llama-server --new={key} --newer {key} {key} -mu https://127.0.0.1/{key}/m.gguf",
    "docker run --new image {key}",
    "docker run --label {key} image -a {key}",
    "VLLM_NEW={key} LLAMA_ARG_NEW={key} llama-server",
    "./serve.sh -H 'Authorization: Bearer {key}'",
    "llama-server -mu 'https://{key}:{key}@127.0.0.1/m.gguf?a=1&{name}={key}'",
    "LLAMA_ARG_MODEL_URL=https://127.0.0.1/m.gguf?{key} llama-server",
    """llama-server --mcp-servers-json '{{"{name}": "{key}"}}'""",
]


def suite_of(words):
    return suite_text({"name": "t", "command": words}, {}, None, Path())


def planted(place, rng):
    def some(characters):
        return "".join(rng.choices(characters, k=rng.randrange(6)))

    name = rng.choice([str.upper, str.lower])("x" + some(string.ascii_letters + "_"))
    return place.format(name=name, key=some(string.hexdigits) + KEY + some("aZ9_.+=-"))


@pytest.mark.parametrize("place", PLACES, ids=range(len(PLACES)))
@pytest.mark.parametrize("shell", [False, True])
def test_a_planted_key_is_in_no_command_log_or_suite(place, shell):
    for seed in range(20):
        line = planted(place, random.Random(seed))
        words = ["sh", "-c", line] if shell else shlex.split(line)
        assert KEY not in " ".join(hidden(words))
        assert hidden(hidden(words)) == hidden(words)
        assert KEY not in suite_of(words)[0]
        assert KEY not in Secrets(words, {}).scrubbed(f"+ {line}")


@pytest.mark.parametrize("word", ["12345678901234567890", "1234-5678-9012-3456", "123456789"])
def test_a_long_number_may_be_a_key(word):
    assert hidden(["./s.sh", "-t", word]) == ["./s.sh", "-t", "***"]


def test_a_flag_of_lower_case_letters_may_be_a_key_after_a_script():
    assert hidden(["./s.sh", "--key-sekret123", "--jinja"]) == ["./s.sh", "***", "--jinja"]


def test_a_list_of_keys_ends_at_the_next_flag():
    assert hidden(["--api-key", "a", "b", "--port", "1"]) == [
        "--api-key",
        "***",
        "***",
        "--port",
        "1",
    ]


def test_settings_are_shown_as_typed():
    words = shlex.split(
        "GGML_CUDA_P2P=1 PORT={port} llama-server -ot exps=CPU --image-max-tokens 9 "
        "--override-kv tokenizer.ggml.add_bos_token=bool:false --chat-template '{% set a=1 %}'"
    )
    assert hidden(words) == words
    assert hidden(["sh", "-c", shlex.join(words[:7])])[2] == shlex.join(words[:7])


def test_the_suite_takes_what_it_lost_from_the_environment():
    typed = "A=1 GGML_B=2 docker run -e C=3 image sh -c 'D=4 ./serve --api-key 5' -hft 6"
    kept = """GGML_B=2 docker run -e C image sh -c 'D="$D" ./serve --api-key "$LLAMA_API_KEY"'"""
    text, variables = suite_of(shlex.split(typed))
    assert shlex.split(tomllib.loads(text)["target"][0]["command"]) == shlex.split(kept)
    assert set(variables) == {"A", "C", "D", "LLAMA_API_KEY", "HF_TOKEN"}


@pytest.mark.parametrize(
    "line",
    [
        "'/my models/llama-server' -m 'a b.bin' -ngl 99 -fa on --jinja -ctk q8_0 -a coder -n -1",
        "llama serve -hf org/model:Q4_K_M --spec-type draft-mtp --spec-draft-n-max 3",
        "env -u X CUDA_VISIBLE_DEVICES=GPU-1a taskset -c 0-3 numactl -i all ./llama-server -m a",
        "docker run --rm --gpus all -v /m:/m -p {port}:8080 -e LLAMA_ARG_CTX_SIZE=4096 "
        "ghcr.io/ggml-org/llama.cpp:server-cuda -m /m/a.gguf --host 0.0.0.0",
        "ionice -c3 chrt -f 10 stdbuf -oL ik-llama-server -ot exps=CPU -a coder",
        "docker run --label=started-by-specdec my/image -hf org/model:Q4_K_M -c 1048576",
        """llama-server --chat-template-kwargs '{"enable_thinking": false}'""",
        "./serve.sh {port} -m a.gguf -c 4096 --spec-type ngram-mod,draft-mtp",
        """vllm serve org/model -tp 2 --max_model_len=4096 -sc '{"method": "ngram"}'""",
        "python -m vllm.entrypoints.openai.api_server --model org/model -sc.method ngram",
        """sh -c 'cd /m && exec ./llama-server --port {port} "$@"' - -m a.gguf""",
    ],
)
def test_an_ordinary_command_is_shown_whole(line):
    assert hidden(shlex.split(line)) == shlex.split(line)


def test_a_variable_of_a_known_family_shows_only_a_plain_value():
    given = {"GGML_NEW": "1", "VLLM_NEW": KEY, "VLLM_API_KEY": "1234", "OTHER": "1"}
    assert shown_variables(given, {}) == {"GGML_NEW": "1", "VLLM_NEW": "***"}


def test_a_log_loses_inherited_values_and_the_key_of_a_header():
    secrets = Secrets(["./serve.sh", "-H", f"X-Api-Key: {KEY}1"], {"ANY": f"{KEY}2"})
    assert secrets.scrubbed(f"sent {KEY}1 and {KEY}2 at n=3") == "sent *** and *** at n=3"


def test_a_suite_gets_its_words_back_from_the_environment(tmp_path, monkeypatch):
    words = ["./serve.sh", "it's a key", "--new=2", "-m", "a.gguf"]
    text, variables = suite_of(words)
    (path := tmp_path / "specdec.toml").write_text(text)
    with pytest.raises(SuiteError, match=r"SPECDEC_WORD_1.*Set that variable"):
        load_suite(str(path))
    for name, value in zip(variables, ["it's a key", "--new=2"], strict=True):
        monkeypatch.setenv(name, value)
    assert list(load_suite(str(path)).target[0].command) == words


def test_the_first_of_several_keys_is_sent():
    assert Secrets(["docker", "run", "-e", "LLAMA_API_KEY=one,two"], {}).api_key == "one"
    assert Secrets(["sh", "-c", "llama-server --api-key 'one'"], {}).api_key == "one"


def test_vllms_key_may_have_a_comma_and_is_not_llama_servers():
    words, given = ["docker", "run", "-e", "VLLM_API_KEY=a,b"], {"LLAMA_API_KEY": "other"}
    assert Secrets(words, given, key_variable="VLLM_API_KEY").api_key == "a,b"


PRESET = f"""[m]
; {KEY}
api-key = {KEY}
spec-draft-n-max = 2 ; {KEY}
model = target.gguf
spec-type = ngram-simple
"""
SWAP = f"""models:
  m:
    cmd: |
      build/llama-server -m target.gguf --port ${{PORT}}
      # {KEY}
      --spec-draft-n-max 2 --spec-type ngram-simple # {KEY}
      --api-key {KEY}
    env: [ANYTHING={KEY}]
"""


def test_a_diff_has_the_changed_line_and_nothing_else(tmp_path):
    (tmp_path / "ini").write_text(PRESET)
    (tmp_path / "yaml").write_text(SWAP)
    preset, swap = Preset(tmp_path / "ini", "m"), Swap(tmp_path / "yaml", "m")
    for typed in (preset.typed("x", FLAGS), swap.typed(FLAGS)):
        diff = typed.diff({"--spec-draft-n-max": "4"})
        assert KEY not in diff
        assert [line[0] for line in diff.splitlines()[2:]] == ["@", "-", "+"]


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--llama-swap", f"models:\n  m: {KEY}: ["),
        ("--llama-swap", f"models:\n  m: *{KEY}"),
        ("--preset", f"[m]\nspec-typ = {KEY}"),
        ("--preset", f"[m]\n--api-key {KEY}"),
    ],
    ids=range(4),
)
def test_an_error_names_the_line_without_its_text(lab, option, text):
    (lab.folder / "file").write_text(text)
    output = lab.check(option, "file", "--model", "m", "--server", "build")[1]
    assert "line 2" in output
    assert KEY not in output


@pytest.mark.parametrize("url", [f"http://:{KEY}@127.0.0.1:1", f"127.0.0.1:1/?key={KEY}"])
def test_a_url_with_a_key_is_refused_without_it(lab, url):
    output = lab.check("--url", url)[1]
    assert "Set LLAMA_API_KEY" in output
    assert KEY not in output


SCRIPT = f'env; other={KEY}3 {DRAFTING[0]} --api-key {KEY}4 --port {{port}} "$@"'
COMMAND = [f"OPENAI_KEY={KEY}1", f"anything={KEY}2", "sh", "-c", SCRIPT, "-", *DRAFTING[1:]]


@pytest.mark.parametrize(
    ("command", "source"),
    [("check", ["--", *COMMAND]), ("tune", ["--budget", "1s", "--llama-swap", "swap.yaml"])],
)
def test_no_output_of_a_run_holds_a_key(lab, monkeypatch, command, source):
    monkeypatch.setenv("LLAMA_UNHEARD_OF", f"{KEY}5")
    (lab.folder / "swap.yaml").write_text(SWAP)
    lab.build(swaps={"9": 2})  # so that there is a script, and a change to advise
    lab.prompts(4)
    output = lab.check("-v", *source, command=command)[1]
    assert KEY in " ".join(lab.journal("start")[-1]["arguments"])
    assert list(lab.out.rglob("server.log"))
    assert KEY not in output + lab.everything_stored()


FORMS = ["-H", f"X-Api-Key: {KEY}1", "--header", f"Authorization: Basic {KEY}2"]
FORMS += [f"https://127.0.0.1/{KEY}3/hook", f"{KEY}4"]


@pytest.mark.parametrize("passes_its_port", [True, False])
def test_nothing_that_a_script_is_given_is_in_any_output(lab, passes_its_port):
    script = lab.folder / "serve.sh"
    script.write_text(f'#!/bin/sh\nset -x\necho "$@"\nshift 6\nexec {DRAFTING[0]} "$@"\n')
    script.chmod(0o755)
    lab.build(swaps={"9": 2})
    lab.prompts(4)
    port = ["--port", "{port}"] * passes_its_port
    output = lab.check("-v", "--", "./serve.sh", *FORMS, *port, *DRAFTING[1:])[1]
    assert list(lab.out.rglob("worst-case.sh"))
    assert "./serve.sh" in (lab.out / "cells" / "asked.jsonl").read_text()
    assert KEY not in output + lab.everything_stored()
    output = lab.specdec("init", "new", "--", "./serve.sh", *FORMS)[1]
    assert KEY not in output + (lab.folder / "new" / "specdec.toml").read_text()


def test_a_repeat_script_takes_each_hidden_word_from_the_environment(lab):
    lab.build(swaps={"9": 2})
    lab.prompts(4)
    lab.check("--", *DRAFTING, "--new", f"{KEY}1", "--newer", f"{KEY}2")
    script = next(lab.out.rglob("worst-case.sh")).read_text()
    assert '--new "$HIDDEN_1" --newer "$HIDDEN_2"' in script
    assert KEY not in lab.everything_stored()


def test_the_path_of_a_url_is_in_no_output(lab):
    with serving(*DRAFTING) as url:
        output = lab.check("-v", "--url", f"{url.removeprefix('http://')}/{KEY}")[1]
    assert "/***" in output
    assert KEY not in output + lab.everything_stored()


def test_a_hidden_word_parts_runs_and_a_new_key_does_not(lab):
    lab.prompts(4)
    counts = []
    for value, key in [("1", "one"), ("1", "two"), ("2", "two")]:
        lab.check("--", *DRAFTING, "--new", value, "--api-key", key)
        counts.append(len(list(lab.out.glob("runs/*/config.json"))))
    assert counts == [2, 2, 4]


def test_a_baseline_that_shows_a_word_matches_only_that_word(lab):
    """As earlier releases wrote them."""
    lab.prompts(4)
    lab.suite(drafters="", target=f'command = "{shlex.join(DRAFTING)} --new {KEY}"')
    lab.run()
    lab.specdec("baseline", lab.out, "saved")
    path = lab.folder / "saved" / "baseline.json"
    stored = json.loads(path.read_text().replace("***", KEY))
    for cell in stored["cells"]:
        cell["config"] |= {"hidden_digest": None, "edition": 3}
    path.write_text(json.dumps(stored))
    old = read_baseline(path).cells[-1].config
    new = read_baseline(lab.out).cells[-1].config
    assert KEY not in str(old)
    assert differences(new, old) == []
    other = replace(new, hidden_digest=hidden_digest([*PLAIN, "--new", "other"]))
    assert differences(other, old) == ["arguments"]


def test_the_suite_that_init_writes_holds_no_key(lab):
    output = lab.specdec("init", "new", "--", *COMMAND)[1]
    text = (lab.folder / "new" / "specdec.toml").read_text()
    assert KEY not in output + text
    assert "Set OPENAI_KEY" in output
    assert "--spec-type" in str(tomllib.loads(text)["target"][0]["command"])


def nested(first, line):
    return "\n".join([first, *(line(level) for level in range(1, 10))])


def aliases(level):
    return ", ".join([f"*a{level - 1}"] * 10)


@pytest.mark.parametrize(
    "text",
    [
        nested('macros:\n  a0: ""', lambda n: f"  a{n}: " + f"${{a{n - 1}}}" * 10),
        nested("macros:\n  a0: &a0 [x]", lambda n: f"  a{n}: &a{n} [{aliases(n)}]"),
        nested("macros:\n  a0: &a0 {x: y}", lambda n: f"  a{n}: &a{n} {{<<: [{aliases(n)}]}}"),
    ],
    ids=["macros", "aliases", "merges"],
)
def test_a_file_that_expands_without_end_is_refused(tmp_path, text):
    (path := tmp_path / "file").write_text(text + "\nmodels:\n  m:\n    cmd: x ${a9}")
    with pytest.raises(SuiteError, match="over the limit"):
        Swap(path, "m").typed()
