from oarlock.cli.commands import app

app(prog_name="oarlock")
