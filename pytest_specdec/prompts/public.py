"""Public prompt sets by name. They keep their own licences, so they are fetched, not shipped."""

from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from pytest_specdec.cache import cache_dir, cached, download, file_sha256
from pytest_specdec.errors import PromptError, remedy
from pytest_specdec.prompts.files import PromptFile, read_prompt_file
from pytest_specdec.prompts.sampling import sample

DEEPSPEC_URL = (
    "https://raw.githubusercontent.com/deepseek-ai/DeepSpec/"
    "afdfa7c9382a3341a3e6f17756dd816da79f132c/eval_datasets"
)
SPEED_BENCH_REPO = "nvidia/SPEED-Bench"
_THROUGHPUT_SIZES = (1, 2, 8, 16, 32)
SPEED_BENCH = {"speed-bench": "qualitative"} | {
    f"speed-bench-{size}k": f"throughput_{size}k" for size in _THROUGHPUT_SIZES
}


@dataclass(frozen=True)
class Benchmark:
    domain: str
    sample_size: int
    sha256: str | None


BENCHMARKS = {
    "gsm8k": Benchmark(
        "math", 200, "63330a20a17f416fdfca978ebcd5124f8da5546affb3a079b65a6e8daf42b41f"
    ),
    "math500": Benchmark(
        "math", 200, "4f530d9d3126dca41c12a96e78ec0dd460b7202052ba86101c4da159cea33aac"
    ),
    "aime25": Benchmark(
        "math", 30, "b8835996839caa1d982c5bb9ecaeca636424f0b8ed9f33a40b084feb1c1766d0"
    ),
    "humaneval": Benchmark(
        "code", 164, "7aaed6a3987007ecee4851ee4572fde214aa2a36ae83fa21be9c5f443aa71675"
    ),
    "mbpp": Benchmark(
        "code", 200, "019b981f7122e39ce58866cf93f4206511c72532cb537bbaf298753a0f128ba7"
    ),
    "livecodebench": Benchmark(
        "code", 200, "40ed536492f331ac27b3b68506072366ca1d3a304b92c31d822574e778c87318"
    ),
    "mt-bench": Benchmark(
        "chat", 80, "df05defbcea350dff39f7d2996a7cba8a029e6e06069dfcdab11ceb998d743b0"
    ),
    "alpaca": Benchmark("chat", 200, None),
    "arena-hard-v2": Benchmark(
        "chat", 200, "e5fcce94ffb1a2ef2082b5c63ac36608f2b7faf00da13ecb94ce2adc649b7b91"
    ),
}


def read_benchmark(name: str, folders: list[Path]) -> tuple[PromptFile, list[str]]:
    """The benchmark's sample, and a note if a local copy is not the published file."""
    benchmark, notes = BENCHMARKS[name], []
    local = [path for folder in folders if (path := folder / f"{name}.jsonl").is_file()]
    path = local[0] if local else _downloaded(name, benchmark)
    if benchmark.sha256 and file_sha256(path) != benchmark.sha256:
        notes.append(f"The local {path.name} is not the published file: its hash differs.")
    file = read_prompt_file(path, name)
    prompts = [replace(prompt, domain=benchmark.domain) for prompt in file.prompts]
    return PromptFile(sample(prompts, benchmark.sample_size), 0, file.warnings), notes


def _downloaded(name: str, benchmark: Benchmark) -> Path:
    url = f"{DEEPSPEC_URL}/{name}.jsonl"

    def fetch(destination: Path) -> None:
        try:
            sha256 = download(url, destination)
        except httpx.HTTPError as error:
            raise PromptError(
                f"Can't download the benchmark {name} ({error}). Save {url} {_then_give_it()}."
            ) from error
        if benchmark.sha256 not in (None, sha256):
            raise PromptError(f"{url} doesn't have the expected hash. Try again later.")

    return cached(cache_dir() / "prompts" / f"{name}.jsonl", fetch)


def _then_give_it() -> str:
    return remedy("in a folder, and name that with --data", "and give that file as the prompts")


def throughput_set(tokens: int) -> str:
    """The smallest of SPEED-Bench's throughput sets whose prompts are that long."""
    sizes = (size for size in _THROUGHPUT_SIZES if size * 1024 >= tokens)
    return f"speed-bench-{next(sizes, _THROUGHPUT_SIZES[-1])}k"


def read_speed_bench(name: str, folders: list[Path]) -> PromptFile:
    subset = SPEED_BENCH[name]
    for folder in folders:
        for pattern in (f"{subset}.parquet", f"{subset}.jsonl", f"{subset}/*.parquet"):
            if paths := sorted(folder.glob(pattern)):
                return _read_parts(paths, name)
    folder = cached(cache_dir() / "prompts" / name, lambda into: _fetch_speed_bench(subset, into))
    return _read_parts(sorted(folder.glob(f"{subset}/*.parquet")), name)


def _read_parts(paths: list[Path], name: str) -> PromptFile:
    parts = [read_prompt_file(path, name) for path in paths]
    prompts = [prompt for part in parts for prompt in part.prompts]
    warnings = [warning for part in parts for warning in part.warnings]
    return PromptFile(prompts, sum(part.placeholders for part in parts), warnings)


def _fetch_speed_bench(subset: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    advice = f"Save it as {subset}.parquet {_then_give_it()}."
    try:
        snapshot_download(
            SPEED_BENCH_REPO,
            repo_type="dataset",
            allow_patterns=[f"{subset}/*.parquet"],
            local_dir=folder,
        )
    except Exception as error:  # the hub client has no base class for its errors
        cause = str(error).strip().partition("\n")[0]
        raise PromptError(f"Can't download {SPEED_BENCH_REPO} ({cause}). {advice}") from error
    if not any(folder.glob(f"{subset}/*.parquet")):
        raise PromptError(f"{SPEED_BENCH_REPO} has no Parquet file for {subset}. {advice}")
