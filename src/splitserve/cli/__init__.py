"""The `splitserve` command. Each subcommand imports its slow parts only when it runs."""
