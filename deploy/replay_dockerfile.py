"""Follow the Dockerfile with no container engine, then run its command against a real Postgres.

The image's folders are laid out under a temporary one, and this machine's Python and compiler
stand in for the base images. Run it with the development environment's Python.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

import click
import psycopg

from pgguard.demo.postgres import SUPERUSER, Postgres, free_port
from pgguard.demo.processes import Child, Folder, forget_postgres_environment, wait_for

CONTEXT = Path(__file__).resolve().parents[1]
IMAGE_PATH = re.compile(r"(?<![\w/])/(?:opt|src)\b")
# All that the build takes from the caller's environment: how to reach the package index.
NETWORK_SETTINGS = re.compile(r"HOME|PIP_\w+|\w+_PROXY|SSL_CERT_\w+|REQUESTS_CA_BUNDLE", re.I)


def instructions() -> Iterator[tuple[str, str]]:
    for line in (CONTEXT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            verb, _, rest = line.partition(" ")
            yield verb, rest


class Image:
    def __init__(self, folder: Path, python: Path, wheel: Path | None) -> None:
        self.folder = folder
        self.root = folder / "root"
        self.wheel = wheel
        self.base = folder / "bin"
        self.base.mkdir()
        (self.base / "python").symlink_to(python)
        self.stage = ""
        self.compiles = True
        self.settings: dict[str, str] = {}
        self.arguments: dict[str, str] = {}
        self.env: dict[str, str] = {}
        self.workdir = self.root

    def follow(self, verb: str, rest: str) -> None:
        click.echo(f"{verb} {rest}")
        rest = IMAGE_PATH.sub(lambda path: f"{self.root}{path[0]}", rest)
        name, _, value = rest.partition("=")
        match verb:
            case "FROM":
                self.begin_stage(rest.split()[-1])
            case "ARG":
                self.arguments[name] = os.environ.get(name, value)
                self.compiles &= (name, self.arguments[name]) != ("PGGUARD_COMPILE", "0")
            case "ENV":
                self.env[name] = Template(value).substitute(self.env)
            case "WORKDIR":
                self.workdir = Path(rest)
                self.workdir.mkdir(parents=True)
            case "COPY":
                self.copy(*rest.split())
            case "RUN":
                self.run(rest)
            case "USER" | "EXPOSE" | "HEALTHCHECK" | "ENTRYPOINT" | "CMD":
                self.settings[verb] = rest
            case _:
                raise click.ClickException(f"this script cannot replay {verb}")

    def begin_stage(self, name: str) -> None:
        # Moved aside, so that the next stage has only what it copies.
        if self.stage:
            self.root.rename(self.folder / self.stage)
        self.root.mkdir()
        self.stage, self.workdir = name, self.root
        self.env = {"PATH": f"{self.base}:{os.defpath}", "LANG": "C.UTF-8"}
        self.arguments = {}

    def copy(self, *words: str) -> None:
        *sources, target = words
        if sources[0].startswith("--from="):
            stage = self.folder / sources[0].removeprefix("--from=")
            shutil.copytree(stage / Path(sources[1]).relative_to(self.root), target, symlinks=True)
            return
        rules = (CONTEXT / ".dockerignore").read_text().split()
        ignored = [rule.removeprefix("**/") for rule in rules if rule.startswith("**/")]
        for source in sources:
            if f"!{source}" not in rules:
                raise click.ClickException(f".dockerignore leaves out {source}")
            if (CONTEXT / source).is_dir():
                ignore = shutil.ignore_patterns(*ignored)
                shutil.copytree(CONTEXT / source, self.workdir / target, ignore=ignore)
            else:
                shutil.copy(CONTEXT / source, self.workdir / target)

    def run(self, command: str) -> None:
        if self.wheel:
            command = command.replace('"$PGGUARD_INSTALL"', shlex.quote(str(self.wheel)))
        network = {k: v for k, v in os.environ.items() if NETWORK_SETTINGS.fullmatch(k)}
        env = {**network, **self.arguments, **self.env, "PIP_QUIET": "1"}
        subprocess.run(command, shell=True, check=True, cwd=self.workdir, env=env)

    def identity(self) -> dict[str, Any]:
        """The image's user, where this process can become it and it can reach the interpreter."""
        user, group = map(int, self.settings["USER"].split(":"))
        require(user != 0, "the image's user is not root")
        identity: dict[str, Any] = {"user": user, "group": group, "extra_groups": []}
        try:
            subprocess.run([self.base / "python", "-c", ""], check=True, **identity)
        except PermissionError:
            click.echo(f"note: cannot run as user {user} here, so running as the current one")
            return {}
        return identity


def require(holds: object, claim: str) -> None:
    if not holds:
        raise click.ClickException(f"not true: {claim}")
    click.echo(f"ok: {claim}")


def run_container(image: Image, server: Postgres, log: Path) -> None:
    port = free_port()
    env = {
        **image.env,
        "PGGUARD_UPSTREAM": server.url,
        "PGGUARD_LISTEN": f"127.0.0.1:{port}",
        "PGGUARD_METRICS": f"127.0.0.1:{free_port()}",
    }
    inside = {"env": env, "cwd": image.workdir, **image.identity()}
    entrypoint = json.loads(image.settings["ENTRYPOINT"])
    check = image.settings["HEALTHCHECK"].partition(" CMD ")[2]

    def healthy() -> bool:
        return subprocess.run(check, shell=True, capture_output=True, **inside).returncode == 0

    version = subprocess.check_output([*entrypoint, "--version"], text=True, **inside).strip()
    require("(compiled)" in version or not image.compiles, f"the build is as asked: {version}")
    require(not healthy(), "the health check fails while nothing runs")
    child = Child([*entrypoint, *json.loads(image.settings["CMD"])], log, signal.SIGKILL, **inside)
    try:
        wait_for(lambda: not child.running or '"listening"' in log.read_text(), "pgguard to start")
        require(healthy(), "the health check passes")
        with psycopg.connect(server.dsn("postgres", SUPERUSER, port), autocommit=True) as client:
            require(client.execute("SELECT 1").fetchone() == (1,), "a read is answered")
            result = client.pgconn.exec_(b"CREATE TABLE t ()")
            require(b"write_outside_transaction" in result.error_message, "a lone write is refused")
        require(child.stop(signal.SIGTERM) == 0, "SIGTERM ends it cleanly")
    except BaseException:
        click.echo(log.read_text(), err=True)
        raise
    finally:
        child.kill()


FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--wheel", type=FILE, help="Install this in place of compiling the source again.")
@click.option("--python", type=FILE, default=sys.executable, help="The base image's Python.")
def main(wheel: Path | None, python: Path) -> None:
    folder = Folder()
    folder.path.chmod(0o755)
    try:
        image = Image(folder.path, python, wheel)
        for verb, rest in instructions():
            image.follow(verb, rest)
        forget_postgres_environment()
        with Postgres() as server:
            run_container(image, server, folder.path / "pgguard.log")
    finally:
        folder.remove()


if __name__ == "__main__":
    main()
