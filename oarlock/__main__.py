from oarlock.cli import app

app(prog_name="oarlock")
