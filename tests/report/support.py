from typer.testing import CliRunner

from fpsim.cli import build_app

HOSTILE = (
    """<img src=x onerror="document.title='ran'"></style><script>document.title='ran'</script> a|b [c](d) {{7*7}}"""
)


def fpsim_command(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
