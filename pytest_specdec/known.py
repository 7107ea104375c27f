"""What we know of a program's command line, and of the programs that a server is started by."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

NO_WORD = "(?!)"  # matches no word
RUNNERS = ("docker", "podman", "nerdctl")
OUR_LABEL = "started-by-specdec"  # of the containers that we start
LABELLED = f"--label={OUR_LABEL}"


@dataclass(frozen=True, kw_only=True)
class Known:
    """An engine offers one as `KNOWN`. Each string is a pattern for a whole word."""

    program: str  # its name, without folder or extension
    image: str = NO_WORD  # the last part of its container's name
    subcommands: str = NO_WORD
    switches: str = NO_WORD  # flags that take no value
    settings: str = NO_WORD  # flags whose value may be shown
    own_settings: str = NO_WORD  # those of them that mean the same after a script
    json_fields: str = NO_WORD  # a value in JSON is shown if it has no others
    assigners: str = NO_WORD  # flags whose value is NAME=VALUE
    scripts: str = NO_WORD  # flags whose value is a shell's script
    operand: str = NO_WORD  # its first word that belongs to no flag
    is_wrapper: bool = False  # it runs the command that follows
    values: str = NO_WORD  # a setting's values that are unmistakable, even after a script
    variables: str = NO_WORD  # those that change a measurement
    text_variables: str = NO_WORD  # those of them whose value may be shown, whatever it is
    # From a flag to the variable that does the same. They change no measurement.
    credentials: Mapping[str, str] = field(default_factory=dict)
    key_files: str = NO_WORD  # flags and variables that name a file of API keys
    model_flags: str = NO_WORD  # the words that its model's name follows
    # What would have it write to the user's files. Each flag takes one value.
    writing_flags: tuple[str, ...] = ()
    writing_variables: tuple[str, ...] = ()
    of_a_child: str = NO_WORD  # variables that tie it to the router that started it
    # What gives a running server away, besides its name.
    proxies: str = NO_WORD  # programs that start it on demand
    models: str = NO_WORD  # a word of its command, or a variable, that names its model
    containers: str = NO_WORD  # the line with a container's name, image and command

    def is_named(self, word: str) -> bool:
        return fits(self.program, program_name(word))


def any_of(text: str) -> str:
    """One pattern from several that are separated by white space."""
    return "|".join(text.split())


def fits(pattern: str, word: str) -> bool:
    return bool(re.fullmatch(pattern, word))


def program_name(word: str) -> str:
    return re.split(r"[/\\]", word)[-1].removesuffix(".exe")


def spelled(flag: str) -> str:
    """As the servers read it: --log_file is --log-file."""
    return flag.replace("_", "-") if flag.startswith("--") else flag


def flag_in(word: str) -> str:
    """Without its value, and without the field that vLLM lets follow a dot."""
    return spelled(re.split("[=.]", word)[0])


# The programs that only set up an environment, and the variables that matter to any server.
SYSTEM = Known(
    program=any_of("env export exec nohup setsid sudo time"),
    switches="-i",
    settings="-u",
    is_wrapper=True,
    variables=any_of(r"""
        (G?OMP|KMP|HSA|ROCBLAS|RADV|SYCL)_\w+ \w+_(VISIBLE_DEVICES|NUM_THREADS)
        CUDA_(DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING|SCALE_LAUNCH_QUEUES)
        (DY)?LD_(LIBRARY_PATH|PRELOAD) AMD_VULKAN_ICD VK_(ICD_FILENAMES|DRIVER_FILES)
        ONEAPI_DEVICE_SELECTOR
    """),
    text_variables=any_of(r"""
        OMP_(PROC_BIND|PLACES|WAIT_POLICY) GOMP_CPU_AFFINITY KMP_AFFINITY RADV_PERFTEST
        \w+_VISIBLE_DEVICES CUDA_\w+ (DY)?LD_\w+ AMD_VULKAN_ICD VK_\w+ ONEAPI_DEVICE_SELECTOR
    """),
)
# These do nothing but run the rest of their command.
LAUNCHERS = (
    SYSTEM,
    Known(program="uvx?", subcommands="run", switches="-m", is_wrapper=True),
    Known(
        program=any_of("nice ionice chrt stdbuf taskset numactl"),
        switches=r"-[lbfrt]|--localalloc|-[cn]\d\d?|-[ioe][L0]",
        settings="-[cnCNmi]|--(cpu-list|cpunodebind|physcpubind|membind|interleave|preferred)",
        operand=r"0x[\da-f]+|\d+",
        is_wrapper=True,
    ),
)
PYTHON = Known(program=r"[Pp]ython[\d.]*", switches="-[mu]", is_wrapper=True)
SHELL = Known(
    program=any_of("sh bash dash zsh pwsh powershell"),
    scripts="-[a-z]*c|-Command",
    switches="-[eux]+",
    is_wrapper=True,
)
RUNNER = Known(
    program=f"({'|'.join(RUNNERS)})(-compose)?",
    subcommands=any_of("run container compose up"),
    switches=any_of(f"""
        -[ditqP]+ --(rm|init|privileged|read-only|replace|detach|interactive|tty|quiet) {LABELLED}
    """),
    settings=any_of("""
        -[fmpuvw] --(name|publish|volume|mount|workdir|user|file|env-file|entrypoint|restart)
        --(gpus|device|runtime|network|net|ipc|shm-size|ulimit|memory|memory-swap|cpus)
        --(cpuset-cpus|cpuset-mems|group-add|cap-add|security-opt|platform|pull|profile)
    """),
    assigners="-e|--env",
    operand=r"[a-z\d][\w./:-]*(@sha256:\w+)?",  # the image
)
WRAPPERS = (
    *LAUNCHERS,
    PYTHON,
    SHELL,
    RUNNER,
    Known(program="ssh", switches="-t+", settings="-[Lp]", operand=r"[\w.-]+", is_wrapper=True),
    Known(program="cd", operand=".+"),
)
