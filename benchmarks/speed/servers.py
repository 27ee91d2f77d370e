"""nginx and the relay, each in a process of its own, on loopback addresses only."""

import contextlib
import ipaddress
import random
import resource
import ssl
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import trustme

from tests.support.programs import program, running
from tests.support.servers import free_port

MANY_HEADERS = {f"X-Field-{n}": f"value-{n:026}" for n in range(50)}
LONG_HEADERS = {f"X-Field-{n}": str(n) * 4000 for n in range(4)}

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events {{ worker_connections {descriptors}; }}
http {{
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    sendfile on;
    open_file_cache max=100;
    keepalive_requests 1000000000;
    keepalive_timeout 1h;
    client_max_body_size 0;
    client_body_buffer_size 2m;
    ssl_protocols TLSv1.3;
    ssl_certificate server.pem;
    ssl_certificate_key server.pem;
    proxy_http_version 1.1;
    upstream origin {{ server 127.0.0.1:{plain}; keepalive 200; }}
    server {{
        {listen}
        listen 127.0.0.1:{tls} ssl backlog=4096;
        listen 127.0.0.1:{h2} ssl http2;
        location /file/ {{ alias files/; }}
        location /close/ {{ alias files/; keepalive_timeout 0; }}
        location /chunked/ {{ alias files/; ssi on; ssi_types *; sendfile off; }}
        location /many/ {{ alias files/; {many} }}
        location /long/ {{ alias files/; {long} }}
        location ~ ^/failing/(.*) {{ error_page 503 /file/$1; return 503; }}
        location /slow/ {{ limit_rate 1k; return 200 {slow}; }}
        # Only as a proxy does nginx read the whole body before it answers.
        location /upload/ {{
            proxy_pass http://origin/received/;
            proxy_pass_request_body off;
            proxy_set_header Content-Length "";
            proxy_set_header Connection "";
            proxy_set_header Received $content_length;
        }}
        location /received/ {{ return 200 $http_received; }}
    }}
    server {{
        listen 127.0.0.1:{proxy} backlog=4096;
        location / {{ proxy_pass http://origin; proxy_set_header Connection ""; }}
    }}
}}
"""


def address(number):
    return str(ipaddress.ip_address("127.0.0.1") + number)


@dataclass(frozen=True)
class Site:
    folder: Path
    ports: dict[str, int]

    def content(self, size):
        return (self.folder / "files" / str(size)).read_bytes()

    def context(self):
        """A new one each time, as clients change its ALPN list."""
        return ssl.create_default_context(cafile=self.folder / "authority.pem")

    def origin(self, route, host=0):
        port = {"connect": "tls", "proxy": "plain", "socks": "plain", "hung": "relay"}
        name = port.get(route, route)
        scheme = "https" if name in ("tls", "h2") else "http"
        return f"{scheme}://{address(host)}:{self.ports[name]}"

    def proxy(self, route):
        return {
            "proxy": f"http://127.0.0.1:{self.ports['proxy']}",
            "connect": f"http://127.0.0.1:{self.ports['relay']}",
            "socks": f"socks5://127.0.0.1:{self.ports['relay']}",
        }.get(route)


@contextlib.contextmanager
def serving(sizes, hosts):
    """A site with a file of each size, at the first `hosts` loopback addresses."""
    descriptors = 8 * min(hosts, 1000) + hosts + 7000
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(max(soft, descriptors), hard), hard)
    )
    ports = {name: free_port() for name in ("plain", "tls", "h2", "proxy", "relay")}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_files(folder, sizes)
        listen = (f"{address(host)}:{ports['plain']}" for host in range(hosts))
        config = _CONFIG.format(
            **ports,
            descriptors=descriptors,
            listen="".join(f"listen {at} backlog=4096;\n" for at in listen),
            slow="x" * 4000,
            many=_add_headers(MANY_HEADERS),
            long=_add_headers(LONG_HEADERS),
        )
        (folder / "nginx.conf").write_text(config)
        nginx = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        relay = [sys.executable, Path(__file__).with_name("relay.py"), ports["relay"]]
        with running(nginx, ports["proxy"]), running(relay, ports["relay"]):
            yield Site(folder, ports)


def _add_headers(headers):
    return "".join(f"add_header {name} {value};\n" for name, value in headers.items())


def _write_files(folder, sizes):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    server = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    server.write_to_path(folder / "server.pem")
    (folder / "files").mkdir()
    for size in sizes:
        text = random.Random(size).randbytes(size // 2).hex()
        (folder / "files" / str(size)).write_text(text)
