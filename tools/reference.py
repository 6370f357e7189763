"""Write the builders' options into docs/reference.md, from the tables in `modelkiln/app`."""

from pathlib import Path

from modelkiln.app import capture, model, plan, script, warp
from modelkiln.app.options import Option

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
START, END = "<!-- Written by `python -m tools.reference`. -->\n", "<!-- End of what it writes. -->\n"
BUILDERS = {
    "`TinygradModel` and `modelkiln model`": model.OPTIONS,
    "`TinygradWarp` and `modelkiln warp`": warp.OPTIONS,
    "`TinygradCapture` and `modelkiln capture`": capture.OPTIONS,
    "`TinygradScript` and `modelkiln script`": script.OPTIONS,
    "`TensorRTPlan` and `modelkiln plan`": plan.OPTIONS,
}
# The flags that commands add by themselves.
_OWN_FLAGS = {"chunks": "--chunks`, `--chunk-size SIZE", "module": "-m", "profiles": "--profile NAME=MIN:OPT:MAX"}


def row(option: Option) -> str:
    flag = f"{option.flag or '--' + option.name.replace('_', '-')} {option.metavar or ''}".strip()
    keyword = option.name if option.default in (None, ()) else f"{option.name}={option.default!r}".replace("'", '"')
    cells = (f"`{keyword}`", f"`{_OWN_FLAGS.get(option.name, flag)}`", option.help.removesuffix("; repeat for each"))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def with_options(page: str) -> str:
    tables = (
        f"\n### {title}\n\n| keyword | flag | meaning |\n|---|---|---|\n{''.join(map(row, options))}"
        for title, options in BUILDERS.items()
    )
    return f"{page.partition(START)[0]}{START}{''.join(tables)}\n{END}{page.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(with_options(PAGE.read_text()))
