from omnistage.cli import main

main(prog_name="omnistage")
