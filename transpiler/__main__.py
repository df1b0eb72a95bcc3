"""`python -m transpiler` is the `transpiler` command."""

from transpiler.cli.main import main

if __name__ == "__main__":
    main(prog_name="transpiler")
