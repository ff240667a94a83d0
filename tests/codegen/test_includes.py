"""The include resolver, against a real preprocessor that has `steelkit include-dir` on its path."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlx_steelkit.cli import main
from mlx_steelkit.codegen.includes import header_path, metal_headers, resolve
from mlx_steelkit.sim.compiler import toolchain

INCLUDE = "#include <steelkit/core/view.h>"


@pytest.fixture(scope="module")
def include_dir():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["include-dir", "--json"]) == 0
    return json.loads(printed.getvalue())["include_dir"]


def preprocessed(text, *flags):
    """Its words. As CUDA, the core headers need no others."""
    command = ["clang", "-E", "-P", "-w", "-x", "c++", "-nostdinc", "-D__CUDACC__", *flags, "-"]
    done = toolchain.attempt(command, text.encode().decode("latin-1"))
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


newlines = st.sampled_from(["\n", "\r\n", "\r"])
gaps = st.sampled_from(["", "", " ", "\t", "\f", "/* é */", "/* \n */", "/***/"])


@st.composite
def continued(draw, text):
    """`text` with up to two line continuations, anywhere."""
    for at in sorted(draw(st.sets(st.integers(0, len(text) - 1), max_size=2)), reverse=True):
        text = text[:at] + draw(st.sampled_from(["\\\n", "\\\r\n", "\\ \n"])) + text[at:]
    return text


@st.composite
def includes(draw):
    name = draw(st.sampled_from(["core/platform.h", "core/view.h", "quant/formats.h"]))
    target = draw(st.sampled_from(["<steelkit/{}>", '"steelkit/{}"'])).format(name)
    words = [draw(st.sampled_from(["#", "#", "%:"])), "include", target]
    ending = draw(st.sampled_from(["", " // it's «fine»", " /* two\nlines */"]))
    return draw(continued("".join(draw(gaps) + word for word in words) + ending))


# Text that holds no include, or that might hide the next one from a careless reader.
decoys = st.sampled_from(
    [
        f"// {INCLUDE}",
        f"// continued \\\n{INCLUDE}",
        f"/*\n{INCLUDE}\n*/",
        f"/\\\n*\n{INCLUDE}\n*\\\n/",
        f'auto raw = R"(\n{INCLUDE}\n)";',
        f'auto raw = u8R"x( )" \n{INCLUDE}\n)x\\\n"\n{INCLUDE}\n)x";',
        f'auto text = "\\\n{INCLUDE}";',
        f"#define LONG \\\n{INCLUDE}",
        f"int n = 1'000; /* '\n{INCLUDE}\n*/",
        f"char quote = '\"'; /* \"\n{INCLUDE}\n*/",
        'auto text = "/* \\" /*";',
        'auto text = "\\\\"; // /*',
        'auto text = VAR"(";',
        'auto text = "naïve \u2028 \x85 \ufeff";',
        f"// \u2028{INCLUDE}\x0c{INCLUDE}",
        "#if 0\nit's /* no comment\n#include <steelkit/absent.h>\n#endif",
        "",
    ]
)


def lines_of(statements):
    return st.lists(st.tuples(statements, newlines).map("".join), max_size=4).map("".join)


def branches(statements):
    truth, body = st.sampled_from("01"), lines_of(statements)
    return st.builds("#if {}\n{}#elif {}\n{}#else\n{}#endif".format, truth, body, truth, body, body)


numbered = st.just("int line = __LINE__;")
texts = lines_of(st.recursive(includes() | decoys | numbered, branches, max_leaves=8))
marks = st.sampled_from(["", "\ufeff"])


@settings(max_examples=4 * settings().max_examples)
@given(marks, texts, texts)
@example("", f"#if 0\n{INCLUDE}\n#else\nint line = __LINE__;\n#endif\n", f"{INCLUDE}\n")
@example("", '#line 70 "mine.h"\n', f"{INCLUDE}\nauto file = __FILE__;\n")
def test_a_header_means_what_it_would_with_an_include_path(include_dir, mark, first, second):
    text = f"{mark}{first}{second}int last = __LINE__;"
    header, _ = resolve(text, "")
    assert preprocessed(f"\n#line 1\n{header}") == preprocessed(text, f"-I{include_dir}")


@settings(max_examples=2 * settings().max_examples)
@given(marks, lines_of(includes() | decoys | numbered))
def test_a_source_loses_its_includes_to_the_header(include_dir, mark, text):
    text = f"{mark}{text}int last = __LINE__;"
    header, source = resolve("", text)
    moved = preprocessed(header) + preprocessed(source)
    assert sorted(moved) == sorted(preprocessed(text, f"-I{include_dir}"))


def test_a_header_is_pasted_once_where_that_is_certain():
    header, _ = resolve(f"#ifndef MINE\n{INCLUDE}\n{INCLUDE}\n#endif\n{INCLUDE}\n", f"{INCLUDE}\n")
    assert header.count("struct View {") == 2  # one for the branch, and one after it


def test_other_text_is_left_alone():
    header, source = "#include <metal_stdlib>\r\n#if A\n#endif\n", "x; // steelkit/core/view.h"
    assert resolve(header, source) == (header, source)


@pytest.mark.parametrize(
    "name", ["gemm/loaders.h", "hopper/msl.h", "../README.md", "core/../core/view.h", "core", ""]
)
def test_only_the_kits_metal_headers_resolve(name):
    with pytest.raises(ValueError, match=rf"line 2 of source includes .*{re.escape(name)}"):
        resolve("", f"\n#include <steelkit/{name}>")


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"did you mean <steelkit/gemm/loader\.h>"):
        resolve("#include <steelkit/loader.h>", "")


def test_include_dir_holds_every_header(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEELKIT_CACHE_DIR", "a cache/é\t[bold]")
    assert main(["include-dir"]) == 0
    folder = Path(capsys.readouterr().out.removesuffix("\n"))
    assert folder.is_absolute()
    for name in (*metal_headers(), "hopper/msl.h", "hopper/attn/mma.h"):
        assert (folder / "steelkit" / name).samefile(header_path(name))

    assert main(["include-dir", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"ok": True, "include_dir": str(folder)}


def test_include_dir_fails_if_it_cannot_make_a_lasting_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path / "file"))
    assert main(["include-dir"]) == 1
    printed = capsys.readouterr()
    assert not printed.out and str(tmp_path / "file") in printed.err
