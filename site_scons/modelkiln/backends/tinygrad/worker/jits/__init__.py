"""The default check of the `TinyJit`s that users' scripts capture. docs/forks.md says what it proves."""
