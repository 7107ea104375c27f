from pytest_specdec.cli import main

main(prog_name="specdec")
