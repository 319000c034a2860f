"""The luce_server command."""

import argparse
import asyncio
import logging
import signal
import sys

from luce_server.app import drain, listening
from luce_server.assembly import open_service
from luce_server.service import Service
from pflash.compression.assets.default_drafter import default_drafter, follows_the_target
from pflash.config.command_line import add_server_flags, add_version_flag, describe_values, run_command
from pflash.config.llama_server_line import read_server_line
from pflash.config.resolve import Given, resolve_with_sources
from pflash.runtime.devices import describe_devices
from pflash.runtime.memory import limit_arenas, tune_memory

log = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="luce_server",
        description="Serves a GGUF model over OpenAI's and Anthropic's APIs. --pflash on compresses long prompts.",
        epilog="llama-server's flags work too, such as -m, -hf, -c, -ngl and --temp.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a GGUF path, or hf:owner/repo[:type]")
    parser.add_argument("--print-config", action="store_true", help="print each setting with its source, and exit")
    parser.add_argument("--list-devices", action="store_true", help="print the devices that can be used, and exit")
    add_version_flag(parser)
    add_server_flags(parser, "MODEL")
    return parser


def main() -> int:
    line = read_server_line(parser := make_parser(), sys.argv[1:])
    arguments = line.arguments
    if line.model is None and not (arguments.print_config or arguments.list_devices or arguments.upstream):
        parser.error("the following arguments are required: MODEL")

    def serve() -> None:
        if line.needless:
            log.info("not needed here, and so without effect: %s", " ".join(dict.fromkeys(line.needless)))
        settings, given = resolve_with_sources(line.flags)
        if arguments.print_config:
            if settings.enabled and not follows_the_target(settings):
                given.setdefault("drafter", Given.parsed("drafter", default_drafter(settings), "derived"))
            print(describe_values(given))
        elif arguments.list_devices:
            for name, description in describe_devices():
                print(f"{name:<8}{description}")
        else:
            limit_arenas()
            asyncio.run(_serve_until_signalled(open_service(line.model, settings)))

    return run_command(parser.prog, serve)


async def _serve_until_signalled(service: Service) -> None:
    tune_memory()
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with listening(service) as url:
        log.info("listening on %s", url)
        nearby = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        log.info("ready: the API is at %s/v1%s", nearby, f"; to chat, open {nearby}" * service.settings.chat_page)
        await stopping.wait()
        stopping.clear()  # a second signal ends the waiting
        await drain(service, stopping)
