"""The habits of `boxlift opt` and `boxlift compile`."""

import codecs
import subprocess
import sys

import pytest
from support.command import ROOT, boxlift, fails, file_check, succeeds

EXAMPLE = ROOT / "examples" / "swizzled_load.mlir"
TWICE = "%a = arith.addi %x, %x : i32\n%b = arith.addi %x, %x : i32\n"
NESTED = f"""func.func @f(%x: i32) -> (i32, i32) {{\n{TWICE}return %a, %b : i32, i32\n}}
gpu.module @m {{ gpu.func @g(%x: i32) -> (i32, i32) {{\n{TWICE}gpu.return %a, %b : i32, i32\n}} }}"""
BROKEN = "func.func @f(%x: i32) {{\n{}\n%0 = arith.extsi %x : i32 to i8\n{}\nreturn\n}}\n"


def test_flags_take_one_dash_or_two_and_the_input_may_be_piped(tmp_path):
    expected = succeeds("opt", "--gpu-kernel-outlining", "--convert-nvgpu-to-nvvm", EXAMPLE)
    target = tmp_path / "out.mlir"
    flags = "-gpu-kernel-outlining", "-convert-nvgpu-to-nvvm=use-opaque-pointers=1", "-o", target
    assert succeeds("opt", *flags, stdin=EXAMPLE.read_text()) == ""
    assert target.read_text() == expected and "nvgpu.mbarrier" not in expected


@pytest.mark.parametrize(
    ("pipeline", "additions"),
    [
        ("builtin.module()", 4),
        ("builtin.module(cse)", 2),
        ("builtin.module(\n\tgpu.module(cse)\n)", 3),
        ("builtin.module(gpu.module(cse), canonicalize{})", 3),
    ],
)
def test_a_pipeline_runs_on_the_ops_that_it_names(pipeline, additions):
    assert succeeds("opt", f"--pass-pipeline={pipeline}", stdin=NESTED).count("arith.addi") == additions


def test_the_module_is_shown_after_each_pass():
    outcome = boxlift("opt", "-cse", "-canonicalize", "-mlir-print-ir-after-all", stdin=NESTED)
    heads = [line for line in outcome.err.splitlines() if "IR Dump After" in line]
    assert [head.split("(")[1].split(")")[0] for head in heads] == ["cse", "canonicalize"]
    assert outcome.out in outcome.err


def test_the_module_is_shown_before_each_pass():
    flags = "-cse", "-mlir-print-ir-before-all", "-mlir-disable-threading", "-verify-each"
    outcome = boxlift("opt", *flags, stdin=NESTED)
    assert "IR Dump Before" in outcome.err
    assert (outcome.err.count("arith.addi"), outcome.out.count("arith.addi")) == (4, 2)


def test_locations_print_in_place_or_are_stripped():
    assert '%x : i32 loc("<stdin>":2:6)' in succeeds(
        "opt", "-mlir-print-debuginfo", "-mlir-print-local-scope", stdin=NESTED
    )
    assert "loc" not in succeeds("opt", "-mlir-print-debuginfo", "-strip-debuginfo", stdin=NESTED)


def test_casts_that_undo_each_other_are_reconciled():
    cast = "builtin.unrealized_conversion_cast"
    text = f"""func.func @f(%x: i64) -> (i64, f64) {{
      %a = {cast} %x : i64 to index  %b = {cast} %a : index to i64  %c = {cast} %x : i64 to f64
      return %b, %c : i64, f64 }}"""
    result = succeeds("opt", "-reconcile-unrealized-casts", stdin=text)
    assert result.count(cast) == 1 and "return %x, %c" in result


@pytest.mark.parametrize("name", ["cse", "canonicalize"])
def test_no_pass_takes_one_zero_for_the_other(name):
    text = """func.func @main() {
      %a = arith.constant 0.0 : f32  %b = arith.constant -0.0 : f32
      vector.print %a : f32  vector.print %b : f32  return }"""
    assert succeeds("run", "--device=cpu", "-", stdin=succeeds("opt", f"-{name}", stdin=text)) == "0\n-0\n"


def test_linalg_as_loops_computes_the_same():
    path, run = ROOT / "tests" / "filecheck" / "run" / "expansions.mlir", ("run", "--device=cpu", "-")
    loops = succeeds("opt", "-convert-linalg-to-loops", "-verify-each", path)
    assert "linalg." not in loops and loops.count("scf.for") == 2 * (2 + 3)
    file_check(path, succeeds(*run, stdin=loops))


def test_each_part_of_a_split_input_stands_alone_and_keeps_its_lines():
    outcome = boxlift("opt", "-split-input-file", stdin=f"{BROKEN.format('', '')}// -----\n" * 2 + NESTED)
    assert outcome.status == 1 and "gpu.module" in outcome.out
    assert [line.split(":")[1] for line in outcome.err.splitlines()] == ["3", "10"]


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("// expected-error @+1 {{cast incompatible}}", "", None),
        ("// expected-error@below {{cast incompatible}}", "", None),
        ("", "// expected-error-re @above {{type '{{i[0-9]+}}' and}}", None),
        ("", "", "<stdin>:3:6: error: unexpected error"),
        ("// expected-error @+1 {{something else}}", "", 'expected error "something else" was not produced'),
        ("// expected-error @+2 {{cast incompatible}}", "", "was not produced"),
    ],
)
def test_diagnostics_are_verified(before, after, complaint):
    outcome = boxlift("opt", "-verify-diagnostics", stdin=BROKEN.format(before, after))
    assert outcome.status == bool(complaint) and (complaint or "") in outcome.err


def test_unknown_ops_pass_only_on_request():
    text = 'func.func @f() {\n%0 = "test.make"() : () -> !test.thing\nreturn\n}'
    assert "<stdin>:2:6: error: 'test.make' is not supported" in fails("opt", stdin=text)
    assert '"test.make"()' in succeeds("opt", "-allow-unregistered-dialect", "-canonicalize", stdin=text)


@pytest.mark.parametrize(
    "command", [["opt", "-mlir-print-debuginfo"], ["compile", "-"], ["run", "--device=cpu", "-"]]
)
def test_line_ends_and_a_byte_order_mark_change_nothing(command):
    clean = EXAMPLE.read_bytes()
    expected, windows = succeeds(*command, stdin=clean), clean.replace(b"\n", b"\r\n")
    assert succeeds(*command, stdin=codecs.BOM_UTF8 + windows) == expected
    assert succeeds(*command, stdin=windows.decode().encode("utf-16")) == expected


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["opt", "--frobnicate"], "", "unknown flag '--frobnicate'"),
        (["opt", "-o"], "", "-o needs a value"),
        (["opt", "a.mlir", "b.mlir"], "", "takes one input"),
        (["opt", "--pass-pipeline=builtin.module(inline)"], "", "names 'inline'"),
        (["opt", "--pass-pipeline=builtin.module(cse"], "", "never closes"),
        (["opt", "--pass-pipeline=cse)"], "", "unexpected ')' at column 4"),
        (["opt", "-gpu-lower-to-nvvm-pipeline=cubin-chip=sm_80"], "", "cubin-chip=sm_80 is not supported"),
        (["opt", "no/such.mlir"], "", "no/such.mlir: No such file"),
        (["opt"], b"ML\xefR\x00", "<stdin> is not UTF-8 text"),
        (["compile", "-"], NESTED, "there is no kernel"),
        (["compile", "-"], "", "there is no kernel"),
        (["compile", "-", "--emit", "sass"], "", "sass"),
    ],
)
def test_bad_input_gets_one_clear_error(arguments, stdin, message):
    assert message in fails(*arguments, stdin=stdin)


def test_compile_stops_at_each_stage(tmp_path):
    nvvm = succeeds("compile", EXAMPLE, "--emit", "nvvm")
    assert "gpu.launch_func" in nvvm and "nvvm.mbarrier.init.shared" in nvvm and "nvgpu.tma" not in nvvm
    assert "define ptx_kernel void @main_kernel" in succeeds("compile", EXAMPLE, "--emit", "llvm")
    report = succeeds("compile", EXAMPLE, "--emit", "cubin", "-o", tmp_path / "k.cubin")
    assert (tmp_path / "k.cubin").read_bytes().startswith(b"\x7fELF")
    assert " registers, 1032 bytes of static shared memory, 0 bytes of spill stores" in report


def test_help_needs_no_compiler():
    code = (
        "import sys, boxlift.cli\ntry: boxlift.cli.main(['--help'])\n"
        "finally: print({'xdsl', 'llvmlite'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "compile" in done.stdout and done.stdout.endswith("set()\n")
    assert "--convert-nvgpu-to-nvvm" in succeeds("opt", "--help")


@pytest.mark.parametrize("space", [2, 7])
def test_a_global_in_a_space_that_has_none_is_refused(space):
    text = f"""gpu.module @m {{
      llvm.mlir.global internal @g() {{addr_space = {space} : i32}} : i32
      gpu.func @k(%x: i32) kernel {{
        %p = llvm.mlir.addressof @g : !llvm.ptr<{space}>
        llvm.store %x, %p : i32, !llvm.ptr<{space}>
        gpu.return }} }}"""
    message = fails("compile", "-", stdin=text)
    assert message.startswith("<stdin>:4:") and f"addrspace({space}) is not supported" in message
