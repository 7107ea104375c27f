"""Earlier releases stored words that are hidden now. They are hidden as they are read."""

from dataclasses import replace

from pytest_specdec.keys import hidden, hidden_digest, shown_option, shown_urls, shown_variables
from pytest_specdec.records import Asked, RunConfig
from pytest_specdec.shell import runnable_line, split_words


def hidden_config(config: RunConfig) -> RunConfig:
    if config.hidden_digest:
        return config
    shown = replace(
        config,
        build=shown_urls(config.build),
        command=hidden(config.command),
        extra_args=hidden(config.extra_args),
        environment=shown_variables(config.environment, config.environment),
    )
    if shown != config and config.to_paste:
        to_paste = runnable_line(hidden(split_words(config.to_paste)))
        shown = replace(shown, to_paste=to_paste, diff=None)
    return replace(shown, hidden_digest=hidden_digest(config.command or config.extra_args))


def hidden_asked(asked: Asked) -> Asked:
    options = [*map(shown_option, asked.options)]
    return replace(asked, options=options, commands=[*map(hidden, asked.commands)])
