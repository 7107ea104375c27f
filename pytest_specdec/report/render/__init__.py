"""An answer for the terminal, Markdown and HTML."""
