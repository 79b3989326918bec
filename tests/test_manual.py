"""Every code block of the README and the manual runs as written, or is checked by a rule here.

A page's blocks run in order, in a folder that has the files of `samples`.

- `python` blocks form one program.
- In `sh` blocks, and after the prompts of `console` blocks, `cysinga` commands run: for one epoch,
  and without the launcher in front of them. Those that need a GPU are only parsed.
- Other commands install, build or time things. `COMMANDS` checks that what they name exists.
- `py` blocks quote the package's source, and must be found there.
- `text` blocks show data or output.

A page is skipped from where it needs a package that is missing.
"""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import checkpoints
import formats
import numpy as np
import pytest
from PIL import Image

from cysinga import _cli
from cysinga._pretrained import hub

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text("utf-8")
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
FENCED = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```", re.M | re.S)
NOT_CODE = {"text", "{toctree}", "{literalinclude}"}
OPTIONAL = {
    *("torch", "pandas", "sklearn", "matplotlib", "onnx", "onnxruntime"),
    *("huggingface_hub", "tokenizers", "jinja2"),
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))

# This page downloads the real models. The others get tiny ones with random weights.
USES_THE_HUB = "pretrained.md"
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("bert",),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "CausalLM"),
    "timm/resnet18.a1_in1k": ("resnet",),
}


def blocks_of(page):
    return [(kind, code) for _, kind, code in FENCED.findall(PAGES[page]) if kind not in NOT_CODE]


def commands_of(kind, code):
    """The words of each, without the variables or the launcher in front of it."""
    lines = re.findall(r"^\$ (.*)", code, re.M) if kind == "console" else code.splitlines()
    for line in lines:
        for command in line.split(" && "):
            words = shlex.split(command, comments=True)
            if words and (words[0] in ("mpiexec", "srun") or "=" in words[0]):
                words = words[next(n for n, word in enumerate(words) if word in COMMANDS) :]
            if words:
                yield words


def check_cysinga(words):
    _cli._parsed(words)


def check_make(words):
    rules = re.findall(r"^([\w%/. -]+):(?!=)", (ROOT / "Makefile").read_text("utf-8"), re.M)
    targets = "|".join(" ".join(rules).split()).replace("%", ".+")
    assert [word for word in words if "=" not in word and not re.fullmatch(targets, word)] == []


def check_pip(words):
    """Its extras are checked with those in the prose."""
    assert words[0] == "install"


def check_python(words):
    if words[:2] != ["-m", "venv"]:
        source = (ROOT / words[0]).read_text("utf-8")
        assert all(f'"{word}"' in source for word in words if word.startswith("--"))


def needs_no_check(_):
    pass


SCRIPTS = [
    it.relative_to(ROOT).as_posix() for it in [*ROOT.glob(".ci/*"), *ROOT.glob("tools/*.sh")]
]
COMMANDS = {
    "cysinga": check_cysinga,
    "make": check_make,
    "pip": check_pip,
    "python": check_python,
    "python3": check_python,
    **dict.fromkeys(["cd", "mkdir", "source", *SCRIPTS], needs_no_check),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files that the pages take their reader to have, laid out as the guides say."""
    folder, rng = tmp_path_factory.mktemp("samples"), np.random.default_rng(0)

    def write(name, *lines):
        (folder / name).write_text("\n".join(lines) + "\n", "utf-8")

    for name, colour in {"cat": (200, 120, 40), "dog": (90, 60, 30)}.items():
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(5):
            pixels = rng.normal(colour, 20, (24, 32, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.jpg")
    shutil.copytree(folder / "photos", folder / "other-photos")
    shutil.copytree(folder / "photos" / "cat", folder / "new-photos")
    shutil.copy(folder / "photos" / "cat" / "0.jpg", folder / "new.jpg")

    texts = [" ".join(rng.choice(checkpoints.WORDS[:16], 6)) for _ in range(60)]
    categories = ["delivery", "access", "refund"] * 20
    write("tickets.csv", "text,category", *map(",".join, zip(texts, categories, strict=True)))
    write("new-tickets.csv", "id,text", f"1,{texts[0]}")
    write("letters.txt", *texts * 3)

    homes = (
        f"{30 + 2.5 * n},{('Bern', 'Chur')[n % 2]},2024-03-{1 + n % 28:02},"
        f"{('flat', 'house')[n > 30]},{300_000 + 9000 * n}"
        for n in range(60)
    )
    write("homes.csv", "area,town,sold,kind,price", *homes)
    write("new-homes.csv", "id,area,town,sold,kind", "1,80,Chur,2024-03-05,flat")

    shapes = {"linear1.W": (64, 100), "linear1.b": [100], "linear2.W": (100, 10), "linear2.b": [10]}
    arrays = {f"{name}.npy": formats.npy(np.ones(shape, "f")) for name, shape in shapes.items()}
    kinds = {name: {"state_type": 0, "shape": shape} for name, shape in shapes.items()}
    singa = {"tensor_dict.npz": formats.zipped(arrays), "states_attr.json": json.dumps(kinds)}
    (folder / "checkpoint.zip").write_bytes(formats.zipped(singa))
    return folder


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A function in place of `hub.folder_of`."""
    root = tmp_path_factory.mktemp("hub")

    def folder_of(name, _files):
        if not (folder := root / name.replace("/", "-")).exists():
            checkpoints.from_transformers(folder, *STAND_INS[name])
        return folder

    return folder_of


def run_cysinga(words):
    if words[0] == "check" or any(word.startswith("cuda") for word in words):
        return
    options = _cli._parsed([*words, "--epochs", "1"] if words[0] == "train" else words)
    options.run(options)  # and not `main`, which would turn a missing package into a status


@pytest.mark.filterwarnings("ignore:whatever the accuracy")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_blocks_run(page, samples, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "work"))
    if page != USES_THE_HUB:
        monkeypatch.setattr(hub, "folder_of", stand_in)
    names = {"__name__": "example"}
    try:
        for kind, code in blocks_of(page):
            if kind == "python" and page != "gpu.md":  # tests/backends/cuda runs that
                exec(compile(code, page, "exec"), names)
            elif kind in ("sh", "console"):
                for program, *words in commands_of(kind, code):
                    if program == "cysinga":
                        run_cysinga(words)
    except ImportError as error:
        missing = error.name or getattr(error.__cause__, "name", None) or ""
        if missing.partition(".")[0] not in OPTIONAL:
            raise
        pytest.skip(str(error))
    except OSError as error:
        if page != USES_THE_HUB or "the hub" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("page", PAGES)
def test_every_block_has_a_rule(page):
    assert PAGES[page].count("```") == 2 * len(FENCED.findall(PAGES[page]))
    for kind, code in blocks_of(page):
        if kind == "py":
            assert any(code in it.read_text("utf-8") for it in ROOT.glob("cysinga/_ops/*.py")), code
        elif kind != "python":
            assert kind in ("sh", "console"), f"no rule for a block of {kind!r}"
            for program, *words in commands_of(kind, code):
                assert program in COMMANDS, f"no rule for the command {program}"
                COMMANDS[program](words)


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_names_exists(page):
    text = PAGES[page]
    for extras in re.findall(r'(?:"\.|cysinga|\.whl)\[([\w,]+)\]', text):
        assert set(extras.split(",")) <= PROJECT["project"]["optional-dependencies"].keys()
    for targets in re.findall(r"`make ([^`]+)`", text):
        check_make(targets.split())
    paths = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|tools)/[\w/.-]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [path.name for path in sorted(ROOT.glob("*.md"))])
def test_links_outside_the_manual_lead_somewhere(page):
    """Sphinx checks those within it."""
    for path, anchor in re.findall(r"\]\(([\w/-]+\.md)#?([\w-]*)\)", PAGES[page]):
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text("utf-8"), re.M)
        assert not anchor or anchor in [it.lower().replace(" ", "-") for it in headings]


def test_the_blocks_are_found():
    assert [kind for kind, _ in blocks_of("README.md")] == ["sh", "sh", "python", "python"]
    first = next(code for kind, code in blocks_of("tutorial.md") if kind == "console")
    assert list(commands_of("console", first)) == [["cysinga", "train", "--out", "run"]]
