"""Soak the transport in faults and cancellations. Exits with 1 if a check fails."""

import argparse
import asyncio
import contextlib
import logging
import math
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

import httpx
import trustme
import uvloop

from httpx_resilience import ResilientTransport

from . import report
from .callers import Callers, policies
from .gauges import leaks, sample
from .upstreams import FAULTS, serving

_SPARE_DESCRIPTORS = 10
_MOST_SHORT_ROUNDS = 10


def _options():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--responses", type=int, default=1_000_000, help="how many to check")
    add("--rounds", type=int, default=10, help="how often to pause and measure")
    add("--seed", type=int, default=0)
    add("--uvloop", action="store_true", help="run the client on uvloop")
    add(
        "--descriptors",
        type=int,
        help=f"a limit for them; the middle round has only {_SPARE_DESCRIPTORS} spare",
    )
    options = parser.parse_args()
    if not 3 <= options.rounds <= options.responses:
        parser.error("--rounds must be at least 3, and at most --responses")
    return options


@contextlib.contextmanager
def _descriptor_limit(limit):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit or soft, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def _use_a_socket():
    """With its first one, uvloop opens a spare descriptor, which is no leak."""
    ours, theirs = socket.socketpair()
    with theirs:
        _, writer = await asyncio.open_connection(sock=ours)
        writer.close()
        await writer.wait_closed()


async def _run_short_of_descriptors(callers, responses):
    """Healthy upstreams seldom need a new connection, so one round may show nothing."""
    callers.short_of_descriptors = True
    for _ in range(_MOST_SHORT_ROUNDS):
        await callers.run(responses)
        if callers.endings["healthy"]["emfile"]:
            break
    callers.short_of_descriptors = False


async def _soak(options, urls, authority):
    await _use_a_socket()
    transport = ResilientTransport(
        hosts=policies(urls), verify=str(authority), trust_env=False
    )
    async with httpx.AsyncClient(transport=transport, timeout=30) as client:
        callers = Callers(client, urls, options.seed)
        transport.add_listener(callers.hear)
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: callers.problems.update([f"The loop reported {context}"])
        )
        samples = [await sample(transport, 0)]
        responses = math.ceil(options.responses / options.rounds)
        for number in range(1, options.rounds + 1):
            if options.descriptors and number == (options.rounds + 1) // 2:
                with _descriptor_limit(samples[0].descriptors + _SPARE_DESCRIPTORS):
                    await _run_short_of_descriptors(callers, responses)
            else:
                await callers.run(responses)
            samples.append(await sample(transport, callers.checked))
            print(f"{number}/{options.rounds} {samples[-1]}", file=sys.stderr)
    samples.append(await sample(transport, callers.checked))
    return callers, samples


def _problems(options, callers, samples, counts):
    yield from (f"{text} ({times}x)" for text, times in callers.problems.items())
    yield from leaks(samples)
    if counts["doubled"]:
        yield f"{counts['doubled']} writes arrived twice"
    # Without these, a run that passes would show nothing.
    yield from (f"No upstream got to {fault}" for fault in FAULTS if not counts[fault])
    if options.descriptors and not callers.endings["healthy"]["emfile"]:
        yield "No call to a healthy upstream ran out of descriptors"


def main():
    options, began = _options(), time.monotonic()
    logging.getLogger("httpx_resilience").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        authority, certificate = Path(folder, "ca.pem"), Path(folder, "server.pem")
        issuer = trustme.CA()
        issuer.cert_pem.write_to_path(authority)
        issued = issuer.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(certificate)
        new_loop = uvloop.new_event_loop if options.uvloop else None
        with (
            serving(certificate, options.seed) as site,
            _descriptor_limit(options.descriptors),
            asyncio.Runner(loop_factory=new_loop) as runner,
        ):
            callers, samples = runner.run(_soak(options, site.urls, authority))

    print(
        report.calls(callers.endings, site.counts), report.gauges(samples), sep="\n\n"
    )
    print(
        f"\nThe upstreams received {site.counts['requests']:,} requests, and "
        f"{callers.checked:,} responses were checked, "
        f"in {time.monotonic() - began:.0f} s."
    )
    problems = list(_problems(options, callers, samples, site.counts))
    sys.exit("\n".join(f"FAILED: {problem}" for problem in problems) or None)


if __name__ == "__main__":
    main()
