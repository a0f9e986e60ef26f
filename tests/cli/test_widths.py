from sparsecl_kernels.cli import app


def test_widths_prints_each_contender_and_draws_them(tmp_path, capsys):
    app(["widths", str(tmp_path / "widths.png"), "--widest", "1024", "--seconds", "0"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("WideLinear", "stored indices", "dense"))
    assert (tmp_path / "widths.png").read_bytes().startswith(b"\x89PNG")
